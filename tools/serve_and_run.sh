#!/usr/bin/env bash
# Starts a server, runs a command against it, reports the server's memory, and stops it.
#
#     tools/serve_and_run.sh -m DIR/qwen35-27b.gguf -c 20480 -np 1 -- \
#         tools/serve_bench.py URL DIR/qwen35-27b.successors.json --clients
#
# What stands before the `--` goes to `outrider serve`. In the command, the word URL becomes the server's address.
# OUTRIDER_BINARY names the program (default build/outrider).
set -euo pipefail

flags=()
while [[ $# -gt 0 && $1 != -- ]]; do
  flags+=("$1")
  shift
done
if [[ $# -lt 2 ]]; then
  echo "Usage: $0 SERVE_FLAGS... -- COMMAND..." >&2
  exit 2
fi
shift

log=$(mktemp)
"${OUTRIDER_BINARY:-$(dirname "${BASH_SOURCE[0]}")/../build/outrider}" serve --port 0 "${flags[@]}" >"$log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null || true; wait "$server" || true; rm -f "$log"' EXIT

url=
until [[ -n $url ]] && curl --silent --fail --output /dev/null "$url/health"; do
  if ! kill -0 "$server" 2>/dev/null; then
    cat "$log" >&2
    exit 1
  fi
  sleep 0.05
  url=$(sed -n 's/.*listening on \(http:[^ ,]*\).*/\1/p' "$log")
done

command=()
for word in "$@"; do
  if [[ $word == URL ]]; then command+=("$url"); else command+=("$word"); fi
done
status=0
"${command[@]}" || status=$?
if ((status != 0)); then tail -n 5 "$log" >&2; fi

awk '/^VmRSS/ {printf "host memory %d MiB", $2 / 1024}' "/proc/$server/status"
if command -v nvidia-smi >/dev/null; then
  printf ', GPU memory in use %s' "$(nvidia-smi --id=0 --query-gpu=memory.used --format=csv,noheader)"
fi
echo
exit "$status"
