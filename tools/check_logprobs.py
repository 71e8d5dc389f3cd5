#!/usr/bin/env python3
"""Compare a running server's log-probabilities with recorded ones, through POST /completion.

    check_logprobs.py http://127.0.0.1:8080 RECORDED/qwen35-tiny.json

The server must be serving make_model.py's model of the same name, at the default seed. Each case
is decoded greedily for a few tokens, covering prefill and decode, until the chosen tokens part.
A position's error is the mean absolute difference over the recorded top tokens. The median
position must be within the limit, and so must nine in ten within four times the limit: a router
near-tie may move a few positions of a mixture-of-experts model. Needs only the standard library.

For scale: llama.cpp rounds activations to 8 bits and scores 0.04 to 0.08 on CUDA, up to 0.10 on the CPU.
A RoPE base ten times too small scores 0.13 to 0.27. An FP32 path should pass --limit 0.01.
"""

import argparse
import json
import statistics
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

STEPS, RECORDED, ASKED = 6, 8, 40


def top_logprobs(url: str, prompt: list[int], count: int) -> list[dict[int, float]]:
    """For each generated position, the best tokens first."""
    body = {"prompt": prompt, "n_predict": STEPS, "n_probs": count, "temperature": 0, "cache_prompt": False}
    body["logit_bias"] = [[token, False] for token in range(260)]  # only whole words, so each has its own entry
    request = urllib.request.Request(
        f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=900) as response:
        positions = json.load(response)["completion_probabilities"]
    return [{p["id"]: p["logprob"]} | {t["id"]: t["logprob"] for t in p["top_logprobs"]} for p in positions]


def errors(url: str, case: dict[str, Any]) -> list[float]:
    found = []
    for recorded, got in zip(case["positions"], top_logprobs(url, case["prompt"], ASKED), strict=True):
        floor = min(got.values())
        found.append(statistics.mean(abs(got.get(token, floor) - logprob) for token, logprob in recorded))
        if next(iter(got)) != recorded[0][0]:
            break
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("recorded", type=Path)
    parser.add_argument("--limit", type=float, default=0.15)
    parser.add_argument("--clients", type=int, default=1, help="cases sent at once, to cover batched steps")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.clients) as pool:
        per_case = pool.map(lambda case: errors(args.url, case), json.loads(args.recorded.read_text())["cases"])
        found = sorted(error for case in per_case for error in case)
    median, p90 = statistics.median(found), found[len(found) * 9 // 10]
    print(f"{args.recorded.stem}: {len(found)} positions, median error {median:.4f}, 90th percentile {p90:.4f}")
    return 0 if median <= args.limit and p90 <= 4 * args.limit else 1


if __name__ == "__main__":
    sys.exit(main())
