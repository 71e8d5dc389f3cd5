"""outrider perplexity, against the server's own scores and against numpy on the saved logits."""

import struct

import numpy as np
import pytest
from commands import figures, run
from live_server import NGL
from tiny_model import VOCAB_SIZE

CHUNK, NUM_CHUNKS, FIRST = 40, 3, 20
TEXT = "\n".join(" ".join(f"{a}{b}" for b in "aeiou") for a in "bcdfghjklmnpqrstvw")
FLAGS = ["-t", 1, "-c", CHUNK, "--chunks", NUM_CHUNKS]
ROW = np.dtype([("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", VOCAB_SIZE)])


def read_base(path):
    """Tokens [chunks, CHUNK], and log-probabilities [scored positions, vocabulary]."""
    data = path.read_bytes()
    assert struct.unpack_from("<8s3i", data) == (b"_logits_", CHUNK, VOCAB_SIZE, NUM_CHUNKS)
    tokens = np.frombuffer(data, "<i4", CHUNK * NUM_CHUNKS, 20)
    rows = np.frombuffer(data, ROW, offset=20 + tokens.nbytes)
    return tokens.reshape(-1, CHUNK), rows["floor"][:, None] + rows["step"][:, None] * rows["codes"].astype(float)


def estimate(values):
    return [np.mean(values), np.std(values, ddof=1) / len(values) ** 0.5]


def save(model, path, *flags):
    return figures(run("perplexity", "-m", model, *FLAGS, "-p", TEXT, "--kl-divergence-base", path, *flags).stdout)


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "reference.logits"
    save(model, path, "--reference")
    return path


def test_the_second_half_of_each_chunk_scores_as_the_server_scores_it(model, agent_server, tmp_path):
    tokens = agent_server.post("/tokenize", {"content": TEXT})["tokens"]
    losses = []
    for start in range(0, CHUNK * NUM_CHUNKS, CHUNK):
        body = {"prompt": tokens[start : start + CHUNK], "echo": True, "logprobs": 0, "max_tokens": 0}
        losses += agent_server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][FIRST + 1 :]
    mean, error = estimate(-np.array(losses))
    report = save(model, tmp_path / "saved", "-ngl", NGL, "-ub", 7)
    assert report["Final estimate"] == pytest.approx([np.exp(mean), np.exp(mean) * error], rel=1e-4)
    assert read_base(tmp_path / "saved")[0].ravel().tolist() == tokens[: CHUNK * NUM_CHUNKS]


def test_the_divergence_is_that_of_the_saved_distributions(model, base, tmp_path):
    other = tmp_path / "other.gguf"
    run("quantize", "--allow-requantize", model, other, "Q4_0", 1)
    save(other, tmp_path / "other.logits", "-ngl", 0)
    (tokens, p), (_, q) = read_base(base), read_base(tmp_path / "other.logits")
    following = np.arange(len(p)), tokens[:, FIRST + 1 :].ravel()
    divergences = (np.exp(p) * (p - q)).sum(1)
    changes = 100 * (np.exp(q[following]) - np.exp(p[following]))
    flags = ["-m", other, "-ngl", 0, "-t", 1, "--kl-divergence-base", base, "--kl-divergence"]
    report = figures(run("perplexity", *flags).stdout)
    assert divergences.mean() > 0.005
    assert report["Mean KLD"] == pytest.approx(estimate(divergences), abs=1e-4)
    assert report["90.0% KLD"] == pytest.approx([np.quantile(divergences, 0.9)], abs=2e-4)
    assert report["Mean ln(PPL(Q)/PPL(base))"] == pytest.approx(estimate(p[following] - q[following]), abs=1e-4)
    assert report["Cor(ln(PPL(Q)), ln(PPL(base)))"] == pytest.approx(
        [100 * np.corrcoef(p[following], q[following])[0, 1]], abs=0.02
    )
    assert report["Same top p"] == pytest.approx(estimate(100 * (p.argmax(1) == q.argmax(1))), abs=1e-3)
    assert report["RMS Δp"][0] == pytest.approx(np.sqrt(np.mean(changes**2)), abs=2e-3)


def test_the_reference_does_not_diverge_from_itself_in_other_steps(model, base):
    flags = ["-m", model, "--reference", "-ub", 9, "--kl-divergence-base", base, "--kl-divergence", "--chunks", 1]
    report = figures(run("perplexity", *flags).stdout)
    assert abs(report["Mean KLD"][0]) < 2e-5 and report["Same top p"][0] == 100


def test_a_text_saved_on_windows_reads_like_a_clean_one(model, base, tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    run("perplexity", "-m", model, *FLAGS, "-ngl", NGL, "-f", tmp_path / "text", "--save-all-logits", tmp_path / "new")
    assert (read_base(tmp_path / "new")[0] == read_base(base)[0]).all()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: b"GGUF" + data[4:], "does not hold base logits"),
        (lambda data: data[:8] + struct.pack("<3i", 2**31 - 1, 2**31 - 1, 2**31 - 1) + data[20:], "too short"),
        (lambda data: data[:20] + struct.pack("<i", VOCAB_SIZE) + data[24:], "outside the vocabulary"),
        (lambda data: data[:12] + struct.pack("<i", VOCAB_SIZE - 2) + data[16:], "with 1022 tokens"),
        (lambda data: data[: -ROW.itemsize] + b"\xff" * ROW.itemsize, "damaged in chunk 3"),
    ],
)
def test_a_bad_base_is_refused_by_name(model, base, tmp_path, damage, cause):
    bad = tmp_path / "bad.logits"
    bad.write_bytes(damage(base.read_bytes()))
    flags = ["-m", model, "-t", 1, "-ngl", NGL, "--kl-divergence-base", bad, "--kl-divergence"]
    last_line = run("perplexity", *flags, status=1).stderr.splitlines()[-1]
    assert str(bad) in last_line and cause in last_line


def test_saving_never_replaces_a_file_of_another_kind(model, tmp_path):
    text = tmp_path / "text"
    text.write_text(TEXT)
    result = run("perplexity", "-m", model, *FLAGS, "-ngl", NGL, "-f", text, "--kl-divergence-base", text, status=1)
    assert "another kind" in result.stderr and text.read_text() == TEXT


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ([], 2, "no text"),
        (["-f", "absent.txt"], 2, "absent.txt"),
        (["--kl-divergence"], 2, "needs --kl-divergence-base"),
        (["-p", TEXT, "--hellaswag"], 2, "--hellaswag is not supported"),
        (["-p", TEXT, "--no-mmap"], 1, "fewer than two chunks of 512"),
    ],
)
def test_refusals(model, flags, status, cause):
    assert cause in run("perplexity", "-m", model, *flags, status=status).stderr
