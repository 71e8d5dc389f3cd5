"""Gemma 4 and gpt-oss speak their own formats, from the tokenizer to the parsed reply. Biases steer the tiny models."""

from dataclasses import dataclass

import pytest
from agent_kit import SCHEMA, assert_fits_schema
from live_server import SHARED, LiveServer, make_model

QUESTION = {"role": "user", "content": "Rain?"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "By city", "parameters": SCHEMA}}]


@dataclass
class Family:
    shape: str
    published_template: str
    end_words: tuple[str, ...]  # the last ends a call
    thought_words: tuple[str, str]  # that open and close a thought
    num_bos: int


FAMILIES = [
    Family(
        "gemma4-tiny",
        "google-gemma-4-31B-it",
        ("<eos>", "<turn|>", "<|tool_response>"),
        ("<|channel>", "<channel|>"),
        1,
    ),
    Family(
        "gpt-oss-tiny",
        "openai-gpt-oss-120b",
        ("<|endoftext|>", "<|return|>", "<|call|>"),
        ("<|channel|>", "<|end|>"),
        0,
    ),
]


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.shape)
def served(request, tmp_path_factory):
    """With the published template where that is at hand, and else with the file's."""
    template = SHARED / "templates" / f"{request.param.published_template}.jinja"
    flags = ["--chat-template-file", template] if template.exists() else []
    with LiveServer(
        "-m", make_model(request.param.shape, tmp_path_factory.mktemp("model")), "-c", 4096, *flags
    ) as server:
        yield request.param, server


def token_of(server, word):
    (token,) = server.post("/tokenize", {"content": word, "parse_special": True})["tokens"]
    return token


def chat(server, messages, favoured_words, **fields):
    bias = {str(token_of(server, word)): 100 + 100 * rank for rank, word in enumerate(favoured_words)}
    body = {"messages": messages, "temperature": 0, "max_tokens": 200, "logit_bias": bias} | fields
    return server.post("/v1/chat/completions", body)


def test_only_the_familys_end_tokens_end_a_reply(served):
    family, server = served
    for word in (*family.end_words, *family.thought_words):
        body = {"prompt": " a", "n_predict": 3, "temperature": 0, "logit_bias": [[token_of(server, word), 200]]}
        assert server.post("/completion", body)["stop_type"] == ("eos" if word in family.end_words else "limit"), word


def test_a_chat_has_the_tokens_of_its_template_and_no_second_bos(served):
    family, server = served
    text = server.post("/apply-template", {"messages": [QUESTION]})["prompt"]
    pieces = server.post("/tokenize", {"content": text, "parse_special": True})["tokens"]
    num_tokens = len(pieces) + family.num_bos - text.count("<bos>")
    assert text.count("<bos>") <= family.num_bos
    assert chat(server, [QUESTION], [], max_tokens=1)["usage"]["prompt_tokens"] == num_tokens


def test_a_tool_loop_reasons_calls_and_reuses_its_prompt(served):
    family, server = served
    fields = {"tools": TOOLS, "reasoning_budget_tokens": 3, "chat_template_kwargs": {"enable_thinking": True}}
    first = chat(
        server,
        [QUESTION],
        [family.thought_words[0], family.end_words[-1]],
        tool_choice="required",
        parallel_tool_calls=False,
        **fields,
    )
    message = first["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert first["choices"][0]["finish_reason"] == "tool_calls" and not message["content"]
    assert message["reasoning_content"] and call["function"]["name"] == "weather"
    assert_fits_schema(call["function"]["arguments"])

    messages = [QUESTION, message, {"role": "tool", "tool_call_id": call["id"], "content": "7 mm"}]
    assert "7 mm" in server.post("/apply-template", {"messages": messages} | fields)["prompt"]
    second = chat(server, messages, [], max_tokens=4, **fields)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] - 16
