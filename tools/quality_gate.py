#!/usr/bin/env python3
"""The gate for a change to a kernel: its results against the FP32 reference on the same weights.

    quality_gate.py gpu [--model FILE]...    without --model, it trains small ones, which needs PyTorch and transformers
    quality_gate.py cpu --model FILE... --peer path/to/llama-perplexity

It prints a line for each comparison, and its status is 1 if any misses. docs/quality.md has the limits.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("OUTRIDER_BINARY", ROOT / "build" / "outrider"))
MAX_DIVERGENCE, MIN_SAME_TOP_PERCENT, MAX_PERPLEXITY_PERCENT = 0.001, 99.0, 0.5
# Steps of up to 16 rows take the kernels that decode and verify drafts.
GPU_PATHS = {"prefill": [], "decode": ["-ub", "4"]}
MAX_ATTEMPTS = 5
MIN_PEER_POSITIONS = 100  # only the second half of a chunk is scored
FAMILIES = ["llama", "qwen35", "qwen35moe"]


@dataclass(frozen=True)
class Figures:
    divergence: float
    divergence_error: float
    same_top_percent: float
    perplexity_percent: float  # above the reference's

    def __str__(self) -> str:
        return (
            f"KLD {self.divergence:.6f} ± {self.divergence_error:.6f}, same top {self.same_top_percent:.2f}%, "
            f"perplexity {self.perplexity_percent:+.3f}%"
        )

    def meets_limits(self) -> bool:
        return (
            self.divergence <= MAX_DIVERGENCE
            and self.same_top_percent >= MIN_SAME_TOP_PERCENT
            and abs(self.perplexity_percent) <= MAX_PERPLEXITY_PERCENT
        )

    def matches(self, peer: "Figures") -> bool:
        """Two programs that round equally well still differ by chance, which two standard errors allow for."""
        return self.divergence <= peer.divergence + 2 * math.hypot(self.divergence_error, peer.divergence_error)


def run(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} ended with status {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def read_estimate(report: str, label: str) -> tuple[float, float]:
    match = re.search(re.escape(label) + r"\s*[:=]\s*(\S+) (?:±|\+/-)\s*(\S+)", report)
    if not match:
        sys.exit(f"there is no {label} in this report:\n{report[-2000:]}")
    return float(match[1]), float(match[2])


class Reference:
    """The reference's logits for one model, and comparisons with them."""

    def __init__(self, model: Path, text: Path, options: argparse.Namespace, folder: Path) -> None:
        self._flags: list[object] = ["-m", model, "-c", options.context]
        self._flags += ["--kl-divergence-base", Path(tempfile.mkdtemp(dir=folder)) / "base.logits"]
        report = run(BINARY, "perplexity", *self._flags, "--reference", "-f", text, "--chunks", options.chunks)
        # Not the saved logits' own, which are cut off 16 below the best.
        self.perplexity = read_estimate(report, "Final estimate: PPL")[0]

    def compare(self, program: Sequence[object], *flags: object) -> Figures:
        # llama-perplexity now and then exits before its logging thread has printed the last lines.
        for _ in range(MAX_ATTEMPTS):
            report = run(*program, *self._flags, "--kl-divergence", *flags)
            if "Same top p:" in report:
                break
        divergence, error = read_estimate(report, "Mean    KLD")
        ratio = read_estimate(report, "Mean PPL(Q)")[0] / self.perplexity
        return Figures(divergence, error, read_estimate(report, "Same top p")[0], 100 * (ratio - 1))


def check_gpu(model: Path, text: Path, options: argparse.Namespace, folder: Path) -> bool:
    reference = Reference(model, text, options, folder)
    verdicts = []
    for path, flags in GPU_PATHS.items():
        figures = reference.compare([BINARY, "perplexity"], "-ngl", options.gpu_layers, *flags)
        verdicts.append(figures.meets_limits())
        verdict = "pass" if verdicts[-1] else "MISS"
        print(f"{verdict} {model.name} {path}: {figures} of {reference.perplexity:.2f}", flush=True)
    return all(verdicts)


def check_cpu(model: Path, text: Path, options: argparse.Namespace, folder: Path) -> bool:
    reference = Reference(model, text, options, folder)
    # A llama.cpp that is built with BLAS hands it steps of 32 rows or more, as FP32. These take its own kernels.
    programs: list[list[object]] = [[BINARY, "perplexity"], [options.peer]]
    ours, theirs = (reference.compare(program, "-ngl", 0, "-ub", 16) for program in programs)
    verdict = "pass" if ours.matches(theirs) else "MISS"
    print(f"{verdict} {model.name}: {ours} of {reference.perplexity:.2f}\n     llama.cpp: {theirs}", flush=True)
    return ours.matches(theirs)


def read_sources(*patterns: str) -> str:
    return "\n".join(path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern)))


def trained_models(options: argparse.Namespace, folder: Path) -> Iterator[Path]:
    import small_models  # PyTorch takes long to import, and only this needs it

    corpus = small_models.Corpus(read_sources("docs/*.md", "kernels/**/*.cpp", "server/**/*.cpp", "engine/**/*.cpp"))
    for family in options.family or FAMILIES:
        small_models.train(family, corpus, options.steps, folder / family)
        model = folder / f"{family}-Q4_K_M.gguf"
        run(BINARY, "quantize", folder / family, model, "Q4_K_M")
        yield model


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--model", type=Path, action="append", help="a trained model; may be repeated")
    parser.add_argument("--peer", type=Path, help="llama-perplexity, for the CPU's gate")
    parser.add_argument("--text", type=Path, help="what to score (default: sources that no model here is trained on)")
    parser.add_argument("--context", type=int, default=512, help="tokens in a chunk (default 512)")
    parser.add_argument("--chunks", type=int, default=16, help="default 16")
    parser.add_argument("--family", choices=FAMILIES, action="append", help="train only this one; may be repeated")
    parser.add_argument("--steps", type=int, default=100, help="of training (default 100)")
    parser.add_argument("--gpu-layers", default="all", help="-ngl, to hold a split model to the GPU's limits")
    options = parser.parse_args()
    if options.device == "cpu" and not (options.model and options.peer):
        parser.error("cpu needs --model and --peer")
    if (
        options.device == "cpu"
        and options.chunks > 0
        and options.chunks * (options.context // 2 - 1) < MIN_PEER_POSITIONS
    ):
        parser.error(f"llama-perplexity reports on {MIN_PEER_POSITIONS} positions or more; raise --chunks or --context")
    return options


def main() -> int:
    options = parse_options()
    check = check_gpu if options.device == "gpu" else check_cpu
    # One model is checked while the next is trained.
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as checker:
        folder = Path(name)
        text = options.text or folder / "text.txt"
        if not options.text:
            text.write_text(read_sources("README.md", "speculative/*.cpp", "config/*.cpp"))
        models = options.model or trained_models(options, folder)
        checks = [checker.submit(check, model, text, options, folder) for model in models]
        return 0 if all([finished.result() for finished in checks]) else 1


if __name__ == "__main__":
    sys.exit(main())
