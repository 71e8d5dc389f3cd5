#!/usr/bin/env python3
"""Time a running server through POST /completion, by the client's clock.

    serve_bench.py http://127.0.0.1:8080 DIR/qwen35-27b.successors.json

Works on any server that speaks llama-server's /completion and serves a model from make_model.py.
Prompts are random tokens, so no cache helps, and every reply is checked against the model's
planted successor rule: a row with wrong tokens is no result. Needs only the standard library.

single rows  one stream; prefill = prompt / time to first token; decode = later tokens / their time
batch rows   N clients at once, 512 tokens in and 512 out each; all output tokens / wall time
"""

import argparse
import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.0}
FIRST_WORD = 260


@dataclass
class Reply:
    first_token_s: float
    total_s: float
    wrong: int
    drafted: int
    accepted: int


class Client:
    def __init__(self, url: str, successors: list[int], n_predict: int) -> None:
        self.url, self.successors, self.n_predict = url, successors, n_predict

    def prompt(self, length: int) -> list[int]:
        return random.choices(range(FIRST_WORD, len(self.successors)), k=length)

    def complete(self, prompt: list[int], stream: bool, n_predict: int | None = None) -> Reply:
        n_predict = n_predict or self.n_predict
        body = {"prompt": prompt, "n_predict": n_predict, "stream": stream, "return_tokens": True}
        body |= {"ignore_eos": True, "cache_prompt": False, **SAMPLING}
        request = urllib.request.Request(
            f"{self.url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        tokens: list[int] = []
        event: dict[str, Any] = {}
        first, start = 0.0, time.perf_counter()
        with urllib.request.urlopen(request, timeout=300) as response:
            payloads = (line[5:] for line in response if line.startswith(b"data:")) if stream else [response.read()]
            for payload in payloads:
                event = json.loads(payload)
                tokens += event.get("tokens") or []
                if tokens and not first:
                    first = time.perf_counter() - start
        total = time.perf_counter() - start
        wrong = sum(self.successors[a] != b for a, b in zip(prompt[-1:] + tokens, tokens, strict=False))
        timings = event.get("timings", {})
        missing = abs(n_predict - len(tokens))
        return Reply(first, total, wrong + missing, timings.get("draft_n", 0), timings.get("draft_n_accepted", 0))


def tally(replies: list[Reply]) -> dict[str, float]:
    drafted = sum(r.drafted for r in replies)
    acceptance = {"acceptance": round(sum(r.accepted for r in replies) / drafted, 3)} if drafted else {}
    return {**acceptance, "wrong_tokens": sum(r.wrong for r in replies)}


def single(client: Client, length: int, runs: int) -> dict[str, float]:
    replies = [client.complete(client.prompt(length), stream=True) for _ in range(runs)]
    prefill = statistics.median(length / r.first_token_s for r in replies)
    decode = statistics.median((client.n_predict - 1) / (r.total_s - r.first_token_s) for r in replies)
    return {"prompt": length, "prefill_tok_s": round(prefill), "decode_tok_s": round(decode, 1), **tally(replies)}


def batch(client: Client, clients: int) -> dict[str, float]:
    prompts = [client.prompt(512) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda prompt: client.complete(prompt, stream=False), prompts))
        wall = time.perf_counter() - start
    return {"clients": clients, "output_tok_s": round(clients * client.n_predict / wall, 1), **tally(replies)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("successors", type=Path)
    parser.add_argument("--prompts", type=int, nargs="*", default=[714, 5614, 16814])
    parser.add_argument("--clients", type=int, nargs="*", default=[8, 32])
    parser.add_argument("--n-predict", type=int, default=512)
    parser.add_argument("--runs", type=int, default=3, help="per single row; the median is shown")
    parser.add_argument("--seed", type=int, default=0, help="the same prompts give the same draft acceptance")
    args = parser.parse_args()
    random.seed(args.seed)
    client = Client(args.url, json.loads(args.successors.read_text()), args.n_predict)

    client.complete(client.prompt(600), stream=True, n_predict=16)  # warm-up
    wrong = 0.0
    jobs = [(single, (length, args.runs)) for length in args.prompts] + [(batch, (n,)) for n in args.clients]
    for measure, arguments in jobs:
        row = measure(client, *arguments)
        wrong += row["wrong_tokens"]
        print(json.dumps(row), flush=True)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
