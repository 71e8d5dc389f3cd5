#!/usr/bin/env python3
"""Time the gaps in one client's stream while the server reads another client's long prompt.

    stream_gaps.py http://127.0.0.1:8080

The server needs room for both. Prompts are random tokens, so no cache helps. Needs only the standard library.
"""

import argparse
import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from load_test import call, plain_tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--prompt-tokens", type=int, default=16814)
    args = parser.parse_args()
    tokens = plain_tokens(args.url)
    long_body = {"prompt": random.choices(tokens, k=args.prompt_tokens), "n_predict": 1}
    body = {"prompt": random.choices(tokens, k=16), "n_predict": -1, "stream": True, "ignore_eos": True}
    request = urllib.request.Request(
        f"{args.url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    gaps_ms: list[float] = []
    with ThreadPoolExecutor(1) as pool, urllib.request.urlopen(request, timeout=300) as response:
        arrivals = (time.perf_counter() for line in response if line.startswith(b"data:"))
        last = next(arrivals)
        reading = pool.submit(call, f"{args.url}/completion", long_body)
        for arrival in arrivals:
            gaps_ms.append(1000 * (arrival - last))
            last = arrival
            if reading.done():
                break
        else:
            print("The stream ended before the prompt was read; the server needs a larger -c", file=sys.stderr)
            return 1
    row = {
        "prefill_tok_s": round(reading.result()["timings"]["prompt_per_second"]),
        "gaps": len(gaps_ms),
        "median_gap_ms": round(statistics.median(gaps_ms), 1),
        "longest_gap_ms": round(max(gaps_ms), 1),
    }
    print(json.dumps(row))
    return 0


if __name__ == "__main__":
    sys.exit(main())
