"""A bad request gets a 4xx that names its fault, and the server goes on."""

import json
import random

import pytest
from tiny_model import CONTEXT_TOKENS, START_OF_TURN, VOCAB_SIZE

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "a"}
GOOD = {"prompt": " a", "messages": [USER], "max_tokens": 1}
GENERATING = ["/completion", "/v1/completions", CHAT]


def refusal(server, path, body, status=400):
    got, reply = server.request(path, body)
    assert got == status, reply[:500]
    error = json.loads(reply)["error"]
    assert error["code"] == status and error["type"].endswith("_error") and 0 < len(error["message"]) < 1000
    assert server.get("/health") == {"status": "ok"}
    return error


BAD_BODIES = {
    "empty": (b"", "not valid JSON"),
    "cut off": (b'{"prompt": "a', "not valid JSON"),
    "trailing text": (b"{} x", "not valid JSON"),
    "trailing NUL": (b"{}\0x", "not valid JSON"),
    "huge number": (b'{"n": 1e' + b"9" * 5000 + b"}", "overflow"),
    "invalid UTF-8": (b'{"prompt": "\xff\xfe"}', "UTF-8"),
    "overlong UTF-8": (b'{"prompt": "\xc0\xaf"}', "UTF-8"),
    "lone surrogate": (b'{"prompt": "\\ud800"}', "surrogate"),
    "array": (b"[]", "object"),
    "null": (b"null", "object"),
    "deep arrays": (b"[" * 500_000 + b"]" * 500_000, "nested"),
    "deep objects": (b'{"a":' * 200 + b"1" + b"}" * 200, "nested"),
}


@pytest.mark.parametrize("path", [*GENERATING, "/tokenize", "/detokenize"])
@pytest.mark.parametrize("name", BAD_BODIES)
def test_bad_json(server, path, name):
    body, cause = BAD_BODIES[name]
    assert cause in refusal(server, path, body)["message"]


def test_too_many_values(server):
    assert "values" in refusal(server, "/completion", b'{"prompt": [' + b"1," * 4_000_000 + b"1]}")["message"]


def test_json_as_editors_save_it(server):
    text = b'\xef\xbb\xbf{\r\n"content": "x",\r\n"content": " a"\r\n}\r\n'
    assert server.post("/tokenize", text) == {"tokens": [260]}


def test_an_object_with_very_many_keys(server):
    assert server.post("/tokenize", {f"key{i}": i for i in range(300_000)} | {"content": " a"}) == {"tokens": [260]}


BAD_OPTIONS = {
    "max_tokens": ["5", 1.5, -2, [], True, 2**64 - 1],
    "n": [0, -1, 129, 10**9, 10**30, "2"],
    "stream": ["yes", 1],
    "temperature": ["hot", {}, True, 1e300],
    "top_k": [-2, 0.5, 2**40],
    "top_p": [-0.1, 1.1],
    "min_p": [2],
    "repeat_penalty": [0, -1],
    "repeat_last_n": [-2],
    "presence_penalty": ["1"],
    "seed": ["1", 0.5, 1e30],
    "stop": [1, [1], [None], {}, ["x"] * 257, "x" * 1025],
    "n_probs": [-1, 129],
    "ignore_eos": [0],
    "cache_prompt": ["no"],
    "model": [1],
    "samplers": ["top_k", ["temperature", "top_k"]],
    "logit_bias": [
        *("a", [1], [[1]], [[1, True]], [[1, None]], [[None, 1]], [[-1, 1]], [[VOCAB_SIZE, 1]], [[1, 1]] * 2000),
        *({"1": "2"}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"9" * 30: 1}),
    ],
}


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("field", BAD_OPTIONS)
def test_bad_options(server, path, field):
    for value in BAD_OPTIONS[field]:
        assert refusal(server, path, GOOD | {field: value})["param"].startswith(field), value


@pytest.mark.parametrize("path", GENERATING)
def test_missing_features_are_refused_by_name(server, path):
    features = {} if path == "/v1/completions" else {"echo": True}
    features |= {"n_indent": 4, "t_max_predict_ms": 100} if path == CHAT else {"reasoning_budget_tokens": 5}
    features |= {"mirostat": 2, "typical_p": 0.9, "dry_multiplier": 0.8, "xtc_probability": 0.5, "top_n_sigma": 1}
    features |= {"dynatemp_range": 1, "image_data": [{"id": 0}], "suffix": "a", "post_sampling_probs": True}
    for field, value in features.items():
        error = refusal(server, path, GOOD | {field: value})
        assert error["param"] == field and "not support" in error["message"]


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"grammar": "root ::= missing"}, "grammar", "missing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema", "uniqueItems"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "#/absent"}}}, "response_format", "absent"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format", "no schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema", "together with 'grammar'"),
        ({"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy", "not support"),
    ],
)
def test_a_shape_that_cannot_be_enforced(server, path, fields, param, cause):
    error = refusal(server, path, GOOD | fields)
    assert error["param"] == param and cause in error["message"]


