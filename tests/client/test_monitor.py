"""/metrics, /status and the built-in page's files, without a browser. tests/full/ has Prometheus and a browser."""

import json
import re
from contextlib import closing

import pytest
from live_server import ROOT, LiveServer, wait_until
from tiny_model import PROMPT, body, complete

PAGE = ROOT / "server" / "monitor" / "page"


def idle_metrics(server):
    def read():
        metrics = server.metrics()
        return metrics["outrider_load_ratio"] == 0 and metrics

    return wait_until(read, "an idle server")


def fetch(server, path):
    with closing(server.connect()) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response, response.read()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_in_every_histogram(server, stream):
    before = idle_metrics(server)
    assert server.request("/completion", body(stream=stream))[0] == 200
    grown = {name: value - before.get(name, 0) for name, value in idle_metrics(server).items()}
    for histogram in ("time_to_first_token", "queue", "request"):
        assert grown[f"outrider_{histogram}_seconds_count"] == 1
    assert grown["outrider_inter_token_seconds_count"] == 11
    assert grown["outrider_request_prompt_tokens_sum"] == len(PROMPT)
    assert grown["outrider_request_generated_tokens_sum"] == 12
    assert grown['outrider_requests_total{outcome="length"}'] == 1
    assert grown['outrider_http_responses_total{route="/completion",code="200"}'] == 1
    first_token, whole = (grown[f"outrider_{name}_seconds_sum"] for name in ("time_to_first_token", "request"))
    assert grown["outrider_queue_seconds_sum"] < first_token <= whole


def test_a_client_that_leaves_is_counted(server):
    abandoned = 'outrider_requests_total{outcome="abandoned"}'
    before = idle_metrics(server)[abandoned]
    with closing(server.connect()) as connection:
        connection.request("POST", "/completion", json.dumps(body(n_predict=-1, stream=True)))
        with connection.getresponse() as response:
            response.readline()
    assert wait_until(lambda: server.metrics()[abandoned] - before, "the count") == 1


def test_a_client_cannot_make_up_a_label(server):
    assert server.request("/made-up")[0] == 404
    metrics = server.metrics()
    assert metrics['outrider_http_responses_total{route="other",code="404"}'] >= 1
    assert not any("made-up" in name for name in metrics)


def test_memory_is_within_its_reservation_and_its_budget(server):
    complete(server)
    metrics = idle_metrics(server)
    used = {name: size for name, size in metrics.items() if name.startswith("outrider_memory_used_bytes")}
    assert used
    for name, size in used.items():
        assert size <= metrics[name.replace("_used_", "_reserved_")]
    for pool in server.get("/status")["pools"]:
        label = f'pool="{pool["name"]}"'
        reserved = sum(size for name, size in metrics.items() if "_reserved_" in name and label in name)
        assert 0 < reserved <= pool["budget_bytes"] == metrics[f"outrider_memory_budget_bytes{{{label}}}"]
        assert metrics[f"outrider_memory_measured_bytes{{{label}}}"] > 0
        assert sum(pool["used_bytes"].values()) == sum(size for name, size in used.items() if label in name)


def test_the_manual_lists_every_metric(server):
    served = set(re.findall(r"^# TYPE (\S+)", server.request("/metrics")[1].decode(), re.MULTILINE))
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"`((?:llamacpp:|outrider_)\w+)", manual)) == served


def test_the_page_needs_no_key_but_its_figures_do(model):
    with LiveServer("-m", model, "-c", 256, "-t", 1, "--api-key", "secret", "--api-prefix", "/llm") as server:
        for file in PAGE.iterdir():
            response, text = fetch(server, "/llm/" if file.name == "index.html" else f"/llm/page/{file.name}")
            assert (response.status, text) == (200, file.read_bytes())
            assert "default-src 'none'" in response.getheader("Content-Security-Policy")
        assert server.request("/llm/status")[0] == 401
        assert server.request("/llm/status", headers={"Authorization": "Bearer secret"})[0] == 200


def test_no_webui_turns_the_page_off(model):
    with LiveServer("-m", model, "-c", 256, "-t", 1, "--no-webui") as server:
        assert [server.request(path)[0] for path in ("/", "/page/main.js", "/status", "/health")] == [404] * 3 + [200]
