"""outrider quantize, from a small Llama folder. tests/full/test_llama_cpp_tools.py compares it with llama-quantize."""

import re
import resource
import signal

import numpy as np
import pytest
from commands import figures, run
from llama_folder import TEXT, write_llama_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama_folder(tmp_path_factory.mktemp("llama"))


def types(source, *arguments):
    report = run("quantize", "--dry-run", source, *arguments).stdout
    return dict(re.findall(r"'(\S+)\.weight' +\w+ -> (\w+)", report))


def test_fewer_bits_cost_more_and_f16_costs_nothing(folder, tmp_path):
    flags = ["--reference", "--kl-divergence-base", tmp_path / "base"]
    run("perplexity", "-m", folder, *flags, "-p", TEXT, "-c", 16, "--chunks", 2)
    divergences = []
    for mix in ("F16", "Q8_0", "Q5_K_S", "Q2_K"):
        run("quantize", folder, tmp_path / "out.gguf", mix, 1)
        report = run("perplexity", "-m", tmp_path / "out.gguf", *flags, "--kl-divergence").stdout
        divergences.append(figures(report)["Mean KLD"][0])
    assert abs(divergences[0]) < 3e-5 and divergences[1] < 2e-3 and divergences == sorted(divergences)


def test_the_file_is_the_same_from_a_folder_or_its_gguf_and_with_any_threads(folder, tmp_path):
    run("quantize", folder, tmp_path / "half.gguf", "f16")
    run("quantize", tmp_path / "half.gguf", "q4_k", 3)
    run("quantize", folder, tmp_path / "direct.gguf", 15, 1)
    assert (tmp_path / "ggml-model-Q4_K_M.gguf").read_bytes() == (tmp_path / "direct.gguf").read_bytes()


def test_q4_k_m_gives_more_bits_to_the_head_and_to_some_layers(folder):
    chosen = types(folder, "Q4_K_M")
    favoured = {f"blk.{layer}.{name}" for layer in (2, 3) for name in ("attn_v", "ffn_down")} | {"output"}
    assert {name for name, type in chosen.items() if type == "Q6_K"} == favoured
    assert {type for name, type in chosen.items() if name not in favoured} == {"Q4_K", "F32"}
    assert all(type == "F32" for name, type in chosen.items() if "norm" in name)


def test_rows_that_are_not_whole_blocks_fall_back(tmp_path):
    chosen = types(write_llama_folder(tmp_path, width=96, hidden=40), "Q4_K_M")
    assert [chosen[name] for name in ("blk.0.attn_q", "output", "blk.0.ffn_down")] == ["Q5_0", "Q8_0", "F16"]


def test_flags_choose_single_types(folder):
    flags = ["--tensor-type", r"\.[12]\.attn_(q|k)=q3_k", "--token-embedding-type", "Q8_0", "--leave-output-tensor"]
    chosen = types(folder, "Q5_K_M", "--pure", *flags)
    assert sorted(name for name, type in chosen.items() if type == "Q3_K") == [
        f"blk.{layer}.attn_{part}" for layer in (1, 2) for part in "kq"
    ]
    assert [chosen[name] for name in ("token_embd", "output", "blk.3.attn_v")] == ["Q8_0", "F16", "Q5_K"]


def test_a_failure_leaves_the_old_file_and_nothing_else(folder, tmp_path):
    (tmp_path / "source").mkdir()
    broken = write_llama_folder(tmp_path / "source", changes={"model.layers.2.mlp.up_proj.weight": np.nan})
    output = tmp_path / "out.gguf"
    output.write_bytes(b"GGUF of an earlier run")
    assert (
        "'blk.2.ffn_up.weight' has a value that is not finite"
        in run("quantize", broken, output, "Q8_0", status=1).stderr
    )

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    assert (
        f"cannot write {output}" in run("quantize", folder, output, "Q8_0", status=1, preexec_fn=limit_file_size).stderr
    )
    assert output.read_bytes() == b"GGUF of an earlier run"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "source"]


def test_the_source_is_never_replaced(folder, tmp_path):
    half = tmp_path / "half.gguf"
    run("quantize", folder, half, "F16")
    assert "it is the source" in run("quantize", half, tmp_path / "." / "half.gguf", "Q8_0", status=1).stderr
    assert "another kind" in run("quantize", folder, folder / "model.safetensors", "Q8_0", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["out.gguf", "Q3_K_M"], 1, "give --allow-requantize"),
        (["out.gguf", "IQ2_XS"], 2, "Q4_K_M, Q5_0"),
        (["out.gguf"], 2, "TYPE takes one of"),
        ([], 2, "SOURCE [OUTPUT] TYPE"),
        (["out.gguf", "Q8_0", "many"], 2, "THREADS"),
        (["--imatrix", "weights.dat", "out.gguf", "Q8_0"], 2, "--imatrix is not supported"),
        (["--tensor-type", "(=q8_0", "out.gguf", "Q8_0"], 1, "not a regular expression"),
        (["--allow-requantize", "absent/out.gguf", "Q8_0"], 1, "absent/out.gguf: No such file"),
    ],
)
def test_refusals(model, tmp_path, arguments, status, cause):
    assert cause in run("quantize", model, *arguments, status=status, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []
