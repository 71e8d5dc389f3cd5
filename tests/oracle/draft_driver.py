"""Runs draft_driver, which prints the logits that verification would hide."""

import json
import subprocess

from live_server import BINARY, NGL, PATIENCE_S

CHUNK_ROWS = 64
# Both paths keep keys and values in 16 bits. The GPU's products round their inputs to 16 bits too.
LOGIT_LIMIT = 0.002 if NGL == "0" else 0.03


def run_driver(target_path, draft_path, num_drafts, prompts):
    """Each prompt ends with its anchor. Without a `draft_path`, the drafter is embedded in the target."""
    flags = ["-ngl", NGL, "-n", num_drafts, "-ub", CHUNK_ROWS, "-c", 1024]
    command = [str(part) for part in (BINARY.parent / "draft_driver", target_path, draft_path or "-", *flags)]
    lines = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
    result = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
