"""Starting and stopping: flags, keys, bad model files and signals."""

import json
import re
import signal
import socket
import struct
import subprocess

import pytest
from live_server import BINARY, NGL, PATIENCE_S, LiveServer, wait_until
from stand_in_gpu import stand_in_gpu
from tiny_model import body, complete


def run(*arguments):
    command = [BINARY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PATIENCE_S)


def test_version():
    result = run("--version")
    assert result.returncode == 0 and re.fullmatch(r"outrider \d+\.\d+\.\d+\n", result.stdout)


def test_help_shows_flags_as_they_are_typed():
    result = run("--help")
    words = set(re.split(r"[\s,]+", result.stdout))
    assert result.returncode == 0 and {"serve", "fetch", "bench", "selftest"} <= words
    assert set("-m -hf -ngl -c -np -t -b -ub -fa --hf-repo --host --port --api-key --alias --metrics".split()) <= words


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Usage"),
        (["sever"], 'unknown command "sever"'),
        (["fetch"], "Usage"),
        (["serve"], "-m PATH"),
        (["-m", "a", "-hf", "b/c"], "one model"),
        (["-m", "a", "-ctk", "q5_1"], "-ctk takes one of f16, bf16, q8_0, q4_0"),
    ],
)
def test_bad_command_lines(arguments, cause):
    result = run(*arguments)
    assert result.returncode > 0 and cause in result.stderr


DAMAGE = {
    "empty": lambda data: b"",
    "not GGUF": lambda data: b"<html>" * 100,
    "cut in the header": lambda data: data[:2000],
    "cut in the tensors": lambda data: data[:-1000],
    "too many tensors": lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:],
    "too long a key": lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:],
    "unknown family": lambda data: data.replace(b"qwen35", b"qwen99", 1),
    "missing tensor": lambda data: data.replace(b"blk.1.attn_norm", b"blk.1.attn_harm"),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "absent"])
def test_a_bad_model_file_stops_the_start(model, tmp_path, damage):
    path = tmp_path / "bad.gguf"
    if damage in DAMAGE:
        path.write_bytes(DAMAGE[damage](model.read_bytes()))
    result = run("-m", path, "--port", 0, "-ngl", NGL, "-c", 256)
    assert result.returncode == 1 and re.search(rf"error: .*{re.escape(str(path))}.+", result.stderr)


def test_a_busy_port(server, model):
    result = run("-m", model, "--port", server.address[1], "-ngl", NGL)
    assert result.returncode == 1 and f"port {server.address[1]}: Address already in use" in result.stderr


def test_routes_answer_503_during_loading(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "no_proxy": "*", "HF_TOKEN": ""}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": str(PATIENCE_S)}
        with LiveServer("-hf", "owner/repo", env=env, wait_for_model=False) as server:
            for path, fields in [("/health", None), ("/v1/models", None), ("/completion", body())]:
                status, reply = server.request(path, fields)
                error = json.loads(reply)["error"]
                assert (status, error["type"], error["message"]) == (503, "unavailable_error", "Loading model")
            assert (server.request("/")[0], server.request("/status")[0]) == (200, 503)


def test_api_keys(model):
    with LiveServer("-m", model, "-c", 256, "--api-key", "first,second") as server:
        assert server.get("/health") == {"status": "ok"}
        for path, fields in [("/v1/models", None), ("/metrics", None), ("/props", None), ("/completion", body())]:
            for wrong in ("", "Bearer ", "Bearer firs", "Bearer first,second", "Basic first"):
                status, reply = server.request(path, fields, {"Authorization": wrong})
                assert (status, json.loads(reply)["error"]["type"]) == (401, "authentication_error")
        for right in ({"Authorization": "Bearer first"}, {"authorization": "bearer second"}, {"x-api-key": "first"}):
            assert server.request("/completion", body(), right)[0] == 200
        assert "first" not in server.log()


def test_a_llama_server_command_line(model, server):
    with LiveServer("-m", model, *"-c 512 -np 2 -t 2 -b 64 -ub 32 -fa --host localhost".split()) as other:
        assert complete(other)["tokens"] == complete(server)["tokens"]
        assert other.get("/v1/models")["data"][0]["id"] == str(model)
        status, reply = other.request("/metrics")
        assert status == 501 and b"--metrics" in reply


def test_an_alias_stays_text_in_a_metric(model):
    with LiveServer("-m", model, "-c", 256, "--metrics", "--alias", 'a"}\nb\\c') as server:
        assert any(r'model="a\"}\nb\\c"' in name for name in server.metrics())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_busy_server(model, how):
    with LiveServer("-m", model, "-c", 65536, "-np", 2, "-t", 1, "--metrics", "--drain-timeout", 0) as server:
        idle, streamed, waiting = server.connect(), server.connect(), server.connect()
        idle.connect()
        streamed.request("POST", "/completion", json.dumps(body(n_predict=-1, stream=True)))
        waiting.request("POST", "/completion", json.dumps(body(n_predict=-1)))
        wait_until(lambda: server.metrics()["llamacpp:requests_processing"] == 2, "both requests")
        assert server.stop(how) == 0
        assert waiting.getresponse().status == 503


def test_a_device_failure_ends_the_server_with_status_1(model):
    with LiveServer("-m", model, "-c", 256, "-ngl", "all", env=stand_in_gpu(fatal_token=777), exit_status=1) as server:
        assert len(complete(server, n_predict=1)["tokens"]) == 1
        status, reply = server.request("/completion", body(prompt=[777]))
        assert (status, b"fallen off the bus" in reply) in [(500, True), (503, False)]  # the shutdown may come first
        assert server.process.wait(PATIENCE_S) == 1
        assert re.search("the device failed.*fallen off the bus", server.log())
