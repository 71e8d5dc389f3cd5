"""/v1/responses, through the official client with its validation of replies and events turned on."""

import itertools

import openai
import pytest
from agent_kit import (
    ENDING,
    NAMES,
    SCHEMA,
    TALKING,
    THINK_BRIEFLY,
    assert_fits_schema,
    assert_same_prompt,
    named_events,
)

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": True} for name in NAMES]


def arguments(behaviour, fields):
    return {
        "model": "any",
        "input": "Rain?",
        "max_output_tokens": 400,
        "extra_body": behaviour | THINK_BRIEFLY,
    } | fields


def create(client, behaviour=ENDING, **fields):
    return client.responses.create(**arguments(behaviour, fields))


def stream(client, behaviour=ENDING, **fields):
    """The last event's response, which the deltas must add up to."""
    with client.responses.stream(**arguments(behaviour, fields)) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    assert seen[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        deltas = [event for event in seen if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} <= {item.id}
        assert "".join(event.delta for event in deltas) == text_of(item)
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def replay(item):
    return item.model_dump(exclude_unset=True, exclude={"parsed_arguments"}, warnings=False)


@pytest.mark.parametrize("send", [create, stream])
def test_a_tool_loop(agent, send):
    items = [{"role": "user", "content": "Rain?"}]
    for choice in ("required", {"type": "function", "name": "weather_at"}):
        response = send(agent, input=items, tools=TOOLS, tool_choice=choice)
        reasoning, call = response.output
        assert (response.status, reasoning.type, call.status) == ("completed", "reasoning", "completed")
        assert_fits_schema(call.arguments)
        items += [
            *map(replay, response.output),
            {"type": "function_call_output", "call_id": call.call_id, "output": "2"},
        ]
    assert call.name == "weather_at"
    last = send(agent, TALKING, input=items, tools=TOOLS, max_output_tokens=20)
    assert [(item.type, item.status) for item in last.output] == [("reasoning", "completed"), ("message", "incomplete")]
    assert (last.status, last.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (last.usage.output_tokens, last.usage.total_tokens) == (20, last.usage.input_tokens + 20)
    assert last.usage.output_tokens_details.reasoning_tokens >= 3 and last.usage.input_tokens_details.cached_tokens > 0


def test_the_order_of_events(agent_server):
    def names(**fields):
        events = named_events(agent_server, PATH, {"input": "Rain?"} | ENDING | THINK_BRIEFLY | fields)
        return " ".join(name.removeprefix("response.") for name, _ in itertools.groupby(e["type"] for e in events))

    def text_item(kind):
        return f"output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done"

    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
    start = f"created in_progress {text_item('reasoning_text')}"
    assert names(json_schema=SCHEMA) == f"{start} {text_item('output_text')} completed"
    assert names(tools=TOOLS, tool_choice="required") == f"{start} {call} completed"


def test_parallel_calls_stream_as_they_come_whole(agent):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_output_tokens": 230}
    whole, streamed = create(agent, TALKING, **fields), stream(agent, TALKING, **fields)
    assert list(map(text_of, streamed.output)) == list(map(text_of, whole.output))
    assert len({item.call_id for item in whole.output if item.type == "function_call"}) >= 2
    assert len(create(agent, TALKING, **fields, parallel_tool_calls=False).output) == 2


@pytest.mark.parametrize("send", [create, stream])
def test_a_format_binds_the_answer(agent, send):
    response = send(agent, text={"format": {"type": "json_schema", "name": "w", "schema": SCHEMA}})
    assert_fits_schema(response.output_text)


@pytest.mark.parametrize("send", [create, stream])
def test_tools_in_a_namespace_and_custom_ones(agent, send):
    tools = [{"type": "namespace", "name": "mcp__sky", "description": "Sky", "tools": TOOLS[:1]}]
    call = send(agent, tools=tools, tool_choice="required").output[-1]
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__sky", "weather")
    quoting = ENDING | {"logit_bias": ENDING["logit_bias"] | {str(ord('"')): 100}}
    custom = {"type": "custom", "name": "patch"}
    call = send(agent, quoting, tools=[*tools, custom], tool_choice=custom).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "")


def test_a_request_as_codex_sends_it(agent_server):
    def message(role, text, kind="input_text"):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    body = {
        "model": "gpt-5-codex",
        "instructions": "Code.",
        "input": [
            message("developer", "Sandbox"),
            message("user", "Fix it"),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
            message("assistant", "Looking", "output_text") | {"phase": "commentary"},
            {"type": "function_call", "call_id": "a", "namespace": "mcp__fs__", "name": "ls", "arguments": '{"d": 1}'},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "x.py"}]},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        ],
        "tools": [
            {"type": "function", "name": "shell", "description": "Runs", "strict": False, "parameters": SCHEMA},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"window": "1"},
    }
    calls = [("a", "mcp__fs__ls", '{"d": 1}'), ("b", "patch", '{"input": "+x"}')]
    chat = {
        "messages": [
            {"role": "system", "content": "Code."},
            {"role": "developer", "content": "Sandbox"},
            {"role": "user", "content": "Fix it"},
            {
                "role": "assistant",
                "reasoning_content": "Hm",
                "content": "Looking",
                "tool_calls": [{"id": id, "function": {"name": name, "arguments": text}} for id, name, text in calls],
            },
            {"role": "tool", "tool_call_id": "a", "content": "x.py"},
            {"role": "tool", "tool_call_id": "b", "content": "Done"},
        ],
        "tools": [{"type": "function", "function": {"name": "shell", "description": "Runs", "parameters": SCHEMA}}],
        "reasoning_effort": "high",
    }
    assert_same_prompt(agent_server, PATH, body, chat)


def test_counting_and_extra_params(agent, agent_server):
    response = agent_server.post("/responses", {"input": "Rain?", "extra_params": TALKING | {"n_predict": 2}})
    assert response["usage"]["output_tokens"] == 2
    assert agent.responses.input_tokens.count(input="Rain?").input_tokens == response["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"tools": [TOOLS[0], TOOLS[0]]}, "tools[1].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "w", "schema": {"not": SCHEMA}}}}, "text.format"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(agent, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(agent, **fields)
    assert refusal.value.param == param
