"""The table of flags, as --help-all prints it, against the manual and against llama.cpp's source."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from live_server import BINARY, ROOT

LLAMA_CPP = os.environ.get("OUTRIDER_LLAMA_CPP")  # a folder of its source
NOT_SETTINGS = {"HF_TOKEN", "MTMD_BACKEND_DEVICE"}  # read by the downloader; of a feature that is refused


def entries(*arguments):
    """Each flag's names, the words that stand for its values, and its variables."""
    text = subprocess.run([BINARY, *arguments], capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^  (-\S+(?:(?<=,) -\S+)*)(.*?)(?:   \((.*)\))?$", text, re.MULTILINE)
    return [(names.split(", "), values.split(), variables.split()) for names, values, variables in found]


def llama_server_entries():
    source = (Path(LLAMA_CPP) / "common" / "arg.cpp").read_text()
    for block in source.split("add_opt(common_arg(")[1:]:
        programs = re.search(r"set_examples\((.*?)\)", block, re.DOTALL)
        if programs and not re.search("_SERVER|_COMMON|mmproj_examples", programs[1]):
            continue
        if re.search(r"set_excludes\([^)]*_SERVER", block):
            continue
        lists = re.search(r"(\{\s*\"-[^}]*\},\s*)+", block)[0]
        parameters = re.search(r"\]\(common_params &([^)]*)\)", block)[1].split(",")[1:]
        num_values = sum("bool" not in parameter for parameter in parameters)
        yield re.findall(r'"(-[^"]+)"', lists), num_values, set(re.findall(r'set_env\("(\w+)"\)', block))


@pytest.mark.skipif(not LLAMA_CPP, reason="OUTRIDER_LLAMA_CPP does not name llama.cpp's source")
def test_every_flag_of_llama_server_has_its_names_values_and_variable():
    ours = {name: entry for entry in entries("serve", "--help-all") for name in entry[0]}
    theirs = list(llama_server_entries())
    assert len(theirs) > 200
    assert [name for names, _, _ in theirs for name in names if name not in ours] == []
    for names, num_values, variables in theirs:
        our_names, our_values, our_variables = ours[names[0]]
        assert set(names) <= set(our_names)
        assert len(our_values) == num_values, names
        assert variables - NOT_SETTINGS <= set(our_variables), names


@pytest.mark.parametrize("command", ["serve", "chat", "bench", "perplexity", "quantize", "selftest"])
def test_the_manual_has_every_flag_that_does_something(command):
    documented = set(re.findall(r"`(-[\w.-]+)", (ROOT / "docs" / "cli.md").read_text()))
    listed = entries(command, "--help")
    assert len(listed) > 5
    assert [names for names, _, _ in listed if documented.isdisjoint(names)] == []
