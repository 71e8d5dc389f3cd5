"""Many clients, clients that leave, and HTTP as real clients and proxies speak it."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from live_server import PATIENCE_S, LiveServer, wait_until
from tiny_model import MAX_SEQUENCES, body, complete

LONG_CONTEXT_TOKENS = 65536
ENDLESS = body(n_predict=-1)


@pytest.fixture(scope="module")
def single(model):
    """Runs one sequence at a time, for far longer than a test lasts if nothing cancels it."""
    with LiveServer("-m", model, "-c", LONG_CONTEXT_TOKENS, "-np", 1, "-ub", 64, "-t", 1, "--metrics") as live:
        yield live


def send(server, fields):
    connection = server.connect()
    connection.request("POST", "/completion", json.dumps(fields))
    return connection


def wait_for_load(server, running, queued):
    def matches():
        metrics = server.metrics()
        return (metrics["llamacpp:requests_processing"], metrics["llamacpp:requests_deferred"]) == (running, queued)

    wait_until(matches, f"{running} running and {queued} queued")


def read_response(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return response.status, json.load(response)


@pytest.fixture
def sock(server):
    with socket.create_connection(server.address, PATIENCE_S) as connection:
        yield connection


def test_clients_beyond_np_queue_and_get_their_own_replies(server):
    prompts = [[300 + i, 400 + i] for i in range(MAX_SEQUENCES * 8)]
    alone = [complete(server, prompt=prompt)["tokens"] for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: complete(server, prompt=prompt)["tokens"], prompts)) == alone


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_running_and_queued_requests(single, stream):
    before = single.metrics()["llamacpp:tokens_predicted_total"]
    running = send(single, ENDLESS | {"stream": stream})
    wait_for_load(single, 1, 0)
    queued = send(single, ENDLESS | {"stream": stream, "n": 2})
    wait_for_load(single, 1, 2)
    queued.close()
    wait_for_load(single, 1, 0)
    running.close()
    wait_for_load(single, 0, 0)
    assert single.metrics()["llamacpp:tokens_predicted_total"] - before < LONG_CONTEXT_TOKENS / 2
    assert len(complete(single)["tokens"]) == 12


def test_leaving_cancels_a_prefill(single):
    before = single.metrics()["llamacpp:prompt_tokens_total"]
    connection = send(single, body(prompt=[300] * (LONG_CONTEXT_TOKENS - 1)))
    wait_for_load(single, 1, 0)
    connection.close()
    wait_for_load(single, 0, 0)
    assert single.metrics()["llamacpp:prompt_tokens_total"] - before < LONG_CONTEXT_TOKENS - 1


def test_what_a_cancelled_prefill_computed_is_kept(single):
    def num_computed():
        return int(single.metrics()["llamacpp:prompt_tokens_total"] - before)

    before = single.metrics()["llamacpp:prompt_tokens_total"]
    connection = send(single, body(prompt=[301] * (LONG_CONTEXT_TOKENS - 1)))
    wait_until(lambda: num_computed() >= 256, "some of the prompt")
    connection.close()
    wait_for_load(single, 0, 0)
    num_kept = num_computed()
    assert complete(single, prompt=[301] * (num_kept + 200))["timings"]["cache_n"] >= num_kept
    assert "/completion abandoned" in single.log()


def test_one_connection_serves_many_requests(server):
    connection = server.connect()
    connection.connect()
    first_socket = connection.sock
    for fields, status in [(body(), 200), (body(stream=True), 200), ({}, 400), (body(), 200)] * 5:
        connection.request("POST", "/completion", json.dumps(fields))
        response = connection.getresponse()
        assert response.read() and response.status == status
    connection.request("HEAD", "/health")
    assert connection.getresponse().read() == b""
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200 and connection.sock is first_socket
    connection.close()


def test_chunked_upload(server):
    connection = server.connect()
    connection.request("POST", "/tokenize", iter([b'{"content"', b': " a"}']))
    assert json.load(connection.getresponse()) == {"tokens": [260]}
    connection.close()


def test_expect_100_continue(sock):
    sock.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 16\r\n\r\n")
    assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    sock.sendall(b'{"content":" a"}')
    assert read_response(sock) == (200, {"tokens": [260]})


def test_a_stream_over_http_1_0_is_not_chunked(sock):
    payload = json.dumps(body(stream=True)).encode()
    sock.sendall(b"POST /completion HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(payload), payload))
    head, events = sock.makefile("rb").read().split(b"\r\n\r\n")
    assert b"text/event-stream" in head and b"chunked" not in head
    assert [event[:7] for event in events.split(b"\n\n")] == [b"data: {"] * 13 + [b""]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"hello there\r\n\r\n", 400),
        (b"POST /completion HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /completion HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"POST /completion HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"POST /completion HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nfffffffff\r\n", 413),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 100_000 + b"\r\n\r\n", 431),
    ],
    ids=["not HTTP", "length", "chunk", "long body", "long chunk", "long header"],
)
def test_bad_http(sock, request_bytes, status):
    sock.sendall(request_bytes)
    got, reply = read_response(sock)
    assert got == reply["error"]["code"] == status


def test_a_client_that_uploads_too_much_still_gets_the_answer(server):
    status, reply = server.request("/completion", b" " * (33 << 20))
    assert status == 413 and b"limit" in reply
