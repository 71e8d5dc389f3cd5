#!/usr/bin/env python3
"""Compare a running server's decode speed with and without a grammar, by the client's clock.

    grammar_cost.py http://127.0.0.1:8080 DIR/qwen35-27b.successors.json

The server has a model from make_model.py, which writes words by a planted rule. Each grammar here ends in a long run
that allows those words, and only that run is timed. So the text, and the share of drafts that stand, are the same as
without a grammar. A row with wrong tokens is no result. Needs only the standard library.

With several clients, use a dense model: a schema starts them all on the same words, and so on the same experts.

That vocabulary has few odd tokens, which makes masks cheaper than a real one does; mask_cost.py times those.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serve_bench import FIRST_WORD, SAMPLING


def text_member(**keywords: int) -> dict[str, Any]:
    return {"json_schema": {"properties": {"text": {"type": "string", **keywords}}, "required": ["text"]}}


CASES = {
    "none": {},
    "string": text_member(),  # one mask serves every token
    "string with maxLength": text_member(maxLength=1_000_000),
    "counted GBNF": {"grammar": "root ::= [a-z ]{1,100000}"},  # every token needs a new mask
    "GBNF words": {"grammar": 'root ::= (" " [a-z]{1,12})+'},  # masks that try each word
}


def decode(url: str, successors: list[int], num_tokens: int, fields: dict[str, Any]) -> tuple[float, int]:
    """Tokens a second from the first word on, and how many of those tokens are wrong."""
    body = {"prompt": random.choices(range(FIRST_WORD, len(successors)), k=64), "n_predict": num_tokens, **SAMPLING}
    body |= {"stream": True, "return_tokens": True, "ignore_eos": True, "cache_prompt": False, **fields}
    request = urllib.request.Request(f"{url}/completion", json.dumps(body).encode())
    arrivals: list[tuple[float, int]] = []
    with urllib.request.urlopen(request, timeout=300) as response:
        for line in response:
            if line.startswith(b"data:"):
                arrivals += [(time.perf_counter(), token) for token in json.loads(line[5:]).get("tokens") or []]
    words = list(itertools.dropwhile(lambda arrival: arrival[1] < FIRST_WORD, arrivals))
    if len(words) < num_tokens // 2:
        sys.exit(f"only {len(words)} of {num_tokens} tokens were words")
    num_wrong = sum(successors[a] != b for (_, a), (_, b) in itertools.pairwise(words))
    return (len(words) - 1) / (words[-1][0] - words[0][0]), num_wrong


def compare(args: argparse.Namespace, successors: list[int], num_clients: int) -> int:
    """The cases take turns, so that a drifting clock rate touches all alike. Returns the number of wrong tokens."""
    speeds: dict[str, list[float]] = {name: [] for name in CASES}
    num_wrong = dict.fromkeys(CASES, 0)
    with ThreadPoolExecutor(num_clients) as pool:
        for _, name in itertools.product(range(1 + args.runs), CASES):
            jobs = [pool.submit(decode, args.url, successors, args.tokens, CASES[name]) for _ in range(num_clients)]
            speeds[name].append(sum(job.result()[0] for job in jobs))
            num_wrong[name] += sum(job.result()[1] for job in jobs)
    medians = {name: statistics.median(runs[1:]) for name, runs in speeds.items()}  # the first only warms up
    for name, speed in medians.items():
        row = {"clients": num_clients, "grammar": name, "decode_tok_s": round(speed, 1)}
        row["cost_percent"] = round(100 * (1 - speed / medians["none"]), 1)
        row["spread_percent"] = round(100 * (max(speeds[name][1:]) - min(speeds[name][1:])) / speed, 1)
        print(json.dumps(row | {"wrong_tokens": num_wrong[name]}), flush=True)
    return sum(num_wrong.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("successors", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="of each reply")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1], help="numbers of clients at once")
    args = parser.parse_args()
    successors = json.loads(args.successors.read_text())
    return 1 if sum(compare(args, successors, num_clients) for num_clients in args.clients) else 0


if __name__ == "__main__":
    sys.exit(main())
