"""Tools, reasoning and structured output on /v1/chat/completions, through the official client."""

import json

import openai
import openai.lib.streaming.chat
import pytest
from agent_kit import ENDING, NAMES, SCHEMA, TALKING, TEMPLATE, THINK_BRIEFLY, assert_fits_schema
from live_server import SHARED, LiveServer

QUESTION = {"role": "user", "content": "Rain?"}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in NAMES]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def create(client, behaviour=ENDING, extra=THINK_BRIEFLY, **fields):
    request = {"model": "any", "messages": [QUESTION], "max_tokens": 400} | behaviour | fields
    return client.chat.completions.create(**request, extra_body=extra)


def accumulate(client, **fields):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in create(client, **fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def gist(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return choice.finish_reason, getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls


def prompt_of(server, messages, **fields):
    return server.post("/apply-template", {"messages": messages} | fields)["prompt"]


@pytest.mark.parametrize("send", [create, accumulate])
def test_a_tool_loop(agent, agent_server, send):
    messages = [QUESTION]
    for turn in range(2):
        choice = send(agent, messages=messages, tools=TOOLS, tool_choice="required").choices[0]
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and call.function.name in NAMES and not choice.message.content
        assert_fits_schema(call.function.arguments)
        messages += [choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": f"{turn} mm"}]
    last = send(agent, behaviour=TALKING, messages=messages, tools=TOOLS, max_tokens=20)
    assert last.choices[0].message.content and not last.choices[0].message.tool_calls
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    prompt = prompt_of(agent_server, messages, tools=TOOLS)
    assert prompt.count("</tool_call>") == 2 and "tool\n1 mm" in prompt
    assert f"<think>{messages[1]['reasoning_content']}</think>" in prompt


def test_parallel_calls_stream_as_they_come_whole(agent):
    fields = {"behaviour": TALKING, "tools": TOOLS, "tool_choice": "required", "max_tokens": 230}
    fields |= {"n": 2, "seed": 3, "temperature": 2, "logprobs": True}
    whole, streamed = create(agent, **fields), accumulate(agent, **fields)
    assert [gist(choice) for choice in streamed.choices] == [gist(choice) for choice in whole.choices]
    assert gist(whole.choices[0]) != gist(whole.choices[1])
    for choice in (*whole.choices, *streamed.choices):
        calls = choice.message.tool_calls
        assert choice.finish_reason == "length" and len({call.id for call in calls}) == len(calls) >= 2
        assert len(choice.logprobs.content) == 230
        assert_fits_schema(calls[0].function.arguments)
    single = create(agent, **fields, parallel_tool_calls=False).choices[0]
    assert (single.finish_reason, len(single.message.tool_calls)) == ("tool_calls", 1)


@pytest.mark.parametrize("name", NAMES)
def test_the_named_one_of_two_similar_tools_is_called(agent, name):
    named = {"type": "function", "function": {"name": name}}
    for choice in (named, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}):
        (call,) = create(agent, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
        assert call.function.name == name


def test_an_undeclared_tool_cannot_be_chosen(agent):
    with pytest.raises(openai.BadRequestError, match="weathe.*not among the tools") as refusal:
        create(agent, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weathe"}})
    assert refusal.value.param == "tool_choice"


@pytest.mark.parametrize("send", [create, accumulate])
def test_functions_as_older_clients_send_them(agent, agent_server, send):
    choice = send(agent, functions=FUNCTIONS, function_call={"name": "weather_at"}).choices[0]
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == ("function_call", "weather_at", None)
    assert_fits_schema(call.arguments)
    history = [
        {"role": "assistant", "function_call": call.to_dict()},
        {"role": "function", "name": "f", "content": "2"},
    ]
    prompt = prompt_of(agent_server, [QUESTION, *history], functions=FUNCTIONS)
    assert '<tool_call>{"name": "weather_at"' in prompt and "tool\n2" in prompt


def test_reasoning_has_a_budget_and_its_own_field(agent):
    reply = create(agent, behaviour=TALKING, max_tokens=20)
    _, reasoning, content, _ = gist(reply.choices[0])
    assert len(reasoning.split()) == 3 and content.split() and "think" not in reasoning + content
    assert 3 <= reply.usage.completion_tokens_details.reasoning_tokens <= 3 + len("</think>")
    inline = create(agent, behaviour=TALKING, max_tokens=20, extra=THINK_BRIEFLY | {"reasoning_format": "none"})
    assert gist(inline.choices[0])[1] == "" and f"{reasoning}</think>" in inline.choices[0].message.content


def test_a_stop_string_applies_to_the_answer_only(agent):
    _, reasoning, content, _ = gist(create(agent, behaviour=TALKING, max_tokens=20).choices[0])
    for send in (create, accumulate):
        stopped = send(agent, behaviour=TALKING, max_tokens=200, stop=" ")
        assert gist(stopped.choices[0]) == ("stop", reasoning, content.partition(" ")[0], [])
        assert stopped.usage.completion_tokens <= 3 + len("</think>") + 2


def test_switches_for_reasoning_reach_the_template(agent_server):
    assert prompt_of(agent_server, [QUESTION]).endswith("assistant\n<think>")
    assert prompt_of(agent_server, [QUESTION], reasoning_effort="low").endswith("assistant low\n<think>")
    for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert prompt_of(agent_server, [QUESTION], **fields).endswith("<think></think>")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA, "strict": True}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
    ],
)
def test_a_schema_binds_the_answer_and_not_the_reasoning(agent, agent_server, fields):
    finish_reason, reasoning, content, _ = gist(create(agent, extra=THINK_BRIEFLY | fields).choices[0])
    assert finish_reason == "stop" and len(reasoning.split()) == 3
    assert_fits_schema(content)
    assert_fits_schema(agent_server.post("/completion", {"prompt": "a"} | ENDING | fields)["content"])
    assert_fits_schema(agent_server.post("/v1/completions", {"prompt": "a"} | ENDING | fields)["choices"][0]["text"])


def test_json_object_is_an_object(agent):
    closing = ENDING | {"logit_bias": ENDING["logit_bias"] | {str(ord("}")): 0}}
    reply = create(agent, behaviour=closing, response_format={"type": "json_object"})
    assert json.loads(reply.choices[0].message.content) == {}


def test_a_character_of_four_tokens(agent):
    fields = {"logprobs": True, "reasoning_effort": "none", "extra": {"grammar": 'root ::= "🙂"'}}
    for choice in (create(agent, **fields).choices[0], accumulate(agent, **fields).choices[0]):
        assert choice.message.content == "🙂"
        assert [(entry.token, entry.bytes) for entry in choice.logprobs.content] == [
            ("\ufffd", [b]) for b in "🙂".encode()
        ]


def test_an_invalid_byte_is_replaced(agent):
    fields = {"logit_bias": {"255": 100}, "max_tokens": 2, "logprobs": True, "reasoning_effort": "none"}
    for choice in (create(agent, **fields).choices[0], accumulate(agent, **fields).choices[0]):
        assert choice.message.content == "\ufffd\ufffd"
        assert [entry.bytes for entry in choice.logprobs.content] == [[255], [255]]


def test_cached_tokens_are_reported_unless_the_cache_is_bypassed(agent):
    messages = [{"role": "user", "content": "A long preamble. " * 10}]
    create(agent, messages=messages)
    messages += [{"role": "assistant", "content": "Yes"}, QUESTION]
    create(agent, messages=messages)
    reply = create(agent, messages=messages)
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.timings["cache_n"] > 100
    assert reply.timings["cache_n"] + reply.timings["prompt_n"] == reply.usage.prompt_tokens
    fresh = create(agent, messages=messages, extra={"cache_prompt": False})
    assert fresh.usage.prompt_tokens_details.cached_tokens == fresh.timings["cache_n"] == 0


def test_props_tell_what_the_template_can_do(agent_server, server):
    props = agent_server.get("/props")
    assert props["chat_template"] == TEMPLATE.read_text() and all(props["chat_template_caps"].values())
    plain = server.get("/props")["chat_template_caps"]
    assert plain["supports_system_role"] and not plain["supports_preserve_reasoning"]


AWKWARD_HISTORY = [
    QUESTION,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Os'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Bad JSON"}]},
    {"role": "developer", "content": "Try again."},
    {"role": "system", "content": "Be brief."},
    QUESTION,
]
ABSENT = pytest.param(SHARED / "templates", marks=pytest.mark.skip(reason=f"{SHARED} has no templates"))
PUBLISHED = sorted((SHARED / "templates").glob("*.jinja")) or [ABSENT]


@pytest.mark.parametrize("template", [TEMPLATE, *PUBLISHED], ids=lambda path: path.stem)
def test_a_call_follows_an_awkward_history_in_every_syntax(model, template):
    tools = [{"type": "function", "function": function | {"description": "Rain"}} for function in FUNCTIONS]
    with LiveServer("-m", model, "-c", 8192, "-t", 1, "--chat-template-file", template) as live:
        prompt = prompt_of(live, AWKWARD_HISTORY, tools=tools)
        assert all(text in prompt for text in ("Bad JSON", "Try again.", "Be brief."))
        client = openai.OpenAI(base_url=f"{live.url}/v1", api_key="none", _strict_response_validation=True)
        named = {"type": "function", "function": {"name": "weather_at"}}
        choice = accumulate(client, messages=AWKWARD_HISTORY, tools=tools, tool_choice=named).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather_at")
    assert_fits_schema(call.function.arguments)
