"""Drafting changes no token and no log-probability. Needs only pytest and numpy.

The models are random and have no planted rule. Their head favours a few words, and the drafters share it, so chance
alone gets some drafts accepted.
"""

import dataclasses
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import make_model as mm
import numpy as np
import pytest
from live_server import BINARY, NGL, LiveServer
from synthetic.container import float_tensor
from synthetic.weights import SMALL_POOL_BLOCKS

# The least that has every kind of layer, with heads that share keys. Under a sanitizer, size is what takes the time.
DENSE = mm.Shape(4, 256, 256, 2, 1, 1, 2, vocab=1024, planted=False)
EXPERTS = dataclasses.replace(DENSE, experts=4, experts_used=2)
NUM_FAVOURED_WORDS = 5
PROMPT = [300 + 37 * i % 700 for i in range(90)]
COMMON_FLAGS = ["-c", 4096, "-np", 3, "-t", 1, "--metrics"]
GREEDY = {"temperature": 0, "n_predict": 2000, "n_probs": 2}
LATE_GREEDY = GREEDY | {"prompt": PROMPT * 20, "n_predict": 290}  # ends at the same length, in far fewer rounds
SAMPLED = {"temperature": 0.9, "seed": 7, "n_predict": 200, "n_probs": 2}
PENALTIES = {"repeat_penalty": 1.1, "frequency_penalty": 0.05, "presence_penalty": 0.1}


def write_models(shape, folder):
    """plain.gguf, the same with an MTP head inside, and the three kinds of separate drafter."""
    w = mm.Weights(0, SMALL_POOL_BLOCKS)
    gains = np.full((shape.vocab, 1), 0.4)
    gains[mm.FIRST_WORD : mm.FIRST_WORD + NUM_FAVOURED_WORDS] = 5
    embedding, noise = w.rng.normal(0, 1, (2, shape.vocab, shape.width))
    head = (noise - embedding / 3) * gains / shape.width**0.5  # or greedy text would be mostly one word
    vocabulary = [float_tensor("token_embd.weight", embedding), float_tensor("output.weight", head)]
    vocabulary.append(w.norm("output_norm.weight", shape.width))
    trunk = [tensor for layer in range(shape.layers) for tensor in mm.block(w, shape, layer)]

    def write(name, arch, keys, tensors):
        mask = {"tokenizer.ggml.mask_token_id": 256 + mm.SPECIALS.index("<|mask|>")}
        mm.write_gguf(folder / f"{name}.gguf", mm.model_metadata(arch, name, shape.vocab, keys) | mask, tensors)

    write("plain", shape.arch, mm.target_keys(shape), vocabulary + trunk)
    keys, mtp = (
        mm.target_keys(shape) | {"block_count": shape.layers + 1, "nextn_predict_layers": 1},
        mm.mtp_tensors(w, shape),
    )
    write("embedded", shape.arch, keys, vocabulary + trunk + mtp)
    write("mtp", shape.arch, keys, vocabulary + mtp)

    keys, tensors = mm.dspark_model(w, shape, mm.Chain(shape.vocab, w.rng), 0.5, layers=3, heads=4)
    keys["target_layers"] = [0, 1, shape.layers - 1]
    unplanted = [
        w.norm("output_norm.weight", shape.width),
        w.matrix("markov_w2.weight", (mm.BLOCK, shape.vocab), gain=0.5),
    ]
    tensors = [t for t in tensors if t.name not in {u.name for u in unplanted}] + unplanted
    write("dspark", "dflash", keys, tensors)
    write("dflash", "dflash", keys, [t for t in tensors if not t.name.startswith(("markov", "conf_proj"))])
    return folder


class Family:
    """A target's files, and what it answers without drafting."""

    def __init__(self, folder, plain_server):
        self.folder, self._server, self._replies = folder, plain_server, {}

    def serve(self, drafter, *flags):
        return LiveServer(*self.flags(drafter), *COMMON_FLAGS, *flags)

    def flags(self, drafter):
        if drafter == "embedded":
            return ["-m", self.folder / "embedded.gguf"]
        chosen = ["--spec-type", "ngram-simple"] if drafter == "ngram" else ["-md", self.folder / f"{drafter}.gguf"]
        return ["-m", self.folder / "plain.gguf", *chosen]

    def plain(self, **fields):
        key = json.dumps(fields)
        if key not in self._replies:
            self._replies[key] = complete(self._server, **fields)
        return self._replies[key]

    def check_same(self, server, **fields):
        """Returns the timings."""
        reply, expected = complete(server, **fields), self.plain(**fields)
        for part in ("tokens", "content", "stop_type", "completion_probabilities"):
            is_same = reply.get(part) == expected.get(part)  # too long for pytest to show the difference
            assert is_same, f"{part} differ with {fields}"
        return reply["timings"]


