"""Where the server listens, and what it asks of those who come: TLS, keys, origins and limits."""

import http.client
import os
import re
import resource
import socket
import ssl
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from live_server import BINARY, PATIENCE_S, wait_until
from service_helpers import ask, connect_to_file, failed_start, make_certificate, reload, serve
from tiny_model import body

PAGE = "https://app.example"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def status_with(server, key):
    return server.request("/v1/models", headers={"Authorization": f"Bearer {key}"})[0]


def test_tls_and_its_renewal(model, tmp_path):
    old = make_certificate(tmp_path)
    with serve(model, "--ssl-cert-file", tmp_path / "cert.pem", "--ssl-key-file", tmp_path / "key.pem") as server:

        def connect(context):
            return http.client.HTTPSConnection(*server.address, context=context, timeout=PATIENCE_S)

        assert server.url.startswith("https://")
        with socket.create_connection(server.address) as unfinished_handshake:
            unfinished_handshake.sendall(b"\x16\x03\x01")
            assert ask(connect(old), "POST", "/completion", body(stream=True)).text.count("data: ") == 13
        text = "".join(f" {chr(97 + i % 26)}" for i in range(50_000))  # many records each way
        assert ask(connect(old), "POST", "/tokenize", {"content": text}).text.count(",") == 49_999
        status, hint = server.request("/health")
        assert status == 400 and b"https://" in hint

        kept = connect(old)
        kept.connect()
        new = make_certificate(tmp_path)
        reload(server)
        assert ask(kept, "GET", "/health").status == ask(connect(new), "GET", "/health").status == 200
        with pytest.raises(ssl.SSLCertVerificationError):
            ask(connect(old), "GET", "/health")

        key = (tmp_path / "key.pem").read_bytes()
        make_certificate(tmp_path)
        (tmp_path / "key.pem").write_bytes(key)
        reload(server)
        assert "keeping the old certificate" in server.log() and ask(connect(new), "GET", "/health").status == 200


def test_bad_tls_files_stop_the_start(model, tmp_path):
    make_certificate(tmp_path)
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    assert "absent: No such file" in failed_start(model, "--ssl-cert-file", tmp_path / "absent", "--ssl-key-file", key)
    assert "use --ssl-key-file" in failed_start(model, "--ssl-cert-file", certificate, "--ssl-key-file", certificate)


def test_a_unix_socket(model, tmp_path):
    path = tmp_path / "a.sock"
    with socket.socket(socket.AF_UNIX) as killed_server:
        killed_server.bind(str(path))
    with serve(model, "--host", path):
        assert "Address already in use" in failed_start(model, "--host", path)
        assert ask(connect_to_file(path), "POST", "/completion", body()).status == 200
    assert not path.exists()
    path.write_text("precious")
    assert str(path) in failed_start(model, "--host", path) and path.read_text() == "precious"


@pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6")
def test_ipv6(model):
    with serve(model, "--host", "::1") as server:
        assert server.url.startswith("http://[::1]:") and server.get("/health") == {"status": "ok"}
        assert "no API key" not in server.log()


def test_an_open_api_beyond_loopback_is_warned_of(model):
    assert "warning: there is no API key" in failed_start("absent.gguf", "--host", "0.0.0.0")
    assert "no API key" not in failed_start("absent.gguf", "--host", "0.0.0.0", "--api-key", "k")


def test_keys_from_every_source_and_their_reload(model, tmp_path):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbfone\r\n\r\n# a comment\r\n  two \t\r\nthree")
    (tmp_path / "api-keys").write_text("credential\n")
    env = {"CREDENTIALS_DIRECTORY": str(tmp_path)}
    with serve(model, "--api-key", "flag", "--api-key-file", file, env=env) as server:
        assert {status_with(server, key) for key in ("one", "two", "three", "flag", "credential")} == {200}
        assert {status_with(server, key) for key in ("", "# a comment", "on", "four")} == {401}
        file.write_text("four\n")
        reload(server)
        assert [status_with(server, key) for key in ("one", "four", "flag", "credential")] == [401, 200, 200, 200]
        for damage in (lambda: file.write_text("\n"), file.unlink):
            damage()
            reload(server)
            assert [status_with(server, key) for key in ("", "four")] == [401, 200]
        assert server.log().count("keeping the old keys") == 2


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "no key"), (b" \r\n# none\n", "no key"), ("secret".encode("utf-16"), "UTF-8")]
)
def test_a_bad_key_file_never_leaves_the_api_open(model, tmp_path, content, cause):
    (tmp_path / "api-keys").write_bytes(content)
    assert cause in failed_start(model, "--api-key-file", tmp_path / "api-keys")
    assert cause in failed_start(model, env=os.environ | {"CREDENTIALS_DIRECTORY": str(tmp_path)})