@pytest.mark.parametrize("response_format", [{}, {"type": "text"}])
def test_a_response_format_that_asks_for_nothing(server, response_format):
    assert server.post(CHAT, GOOD | {"response_format": response_format})["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_bad_prompts(server, path):
    for prompt in [None, "", [], [[]], 5, {}, [-1], [VOCAB_SIZE], [2**32], [1.5], [1, None], [1, [2]], [[[1]]], [True]]:
        assert "prompt" in refusal(server, path, GOOD | {"prompt": prompt})["message"]
    assert refusal(server, path, GOOD | {"prompt": ["a"] * 257})["param"] == "prompt"
    assert refusal(server, path, GOOD | {"prompt": ["a"] * 3, "n": 100})["param"] == "n"


def test_small_requests_for_huge_replies(server):
    biases = [[token, 1] for token in range(VOCAB_SIZE)]
    assert (
        refusal(server, "/completion", {"prompt": ["a", "b"], "n": 128, "logit_bias": biases})["param"] == "logit_bias"
    )
    tokens = [START_OF_TURN] * (2**25 // len("<|im_start|>") + 1)
    assert "32 MiB" in refusal(server, "/detokenize", {"tokens": tokens})["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context(server, stream):
    error = refusal(server, "/completion", {"prompt": [300] * CONTEXT_TOKENS, "stream": stream})
    assert error["type"] == "exceed_context_size_error"
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (CONTEXT_TOKENS, CONTEXT_TOKENS)


@pytest.mark.parametrize("path", GENERATING)
def test_a_huge_text(server, path):
    text = "a" * 5_000_000
    error = refusal(server, path, {"prompt": text, "messages": [USER | {"content": text}]})
    assert error["type"] == "exceed_context_size_error"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [USER, None]}, "messages[1].role"),
        ({"messages": [USER | {"role": "<|im_end|>"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [USER | {"content": 5}]}, "messages[0].content"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"messages": [USER | {"content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function.name"),
        ({"tools": {}}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": "f", "parameters": []}}]}, "tools[0].function.parameters"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"temperature": -1}, "temperature"),
        ({"logprobs": 1}, "logprobs"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"stream_options": True}, "stream_options"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_bad_chats(server, fields, param):
    assert refusal(server, CHAT, GOOD | fields)["param"] == param


def test_bad_tokenizer_requests(server):
    assert refusal(server, "/tokenize", {"content": 5})["param"] == "content"
    for tokens in ("a", [VOCAB_SIZE], [-1], ["a"]):
        assert refusal(server, "/detokenize", {"tokens": tokens})["param"].startswith("tokens")


def test_wrong_route_or_method(server):
    assert refusal(server, "/nowhere", None, 404)["type"] == "not_found_error"
    assert "POST" in refusal(server, "/completion", None, 405)["message"]
    assert "GET" in refusal(server, "/health", {}, 405)["message"]


def test_no_value_in_any_field_is_a_server_error(server):
    fields = [*BAD_OPTIONS.keys() - {"max_tokens"}, "prompt", "messages", "tools", "tool_choice", "response_format"]
    fields += ["logprobs", "top_logprobs", "stream_options", "response_fields", "chat_template_kwargs", "lora"]
    fields += ["input", "system", "thinking", "text", "json_schema", "grammar", "functions", "extra_params"]
    fields.sort()
    keys = ["role", "content", "type", "text", "function", "name", "tool_calls", "messages", "format", "1", ""]
    rng = random.Random(0)

    def value(depth):
        kind = rng.randrange(4) if depth else 0
        if kind == 2:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == 3:
            return {rng.choice(keys): value(depth - 1) for _ in range(rng.randrange(4))}
        return rng.choice([None, True, False, 0, 1, 2, -1, 0.5, 1e-40, 2**31, 2**63, "", "user", "text", "\0"])

    for _ in range(1000):
        body = GOOD | {"input": "a", rng.choice(fields): value(3)}
        assert server.request(rng.choice([*GENERATING, "/v1/responses", "/v1/messages"]), body)[0] in (200, 400), body
