"""A stream goes on while another client's long prompt is read."""

import json
import subprocess
import sys

from live_server import ROOT, LiveServer, make_model


def test_a_stream_gets_tokens_between_the_chunks_of_a_prompt(tmp_path):
    model = make_model("qwen35-tiny", tmp_path)
    with LiveServer("-m", model, "-c", 16384, "-np", 2, "-b", 32) as server:
        tool = [sys.executable, ROOT / "tools" / "stream_gaps.py", server.url]
        result = subprocess.run([*tool, "--prompt-tokens", "2000"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["gaps"] >= 2000 // 64
