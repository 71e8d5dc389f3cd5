"""The server under a supervisor: readiness, the watchdog, draining, inherited sockets and logs."""

import json
import os
import re
import signal
import socket
import threading
from contextlib import closing

import pytest
from live_server import PATIENCE_S, LiveServer, wait_until
from service_helpers import Manager, ask, failed_start, reload, serve
from stand_in_gpu import stand_in_gpu
from tiny_model import body

LONG = ("-c", 65536, "--metrics")
ACTIVATE = ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh"]
AS_JOURNAL = ["sh", "-c", 'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@"', "sh"]
STALLING_TOKEN = 777  # not among those of the warm-up


@pytest.fixture
def manager(tmp_path):
    stand_in, is_over = Manager(tmp_path / "n"), threading.Event()
    thread = threading.Thread(target=stand_in.listen, args=[is_over])
    thread.start()
    yield stand_in
    is_over.set()
    thread.join()
    stand_in.socket.close()


@pytest.fixture
def stalling(model, tmp_path, manager):
    """A server whose device hangs on STALLING_TOKEN until `release` is called."""
    release_file = tmp_path / "release"
    env = manager.env | stand_in_gpu(hanging_token=STALLING_TOKEN, release_file=release_file)
    with serve(model, *f"-ngl all --metrics --stall-timeout 1 --drain-timeout {PATIENCE_S}".split(), env=env) as server:
        server.release = release_file.touch
        yield server
        server.release()


def send(server, fields):
    connection = server.connect()
    connection.request("POST", "/completion", json.dumps(fields))
    return closing(connection)


def wait_for_requests(server, count):
    def num_open():
        metrics = server.metrics()
        return metrics["llamacpp:requests_processing"] + metrics["llamacpp:requests_deferred"]

    wait_until(lambda: num_open() == count, f"{count} requests")


def test_systemd_hears_of_every_stage(model, manager):
    with serve(model, "-a", "a\nERRNO=1", env=manager.env) as server:
        ready = manager.wait_for("READY=1")
        assert server.get("/health") == {"status": "ok"}
        assert manager.wait_for("EXTEND_TIMEOUT_USEC=") < ready and manager.wait_for("STATUS=") < ready
        assert manager.lines[manager.wait_for("STATUS=Serving")].endswith(server.url)
        assert manager.wait_for("WATCHDOG=1") > ready
        reload(server)
        manager.wait_for("READY=1", after=manager.wait_for("RELOADING=1"))
    manager.wait_for("EXTEND_TIMEOUT_USEC=90000000", after=manager.wait_for("STOPPING=1"))
    assert "ERRNO=1" not in manager.lines


def test_a_failed_start_is_never_ready(manager):
    failed_start("absent.gguf", env=os.environ | manager.env)
    assert "absent.gguf" in manager.lines[manager.wait_for("STATUS=Failed")] and "READY=1" not in manager.lines


def test_loading_shows_its_progress_and_takes_signals(tmp_path, manager):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "no_proxy": "*", "HF_TOKEN": ""}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": str(PATIENCE_S)}
        with LiveServer("-hf", "owner/repo", env=env | manager.env, wait_for_model=False) as server:
            manager.wait_for("STATUS=Fetching")
            reload(server)
            status, reply = server.request("/health")
            assert status == 503 and json.loads(reply).items() >= {"stage": "fetching", "progress": 0}.items()
    manager.wait_for("STOPPING=1")
    assert "READY=1" not in manager.lines


def test_ready_follows_the_warm_up(model, tmp_path, manager):
    env = manager.env | stand_in_gpu(release_file=tmp_path / "release")
    with serve(model, "-ngl", "all", env=env, wait_for_model=False) as server:
        manager.wait_for("STATUS=Warming up")
        status, reply = server.request("/v1/models")
        assert status == 503 and json.loads(reply).items() >= {"stage": "warming up", "progress": 1}.items()
        assert "READY=1" not in manager.lines
        (tmp_path / "release").touch()
        manager.wait_for("READY=1")


def test_health_and_the_watchdog_follow_the_engine(stalling, manager):
    with send(stalling, body(prompt=[STALLING_TOKEN], n_predict=1)) as connection:
        stalled = manager.wait_for("STATUS=The engine has finished no step")
        status, reply = stalling.request("/health")
        assert status == 503 and b"no step" in reply and stalling.metrics()
        wait_until(lambda: b"for 1 s" not in stalling.request("/health")[1], "a longer stall")
        assert "WATCHDOG=1" not in manager.lines[stalled:]
        stalling.release()
        assert connection.getresponse().status == 200
    manager.wait_for("WATCHDOG=1", after=stalled)
    assert stalling.get("/health") == {"status": "ok"}


def test_a_stop_refuses_new_requests_and_finishes_the_others(stalling, manager):
    fields = body(prompt=[STALLING_TOKEN], n_predict=3)
    with send(stalling, fields | {"stream": True}) as streamed, closing(stalling.connect()) as half_sent:
        stream = streamed.getresponse()
        half_sent.request("POST", "/completion", b"{", {"Content-Length": "100"})
        stalling.process.terminate()
        manager.wait_for("STOPPING=1")
        for path, request in [("/health", None), ("/completion", fields)]:
            status, reply = stalling.request(path, request)
            assert status == 503 and b"shutting down" in reply
        assert stalling.metrics()
        stalling.release()
        assert json.loads(stream.read().split(b"data: ")[-1])["tokens_predicted"] == 3
        assert stalling.process.wait(PATIENCE_S / 2) == 0


@pytest.mark.parametrize("is_hurried", [False, True], ids=["deadline", "second signal"])
def test_requests_that_outlast_a_stop_get_an_error(model, is_hurried):
    with serve(model, *LONG, "--drain-timeout", 2 * PATIENCE_S if is_hurried else 0) as server:
        with send(server, body(n_predict=-1)) as whole, send(server, body(n_predict=-1, stream=True)) as streamed:
            wait_for_requests(server, 2)
            server.process.terminate()
            if is_hurried:
                wait_until(lambda: "stopping" in server.log(), "the drain")
                server.process.send_signal(signal.SIGINT)
            assert json.loads(streamed.getresponse().read().split(b"data: ")[-1])["error"]["code"] == 503
            assert whole.getresponse().status == 503 and server.process.wait(PATIENCE_S) == 0


def test_an_inherited_socket_keeps_its_clients_through_a_restart(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"launcher": ACTIVATE, "stdin": listener.fileno()}
        with serve(model, *LONG, **options) as first, send(first, body(n_predict=-1)) as running:
            assert first.address == listener.getsockname()
            wait_for_requests(first, 1)
            first.process.terminate()
            wait_until(lambda: "stopping" in first.log(), "the drain")
            waiting = first.connect()
            waiting.connect()
            running.close()
            assert first.process.wait(PATIENCE_S) == 0
        with serve(model, **options):
            assert ask(waiting, "POST", "/completion", body()).status == 200


def test_a_json_log_has_ids_and_neither_prompts_nor_keys(model, tmp_path):
    alias, file = 'a"\n{"level":"forged"}\\\u2028\x1b[2J', tmp_path / "log"
    with serve(model, "--log-format", "json", "-v", "--log-file", file, "--api-key", "hunter2", "-a", alias) as server:
        headers = {"X-Api-Key": "hunter2", "X-Request-Id": "mine"}
        assert server.request("/completion?hunter2", body(prompt="confidential"), headers)[0] == 200
        assert server.request("/completion", b'{"confidential', headers)[0] == 400
        assert server.request("/hunter2", headers={"X-Api-Key": "hunter3"})[0] == 404
        text = server.log()
        assert file.read_text() == text
        file.rename(tmp_path / "rotated")
        reload(server)
    entries = [json.loads(line) for line in text.splitlines()]
    assert "hunter" not in text and "confidential" not in text and "stopping" in file.read_text()
    assert any(alias in entry["message"] for entry in entries)
    mine = " ".join(entry["message"] for entry in entries if entry.get("request_id") == "mine")
    assert "/completion 200" in mine and "/completion 400" in mine and "prompt tokens" in mine


def test_the_journal_gets_priorities_and_no_forged_line(model):
    with serve(model, "-a", "a\n<0>forged", "--threads-http", 1, "--cont-batching", launcher=AS_JOURNAL) as server:
        lines = server.log().splitlines()
    assert all(re.match(r"<[46]>", line) for line in lines) and r"<6>ready: a\n<0>forged" in "".join(lines)
    assert any("--cont-batching" in line for line in lines)


def test_a_failed_start_is_logged_in_the_chosen_form():
    last = json.loads(failed_start("absent.gguf", "--log-format", "json").splitlines()[-1])
    assert last["level"] == "error" and "absent.gguf" in last["message"]
    assert re.fullmatch(r"error: .*absent.gguf.*\n", failed_start("absent.gguf", "--log-disable"))
