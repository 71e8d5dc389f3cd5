"""deploy/nginx/outrider.conf in a real nginx, in front of two real replicas."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess

import pytest
from live_server import PATIENCE_S, ROOT, LiveServer, make_model, wait_until

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")
NUM_CONVERSATIONS = 24  # all fall to one replica once in eight million runs


class Proxy(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("proxy", timeout=PATIENCE_S)
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(str(self.path))


@contextlib.contextmanager
def nginx(folder, first_port, second_port):
    site = (ROOT / "deploy" / "nginx" / "outrider.conf").read_text()
    for old, new in [(":8080;", f":{first_port};"), (":8081;", f":{second_port};"), ("127.0.0.1:8000;", "unix:proxy;")]:
        assert site.count(old) == 1
        site = site.replace(old, new)
    paths = "".join(f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
    (folder / "nginx.conf").write_text(main)
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], cwd=folder) as process:
        try:
            wait_until(lambda: process.poll() is not None or (folder / "pid").exists(), "nginx")
            assert process.poll() is None
            with contextlib.closing(Proxy(folder / "proxy")) as proxy:
                yield proxy
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model("qwen35-tiny", tmp_path_factory.mktemp("model"))


def replica(model, name):
    return LiveServer("-m", model, "-c", 65536, "-t", 1, "-a", name, "--metrics")


@pytest.fixture(scope="module")
def replicas(model):
    with replica(model, "first") as first, replica(model, "second") as second:
        yield first, second


@pytest.fixture
def proxy(replicas, tmp_path):
    with nginx(tmp_path, *(server.address[1] for server in replicas)) as connection:
        yield connection


def answerer(proxy, messages, headers=None, **fields):
    body = json.dumps({"max_tokens": 1, **fields, "messages": messages})
    proxy.request("POST", "/v1/chat/completions", body, headers or {})
    response = proxy.getresponse()
    reply = response.read()
    assert response.status == 200, reply
    return json.loads(reply)["model"]


@pytest.mark.parametrize(
    "opening",
    [
        lambda text: {"role": "user", "content": text},
        lambda text: {"content": text, "role": "user"},
        lambda text: {"role": "user", "content": [{"type": "text", "text": text}]},
    ],
    ids=["role first", "content first", "parts"],
)
def test_conversations_spread_and_each_stays(proxy, opening):
    homes = set()
    for number in range(NUM_CONVERSATIONS):
        messages = [{"role": "system", "content": "Shared."}, opening(f'a "}}" \\ {number}')]
        home = answerer(proxy, messages)
        messages += [{"role": "assistant", "content": "b"}, {"role": "user", "content": f"c {number}"}]
        assert answerer(proxy, messages, padding="x" * 200_000) == home
        homes.add(home)
    assert homes == {"first", "second"}


def test_a_header_names_the_conversation(proxy):
    def answerer_of(session, text):
        return answerer(proxy, [{"role": "user", "content": text}], {"X-Session-Id": session})

    assert len({answerer_of("one", str(number)) for number in range(NUM_CONVERSATIONS)}) == 1
    assert len({answerer_of(str(number), "same") for number in range(NUM_CONVERSATIONS)}) == 2


def test_a_stopped_replicas_conversations_move(model, replicas, tmp_path):
    conversations = [[{"role": "user", "content": str(number)}] for number in range(NUM_CONVERSATIONS)]
    with replica(model, "leaving") as leaving, nginx(tmp_path, replicas[0].address[1], leaving.address[1]) as proxy:
        assert {answerer(proxy, messages) for messages in conversations} == {"first", "leaving"}
        leaving.stop()
        assert {answerer(proxy, messages) for messages in conversations} == {"first"}


def test_leaving_a_stream_stops_its_work(proxy, replicas):
    def total(name):
        return sum(server.metrics().get(name, 0) for server in replicas)

    proxy.request("POST", "/completion", json.dumps({"prompt": "a", "stream": True, "ignore_eos": True}))
    response = proxy.getresponse()
    assert response.readline().startswith(b"data: ")
    response.close()
    proxy.close()
    wait_until(lambda: total('outrider_requests_total{outcome="abandoned"}') == 1, "the cancellation")


def test_one_event_passes_while_the_stream_is_open(tmp_path):
    """A real replica would fill any buffer at once, so this one sends a single event and then waits."""
    with socket.create_server(("127.0.0.1", 0)) as slow, nginx(tmp_path, *[slow.getsockname()[1]] * 2) as proxy:
        proxy.timeout = 30
        slow.settimeout(PATIENCE_S)
        proxy.request("GET", "/stream")
        with slow.accept()[0] as upstream:
            upstream.recv(65536)
            # Not in chunks, since nginx may pass a whole chunk on even when it buffers.
            upstream.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ndata: a\n\n")
            assert proxy.getresponse().readline() == b"data: a\n"
