"""outrider perplexity and quantize against llama.cpp's programs, and the quality gate's own verdicts."""

import os
import re
import shutil
import sys

import pytest
from commands import figures, run
from live_server import BINARY, ROOT, make_model
from llama_folder import TEXT, write_llama_folder

gguf = pytest.importorskip("gguf")

needs_peer = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's programs are not on the PATH")
MIXES = ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"]


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    folder = write_llama_folder(tmp_path_factory.mktemp("llama"))
    run("quantize", folder, "F16")
    return folder / "ggml-model-F16.gguf"


def peer_figures(*flags):
    """With so small a model it may exit before its logging thread has printed all."""
    reports = (figures(run(*flags, program="llama-perplexity").stdout) for _ in range(50))
    return next(report for report in reports if "Same top p" in report)


def test_the_gguf_package_reads_every_type_as_we_do(half, tmp_path):
    for mix in ("Q2_K", "Q3_K", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "BF16"):
        run("quantize", "--pure", half, tmp_path / "small.gguf", mix, 1)
        run("quantize", "--allow-requantize", tmp_path / "small.gguf", tmp_path / "wide.gguf", "F32", 1)
        small, wide = (gguf.GGUFReader(tmp_path / name).tensors[0] for name in ("small.gguf", "wide.gguf"))
        assert small.tensor_type.name == mix
        assert gguf.dequantize(small.data, small.tensor_type) == pytest.approx(wide.data, abs=1e-7)


@needs_peer
@pytest.mark.parametrize("shape", ["deep", "narrow", "qwen35moe-tiny"])
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(shape, tmp_path):
    sizes = {"deep": {"num_layers": 17}, "narrow": {"width": 96, "hidden": 64}}
    source = write_llama_folder(tmp_path, **sizes[shape]) if shape in sizes else make_model(shape, tmp_path)
    run("quantize", "--allow-requantize", source, tmp_path / "half.gguf", "F16")
    for mix in MIXES:
        ours = run("quantize", "--dry-run", tmp_path / "half.gguf", mix).stdout
        theirs = run("--dry-run", tmp_path / "half.gguf", mix, program="llama-quantize").stderr
        changed = {name: new for name, old, new in re.findall(r"'(\S+)' +(\w+) -> (\w+)", ours) if new != old}
        expected = re.findall(r"\] (\S+) +- \[.*MiB \((q\w+)\)", theirs)
        assert changed == {name: type.upper() for name, type in expected}, mix


@needs_peer
def test_both_programs_report_the_same_from_the_base_of_either(half, tmp_path):
    run("quantize", half, tmp_path / "small.gguf", "Q3_K_S")
    run("quantize", "--allow-requantize", tmp_path / "small.gguf", tmp_path / "rounded.gguf", "F32")
    common = ["-ngl", 0, "-t", 1, "-c", 64, "--kl-divergence-base", tmp_path / "base"]
    for program, *command in ([BINARY, "perplexity"], ["llama-perplexity"]):
        run(*command, "-m", half, "-p", TEXT, "--chunks", 4, *common, program=program)
        flags = ["-m", tmp_path / "rounded.gguf", "--kl-divergence", *common]
        ours, theirs = figures(run("perplexity", *flags).stdout), peer_figures(*flags)
        assert len(ours) == 34 and list(ours) == list(theirs)
        for label in ("Mean PPL(Q)", "Mean PPL(base)", "Mean KLD", "Median KLD", "99.0% KLD", "RMS Δp"):
            assert ours[label] == pytest.approx(theirs[label], rel=0.01, abs=1e-3 * ("Δp" in label)), label


@needs_peer
@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"])
def test_a_mix_diverges_no_more_than_llama_quantizes(half, tmp_path, mix):
    run("quantize", half, tmp_path / "ours.gguf", mix, 1)
    run(half, tmp_path / "theirs.gguf", mix, 1, program="llama-quantize")
    flags = ["--reference", "--kl-divergence-base", tmp_path / "base"]
    run("perplexity", "-m", half, *flags, "-f", ROOT / "LICENSE", "-c", 16)
    ours, theirs = (
        figures(run("perplexity", "-m", tmp_path / name, *flags, "--kl-divergence").stdout)["Mean KLD"][0]
        for name in ("ours.gguf", "theirs.gguf")
    )
    assert 0 < ours <= 1.05 * theirs


def gate_verdicts(half, folder, *flags):
    """For the program, and for a faulty one, which computes with other weights than the reference does."""
    run("quantize", half, folder / "other.gguf", "Q5_K_S")
    faulty = folder / "faulty"
    script = ["#!/bin/sh", f'case "$*" in *--reference*) exec {BINARY} "$@";; esac']
    faulty.write_text("\n".join([*script, f'exec {BINARY} "$@" -m {folder}/other.gguf']))
    faulty.chmod(0o755)
    gate = [ROOT / "tools" / "quality_gate.py", *flags]
    for binary, status in ((BINARY, 0), (faulty, 1)):
        result = run(*gate, program=sys.executable, env=os.environ | {"OUTRIDER_BINARY": str(binary)}, status=status)
        yield re.findall(r"^\w+", result.stdout, re.MULTILINE)


def test_the_gate_passes_a_sound_backend_and_fails_a_faulty_one(half, tmp_path):
    """The CPU stands in for the GPU."""
    flags = ["gpu", "--model", half, "--gpu-layers", 0, "--context", 32, "--chunks", 2]
    assert list(gate_verdicts(half, tmp_path, *flags)) == [["pass"] * 2, ["MISS"] * 2]


@needs_peer
def test_so_does_the_gate_for_the_cpu(half, tmp_path):
    run("quantize", half, tmp_path / "bytes.gguf", "Q8_0")
    peer = tmp_path / "peer"  # its first report is lost, as happens now and then
    peer.write_text(f'#!/bin/sh\nmkdir {tmp_path}/lost || exec llama-perplexity "$@"\n')
    peer.chmod(0o755)
    flags = ["cpu", "--model", tmp_path / "bytes.gguf", "--peer", peer, "--context", 64, "--chunks", 4]
    assert list(gate_verdicts(half, tmp_path, *flags)) == [["pass"], ["MISS"]]
