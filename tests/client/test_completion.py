"""/completion, with llama-server's fields."""

import math

import pytest
from tiny_model import CONTEXT_TOKENS, END_OF_TURN, FIRST_WORD, PROMPT, START_OF_TURN, VOCAB_SIZE, body, complete

SAMPLED = {"temperature": 3, "top_k": 0, "top_p": 1, "min_p": 0}


def text_of(server, tokens):
    return server.post("/detokenize", {"tokens": tokens})["content"]


@pytest.mark.parametrize("path", ["/completion", "/completions", "/completion?x=1"])
def test_reply_describes_the_generation(server, path):
    reply = server.post(path, body(cache_prompt=False))
    assert len(reply["tokens"]) == 12 and min(reply["tokens"]) >= FIRST_WORD
    assert reply["content"] == text_of(server, reply["tokens"])
    assert reply["prompt"] == text_of(server, PROMPT)
    expected = {"index": 0, "stop": True, "stop_type": "limit", "stopping_word": "", "truncated": False}
    expected |= {"tokens_predicted": 12, "tokens_evaluated": 5, "model": "tiny", "has_new_line": False}
    assert expected.items() <= reply.items()
    timings = reply["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, 5, 12)
    assert timings["predicted_per_second"] == pytest.approx(12_000 / timings["predicted_ms"])
    assert reply["generation_settings"]["seed"] == 4294967295


def test_tokens_are_returned_only_on_request(server):
    assert complete(server, return_tokens=None)["tokens"] == []


@pytest.mark.parametrize("name", ["n_predict", "max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("count", [0, 1, 3.0])
def test_length(server, name, count):
    assert len(complete(server, **{"n_predict": None} | {name: count})["tokens"]) == count


def test_stream_equals_the_whole_reply(server):
    whole = complete(server, n_probs=3, seed=5, **SAMPLED)
    *parts, last = server.stream("/completion", body(n_probs=3, seed=5, **SAMPLED))
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert "".join(part["content"] for part in parts) == whole["content"]
    assert [entry for part in parts for entry in part["completion_probabilities"]] == whole["completion_probabilities"]
    assert [(part["stop"], part["tokens_predicted"]) for part in parts] == [(False, n) for n in range(1, 13)]
    assert (last["stop"], last["content"], last["tokens"], last["timings"]["predicted_n"]) == (True, "", [], 12)


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [
        (" a b", [260, 261]),
        ([" a", 500, " b"], [260, 500, 261]),
        ([" a b"], [260, 261]),
        ("<|im_start|> a", [START_OF_TURN, 260]),
    ],
)
def test_forms_of_a_prompt(server, prompt, tokens):
    reply = complete(server, prompt=prompt)
    assert (reply["tokens_evaluated"], reply["tokens"]) == (len(tokens), complete(server, prompt=tokens)["tokens"])


def test_several_prompts_and_choices(server):
    prompts = [" a b", PROMPT]
    replies = complete(server, prompt=prompts, n_cmpl=2, seed=7, **SAMPLED)
    assert [reply["index"] for reply in replies] == [0, 1, 2, 3]
    alone = [complete(server, prompt=prompt, seed=seed, **SAMPLED) for prompt in prompts for seed in (7, 8)]
    assert [reply["tokens"] for reply in replies] == [reply["tokens"] for reply in alone]


def test_log_probabilities_are_the_models_own(server):
    entries = complete(server, n_probs=128, logit_bias=[], ignore_eos=True)["completion_probabilities"]
    assert len(entries) == 12
    for entry in entries:
        logprobs = [top["logprob"] for top in entry["top_logprobs"]]
        assert len(logprobs) == 128 and logprobs == sorted(logprobs, reverse=True)
        assert 0.125 < sum(map(math.exp, logprobs)) <= 1.001
        assert all(bytes(top["bytes"]).decode(errors="replace") == top["token"] for top in entry["top_logprobs"])
    biased = complete(server, n_probs=128, logit_bias=[[700, 100]], temperature=2)["completion_probabilities"]
    assert biased[0]["id"] == 700 and biased[0]["top_logprobs"] == entries[0]["top_logprobs"]


def test_a_seed_repeats_and_no_seed_does_not(server):
    def sample(seed):
        return tuple(complete(server, seed=seed, **SAMPLED)["tokens"])

    assert sample(1) == sample(1) != sample(2)
    assert sample(2**64 - 2) == sample(-2)
    assert len({sample(seed) for seed in (-1, -1, None, None, 4294967295, 4294967295)}) == 6


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": -1}])
def test_each_filter_can_narrow_to_the_best_token(server, fields):
    greedy = complete(server)["tokens"]
    assert complete(server, seed=3, **SAMPLED | fields)["tokens"] == greedy
    assert complete(server, seed=3, **SAMPLED)["tokens"] != greedy


def test_a_sampler_left_out_of_the_list_is_off(server):
    listed = complete(server, seed=3, samplers=["dry", "temperature"], **SAMPLED | {"top_k": 1})
    assert listed["tokens"] == complete(server, seed=3, **SAMPLED)["tokens"]


@pytest.mark.parametrize("fields", [{"repeat_penalty": 1000}, {"presence_penalty": 1000}, {"frequency_penalty": 1000}])
def test_penalties_end_repetition(server, fields):
    three_words = [[token, False] for token in range(VOCAB_SIZE) if token not in (600, 601, 602)]
    favoured = three_words + [[600, 90], [601, 60], [602, 30]]
    assert complete(server, n_predict=3, logit_bias=favoured)["tokens"] == [600, 600, 600]
    assert complete(server, n_predict=3, logit_bias=favoured, **fields)["tokens"] == [600, 601, 602]
    assert complete(server, n_predict=3, logit_bias=favoured, repeat_last_n=0, **fields)["tokens"] == [600, 600, 600]


@pytest.mark.parametrize("bias", [[[261, 100]], [[" b", 100]], {"261": 100}, {" b": 100}, [[261, 1e300]]])
def test_forms_of_logit_bias(server, bias):
    assert complete(server, n_predict=3, logit_bias=bias)["content"] == " b b b"


def test_false_bans_a_token_in_a_map(server):
    first = complete(server, logit_bias=[])["tokens"][0]
    assert first not in complete(server, logit_bias={str(first): False})["tokens"]


def test_end_of_turn_stops_unless_ignored(server):
    reply = complete(server, logit_bias=[[END_OF_TURN, 100]])
    assert (reply["stop_type"], reply["content"], reply["tokens"]) == ("eos", "", [END_OF_TURN])
    reply = complete(server, logit_bias=[[END_OF_TURN, 100]], ignore_eos=True)
    assert reply["stop_type"] == "limit" and END_OF_TURN not in reply["tokens"]


def test_a_stop_string_across_tokens_is_withheld(server):
    text = complete(server)["content"]
    stop = text[text.index(" ", 8) - 1 :][:4]
    reply = complete(server, stop=["never", "", stop])
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == (text[: text.index(stop)], "word", stop)
    assert "".join(event["content"] for event in server.stream("/completion", body(stop=stop))) == reply["content"]


def test_the_start_of_a_stop_string_is_released_at_the_end(server):
    text = complete(server)["content"]
    events = server.stream("/completion", body(stop=[text[-5:] + "!"]))
    assert "".join(event["content"] for event in events) == text


def test_a_character_is_never_split(server):
    fields = body(
        n_predict=60, seed=1, logit_bias=[[byte, 100] for byte in "é€".encode()], **SAMPLED | {"temperature": 9}
    )
    fields["top_k"] = 5
    whole = server.post("/completion", fields)
    assert whole["content"] == bytes(whole["tokens"]).decode(errors="replace") and "é" in whole["content"]
    assert "".join(event["content"] for event in server.stream("/completion", fields)) == whole["content"]


def test_generation_ends_with_the_context(server):
    reply = complete(server, prompt=[300] * (CONTEXT_TOKENS - 3), n_predict=-1)
    assert (reply["truncated"], reply["stop_type"], reply["tokens_predicted"]) == (True, "limit", 3)


def test_response_fields(server):
    reply = complete(server, response_fields=["stop", "generation_settings/n_predict", "absent", "stop/deeper"])
    assert reply == {"stop": True, "generation_settings/n_predict": 12}


def test_a_front_ends_neutral_fields_change_nothing(server):
    neutral = {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1, "dry_multiplier": 0, "dry_base": 1.75, "grammar": ""}
    neutral |= {"xtc_probability": 0, "top_n_sigma": -1, "lora": [], "json_schema": None, "id_slot": -1, "unknown": {}}
    neutral["samplers"] = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    assert complete(server, **neutral)["tokens"] == complete(server)["tokens"]
