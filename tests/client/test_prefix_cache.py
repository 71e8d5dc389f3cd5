"""Prefix reuse on a recurrent model changes how much is computed, and not what comes out."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import make_model as mm
import pytest
from live_server import NGL, ROOT, LiveServer
from test_drafting import write_models
from tiny_model import END_OF_TURN, FIRST_WORD, START_OF_TURN, VOCAB_SIZE, complete

# A GPU rounds a prompt's sums differently when it is cut into other chunks.
TOLERANCE = 1e-6 if NGL == "0" else 0.05


@pytest.fixture(scope="module")
def unplanted(tmp_path_factory):
    """Models whose every output depends on the whole prompt."""
    return write_models(mm.SHAPES["qwen35-tiny"], tmp_path_factory.mktemp("unplanted"))


@pytest.fixture(scope="module", params=["none", "mtp", "dspark"])
def recurrent(request, unplanted):
    drafting = [] if request.param == "none" else ["-md", unplanted / f"{request.param}.gguf", "--spec-policy", "fixed"]
    with LiveServer("-m", unplanted / "plain.gguf", "-c", 2048, "-np", 3, "-t", 1, "--metrics", *drafting) as live:
        yield live


def words(dice, count):
    return dice.choices(range(FIRST_WORD, VOCAB_SIZE), k=count)


def logprobs(reply):
    return [top["logprob"] for entry in reply["completion_probabilities"] for top in entry["top_logprobs"]]


def check_as_if_uncached(server, prompt):
    """Returns the reply that could use the cache."""
    cached, fresh = (complete(server, prompt=prompt, n_probs=3, cache_prompt=flag) for flag in (True, False))
    assert fresh["timings"]["cache_n"] == 0
    assert cached["timings"]["cache_n"] + cached["timings"]["prompt_n"] == len(prompt)
    assert cached["tokens"] == fresh["tokens"]
    assert logprobs(cached) == pytest.approx(logprobs(fresh), abs=TOLERANCE)
    if NGL == "0":  # the drafter's state came through too
        assert cached["timings"].get("draft_n_accepted") == fresh["timings"].get("draft_n_accepted")
    return cached


@pytest.mark.parametrize("length", [1, 19, 64, 65, 301])
def test_the_third_of_three_prompts_reuses_their_prefix(recurrent, length):
    dice = random.Random(length)
    prefix = words(dice, length)
    first, second, third = (prefix + [FIRST_WORD + i] + words(dice, 20) for i in range(3))
    for prompt in (first, second):
        complete(recurrent, prompt=prompt, n_predict=2)
    assert 0.95 * length <= check_as_if_uncached(recurrent, third)["timings"]["cache_n"] <= length


@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_new_turn_goes_on_from_the_last(recurrent, keeps_reply):
    dice = random.Random(keeps_reply)
    opening, thinking = [END_OF_TURN, 10, START_OF_TURN, 300, 10], [301, 10]
    chat = words(dice, 150) + opening
    reply = complete(recurrent, prompt=chat + thinking)
    for _ in range(2):
        # The end of a reply is saved without the drafts that its last round accepted.
        least = len(chat + thinking + reply["tokens"]) - 4 if keeps_reply else len(chat) - len(opening)
        chat += (thinking + reply["tokens"] if keeps_reply else [302]) + words(dice, 25) + opening
        reply = check_as_if_uncached(recurrent, chat + thinking)
        assert reply["timings"]["cache_n"] >= least


def test_requests_with_one_prompt_compute_it_once(recurrent):
    prompt = words(random.Random(2), 200)
    before = recurrent.metrics()
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: complete(recurrent, prompt=prompt), range(3)))
    added = {name: value - before.get(name, 0) for name, value in recurrent.metrics().items()}
    assert replies[0]["tokens"] == replies[1]["tokens"] == replies[2]["tokens"]
    assert added["llamacpp:prompt_tokens_total"] == sum(reply["timings"]["prompt_n"] for reply in replies) < 220
    assert added["llamacpp:prompt_tokens_cached_total"] == sum(reply["timings"]["cache_n"] for reply in replies)


def run_tool(name, *arguments):
    command = [str(part) for part in (sys.executable, ROOT / "tools" / name, *arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_chat_computes_only_its_new_turn(server):
    sizes = ["--chat-tokens", 400, "--question-tokens", 20, "--reply-tokens", 10, "--turns", 2, "--seed", 1]
    rows = run_tool("turn_latency.py", server.url, *sizes)
    assert len(rows) == 2
    assert all(row["chat_tokens"] > 400 and row["most_computed_tokens"] < 100 for row in rows)


def test_ten_times_the_load_leaves_nothing_behind(tmp_path):
    w, shape = mm.Weights(0), mm.Shape(4, 1024, 256, 2, 1, 1, 2, vocab=VOCAB_SIZE)
    chain = mm.Chain(shape.vocab, w.rng)
    tensors = mm.vocabulary_tensors(w, shape, chain, 0) + [
        t for i in range(shape.layers) for t in mm.block(w, shape, i)
    ]
    model, successors = tmp_path / "planted.gguf", tmp_path / "successors.json"
    mm.write_gguf(model, mm.model_metadata(shape.arch, "planted", shape.vocab, mm.target_keys(shape)), tensors)
    successors.write_text(json.dumps(chain.successor.tolist()))
    with LiveServer("-m", model, "-c", 192, "-np", 2, "-t", 1, "--metrics") as live:
        *_, summary = run_tool("overload.py", live.url, successors, "--seconds", 1)
    assert summary["clients"] == 20 and summary["outcomes"]["left"] > 0
    assert summary["outrider_cache_evictions_total"] > 0
