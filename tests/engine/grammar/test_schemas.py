"""Schemas mean to us what they mean to the jsonschema package, and patterns what they mean to `re`."""

import itertools
import json
import random
import re
import subprocess

import jsonschema
import pydantic
import pytest
from live_server import BINARY
from schema_cases import CASES


@pytest.fixture(scope="module")
def try_schema():
    command = [BINARY.parent / "tests" / "grammar_driver"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as driver:

        def ask(schema, texts, num_walks):
            request = {"pattern": {"schema": json.dumps(schema)}, "texts": texts, "num_walks": num_walks}
            print(json.dumps(request), file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield ask


def compare(try_schema, schema, values, num_walks, layouts=({},)):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    texts = [json.dumps(value, ensure_ascii=False, **layout) for value in values for layout in layouts]
    answer = try_schema(schema, texts, num_walks)
    expected = {text: validator.is_valid(json.loads(text)) for text in texts}
    if answer.get("error") == "no value can fit the schema":
        assert not any(expected.values()), schema
        return []
    assert "error" not in answer, schema
    assert dict(zip(texts, answer["matches"], strict=True)) == expected, schema
    for text in answer["walks"]:
        validator.validate(json.loads(text))
    return answer["walks"]


@pytest.mark.parametrize("name", CASES)
def test_valid_values_are_accepted_and_random_replies_are_valid(try_schema, name):
    layouts = [{}, {"indent": 2}, {"separators": (",", ":")}]
    assert len(compare(try_schema, *CASES[name], num_walks=12, layouts=layouts)) >= 4


def test_escapes_count_as_the_characters_that_they_stand_for(try_schema):
    texts = [r'"\ud83d\ude00"', r'"\u00E9"', r'"\/"', r'"\ud83d"', r'"\x"', '"\n"', r'"\u00e9\u00e9"']
    assert try_schema({"maxLength": 1}, texts, 0)["matches"] == [True] * 3 + [False] * 4
    schema = {"properties": {"a": False}, "additionalProperties": True}
    assert try_schema(schema, [r'{"\u0061": 1}', r'{"\u0062": 1}'], 0)["matches"] == [False, True]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": 1, "exclusiveMinimum": True, "type": "integer"}, 2, 1),
        ({"items": [{"type": "null"}], "additionalItems": {"const": 1}}, [None, 1, 1], [None, None]),
        ({"type": "string", "nullable": True, "maxLength": None}, None, 1),
        ({"pattern": r"^\p{Lu}[\p{L}]+\P{L}$"}, "Éa日1", "éa1"),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"format": "uri"}, "https://u@example.org:8080/a%20b?q=1#top", "no scheme"),
        ({"format": "uri-reference"}, "../a?b", "a b"),
        ({"format": "hostname"}, "xn--a.example", "a" * 64),
        ({"format": "email"}, "a+b@mail.example", "a@b"),
        ({"format": "duration"}, "P1DT2H", "P1DT"),
        ({"format": "date-time"}, "2025-01-02T03:04:05.678+01:00", "2025-01-02T24:00:00Z"),
        ({"format": "base64"}, "YQ==", "YQ="),
    ],
)
def test_what_the_validator_does_not_check(try_schema, schema, good, bad):
    assert try_schema(schema, [json.dumps(value, ensure_ascii=False) for value in (good, bad)], 0)["matches"] == [
        True,
        False,
    ]


@pytest.mark.parametrize("kind", [pydantic.AwareDatetime, pydantic.UUID4, pydantic.IPvAnyAddress, pydantic.Base64Bytes])
def test_pydantic_reads_random_replies_in_its_formats(try_schema, kind):
    adapter = pydantic.TypeAdapter(kind)
    walks = try_schema(adapter.json_schema(), [], 10)["walks"]
    assert len([adapter.validate_json(text) for text in walks]) >= 4


def test_random_ranges(try_schema):
    rng = random.Random(1)
    for _ in range(40):
        low, high = sorted(round(rng.uniform(-1, 1) * 10 ** rng.randrange(4), rng.randrange(3)) for _ in range(2))
        kind = rng.choice(["integer", "number"])
        schema = {
            "type": kind,
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        near = [
            round(bound * scale + step, 3)
            for bound in (low, high)
            for scale in (1, -1, 10)
            for step in (-1, -0.001, 0, 0.01)
        ]
        compare(try_schema, schema, [int(value) if kind == "integer" else value + 0.0 for value in near], num_walks=3)


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "é", ".", "[ab]", "[^a]", r"\w", "^", "$", ""])
    parts = [random_regex(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    return (
        "(" + rng.choice(["", "", "|"]).join(parts) + ")" + rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}?", "{2,}"])
    )


def test_random_patterns(try_schema):
    rng = random.Random(2)
    values = ["".join(letters) for length in range(4) for letters in itertools.product("abé", repeat=length)]
    for _ in range(40):
        start = rng.choice(["", "^", "^", f"^(?!{random_regex(rng, 1)})", f"^(?={random_regex(rng, 1)})"])
        pattern = start + random_regex(rng, 2) + rng.choice(["", "$", "$"])
        max_length = rng.choice([2, 9])
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        answer = try_schema({"pattern": pattern, "maxLength": max_length}, texts, 0)
        expected = [len(value) <= max_length and re.search(pattern, value, re.ASCII) is not None for value in values]
        assert answer.get("matches", [False] * len(values)) == expected, pattern