@pytest.fixture(scope="module")
def guarded(model):
    flags = f"--api-prefix /llm --cors-origins {PAGE},http://localhost:3000/ --api-key k --max-body-size 1MiB --metrics"
    with serve(model, *flags.split()) as live:
        yield live


def test_the_prefix(guarded):
    paths = ["/llm/health?a=/b", "/health", "/llmhealth", "/llm/llm/health", "/llm/props"]
    assert [guarded.request(path)[0] for path in paths] == [200, 404, 404, 404, 401]
    assert ask(guarded.connect(), "GET", "/llm").headers["Location"] == "/llm/"


def test_responses_are_counted_by_route_and_never_by_a_clients_text(guarded):
    guarded.request("/llm/secret-path")
    guarded.request("/llm/tokenize", {})
    text = guarded.request("/llm/metrics", headers={"X-Api-Key": "k"})[1].decode()
    assert re.search(r'"other".*"404"|"404".*"other"', text) and re.search(r'"/tokenize".*"401"|"401".*"/tok', text)
    assert "secret-path" not in text + guarded.log()


def test_cors_is_off_unless_asked_for(server):
    headers = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    for method, path, status in [("GET", "/health", 200), ("OPTIONS", "/completion", 405)]:
        response = ask(server.connect(), method, path, headers=headers)
        assert response.status == status and "access-control" not in str(response.headers).lower()


def test_a_preflight_needs_no_key(guarded):
    def preflight(origin):
        headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-a"}
        return ask(guarded.connect(), "OPTIONS", "/llm/completion", headers=headers | {"Origin": origin})

    for origin in (PAGE, "http://localhost:3000"):
        response = preflight(origin)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (204, origin)
        assert response.headers["Access-Control-Allow-Headers"] == "authorization, x-a"
    for origin in (PAGE + ".other.example", "http://localhost:3001", "null"):
        response = preflight(origin)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)


@pytest.mark.parametrize(
    ("fields", "key", "status"),
    [(body(), "k", 200), (body(stream=True), "k", 200), ({}, "k", 400), ({}, "", 401), ({"a": "a" * 2**20}, "k", 413)],
    ids=["whole", "stream", "bad", "no key", "too large"],
)
def test_every_kind_of_response_has_the_cors_headers_and_the_id(guarded, fields, key, status):
    headers = {"Origin": PAGE, "X-Api-Key": key, "X-Request-Id": "my_id-1.2"}
    response = ask(guarded.connect(), "POST", "/llm/completion", fields, headers)
    assert (response.status, response.headers["X-Request-Id"]) == (status, "my_id-1.2")
    assert (response.headers["Access-Control-Allow-Origin"], response.headers["Vary"]) == (PAGE, "Origin")


def test_only_a_harmless_id_is_taken(server):
    offers = ["", "", "a b", 'a"', "a]", "é", "a" * 65]
    ids = {ask(server.connect(), "GET", "/health", headers={"X-Request-Id": o}).headers["X-Request-Id"] for o in offers}
    assert len(ids) == len(offers) and all(re.fullmatch("[0-9a-f]{16}", each) for each in ids)


def test_the_limit_on_descriptors_is_raised_and_running_out_is_survived(model):
    if b"__ubsan_handle" in BINARY.read_bytes():
        pytest.skip("UBSan opens a pipe to check an object's type, and reports a fault when it cannot")
    with serve(model, launcher=["prlimit", "--nofile=100:300"]) as server, ExitStack() as stack:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (300, 300)
        assert "--max-connections is lowered" in server.log()
        early = stack.enter_context(closing(server.connect()))
        early.request("GET", "/health")
        early.getresponse().read()
        num_open = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (num_open + 3, 300))
        with ExitStack() as crowd:
            for _ in range(20):
                crowd.enter_context(socket.create_connection(server.address))
            wait_until(lambda: "Too many open files" in server.log(), "the warning")
            assert ask(early, "POST", "/completion", body()).status == 200
        assert server.get("/health") == {"status": "ok"}
