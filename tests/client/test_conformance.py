"""The tiny models' log-probabilities agree with those that llama.cpp computed in F32."""

import subprocess
import sys

import pytest
from live_server import ROOT, SHARED, LiveServer, make_model


@pytest.fixture(scope="module", params=["qwen35-tiny", "qwen35moe-tiny"])
def served(request, tmp_path_factory):
    recorded = SHARED / "conformance" / f"{request.param}.json"
    if not recorded.exists():
        pytest.skip(f"{recorded} is absent")
    with LiveServer(
        "-m", make_model(request.param, tmp_path_factory.mktemp("model")), "-c", 16384, "-np", 15
    ) as server:
        yield server.url, recorded


@pytest.mark.parametrize("clients", [1, 15])
def test_log_probabilities(served, clients):
    command = [
        sys.executable,
        ROOT / "tools" / "check_logprobs.py",
        *served,
        "--clients",
        str(clients),
        "--limit",
        "0.1",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