def complete(server, **fields):
    return server.post("/completion", {"prompt": PROMPT, "ignore_eos": True, "return_tokens": True} | fields)


def make_family(shape, tmp_path_factory):
    folder = write_models(shape, tmp_path_factory.mktemp(shape.arch))
    with LiveServer("-m", folder / "plain.gguf", *COMMON_FLAGS) as server:
        yield Family(folder, server)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    yield from make_family(DENSE, tmp_path_factory)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    yield from make_family(EXPERTS, tmp_path_factory)


@pytest.fixture(scope="module")
def fixed_mtp(dense):
    with dense.serve("mtp", "--spec-policy", "fixed") as server:
        yield server


@pytest.mark.parametrize(
    "family, drafter, depth, greedy",
    [
        ("dense", "mtp", 3, GREEDY),
        ("dense", "dspark", 3, GREEDY),
        ("dense", "ngram", 15, LATE_GREEDY),
        ("experts", "embedded", 2, LATE_GREEDY),
    ],
    ids=["mtp", "dspark", "ngram", "experts"],
)
def test_output_is_the_same_with_drafting_on_and_off(request, family, drafter, depth, greedy):
    family = request.getfixturevalue(family)
    assert len(set(family.plain(**greedy)["tokens"])) > 2
    with family.serve(drafter, "--spec-policy", "fixed", "--spec-draft-n-max", depth) as server:
        timings = family.check_same(server, **greedy)
        assert 20 < timings["draft_n_accepted"] < timings["draft_n"] - 20
        timings = [family.check_same(server, **SAMPLED, **PENALTIES, repeat_last_n=n) for n in (2, 20)]
        assert sum(t["draft_n_accepted"] for t in timings) > 0


@pytest.mark.parametrize(
    "drafter, flags",
    [
        ("embedded", []),
        ("dspark", []),
        ("ngram", []),
        ("dflash", ["--spec-policy", "fixed"]),
        ("mtp", ["--spec-policy", "fixed", "--spec-draft-n-max", 15, "--spec-draft-sampling", "greedy"]),
        ("dspark", ["--spec-policy", "fixed", "--spec-draft-n-max", 7, "--spec-draft-n-min", 2, "--draft-p-min", 0.49]),
    ],
)
def test_no_setting_changes_the_output(dense, drafter, flags):
    with dense.serve(drafter, *flags) as server:
        assert dense.check_same(server, **SAMPLED)["draft_n"] > 0


def test_a_threshold_above_every_confidence_leaves_nothing_to_verify(dense):
    with dense.serve("dspark", "--spec-policy", "fixed", "--spec-draft-p-min", 0.9) as server:
        assert "draft_n" not in dense.check_same(server, temperature=0, n_predict=20)


def test_stop_strings_and_limits_cut_a_round_short(dense, fixed_mtp):
    words = dense.plain(**SAMPLED)["content"].split(" ")
    for start in range(1, 13):
        stop = " ".join(["", *words[start : start + 4]])
        assert dense.plain(**SAMPLED, stop=[stop])["stop_type"] == "word"
        dense.check_same(fixed_mtp, **SAMPLED, stop=[stop])
        dense.check_same(fixed_mtp, **SAMPLED | {"n_predict": start})


def test_clients_draft_together(dense, fixed_mtp):
    """Three rounds of four rows fit a step whose rows do not depend on each other."""
    requests = [SAMPLED | {"prompt": [300 + i], "seed": i, "n_predict": 60} for i in range(6)]
    for fields in requests:
        dense.plain(**fields)
    with ThreadPoolExecutor(len(requests)) as pool:
        timings = list(pool.map(lambda fields: dense.check_same(fixed_mtp, **fields), requests))
    assert all(t["draft_n"] > 0 for t in timings)


