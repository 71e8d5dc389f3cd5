#!/usr/bin/env python3
"""Time grammars on a real vocabulary: compiling each, and the mask and acceptance of each token of a typical reply.

    mask_cost.py MODEL.gguf

Times are CPU times. Only the file's header is read. Needs the standard library, and a build with the tests.
"""

import argparse
import json
import statistics
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

PROSE = 'The parser reads a "token" at a time, and keeps 3 stacks. Naïve callers (日本語 too) pay for each.\n' * 6
CODE = Path(textwrap.__file__).read_text()[:4000]
STRING = {"type": "string"}


def object_of(**properties: Any) -> str:
    return json.dumps({"type": "object", "properties": properties, "required": list(properties)[:2]})


def agent_pattern(num_tools: int) -> dict[str, Any]:
    """Text and calls, as Qwen3.5 writes them."""
    calls = []
    for i in range(num_tools):
        schema = object_of(
            path=STRING | {"description": PROSE},
            content=STRING,
            limit={"type": "integer", "minimum": 0, "maximum": 1000 * (i + 1)},
            mode={"enum": ["read", "write", f"mode_{i}"]},
            edits={"type": "array", "items": json.loads(object_of(old=STRING, new=STRING, all={"type": "boolean"}))},
        )
        opening, closing = f"<tool_call>\n<function=tool_{i}>\n", "</function>\n</tool_call>"
        calls.append({"sequence": [{"literal": opening}, {"schema": schema, "notation": "xml"}, {"literal": closing}]})
    text = {"free_text": ["<tool_call>"]}
    return {"sequence": [text, {"repeat": {"sequence": [{"choice": calls}, text]}}]}


def cases() -> dict[str, tuple[dict[str, Any], str]]:
    person = object_of(name=STRING, age={"type": "integer"}, born=STRING | {"format": "date"}, note=STRING)
    people = [{"name": f"Name {i}", "age": 30 + i, "born": "1990-04-01", "note": PROSE[:50]} for i in range(12)]
    call = f"<parameter=path>\nsrc/a.py\n</parameter>\n<parameter=content>\n{CODE}\n</parameter>\n"
    words = "the parser reads one token at a time and keeps three stacks " * 8
    return {
        "20 tools": (agent_pattern(20), f"{PROSE}<tool_call>\n<function=tool_7>\n{call}</function>\n</tool_call>"),
        "records": ({"schema": json.dumps({"items": json.loads(person)})}, json.dumps(people, indent=2)),
        "any JSON": ({"schema": "{}"}, json.dumps({"people": people})),
        "maxLength": ({"schema": json.dumps({"maxLength": len(PROSE)})}, json.dumps(PROSE, ensure_ascii=False)),
        "counted pattern": ({"schema": json.dumps({"pattern": "^[a-z0-9 ]{1,500}$"})}, json.dumps(words)),
        "GBNF words": ({"gbnf": 'root ::= ([a-z]{1,12} " ")+'}, words),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    args = parser.parse_args()
    timed = {"the vocabulary's tables": ({"literal": "a"}, "a")} | cases()
    requests = [json.dumps({"pattern": pattern, "texts": [text], "num_walks": 0}) for pattern, text in timed.values()]
    command = [args.build / "tests" / "grammar_driver", args.model]
    output = subprocess.run(command, input="\n".join(requests), stdout=subprocess.PIPE, text=True, check=True).stdout
    for name, line in zip(timed, output.splitlines(), strict=True):
        answer = json.loads(line)
        if answer.get("matches") != [True]:
            sys.exit(f"{name}: {answer.get('error', 'the reply was refused')}")
        times = answer["mask_us"]
        row = {"case": name, "compile_ms": round(answer["compile_us"] / 1000, 1), "tokens": len(times)}
        for label, summary in (("median_us", statistics.median), ("mean_us", statistics.mean), ("max_us", max)):
            row[label] = round(summary(times))
        print(json.dumps(row))
    return 0


if __name__ == "__main__":
    sys.exit(main())
