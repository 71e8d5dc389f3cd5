#!/usr/bin/env python3
"""Put ten times the load that fits on a running server, with random disconnects, and watch its memory.

    overload.py http://127.0.0.1:8080 DIR/qwen35-27b.successors.json --seconds 60

The server needs --metrics and a model from make_model.py, whose planted successor rule checks every reply. There are
ten clients for each slot, and their prompts share prefixes. Needs only the standard library.

It prints the highest memory figures of each quarter of the run, and then a summary. It fails if a reply is wrong or
cut short, if a refusal has no Retry-After, if memory passes the plan, or if anything is still held at the end.
"""

import argparse
import json
import random
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve_bench import FIRST_WORD, SAMPLING

LEAVING_SHARE = 0.3
NUM_SHARED_PREFIXES = 6
PATIENCE_S = 600
BUSY_GAUGES = ("llamacpp:requests_processing", "llamacpp:requests_deferred", "llamacpp:kv_cache_tokens")
COUNTERS = ("outrider_pauses_total", "outrider_cache_hits_total", "outrider_cache_evictions_total")
GOOD_OUTCOMES = {"finished", "left", "refused"}


def read_metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics", timeout=PATIENCE_S) as response:
        lines = response.read().decode().splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def memory_mib(metrics: dict[str, float], kind: str) -> int:
    return round(sum(v for name, v in metrics.items() if name.startswith(f"outrider_memory_{kind}_bytes")) / 2**20)


@dataclass
class Load:
    url: str
    successors: list[int]
    max_prompt_tokens: int
    max_reply_tokens: int
    deadline: float

    def words(self, dice: random.Random, count: int) -> list[int]:
        return dice.choices(range(FIRST_WORD, len(self.successors)), k=count)

    def prompt(self, dice: random.Random) -> list[int]:
        half = self.max_prompt_tokens // 2
        shared = self.words(random.Random(dice.randrange(NUM_SHARED_PREFIXES)), dice.choice([0, half // 3, half]))
        return shared + self.words(dice, dice.randint(1, half))

    def request(self, dice: random.Random) -> str:
        """Returns the outcome."""
        tokens, wanted = self.prompt(dice), dice.randint(1, self.max_reply_tokens)
        body = {"prompt": tokens, "n_predict": wanted, "stream": True, "return_tokens": True, "ignore_eos": True}
        payload = json.dumps(body | SAMPLING).encode()
        request = urllib.request.Request(f"{self.url}/completion", payload, {"Content-Type": "application/json"})
        # Half of those who leave give up waiting, in the queue or during prefill, and the others go in mid-reply.
        is_impatient = dice.random() < LEAVING_SHARE / 2
        leaves_after = dice.randint(1, wanted) if dice.random() < LEAVING_SHARE / 2 else None
        previous, num_read, event = tokens[-1], 0, {}
        try:
            with urllib.request.urlopen(
                request, timeout=dice.uniform(0.01, 1) if is_impatient else PATIENCE_S
            ) as reply:
                for event in (json.loads(line[5:]) for line in reply if line.startswith(b"data:")):
                    for token in event.get("tokens") or []:
                        if token != self.successors[previous]:
                            return "wrong"
                        previous, num_read = token, num_read + 1
                        if num_read == leaves_after:
                            return "left"
        except urllib.error.HTTPError as error:
            if error.code not in (429, 503) or not error.headers.get("Retry-After", "").isdigit():
                return f"status {error.code}"
            time.sleep(max(0, min(int(error.headers["Retry-After"]), self.deadline - time.monotonic())))
            return "refused"
        except OSError as error:
            is_timeout = isinstance(getattr(error, "reason", error), TimeoutError)
            return "left" if is_impatient and is_timeout else repr(error)
        return "finished" if num_read == wanted and event.get("stop") else "cut short"

    def client(self, seed: int) -> Counter[str]:
        dice = random.Random(seed)
        outcomes = Counter([self.request(dice)])
        while time.monotonic() < self.deadline:
            outcomes[self.request(dice)] += 1
        return outcomes


def watch_memory(url: str, seconds: float) -> dict[str, int]:
    """The highest figures during that time."""
    samples, end = [read_metrics(url)], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.1)
        samples.append(read_metrics(url))
    return {f"{kind}_mib": max(memory_mib(s, kind) for s in samples) for kind in ("used", "reserved", "measured")}


def wait_until_idle(url: str) -> dict[str, float]:
    """The server may take a step to notice the last disconnect."""
    end = time.monotonic() + 60
    while any((metrics := read_metrics(url))[name] for name in BUSY_GAUGES) and time.monotonic() < end:
        time.sleep(0.05)
    return metrics


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("successors", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="after which no request is begun")
    parser.add_argument("--factor", type=int, default=10, help="clients for each slot")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    before = read_metrics(args.url)
    slots, context = int(before["outrider_max_sequences"]), int(before["outrider_context_tokens"])
    share = min(context // slots, context // 3)  # the longest requests are three times this, so they crowd each other
    successors = json.loads(args.successors.read_text())
    load = Load(args.url, successors, 2 * share, min(share - 1, 512), time.monotonic() + args.seconds)

    is_within_plan = True
    with ThreadPoolExecutor(args.factor * slots) as pool:
        clients = [pool.submit(load.client, hash((args.seed, i))) for i in range(args.factor * slots)]
        for quarter in range(1, 5):
            peaks = watch_memory(args.url, args.seconds / 4)
            is_within_plan &= not 0 < peaks["reserved_mib"] < peaks["used_mib"]
            print(json.dumps({"quarter": quarter, **peaks}), flush=True)
        outcomes = sum((client.result() for client in clients), Counter[str]())

    after = wait_until_idle(args.url)
    summary: dict[str, Any] = {"clients": len(clients), "outcomes": outcomes}
    summary |= {name: int(after[name] - before[name]) for name in COUNTERS}
    summary |= {name: int(after[name]) for name in BUSY_GAUGES}
    print(json.dumps(summary))
    is_empty = not any(after[name] for name in BUSY_GAUGES)
    return 0 if is_within_plan and is_empty and outcomes["finished"] > 0 and set(outcomes) <= GOOD_OUTCOMES else 1


if __name__ == "__main__":
    sys.exit(main())
