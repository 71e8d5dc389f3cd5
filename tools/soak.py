#!/usr/bin/env python3
"""Start a server, and try it with many clients. Exits with 1 if it falls short. Needs only the standard library.

    soak.py soak build/outrider DIR/qwen35-tiny.gguf --seconds 1800
    soak.py streams build/outrider DIR/qwen35-tiny.gguf

soak     256 clients, among them slow readers, half-sent requests and disconnects. Every reply is compared with the
         one that the idle server gave, and memory and descriptors must stay flat.
streams  times /health and /metrics while 1,000 streams are open, and again while large texts keep every worker busy.

Other flags go to the server.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from soak_clients import Client, Link, Refused, make_cases, request_bytes

LATENCY_LIMIT_MS = 50
MEMORY_GROWTH_LIMIT = 0.05
NUM_WORKERS = 4


@contextmanager
def running_server(binary: str, flags: list[str]) -> Iterator[tuple[int, int]]:
    """Gives its process id and its port."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([binary, "serve", "--port", "0", "--metrics", *flags], stderr=log)
        try:
            while not (ready := re.search(r"ready: .*:(\d+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    break
                time.sleep(0.1)
            if ready:
                yield process.pid, int(ready[1])
        finally:
            process.terminate()
            if process.wait() != 0:
                sys.exit(f"the server ended with status {process.returncode}:\n{Path(log.name).read_text()[-4000:]}")


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def count_descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


async def soak(pid: int, port: int, options: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    num_idle_descriptors = count_descriptors(pid)
    cases = await make_cases(port, random.Random(options.seed))
    tally: Counter[str] = Counter()
    end = time.monotonic() + options.seconds
    clients = [Client(port, cases, random.Random(f"{options.seed} {i}"), tally) for i in range(options.clients)]
    running = asyncio.gather(*(client.run_until(end) for client in clients))
    memory, descriptors = [], []
    while time.monotonic() < end:
        memory.append(resident_mib(pid))
        descriptors.append(count_descriptors(pid))
        await asyncio.sleep(options.seconds / 120)
    await running
    for _ in range(300):
        if count_descriptors(pid) > num_idle_descriptors:
            await asyncio.sleep(0.1)

    def by_quarter(samples: list[float] | list[int]) -> list[float]:
        size = len(samples) / 4
        return [round(statistics.median(samples[int(i * size) : int((i + 1) * size)]), 1) for i in range(4)]

    mib, num_leaked = by_quarter(memory), count_descriptors(pid) - num_idle_descriptors
    report = {"requests": dict(sorted(tally.items())), "wrong": tally["wrong"], "resident_mib_by_quarter": mib}
    report |= {"descriptors_by_quarter": by_quarter(descriptors), "descriptors_leaked": num_leaked}
    is_flat = mib[3] <= mib[1] * (1 + MEMORY_GROWTH_LIMIT) and num_leaked <= 0  # caches fill in the first quarter
    return report, is_flat and tally["wrong"] == 0 and tally["whole"] > tally["refused"]


def time_probes(port: int, seconds: float) -> dict[str, dict[str, float]]:
    """Each on a new connection. For a process of its own, since reading the streams keeps this one busy."""

    async def probe(path: str) -> float:
        start = time.perf_counter()
        async with Link(port) as link:
            await link.fetch(path)
        return (time.perf_counter() - start) * 1e3

    async def probe_in_turn() -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for path, samples in times.items():
                samples.append(await probe(path))
            await asyncio.sleep(0.02)

    def summary(ms: list[float]) -> dict[str, float]:
        return {"count": len(ms), "median_ms": ms[len(ms) // 2], "p99_ms": ms[len(ms) * 99 // 100], "max_ms": ms[-1]}

    times: dict[str, list[float]] = {"/health": [], "/metrics": []}
    asyncio.run(probe_in_turn())
    return {path: summary(sorted(round(ms, 1) for ms in samples)) for path, samples in times.items()}


async def streams(_pid: int, port: int, options: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    tally: Counter[str] = Counter()

    async def hold_stream() -> None:
        """Opens another whenever one ends."""
        while True:
            async with Link(port) as link:
                link.send(request_bytes("/completion", {"prompt": "a", "stream": True, "ignore_eos": True}))
                await link.read_head()
                tally["open_streams"] += 1
                async for _ in link.read_events():
                    tally["events"] += 1
                tally["open_streams"] -= 1

    async def keep_worker_busy(request: bytes) -> None:
        while True:
            async with Link(port) as link:
                link.send(request)
                await link.read_head()
                await link.read_body()
                tally["large_texts"] += 1

    async def measure() -> dict[str, Any]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            times = await asyncio.get_running_loop().run_in_executor(pool, time_probes, port, options.seconds)
        return {"probes": times, **tally}

    tasks = [asyncio.create_task(hold_stream()) for _ in range(options.streams)]
    while tally["open_streams"] < options.streams and not any(task.done() for task in tasks):
        await asyncio.sleep(0.1)
    report = {"streams": await measure()}
    large = request_bytes("/tokenize", {"content": "many words, " * 300_000})
    tasks += [asyncio.create_task(keep_worker_busy(large)) for _ in range(2 * NUM_WORKERS)]
    report["streams_and_busy_workers"] = await measure()
    for task in tasks:
        if not task.cancel():
            task.result()  # raises what ended it
    slowest = max(times["max_ms"] for part in report.values() for times in part["probes"].values())
    return report, slowest <= LATENCY_LIMIT_MS


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("mode", choices=["soak", "streams"])
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=20, help="of the soak, or of each timing")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options, server_flags = parser.parse_known_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    flags = ["-m", options.model, "-c", "16384", "-np", "16", "--threads-http", str(NUM_WORKERS)]
    flags += ["--max-queue", "4096", "--idle-timeout", "10", "--drain-timeout", "0", *server_flags]
    with running_server(options.binary, flags) as (pid, port):
        try:
            report, has_passed = asyncio.run((soak if options.mode == "soak" else streams)(pid, port, options))
        except Refused as error:
            report, has_passed = {"refused": str(error)}, False
    print(json.dumps(report | {"passed": has_passed}, indent=1))
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
