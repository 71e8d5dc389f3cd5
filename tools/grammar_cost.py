#!/usr/bin/env python3
"""Compare a running server's decode speed with and without a grammar, by the client's clock.

    grammar_cost.py http://127.0.0.1:8080 DIR/qwen35-27b.successors.json

The server has a model from make_model.py, which writes words by a planted rule. Each grammar here ends in a long run
that allows those words, and only that run is timed. It is compared with a reply without a grammar that is led into the
same words, and so has the same drafts and experts. A row with wrong tokens is no result. Needs only the standard
library.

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
from typing import Any, NamedTuple

from serve_bench import FIRST_WORD, SAMPLING


def text_member(**keywords: int | str) -> dict[str, Any]:
    return {"json_schema": {"properties": {"text": {"type": "string", **keywords}}, "required": ["text"]}}


CASES = {
    "string": text_member(),  # one mask serves every token
    "string with maxLength": text_member(maxLength=1_000_000),
    "counted GBNF": {"grammar": "root ::= [a-z ]{1,100000}"},
    "GBNF words": {"grammar": 'root ::= (" " [a-z]{1,12})+'},  # masks that try each word
    "counted pattern": text_member(pattern="^[a-z ]{1,4000}$"),  # every token needs a new mask
}


class Reply(NamedTuple):
    tokens_per_second: float  # from the first word on
    words: list[int]


def decode(url: str, prompt: list[int], num_tokens: int, fields: dict[str, Any]) -> Reply:
    body = {"prompt": prompt, "n_predict": num_tokens, **SAMPLING}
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
    return Reply((len(words) - 1) / (words[-1][0] - words[0][0]), [token for _, token in words])


def compare(args: argparse.Namespace, successors: list[int], num_clients: int, name: str) -> int:
    """The two take turns, so that a drifting clock rate touches both alike. Returns the number of wrong tokens."""
    plain_speeds, speeds, num_wrong = [], [], 0
    with ThreadPoolExecutor(num_clients) as pool:
        for _ in range(1 + args.runs):
            prompts = [random.choices(range(FIRST_WORD, len(successors)), k=64) for _ in range(num_clients)]
            replies = list(pool.map(lambda prompt: decode(args.url, prompt, args.tokens, CASES[name]), prompts))
            jobs = [
                pool.submit(decode, args.url, [*prompt, successors.index(reply.words[0])], len(reply.words), {})
                for prompt, reply in zip(prompts, replies, strict=True)
            ]
            plain_speeds.append(sum(job.result().tokens_per_second for job in jobs))
            speeds.append(sum(reply.tokens_per_second for reply in replies))
            num_wrong += sum(successors[a] != b for reply in replies for a, b in itertools.pairwise(reply.words))
    plain_speed, speed = (statistics.median(runs[1:]) for runs in (plain_speeds, speeds))  # the first only warms up
    row = {"clients": num_clients, "grammar": name, "plain_tok_s": round(plain_speed), "decode_tok_s": round(speed)}
    row |= {"cost_percent": round(100 * (1 - speed / plain_speed), 1), "wrong_tokens": num_wrong}
    print(json.dumps(row), flush=True)
    return num_wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("successors", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="of each reply")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1], help="numbers of clients at once")
    args = parser.parse_args()
    successors = json.loads(args.successors.read_text())
    rows = itertools.product(args.clients, CASES)
    return 1 if sum(compare(args, successors, num_clients, name) for num_clients, name in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
