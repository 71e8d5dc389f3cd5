#!/usr/bin/env python3
"""Compare prefill and decode on the CPU with llama.cpp's, on the same threads, and print a Markdown table.

    compare_cpu.py build/outrider llama.cpp/build/bin/llama-bench MODEL.gguf... --threads 2

The programs take turns, and a cell is the best of its rounds, since other work on the machine only ever slows a run.
The exit status is 1 if a ratio is below --min-ratio. Needs only the standard library.

Build llama.cpp on this machine: some packages of it, such as conda-forge's b9222, have no AVX2 code.
Decode favours it a little, since llama-bench starts from an empty context and does not sample.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Rates:
    """In tokens a second."""

    prefill: float
    decode: float


def run_json_lines(*command: object) -> list[dict[str, Any]]:
    try:
        done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed with status {done.returncode}:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def time_outrider(args: argparse.Namespace, model: Path) -> Rates:
    placement = ["-m", model, "-ngl", 0, "-t", args.threads]
    tests = ["--prompts", args.prompt, "--clients", 0, "--n-predict", args.n_predict, "--spec-type", "none"]
    lines = run_json_lines(args.outrider, "bench", "--json", *placement, *tests)
    return Rates(**{line["test"]: line["tokens_per_second"] for line in lines if "test" in line})


def time_llama(args: argparse.Namespace, model: Path) -> Rates:
    placement = ["-m", model, "-dev", "none", "-t", args.threads]
    tests = ["-p", args.prompt, "-n", args.n_predict, "-r", 1]
    prefill, decode = run_json_lines(args.llama_bench, "-o", "jsonl", *placement, *tests)
    return Rates(prefill["avg_ts"], decode["avg_ts"])


def best(rounds: tuple[Rates, ...]) -> Rates:
    return Rates(max(rates.prefill for rates in rounds), max(rates.decode for rates in rounds))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outrider")
    parser.add_argument("llama_bench")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=positive, required=True)
    parser.add_argument("--prompt", type=positive, default=512, help="tokens to prefill (default 512)")
    parser.add_argument("--n-predict", type=positive, default=32, help="tokens to decode (default 32)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each program (default 3)")
    parser.add_argument("--min-ratio", type=float, default=0.9, help="the target (default 0.9)")
    args = parser.parse_args()

    print(f"| Model | Prefill {args.prompt} | llama.cpp | Ratio | Decode | llama.cpp | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for model in args.models:
        rounds = [(time_outrider(args, model), time_llama(args, model)) for _ in range(args.rounds)]
        ours, theirs = map(best, zip(*rounds, strict=True))
        pairs = [(ours.prefill, theirs.prefill), (ours.decode, theirs.decode)]
        ratios += [rate / peer for rate, peer in pairs]
        cells = [f"{rate:.1f} | {peer:.1f} | {rate / peer:.2f}" for rate, peer in pairs]
        print(f"| `{model.stem}` | {' | '.join(cells)} |", flush=True)
    if min(ratios) < args.min_ratio:
        sys.exit(f"the lowest ratio, {min(ratios):.2f}, is below {args.min_ratio}")


if __name__ == "__main__":
    main()
