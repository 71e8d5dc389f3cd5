#!/usr/bin/env bash
# Cross-builds the kernels for aarch64, and runs their selftest on emulated processors. That shows results and the
# choice of kernels, but neither speed nor faults of memory order. Needs g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
build='build-aarch64'

cmake -S . -B "$build" -G Ninja --log-level=WARNING --toolchain cmake/aarch64-linux-gnu.cmake \
  -DOUTRIDER_KERNELS_ONLY=ON -DOUTRIDER_WERROR=ON -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG "$@"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

# selftest PROCESSOR PAGE_BYTES BACKEND [CASE]
selftest() {
  qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$1" -p "$2" "$build/kernels-selftest" "${@:3}"
}

fail() {
  echo "$*" >&2
  exit 1
}

# The linker keeps one copy of a weak function, so one compiled for ARMv8.2 could end up running on any processor.
symbols=$(aarch64-linux-gnu-nm --defined-only --extern-only "$build"/kernels/cpu/CMakeFiles/outrider_cpu_neon.dir/*.o)
if grep ' [TW] ' <<<"$symbols"; then fail "The NEON kernels share code with the others"; fi

echo "ARMv8.2 with dot products, and pages of 64 KiB:"
selftest neoverse-n1 65536 cpu-neon

echo "ARMv8.0, which must fall back:"
refusal=$(selftest cortex-a53 4096 cpu-neon 2>&1) || true
[[ $refusal == *"choose from cuda, cpu, cpu-portable" ]] || fail "It was offered NEON kernels: $refusal"
selftest cortex-a53 4096 cpu Q # the quantised products; the native selftest covers the rest of this code
