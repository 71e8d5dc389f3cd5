"""Schemas, each with values of which some fit it and some do not. The validator says which."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from typing import Annotated, Literal

import pydantic


class Unit(enum.StrEnum):
    METRE = "m"
    MILE = "mi"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0, lt=100.5)


class Owner(pydantic.BaseModel):
    """A docstring becomes a description."""

    name: str = pydantic.Field(min_length=1, max_length=8, pattern=r"^[A-Z]")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    unit: Unit = Unit.METRE
    place: tuple[int, bool] | None = None
    scores: dict[str, int] = {}
    heirs: list["Owner"] = pydantic.Field([], max_length=1)


class Record(pydantic.BaseModel):
    id: pydantic.UUID4
    day: datetime.date
    at: datetime.datetime
    host: ipaddress.IPv6Address
    price: decimal.Decimal


CAT = {"kind": "cat", "lives": 9}
RECORD = Record(
    id=uuid.UUID(int=7, version=4),
    day=datetime.date(2024, 2, 29),
    at=datetime.datetime(2025, 1, 2, 3, 4, 5, tzinfo=datetime.UTC),
    host=ipaddress.IPv6Address("2001:db8::7"),
    price=decimal.Decimal("1.50"),
).model_dump(mode="json")
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ANY_VALUES = [None, True, 0, -1.5, 1e-07, "", 'é"\\\n\0😀', [], [1, [None]], {}, {"a": {"b": []}}]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def strings(values, **keywords):
    return STRING | keywords, values


def objects(values, **keywords):
    return {"type": "object"} | keywords, values


CASES = {
    "anything": ({"title": "T", "default": 1, "x-own": {"uniqueItems": True}}, ANY_VALUES),
    "types": ({"type": ["null", "integer", "array"]}, ANY_VALUES),
    "enum": ({"enum": [None, 0, "", "a", "ab", 'q"\n', [1, [None]], {"a": {"b": []}}]}, [*ANY_VALUES, 'q"\n', "b"]),
    "narrowed enum": (
        {"enum": ["a", "bb", "c", 1, 7], "maxLength": 1, "pattern": "[ab]", "minimum": 2},
        ["a", "bb", "c", 1, 7],
    ),
    "enum of objects": objects(
        [{"a": 1}, {"a": "x"}, {}], enum=[{"a": 1}, {"a": "x"}, {}], required=["a"], properties={"a": INTEGER}
    ),
    "lengths": strings(["a", "é😀", "\n\t\0", "abcd"], minLength=2, maxLength=3),
    "pattern with lengths": strings(["ab!", "abab!", "ababab!", "!"], pattern="^(ab)*!$", minLength=2, maxLength=6),
    "pattern to be found": strings(['x"y', "x1", "xy"], pattern=r'"|\d'),
    "pattern with choices": strings(["a1", "1b", "1a", "é-{"], pattern=r"^a|b$|^(?:[\u00e0-\u00ff][\d-]{)$"),
    "zod's email": strings(["a.b@c.de", ".a@c.de", "a..b@c.de"], format="email", pattern=ZOD_EMAIL),
    "zod's own format": strings(["c12345678", "d"], format="cuid", pattern=r"^[cC][a-z0-9]{8,}$"),
    "zod's optional": (
        {"anyOf": [{"not": {}}, INTEGER | {"minimum": -(2**53 - 1), "maximum": 2**53 - 1}]},
        [2**53 - 1, 2**53, ""],
    ),
    "date": strings(
        ["2024-02-29", "2000-02-29", "1900-02-29", "2023-02-29", "2023-04-31", "2023-12-31"], format="date"
    ),
    "ipv4": strings(["10.0.255.1", "256.0.0.1", "01.2.3.4"], format="ipv4"),
    "ipv6": strings(["::", "::1", "1::", "1:2:3:4:5:6:7:8", "1::2::3", "1:2:3:4::5:6:7:8"], format="ipv6"),
    "uuid": strings([RECORD["id"], "7"], format="uuid"),
    "multiples": (INTEGER | {"multipleOf": 7, "exclusiveMinimum": -14}, [-14, -7, 0, 6, 700]),
    "quarters": ({"type": "number", "multipleOf": 0.25, "minimum": -1, "maximum": 99}, [0.5, 0.75, 0.8, 3, 0.125]),
    "open interval": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 0.1 + 0.2, 0.999, 1, 1.0]),
    "huge bounds": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [0, -12.5, "1"]),
    "item counts": ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 4}, [[1] * n for n in range(6)]),
    "no items": ({"type": "array", "maxItems": 0}, [[], [1]]),
    "tuple": (
        {"prefixItems": [INTEGER, STRING], "items": False, "minItems": 1},
        [[], [1], [1, ""], [1, 1], [1, "", 1]],
    ),
    "optional members": objects(
        [{}, {"b": 1}, {"a": 1, "b": 1, "c": 1}, {"a": 1, "c": 1}, {"b": 1, "d": 1}],
        properties=dict.fromkeys("abc", INTEGER),
        required=["b"],
        additionalProperties=False,
    ),
    "other members": objects(
        [{"a": 1, "ab": "", "": ""}, {"a": ""}, {"b": 1}], properties={"a": INTEGER}, additionalProperties=STRING
    ),
    "key patterns": objects(
        [{"n1": 5, "s": ""}, {"n": ""}, {"n0": 5}, {"n0": 1}, {"x": 1}],
        patternProperties={"^n": INTEGER, "^s": STRING, "^.0$": {"enum": [1, ""]}},
        additionalProperties=False,
    ),
    "key names": objects(
        [{"ab": 1}, {"abc": 1}, {"A": 1}],
        propertyNames={"pattern": "^[a-z]+$", "maxLength": 2},
        additionalProperties=INTEGER,
    ),
    "member counts": objects(
        [dict.fromkeys("abcd"[:n], 1) for n in range(5)],
        properties=dict.fromkeys("abcd", INTEGER),
        minProperties=2,
        maxProperties=3,
    ),
    "map of one or two": objects(
        [{}, {"a": 1}, dict.fromkeys("abc", 1)], additionalProperties=INTEGER, minProperties=1, maxProperties=2
    ),
    "allOf": (
        {
            "$defs": {"a b": {"type": "object", "properties": {"a": INTEGER | {"minimum": 2}}, "required": ["a"]}},
            "allOf": [{"$ref": "#/$defs/a%20b"}, {"properties": {"a": {"maximum": 4}, "b": STRING}}],
        },
        [{"a": 3, "b": ""}, {"a": 5}, {"a": 1}, {"b": ""}],
    ),
    "anyOf beside properties": objects(
        [{}, {"a": 1}, {"b": 1}],
        properties=dict.fromkeys("ab", INTEGER),
        anyOf=[{"required": ["a"]}, {"required": ["b"]}],
    ),
    "oneOf": (
        {
            "oneOf": [
                {"const": "a"},
                {"const": "b"},
                *({"type": "object", "properties": {k: INTEGER}, "required": [k]} for k in "xy"),
            ]
        },
        ["a", "c", {"x": 1}, {"y": 1}, {"x": 1, "y": 1}],
    ),
    "anchor": ({"type": "array", "items": {"$ref": "#n"}, "$defs": {"n": {"$anchor": "n"} | INTEGER}}, [[1], [""]]),
    "pydantic's unions and recursion": (
        Owner.model_json_schema(),
        [
            {
                "name": "Al",
                "pet": CAT,
                "unit": "mi",
                "place": [1, True],
                "scores": {"x": 1},
                "heirs": [{"name": "B", "pet": CAT}],
            },
            {"name": "Al", "pet": {"kind": "dog", "weight": 100.25}, "place": None},
            {"name": "Al", "pet": {"kind": "dog", "lives": 9}},
            {"name": "Al", "pet": CAT, "heirs": [{"name": "b", "pet": CAT}]},
        ],
    ),
    "pydantic's formats": (Record.model_json_schema(), [RECORD, RECORD | {"day": "2023-02-29"}]),
}
