"""/v1/messages, through the official client with its validation of replies and events turned on."""

import itertools
import json

import anthropic
import pytest
from agent_kit import ENDING, NAMES, SCHEMA, TALKING, assert_fits_schema, assert_same_prompt, named_events
from live_server import LiveServer

PATH = "/v1/messages"
QUESTION = {"role": "user", "content": "Rain?"}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
REQUEST = {
    "model": "any",
    "messages": [QUESTION],
    "max_tokens": 400,
    "thinking": {"type": "enabled", "budget_tokens": 3},
}


def connect(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def claude(agent_server):
    return connect(agent_server)


def create(client, behaviour=ENDING, **fields):
    return client.messages.create(**REQUEST | fields, extra_body=behaviour)


def stream(client, behaviour=ENDING, **fields):
    with client.messages.stream(**REQUEST | fields, extra_body=behaviour) as events:
        return events.get_final_message()


def gist(message):
    return [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]


@pytest.mark.parametrize("send", [create, stream])
def test_a_tool_loop(claude, send):
    messages = [QUESTION]
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather_at"}):
        message = send(claude, messages=messages, tools=TOOLS, tool_choice=choice)
        thinking, use = message.content
        assert message.stop_reason == "tool_use" and len(thinking.thinking.split()) == 3 and thinking.signature
        assert_fits_schema(use.input)
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "2 mm"}
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert use.name == "weather_at"
    last = send(claude, TALKING, messages=messages, tools=TOOLS, max_tokens=20)
    assert ([block.type for block in last.content], last.stop_reason) == (["thinking", "text"], "max_tokens")
    thinking = {"type": "enabled", "budget_tokens": 3}
    counted = claude.messages.count_tokens(model="any", messages=messages, tools=TOOLS, thinking=thinking).input_tokens
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == counted
    assert last.usage.cache_read_input_tokens > 0 and last.usage.output_tokens == 20


def test_the_order_of_events(agent_server):
    events = named_events(
        agent_server, f"{PATH}?beta=true", REQUEST | ENDING | {"tools": TOOLS, "tool_choice": {"type": "any"}}
    )
    steps = [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events]
    assert [step for step, _ in itertools.groupby(steps)] == [
        ("message_start", None),
        *((name, 0) for name in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((name, 1) for name in ("content_block_start", "input_json_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0]["message"]["content"] == [] and events[0]["message"]["usage"]["input_tokens"] > 0


def test_parallel_calls_stream_as_they_come_whole(claude):
    fields = {"tools": TOOLS, "tool_choice": {"type": "any"}, "max_tokens": 230}
    whole, streamed = create(claude, TALKING, **fields), stream(claude, TALKING, **fields)
    assert gist(streamed)[:3] == gist(whole)[:3] and whole.content[1].id != whole.content[2].id
    assert whole.stop_reason == streamed.stop_reason == "max_tokens"
    fields["tool_choice"]["disable_parallel_tool_use"] = True
    assert [block.type for block in create(claude, TALKING, **fields).content] == ["thinking", "tool_use"]


def test_a_call_that_is_cut_off_has_an_empty_input(claude):
    fields = {"tools": TOOLS, "tool_choice": {"type": "any"}}
    max_tokens = create(claude, **fields).usage.output_tokens - len("e}}\n</tool_call>") - 4
    message = create(claude, **fields, max_tokens=max_tokens)
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})


@pytest.mark.parametrize("send", [create, stream])
def test_ways_to_stop(claude, send):
    fields = {"thinking": {"type": "disabled"}, "max_tokens": 8}
    (block,) = send(claude, TALKING, **fields).content
    stop = block.text[8:12]
    stopped = send(claude, TALKING, **fields, stop_sequences=["never", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == block.text.partition(stop)[0]
    ended = send(claude, **fields)
    assert (ended.stop_reason, ended.stop_sequence, ended.content) == ("end_turn", None, [])


def test_a_format_binds_the_answer(claude):
    message = create(claude, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert_fits_schema(message.content[-1].text)


def text(content, **more):
    return {"type": "text", "text": content} | more


@pytest.mark.parametrize(
    "system",
    [
        [text("x-anthropic-billing-header: cc_version=2.1.e51; cc_entrypoint=cli; cch=a5145;"), text("Code; well.")],
        "x-anthropic-billing-header: cc_version=2.1.07c; cch=99999;Code; well.",
    ],
)
def test_a_request_as_claude_code_sends_it(agent_server, system):
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("x.py")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No file", "is_error": True},
    ]
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": ""}, {"type": "redacted_thinking", "data": "x"}]
    blocks += [text("Looking"), *({"type": "tool_use", "id": id, "name": "ls", "input": {"d": 1}} for id in "ab")]
    schema = SCHEMA | {"$schema": "http://json-schema.org/draft-07/schema#"}
    body = {
        "model": "claude-opus-5",
        "system": system,
        "messages": [
            {"role": "user", "content": [text("Note"), text("Fix it", cache_control={"type": "ephemeral"})]},
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [*results, text("Go on")]},
            {"role": "system", "content": [text("Plan")]},
        ],
        "tools": [
            {"name": "ls", "description": "Lists", "input_schema": schema, "cache_control": {"type": "ephemeral"}}
        ],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    calls = [{"id": id, "function": {"name": "ls", "arguments": '{"d": 1}'}} for id in "ab"]
    chat = {
        "messages": [
            {"role": "system", "content": "Code; well."},
            {"role": "user", "content": "Note\nFix it"},
            {"role": "assistant", "reasoning_content": "Hm", "content": "Looking", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "x.py"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: No file"},
            {"role": "user", "content": "Go on"},
            {"role": "system", "content": "Plan"},
        ],
        "tools": [{"type": "function", "function": {"name": "ls", "description": "Lists", "parameters": schema}}],
        "reasoning_effort": "high",
    }
    assert_same_prompt(agent_server, PATH, body, chat)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "'messages'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "'messages[0].content[0].type' is \"image\"",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not among the tools"),
        ({"messages": [{"role": "user", "content": " a" * 5000}]}, "prompt is too long: 50"),
    ],
)
def test_errors_have_anthropics_shape(claude, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(claude, **fields)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error" and cause in error.message


def test_a_conversation_past_the_context_can_be_counted(claude):
    assert (
        claude.messages.count_tokens(model="any", messages=[QUESTION | {"content": " a" * 90_000}]).input_tokens
        > 90_000
    )


def test_a_key_comes_as_the_client_sends_it(model):
    with LiveServer("-m", model, "-c", 256, "-t", 1, "--api-key", "sesame") as live:
        assert create(connect(live, "sesame")).stop_reason == "end_turn"
        status, reply = live.request(PATH, REQUEST, {"X-Api-Key": "wrong"})
        assert status == 401
        assert anthropic.types.ErrorResponse.model_validate(json.loads(reply)).error.type == "authentication_error"
