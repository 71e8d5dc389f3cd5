"""Runs tests/server/chat/text_driver.cpp, which is built beside the program under test."""

import json
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from live_server import BINARY, PATIENCE_S

DRIVER = BINARY.parent / "tests" / "text_driver"


def ask(requests, *arguments):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run(
        [DRIVER, *map(str, arguments)], input=lines.encode(), capture_output=True, timeout=PATIENCE_S
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return [json.loads(line) for line in result.stdout.splitlines()]


def published_folder(repo):
    """A folder with a published model's tokenizer and none of its weights. Skips the test if it cannot be had."""
    try:
        paths = [huggingface_hub.hf_hub_download(repo, name) for name in ("tokenizer.json", "tokenizer_config.json")]
    except Exception as error:
        pytest.skip(f"{repo} is neither cached nor reachable: {error}")
    return Path(paths[0]).parent
