"""outrider chat, with a model file, a real server, and a scripted one that says what no tiny model would."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from agent_kit import TEMPLATE
from commands import run
from live_server import BINARY, NGL, PATIENCE_S, LiveServer, wait_until

HANG = "hang"


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200 if self.path == "/v1/chat/completions" else 404)
        self.end_headers()
        for event in self.server.replies.pop(0):
            if event == HANG:
                self.rfile.read(1)  # until the client goes away
            else:
                self.wfile.write(f": ping\r\n\r\ndata: {json.dumps(event)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests, server.replies, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def contents(request):
    return [message["content"] for message in request["messages"]]


@contextlib.contextmanager
def on_terminal(*flags, log):
    """Gives the process and the keyboard."""
    # A run in the background of a script ignores SIGINT, and would hand that down.
    command = ["env", "--default-signal=INT", BINARY, "chat", *map(str, flags)]
    keyboard, terminal = pty.openpty()
    with log.open("wb") as screen, open(keyboard, "wb", buffering=0) as keys:
        process = subprocess.Popen(command, stdin=terminal, stdout=screen, stderr=screen)
        os.close(terminal)
        try:
            yield process, keys
        finally:
            process.kill()
            process.wait()


def test_a_file_and_a_server_give_the_reply_that_the_api_gives(model):
    loading = ["-m", model, "-c", 512, "-t", 1, "-ub", 16, "--chat-template-file", TEMPLATE]
    flags = ["-sys", "Be brief.", "--temp", 0, "-n", 6, "--reasoning", "off"]
    with LiveServer(*loading, "--api-key", "secret") as server:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
        body = {
            "messages": messages,
            "temperature": 0,
            "max_tokens": 6,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        reply = json.loads(server.request("/v1/chat/completions", body, {"Authorization": "Bearer secret"})[1])
        remote = run("chat", "--url", f"{server.url}/v1/", "--api-key", "secret", *flags, input="hello\n")
        assert "Invalid API Key (status 401)" in run("chat", "--url", server.url, input="hello\n", status=1).stderr
    local = run("chat", *loading, "-ngl", NGL, *flags, "-p", "hello", "-st")
    words = [word for word in reply["choices"][0]["message"]["content"].split() if word.isalpha()]
    assert local.stdout == remote.stdout and words and all(word in local.stdout for word in words)
    assert "cut off by -n" in local.stderr


def test_turns_add_up_until_they_are_cleared(scripted):
    scripted.replies = [[delta(reasoning_content="Hm."), delta(content=text), delta("stop")] for text in "ABC"]
    lines = "\ufeffone\\\r\nmore\r\n\n/etc/fstab\n /CLEAR \nthree\n/exit\nunread\n"
    result = run("chat", "--url", scripted.url, "-sys", "S", input=lines)
    assert list(map(contents, scripted.requests)) == [
        ["S", "one\nmore"],
        ["S", "one\nmore", "A", "/etc/fstab"],
        ["S", "three"],
    ]
    assert result.stdout == "A\nB\nC\n" and result.stderr.count("[reasoning]\nHm.\n") == 3


def test_no_text_of_the_model_or_the_server_steers_the_terminal(scripted):
    text = "a\x1b[2J\x1b]0;title\x07\x9b1m\x08\r\x7f\u202e\x00\té\n"
    scripted.replies = [[delta(reasoning_content=text), delta(content=text), {"error": {"message": text[:5]}}]]
    result = run("chat", "--url", scripted.url, input=b"hello\n", text=False, status=1)
    shown = r"a\u001b[2J\u001b]0;title\u0007\u009b1m\u0008\u007f\u202e\u0000" + "\té\n"
    assert result.stdout.decode() == shown + "\n"
    assert result.stderr.decode() == f"[reasoning]\n{shown}\n[end of reasoning]\nerror: {shown[:10]}\n"


def test_a_pipe_stops_at_a_reply_that_breaks_off(scripted):
    scripted.replies = [[delta(content="A"), {"choices": "odd"}, [1]]]
    assert "broke off" in run("chat", "--url", scripted.url, input="one\ntwo\n", status=1).stderr
    assert len(scripted.requests) == 1


def test_at_a_terminal_the_chat_outlives_a_stop_and_an_error(scripted, tmp_path):
    scripted.replies = [[delta(content="half"), HANG], [{"error": "busy"}], [delta("stop", content="done")]]
    with on_terminal("--url", scripted.url, log=tmp_path / "log") as (process, keys):
        keys.write(b"one\n")
        wait_until(lambda: "half" in (tmp_path / "log").read_text(), "the reply")
        process.send_signal(signal.SIGINT)
        keys.write(b"two\nthree\n\x04")
        assert process.wait(PATIENCE_S) == 0
    assert contents(scripted.requests[-1]) == ["one", "half", "three"]


def test_ctrl_c_stops_a_local_model_and_then_the_program(model, tmp_path):
    # Greedy text of this model falls into a loop, and so never ends.
    flags = ["-m", model, "-ngl", NGL, "-c", 65536, "-t", 1, "--chat-template-file", TEMPLATE, "--temp", 0, "-p", "hi"]
    log = tmp_path / "log"
    with on_terminal(*flags, log=log) as (process, _):
        wait_until(lambda: b"[reasoning]" in log.read_bytes(), "the reply")
        process.send_signal(signal.SIGINT)
        wait_until(lambda: log.read_bytes().endswith(b"\n> "), "the prompt")
        assert b"[stopped]" in log.read_bytes()
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == -signal.SIGINT


@pytest.mark.parametrize("flags", [[], ["-m", "a.gguf", "--url", "http://127.0.0.1:1"]])
def test_it_needs_one_model_or_one_server(flags):
    assert "name either a model" in run("chat", *flags, status=2).stderr
