"""Runs the commands that serve nothing."""

import re
import subprocess

from live_server import BINARY, PATIENCE_S


def run(*arguments, status=0, program=BINARY, **options):
    command = [str(part) for part in (program, *arguments)]
    result = subprocess.run(command, capture_output=True, timeout=PATIENCE_S, **({"text": True} | options))
    assert result.returncode == status, result.stderr
    return result


def figures(report):
    """The numbers of each line of a perplexity report, by its label."""
    lines = re.findall(r"^(.+?)\s*:(?: PPL =)? +(-?\d.*)$", report, re.MULTILINE)
    return {" ".join(label.split()): [float(n) for n in re.findall(r"-?\d+\.\d+", rest)] for label, rest in lines}
