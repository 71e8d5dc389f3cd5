"""Gemma 4 and gpt-oss, served. Their tiny shapes have a window of 32 tokens, in a ring of 64.

The planted rule gives the right tokens. It outlives most faults in the caches, but the log-probabilities of the other
tokens do not, so those are compared too.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from live_server import NGL, LiveServer, make_model
from stand_in_gpu import stand_in_gpu

GEMMAS = ["gemma4-tiny", "gemma4moe-tiny", "gemma4-e-tiny"]
FLAGS = ["-c", 1024, "-np", 3, "-t", 1]
FIXED_DRAFTS = ["--spec-policy", "fixed", "--spec-draft-n-max"]
WORDS = range(400, 1024)
# A GPU rounds a prompt's sums differently when it is cut into other chunks.
TOLERANCE = 1e-5 if NGL == "0" else 0.1
SAMPLED = {"temperature": 8, "top_k": 5, "top_p": 1, "min_p": 0, "seed": 3}  # hot enough for Gemma to leave the rule


class Planted:
    """A model's files, and a server without drafts."""

    def __init__(self, path, server):
        self.path, self.server = path, server
        self.successors = json.loads(path.with_suffix(".successors.json").read_text())

    def follow(self, token, count):
        return [token := self.successors[token] for _ in range(count)]

    def check_same(self, server, prompt, **fields):
        """Returns the reply, which is the one that the plain server gives alone and from nothing."""
        reply, expected = complete(server, prompt, **fields), complete(self.server, prompt, **fields)
        assert reply["tokens"] == expected["tokens"]
        assert logprobs(reply) == pytest.approx(logprobs(expected), abs=TOLERANCE)
        return reply


def complete(server, prompt, **fields):
    defaults = {"n_predict": 8, "temperature": 0, "n_probs": 3, "cache_prompt": False, "ignore_eos": True}
    return server.post("/completion", defaults | {"prompt": prompt, "return_tokens": True} | fields)


def logprobs(reply):
    return [top["logprob"] for entry in reply["completion_probabilities"] for top in entry["top_logprobs"]]


def words(count, seed=0):
    return random.Random(seed).choices(WORDS, k=count)


@pytest.fixture(scope="module", params=[*GEMMAS, "gpt-oss-tiny"])
def planted(request, tmp_path_factory):
    path = make_model(request.param, tmp_path_factory.mktemp(request.param))
    with LiveServer("-m", path, *FLAGS) as server:
        yield Planted(path, server)


def test_a_batch_runs_past_the_window_as_each_would_alone(planted):
    prompts = [words(length, seed=length) for length in (1, 30, 150)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: complete(planted.server, prompt, n_predict=40), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["tokens"] == planted.follow(prompt[-1], 40)
        # The last token once more, now with all before it as one prompt.
        alone = complete(planted.server, prompt + reply["tokens"][:-1], n_predict=1)
        assert logprobs(alone) == pytest.approx(logprobs(reply)[-3:], abs=TOLERANCE)


def test_the_comparison_notices_one_token_of_the_context(planted):
    prompt = words(40)
    first, second = (complete(planted.server, [token, *prompt]) for token in WORDS[:2])
    assert first["tokens"] == second["tokens"]
    assert logprobs(first) != pytest.approx(logprobs(second), abs=1e-3)


def test_a_new_turn_reuses_a_prefix_longer_than_the_ring(planted):
    chat = words(90, seed=1)
    chat += complete(planted.server, chat, cache_prompt=True)["tokens"]
    reply = complete(planted.server, chat + words(5), cache_prompt=True)
    assert reply["timings"]["cache_n"] >= len(chat) - 1
    assert logprobs(reply) == pytest.approx(logprobs(complete(planted.server, chat + words(5))), abs=TOLERANCE)


def test_a_chat_follows_the_rule_from_its_template(planted):
    chat = {"messages": [{"role": "user", "content": "Hello, é"}]}
    text = planted.server.post("/apply-template", chat)["prompt"]
    prompt = planted.server.post("/tokenize", {"content": text})["tokens"]
    expected = planted.server.post("/detokenize", {"tokens": planted.follow(prompt[-1], 5)})["content"]
    reply = planted.server.post("/v1/chat/completions", chat | {"max_tokens": 5, "temperature": 0})
    assert "Hello, é" in text and len(expected.split()) == 5
    assert reply["choices"][0]["message"]["content"].split() == expected.split()


def test_the_template_writes_a_call_in_its_familys_syntax(planted):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "-3"},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    text = planted.server.post("/apply-template", {"messages": messages, "tools": tools})["prompt"]
    gemma = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>-3'
    harmony = '<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}<|call|><|start|>functions.weather'
    assert (gemma if planted.path.stem in GEMMAS else harmony) in text


@pytest.mark.skipif(NGL != "0", reason="the stand-in computes as the CPU does")
def test_a_split_changes_nothing(planted):
    """In gemma4-e-tiny, one of the three layers on the GPU reads a cache that is on the CPU."""
    with LiveServer("-m", planted.path, *FLAGS, "-ngl", 3, "--n-cpu-moe", 2, env=stand_in_gpu()) as server:
        assert "3 of " in server.log()
        prompt = words(70)
        assert planted.check_same(server, prompt)["tokens"] == planted.follow(prompt[-1], 8)


def test_rejected_ngram_drafts_lose_no_key_of_the_window(planted):
    text = planted.follow(WORDS[0], 70)
    copy = [WORDS[1] if position % 20 == 19 else token for position, token in enumerate(text)]
    with LiveServer("-m", planted.path, *FLAGS, "--spec-type", "ngram-simple", *FIXED_DRAFTS, 15) as server:
        timings = planted.check_same(server, copy + text[:5], n_predict=60)["timings"]
    assert 30 < timings["draft_n_accepted"] < timings["draft_n"] - 10


def test_the_assistant_changes_no_output(planted):
    if planted.path.stem not in GEMMAS:
        pytest.skip("only Gemma 4 has an assistant")
    assistant = planted.path.with_name(f"mtp-{planted.path.name}")
    with LiveServer("-m", planted.path, *FLAGS, "-md", assistant, *FIXED_DRAFTS, 4) as server:
        assert server.get("/props")["speculative"] == {"type": "draft-mtp", "n_max": 4}
        with ThreadPoolExecutor(2) as pool:
            greedy = pool.submit(planted.check_same, server, words(20), n_predict=100)
            sampled = pool.submit(planted.check_same, server, words(9), n_predict=50, **SAMPLED)
    timings = greedy.result()["timings"]
    assert 0.7 < timings["draft_n_accepted"] / timings["draft_n"] < 1  # 0.94 for each draft makes 0.86
    assert sampled.result()["tokens"] != planted.follow(words(9)[-1], 50)
    assert sampled.result()["timings"]["draft_n_accepted"] > 0