def test_metrics_agree_with_timings(fixed_mtp):
    before = fixed_mtp.metrics()
    timings = fixed_mtp.stream("/completion", {"prompt": PROMPT, "ignore_eos": True} | SAMPLED)[-1]["timings"]
    added = {name: value - before.get(name, 0) for name, value in fixed_mtp.metrics().items()}
    prefix = "llamacpp:spec_decode_num_"
    by_position = [added[f'{prefix}accepted_tokens_per_pos_total{{position="{i}"}}'] for i in range(3)]
    assert added[f"{prefix}draft_tokens_total"] == added["outrider_draft_length_sum"] == timings["draft_n"]
    assert added[f"{prefix}accepted_tokens_total"] == sum(by_position) == timings["draft_n_accepted"]
    assert by_position[0] > by_position[2]
    assert 1 + added["outrider_draft_length_count"] + timings["draft_n_accepted"] == timings["predicted_n"]
    num_undrafted = added['outrider_draft_length_bucket{le="0"}']
    assert added[f"{prefix}drafts_total"] == added['outrider_draft_length_bucket{le="+Inf"}'] - num_undrafted
    assert fixed_mtp.get("/props")["speculative"] == {"type": "draft-mtp", "n_max": 3}


def test_spec_type_none_leaves_an_embedded_head_out(dense):
    with dense.serve("embedded", "--spec-type", "none") as server:
        assert server.get("/props")["speculative"] == {"type": "none", "n_max": 0}
        assert "draft_n" not in dense.check_same(server, **SAMPLED)


def run(*arguments):
    return subprocess.run(
        [str(a) for a in (BINARY, *arguments, "-ngl", NGL)], capture_output=True, text=True, timeout=300
    )


def test_a_draft_that_cannot_be_used_is_refused_with_the_cause(dense, experts, tmp_path):
    other = write_models(dataclasses.replace(DENSE, vocab=768), tmp_path)
    for flags, cause in [
        (["-md", other / "mtp.gguf"], "vocabulary"),
        (["-md", other / "dspark.gguf"], "vocabulary"),
        (["-md", experts.folder / "mtp.gguf"], "qwen35moe"),
        (["-md", dense.folder / "plain.gguf"], "MTP head"),
        (["-md", tmp_path / "absent.gguf"], "absent.gguf"),
        (["-md", dense.folder / "mtp.gguf", "--spec-type", "draft-dspark"], "it is draft-mtp"),
        (["-md", dense.folder / "dspark.gguf", "--spec-draft-n-min", 8], "no draft is longer than 7"),
        (["-md", dense.folder / "mtp.gguf", "-hfd", "a/b"], "name one drafter"),
        (["--spec-type", "draft-mtp"], "needs a draft file"),
    ]:
        result = run("serve", "--port", 0, "-c", 256, "-m", dense.folder / "plain.gguf", *flags)
        assert result.returncode == 1 and cause in result.stderr, result.stderr


def test_bench_compares_drafting_on_and_off(dense):
    sizes = ["--prompts", 20, "--clients", 2, "--client-prompt", 8, "--n-predict", 40, "-ub", 32, "-t", 1]
    result = run("bench", *dense.flags("mtp"), "--spec-policy", "fixed", *sizes, "--profile", "--json")
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    plain, drafted = (line for line in lines if line.get("test") == "decode")
    assert "acceptance" not in plain and 0 < drafted["acceptance"] < 1 and 2.5 < drafted["mean_length"] <= 3
    assert drafted["speed_up"] == pytest.approx(drafted["tokens_per_second"] / plain["tokens_per_second"])
    for step in ("verify", "round"):
        assert [line["rows"] for line in lines if line.get("profile") == step] == [4, 8]


def test_bench_profiles_every_step_again_under_each_variant(dense):
    sizes = ["--prompts", 20, "--clients", 0, "--n-predict", 8, "-ub", 32, "-t", 1]
    result = run("bench", "-m", dense.folder / "plain.gguf", *sizes, "--variants", "chains=0 guesses=0", "--json")
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    steps = ["decode", "prefill"]
    names = [name for line in lines if (name := line.get("profile", line.get("variant")))]
    assert names == [*steps, "chains=0", *steps, "guesses=0", *steps]
    assert "no room" not in result.stderr  # it asks for no snapshots
