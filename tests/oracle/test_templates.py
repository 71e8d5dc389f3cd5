"""Our Jinja gives the same bytes as Python's jinja2, set up as transformers sets it up, and fails where that fails."""

import datetime
import itertools
import json
import random
from pathlib import Path

import jinja2
import jinja2.ext
import jinja2.sandbox
from published_templates import for_each_template
from text_driver import ask, published_folder


class GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("run_body"), [], [], body).set_lineno(1)

    def run_body(self, caller):
        return caller()


class Raised(Exception):
    pass


def raise_exception(message):
    raise Raised(message)


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters["tojson"] = tojson
ENVIRONMENT.globals["raise_exception"] = raise_exception
ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
FAILS = {"error": "of any wording"}


def reference(request, compiled):
    variables = {"bos_token": "<s>", "eos_token": "</s>", "documents": None, "tools": None, "messages": []}
    variables |= {"add_generation_prompt": False} | request | request.get("extra", {})
    try:
        if request["template"] not in compiled:
            compiled[request["template"]] = ENVIRONMENT.from_string(request["template"])
        return {"text": compiled[request["template"]].render(variables)}
    except Raised as error:
        return {"error": str(error)}
    except Exception:
        return FAILS


def check(requests):
    """Returns how many of the requests render without an error."""
    compiled = {}
    while True:
        day = datetime.date.today()
        replies = ask(requests)
        expectations = [reference(request, compiled) for request in requests]
        if day == datetime.date.today():  # templates print the date
            break
    differences = []
    for request, reply, expected in zip(requests, replies, expectations, strict=True):
        reply.pop("input_ranges", None)
        if reply != expected and not (expected is FAILS and "error" in reply):
            differences.append(f"{request['template'][:200]!r}\n    ours: {reply}\n  jinja2: {expected}")
    assert not differences, f"{len(differences)} differences:\n" + "\n".join(differences[:20])
    return sum("text" in reply for reply in replies)


