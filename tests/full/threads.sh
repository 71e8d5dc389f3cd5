#!/usr/bin/env bash
# Builds the server with ThreadSanitizer, and runs the tests in which its threads meet.
# Usage: tests/full/threads.sh PYTEST [CMAKE_OPTION...]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
# shellcheck source=deploy/common.sh
source deploy/common.sh
pytest=$1
shift

for target in outrider server_test stand_in_gpu; do build build-thread -DOUTRIDER_SANITIZE=thread "$@"; done

# A report ends the process, and so fails the test. Older runtimes cannot cope with the latest kernels' random addresses.
export TSAN_OPTIONS=halt_on_error=1 OUTRIDER_BINARY=$PWD/build-thread/outrider
setarch --addr-no-randomize ctest --test-dir build-thread --output-on-failure --no-tests=error -R '^server_test$'
setarch --addr-no-randomize "$pytest" -q \
  tests/client/test_{connections,embeddings,life_cycle,listening,monitor,openai,slots}.py \
  tests/client/test_{status,structured_output}.py
