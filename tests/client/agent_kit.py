"""What the tests of tools and reasoning share. The tiny model is random: constraints and biases make it behave."""

import json
from pathlib import Path

from tiny_model import END_OF_TEXT, END_OF_TURN, FIRST_WORD

TEMPLATE = Path(__file__).with_name("agent.jinja")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}, "hourly": {"type": "boolean"}},
    "required": ["city", "hourly"],
    "additionalProperties": False,
}
NAMES = ["weather", "weather_at"]

_WORDS = dict.fromkeys(map(str, range(FIRST_WORD)), -100)
# Words where the model is free. It ends as soon as it may, or never.
ENDING = {"temperature": 0, "logit_bias": _WORDS | {str(END_OF_TURN): 100}}
TALKING = {"temperature": 0, "logit_bias": _WORDS | {str(END_OF_TEXT): -1000, str(END_OF_TURN): -1000}}
THINK_BRIEFLY = {"reasoning_budget_tokens": 3}


def assert_fits_schema(value):
    value = json.loads(value) if isinstance(value, str) else value
    assert (
        value.keys() == {"city", "hourly"} and value["city"] in ("Oslo", "Köln") and isinstance(value["hourly"], bool)
    )


def named_events(server, path, body):
    """Checks that each event's name is its type."""
    status, reply = server.request(path, body | {"stream": True})
    assert status == 200, reply
    events = []
    for block in reply.decode().removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def assert_same_prompt(server, path, body, chat_body):
    """The request makes the prompt that a chat does: it has as many tokens, and draws the same words."""
    fields = TALKING | {"max_tokens": 8, "temperature": 1, "seed": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    chat = server.post("/v1/chat/completions", chat_body | fields)
    reply = server.post(path, body | fields)
    counting = {"/v1/messages": "/v1/messages/count_tokens", "/v1/responses": "/v1/responses/input_tokens"}[path]
    assert server.post(counting, body)["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert json.dumps(chat["choices"][0]["message"]["reasoning_content"]) in json.dumps(reply)
