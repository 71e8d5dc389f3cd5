"""Published templates through Chat: what they write is parsed back, and no history is refused."""

import json
import os.path
import re

import pytest
from live_server import SHARED
from published_templates import for_each_template
from text_driver import ask

ARGUMENTS = {"days": [1, {"a": None}], "exact": True, "note": ' "Zürich"\n\t<b>\\ ', "size": -1.5, "zip": "123"}
TYPES = {"days": "array", "exact": "boolean", "note": "string", "size": "number", "zip": "string"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Gets", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_all"}},
]
USER = {"role": "user", "content": "Question"}


def calling(*calls, **more):
    entries = [{"id": f"id{i}", "function": {"name": name, "arguments": text}} for i, (name, text) in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": entries, **more}


def answer(number, text):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": text}


# The syntax, whether one message can hold several calls, and whether reasoning is written.
FAMILIES = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", True, False),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", True, False),
    "Qwen-Qwen3-0.6B": ("hermes", True, True),
    "Qwen3.5-4B": ("qwen3.5", True, True),
    "google-gemma-4-31B-it": ("gemma4", True, True),
    "meetkai-functionary-medium-v3.1": ("functionary-v3.1", True, False),
    "meetkai-functionary-medium-v3.2": ("functionary-v3.2", True, False),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", False, False),
    "openai-gpt-oss-120b": ("harmony", False, True),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_rendered_call_is_parsed_back(name):
    path = SHARED / "templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"{path} is missing")
    syntax, is_parallel, reasons = FAMILIES[name]
    calls = [("get", ARGUMENTS), ("get_all", {})][: 2 if is_parallel else 1]
    message = calling(*((tool, json.dumps(arguments)) for tool, arguments in calls), reasoning_content="Let me see.")
    request = {"chat": path.read_text(), "messages": [USER], "tools": TOOLS, "extra": {"enable_thinking": True}}
    before, after = ask([request, request | {"messages": [USER, message], "add_generation_prompt": False}])
    assert before["syntax"] == syntax
    assert os.path.commonprefix([before["text"], after["text"]]) == before["text"]

    reply = re.sub(r"<\|(im_end|eot_id|eom_id)\|>\n?$", "", after["text"].removeprefix(before["text"]))
    split = ask([request | {"reply": reply}])[0]["split"]
    thought, *parts = split.split("call[")
    assert thought == ("think[Let me see.]" if reasons else "")
    pairs = [part.removesuffix("]").split("]arguments[") for part in parts]
    assert [(tool, json.loads(arguments)) for tool, arguments in pairs] == calls


@for_each_template
def test_awkward_histories_go_on(source):
    def say(role, number):
        return {"role": role, "content": f"Text{number}"}

    two_calls = calling(("get", json.dumps(ARGUMENTS)), ("get_all", ""), reasoning_content="Hm.", content="Wait.")
    histories = [
        [say("system", 1), say("developer", 2), USER, say("assistant", 3), say("system", 4), say("user", 5)],
        [say("assistant", 1), say("user", 2), say("user", 3)],
        [USER, calling(("get", '{"note": "cut')), answer(0, "Text1")],
        [USER, two_calls, answer(1, "Text1"), answer(0, "Text2"), say("developer", 3)],
        [USER, answer(0, "Text1"), say("user", 2)],
        [USER, say("assistant", 1)],
    ]
    requests = [
        {"chat": source, "messages": messages, "tools": tools} for messages in histories for tools in (TOOLS, [])
    ]
    for request, reply in zip(requests, ask(requests), strict=True):
        texts = re.findall(r"Text\d|Question", json.dumps(request["messages"]))
        assert [text for text in texts if text not in reply.get("text", "")] == [], (request["messages"], reply)
