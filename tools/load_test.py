#!/usr/bin/env python3
"""Throughput against latency, by guidellm, as a table.

    pip install guidellm==0.8.1
    tools/serve_and_run.sh -m DIR/qwen35-27b.gguf -c 65536 -np 64 -- tools/load_test.py URL

Each number of streams runs for some seconds. The server spells out the prompts from random tokens, so no two share a
prefix, and guidellm needs no tokenizer.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

FIRST_PLAIN_TOKEN = 300  # vocabularies keep their special tokens at the ends


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def plain_tokens(url: str) -> range:
    vocab_size = call(f"{url}/v1/models")["data"][0]["meta"]["n_vocab"]
    return range(FIRST_PLAIN_TOKEN, vocab_size * 9 // 10)


def write_requests(path: Path, arguments: argparse.Namespace) -> None:
    choices = plain_tokens(arguments.url)
    with path.open("w") as file:
        for seed in range(arguments.requests):
            tokens = random.Random(seed).choices(choices, k=arguments.prompt_tokens)
            prompt = call(f"{arguments.url}/detokenize", {"tokens": tokens})["content"]
            print(json.dumps({"prompt": prompt, "output_tokens_count": arguments.output_tokens}), file=file)


def run_guidellm(folder: Path, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    write_requests(folder / "requests.jsonl", arguments)
    # Every number of streams starts at the top of the file, and must not find its prompts cached.
    backend = {
        "target": arguments.url,
        "request_format": "/v1/completions",
        "extras": {"body": {"cache_prompt": False}},
    }
    options = {
        "backend": {"kind": "openai_http", **backend},
        "profile": {"kind": "concurrent"},
        "constraint": {"kind": "max_duration", "seconds": arguments.seconds},
        "data": {"kind": "json_file", "path": str(folder / "requests.jsonl")},
        "output": {"kind": "json", "path": str(folder / "results.json")},
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", json.dumps(value))]
    flags += ["--override", "profile.streams", ",".join(map(str, arguments.streams))]
    subprocess.run([sys.executable, "-m", "guidellm", "run", "--disable-console", *flags], check=True)
    benchmarks: list[dict[str, Any]] = json.loads((folder / "results.json").read_text())["benchmarks"]
    return benchmarks


def table_row(num_streams: int, metrics: dict[str, Any]) -> str:
    def percentiles(name: str, digits: int) -> str:
        values = metrics[name]["successful"]["percentiles"]
        return f"{values['p50']:,.{digits}f} / {values['p95']:,.{digits}f}"

    totals = metrics["request_totals"]
    cells = [
        num_streams,
        f"{metrics['prompt_token_count']['successful']['mean']:,.0f}",
        f"{metrics['output_tokens_per_second']['total']['mean']:,.0f}",
        percentiles("time_to_first_token_ms", 0),
        percentiles("inter_token_latency_ms", 1),
        f"{totals['successful']} / {totals['errored']}",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--requests", type=int, default=2000, help="the most that one number of streams can send")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = run_guidellm(Path(folder), arguments)
    print("| Streams | Prompt | Tokens a second | First token, ms | Between tokens, ms | Finished / failed |")
    print("|--:" * 6 + "|")
    for num_streams, benchmark in zip(arguments.streams, benchmarks, strict=True):
        print(table_row(num_streams, benchmark["metrics"]))
    return int(any(benchmark["metrics"]["request_totals"]["errored"] for benchmark in benchmarks))


if __name__ == "__main__":
    sys.exit(main())
