"""A random model's replies keep to a schema or a grammar, on every route and with drafting."""

import json
import re

import jsonschema
import pydantic
import pytest
from live_server import LiveServer
from tiny_model import END_OF_TURN, PROMPT

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 12},
        "age": {"type": "integer", "minimum": 18, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "born": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["red", "grün", 7]}},
}
MESSAGES = [{"role": "user", "content": "a b c"}]
LESS_PADDING = [[ord(character), -5] for character in "\n\t "]


def complete(server, seed, **fields):
    body = {"prompt": PROMPT, "n_predict": 1000, "seed": seed, "logit_bias": LESS_PADDING, "return_tokens": True}
    return server.post("/completion", body | fields)


def validate(text):
    jsonschema.validate(json.loads(text), SCHEMA, format_checker=jsonschema.FormatChecker())


def test_replies_fit_the_schema_and_end(server):
    replies = [complete(server, seed, json_schema=SCHEMA) for seed in range(4)]
    for reply in replies:
        validate(reply["content"])
        assert reply["stop_type"] == "eos"
    assert len({reply["content"] for reply in replies}) > 1


def test_a_reply_fits_the_grammar(server):
    grammar = 'root ::= item{2,3}\nitem ::= "- " [a-zé]{1,4} "\\n"'
    assert re.fullmatch(r"(- [a-zé]{1,4}\n){2,3}", complete(server, 1, grammar=grammar)["content"])


def test_streamed_choices_each_fit_the_response_format(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA, "strict": True}}
    texts = ["", ""]
    for chunk in client.chat.completions.create(
        model="tiny", messages=MESSAGES, response_format=response_format, n=2, seed=1, stream=True
    ):
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
    for text in texts:
        validate(text)


class Point(pydantic.BaseModel):
    x: int = pydantic.Field(ge=-5, le=5)
    is_seen: bool | None


def test_the_client_parses_a_pydantic_model(client):
    chat = client.chat.completions.parse(model="tiny", messages=MESSAGES, response_format=Point, seed=1)
    assert isinstance(chat.choices[0].message.parsed, Point)
    assert isinstance(client.responses.parse(model="tiny", input="a b", text_format=Point).output_parsed, Point)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}, "#/properties/a/uniqueItems"),
        ({"grammar": 'root ::= "a"\nother ::= missing'}, "line 2, column 11"),
    ],
)
def test_what_cannot_be_enforced_is_a_400(server, fields, cause):
    status, reply = server.request("/completion", {"prompt": PROMPT} | fields)
    assert status == 400
    assert cause in json.loads(reply)["error"]["message"]


def test_drafting_changes_no_constrained_reply(server, model):
    # The text repeats with a variation, so that some drafts stand, and the grammar forbids others.
    fields = {"grammar": 'root ::= ("<" [ab] "-abcdefgh>"){6} "<c-abcdXYZ"', "cache_prompt": False}
    with LiveServer("-m", model, "-c", 2048, "-t", 1, "--spec-type", "ngram-mod") as drafting:
        reply = complete(drafting, 1, **fields)
        assert reply["tokens"] == complete(server, 1, **fields)["tokens"]
        assert reply["tokens"][-1] in (END_OF_TURN, END_OF_TURN - 2)
        assert 0 < reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]
        validate(complete(drafting, 2, json_schema=SCHEMA)["content"])