def tool(name, description, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


PLACE = {
    "type": "object",
    "description": "Where",
    "properties": {"lat": {"type": "number", "minimum": -90.5}, "City": {"type": "string", "nullable": True}},
    "required": ["lat"],
}
WEATHER = {
    "place": PLACE,
    "unit": {"type": "string", "description": "°C or °F", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
    "days": {"type": "array", "description": "Days ahead", "items": {"type": "integer"}},
    "stops": {"type": "array", "description": "On the way", "items": PLACE},
    "exact": {"type": "boolean", "description": "No rounding", "default": False},
}
UNIONS = {"a": {"type": ["string", "null"]}, "b": {"oneOf": [{"type": "string"}, PLACE]}, "items": {"type": "array"}}
TOOLS = [
    tool("get_weather", 'The <b>weather</b> & "wind";\nit\'s free', WEATHER, ["place"]),
    tool("now", "The time", {}, []),
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, number):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def conversations():
    system, user = say("system", " Be brief.\n"), say("user", "  Héllo, 世界 🌍!\n\t'a' \"b\" \\ <c> {{ d }}\u00a0")
    thought = {"reasoning_content": "\nLet me see.\n", "reasoning": "Let me see.", "thinking": "Let me see."}
    yield [user]
    yield [system, user]
    yield [system, user, say("assistant", "Hi. ")]
    yield [user, say("assistant", "<think>\nHm.\n</think>\n\nHi."), say("user", "More")]
    yield [user, say("assistant", "Hi.", **thought), say("user", "More"), say("assistant", "Yes.", **thought)]
    yield [say("developer", "Be kind."), user, say("assistant", ""), system, say("user", "")]
    yield [say("user", [{"type": "text", "text": " one "}, {"type": "image"}, {"type": "text", "text": "two"}])]
    yield [say("assistant", "Unasked"), say("narrator", "An unknown role")]
    yield []
    arguments = {"place": {"lat": 1e-7, "City": "Zürich\n\x01"}, "days": [1, 2.0], "exact": True, "unit": None}
    for given, content, more in itertools.product([arguments, json.dumps(arguments)], ["", None, "Ok."], [{}, thought]):
        calls = [call("get_weather", given, 1), call("now", type(given)(), 2)]
        results = [
            say("tool", '{"t": 21}', tool_call_id="call00001", name="get_weather"),
            say("tool", "noon", tool_call_id="call00002", name="now"),
        ]
        yield [system, user, say("assistant", content, tool_calls=calls[:1], **more), results[0]]
        yield [user, say("assistant", content, tool_calls=calls, **more), *results, say("assistant", "Warm."), user]


def check_chat_template(source):
    settings = [
        (True, {}),
        (False, {"enable_thinking": False}),
        (True, {"enable_thinking": True, "reasoning_effort": "high"}),
    ]
    toolsets = [None, TOOLS, [tool("pick", "Unions", UNIONS, [])]]
    requests = [
        {"template": source, "messages": messages, "tools": tools, "add_generation_prompt": opens, "extra": extra}
        for messages, tools, (opens, extra) in itertools.product(conversations(), toolsets, settings)
    ]
    simple_tools = [tool("find", "Finds", {"word": {"type": "string", "description": "What"}}, ["word"])]
    requests += [{"template": source, "messages": messages, "tools": simple_tools} for messages in conversations()]
    assert check(requests) >= 20


@for_each_template
def test_published_template(source):
    check_chat_template(source)


def test_smollm2_template():
    folder = published_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    check_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


VARIABLES = {
    "s": " Héllo, wörld-wide 世界\u2003",
    "n": 7,
    "numbers": [3, 1, 2.5, 1],
    "words": ["b", "A", "a", "C"],
    "d": {"b": 1, "A": [True, None], "items": "it's"},
    "people": [{"name": "bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "Al", "age": 4}, {"name": "cy", "age": 30}],
}


def check_snippets(snippets):
    return check([{"template": snippet, "extra": VARIABLES} for snippet in snippets])


def read_cases(section):
    """One template a line, with ↵ for a line's end."""
    text = Path(__file__).with_name("jinja_cases.txt").read_text()
    lines = text.split(f"== {section}\n")[1].split("\n\n")[0].splitlines()
    return [line.replace("↵", "\n") for line in lines]


def test_expressions():
    cases = read_cases("expressions")
    assert check_snippets("{{ " + case + " }}" for case in cases) == len(cases)


def test_statements():
    cases = read_cases("statements")
    assert check_snippets(cases) == len(cases)


def test_faults():
    assert check_snippets(read_cases("faults")) == 0


VALUES = ["x", "none", "true", "0", "-7", "n", "2.5", "''", "s", "'12'", "[]", "words", "numbers", "(1, 2)", "{}", "d"]


def test_every_operator_on_every_type():
    operators = ["+", "-", "*", "/", "//", "~", "==", "!=", "<", ">=", "and", "or"]
    snippets = [f"{{{{ {a} {op} {b} }}}}" for a, op, b in itertools.product(VALUES, operators, VALUES)]
    snippets += [f"{{{{ ({a})[{b}] }}}}" for a, b in itertools.product(VALUES, VALUES)]
    assert check_snippets(snippets) > 1000


def test_every_test_and_plain_filter_on_every_type():
    tests = "boolean callable defined false float integer iterable lower mapping none number sequence string true"
    tests += " undefined upper escaped"
    filters = "abs capitalize count default dictsort e first float int join last length list lower max min safe sort"
    filters += " string sum title tojson trim upper wordcount items|list reverse|list unique|list select|list"
    snippets = [f"{{{{ {value} is {name} }}}}" for value in VALUES for name in tests.split()]
    snippets += [f"{{{{ {value}|{name} }}}}" for value in VALUES for name in filters.split()]
    assert check_snippets(snippets) > 500


def test_slices():
    bounds = ["", "0", "1", "-1", "-3", "3", "99", "-99"]
    steps = ["", "1", "-1", "2", "-2", "99"]
    snippets = [f"{{{{ s[{a}:{b}:{c}] }}}}{{{{ words[{a}:{b}:{c}] }}}}" for a in bounds for b in bounds for c in steps]
    assert check_snippets(snippets) == len(snippets)


def test_whitespace_control():
    rng = random.Random(1)

    def text():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\r", "\u00a0", "a"], k=rng.randrange(4)))

    def tag(opening, inside, closing, signs=("", "", "-", "+")):
        return f"{opening}{rng.choice(('', '', '-', '+'))} {inside} {rng.choice(signs)}{closing}{text()}"

    def part():
        return rng.choice(
            [
                tag("{#", "note", "#}"),
                tag("{{", "n", "}}", ("", "-")),
                tag("{%", "if n", "%}") + tag("{%", "endif", "%}"),
                tag("{%", "raw", "%}", ("", "-")) + rng.choice(["", "{{ n }}"]) + text() + tag("{%", "endraw", "%}"),
            ]
        )

    assert check_snippets(text() + part() + part() + part() for _ in range(1000)) == 1000


def test_wordwrap():
    rng = random.Random(3)
    words = ["a", "is", "wörd", "well-known", "x-ray", "a-b-cd", "1-2", "unbreakablylong", " ", "\n"]
    texts = [" ".join(rng.choices(words, k=8)) for _ in range(100)]
    options = ["", "5", "8, false", "9, true, '|', false", "12", "1"]
    requests = [{"template": f"{{{{ v|wordwrap({o}) }}}}", "extra": {"v": text}} for o in options for text in texts]
    assert check(requests) == len(requests)


def test_floats_print_as_in_python():
    rng = random.Random(2)
    numbers = [rng.uniform(-10, 10) * 10.0 ** rng.randrange(-25, 25) for _ in range(500)]
    numbers += [10.0**power for power in range(-7, 23)] + [-0.0, 5e-324, 9999999999999998.0]
    assert check([{"template": "{{ v }}{{ v|tojson }}{{ v|map('round', 2)|list }}", "extra": {"v": numbers}}]) == 1
