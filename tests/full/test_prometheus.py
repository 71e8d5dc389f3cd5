"""The files of deploy/prometheus and deploy/grafana, against a real Prometheus that scrapes the real program."""

import json
import math
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from live_server import PATIENCE_S, ROOT, LiveServer, make_model, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs the package prometheus")

EXAMPLES = ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "outrider.json").read_text())
PANEL_QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
# One word over and over, which the n-gram drafter foresees.
REPEATING = {"prompt": [300, 301, 302] * 50, "n_predict": 40, "logit_bias": [[300, 100]]}


def promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], cwd=EXAMPLES, input=text, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


class Prometheus:
    def __init__(self, process, address):
        self._process, self._address = process, address
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, route, parameters=()):
        url = f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        with self._opener.open(url, timeout=PATIENCE_S) as response:
            return json.load(response)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", {"query": query})["result"]]

    def has_scraped(self):
        assert self._process.poll() is None, "Prometheus has ended"
        try:
            return self.values("up") == [1]
        except urllib.error.URLError:  # it is starting
            return False

    def wait_for_scrapes(self, count):
        query = "sum_over_time(up[1h])"
        goal = self.values(query)[0] + count
        wait_until(lambda: self.values(query)[0] >= goal, "scrapes")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_model("qwen35-tiny", tmp_path_factory.mktemp("model"))
    drafting = ["--spec-type", "ngram-simple", "--spec-policy", "fixed"]
    awkward_name = 'a "b" \\ c'
    with LiveServer(
        "-m", model, "-c", 2048, "-np", 1, "--max-queue", 2, "-t", 1, "-a", awkward_name, "--metrics", *drafting
    ) as live:
        yield live


def send_traffic(server):
    """Cache hits, drafts, and more requests at once than the queue holds."""
    for _ in range(3):
        server.post("/completion", REPEATING)
    with ThreadPoolExecutor(16) as pool:

        def is_refused():
            return 503 in [status for status, _ in pool.map(server.request, ["/completion"] * 16, [REPEATING] * 16)]

        wait_until(is_refused, "a full queue")


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """Runs the example with only its target and its pace changed."""
    folder = tmp_path_factory.mktemp("prometheus")
    example = (EXAMPLES / "prometheus.yml").read_text()
    assert '"127.0.0.1:8080"' in example
    config = example.replace("127.0.0.1:8080", server.url.removeprefix("http://")).replace("15s", "1s")
    (folder / "prometheus.yml").write_text(config)
    shutil.copy(EXAMPLES / "alerts.yml", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", "--log.level=warn", *flags], cwd=folder) as process:
        try:
            running = Prometheus(process, address)
            wait_until(running.has_scraped, "the first scrape")
            for _ in range(2):  # a route's series begin with its first response, so a rate sees only later ones
                send_traffic(server)
                running.wait_for_scrapes(2)  # one may have been under way
            yield running
        finally:
            process.kill()


def fill_variables(query):
    return query.replace("$job", "outrider").replace("$instance", ".*").replace("$__rate_interval", "5m")


def check_has_data(prometheus, query):
    values = prometheus.values(query)
    assert values and all(map(math.isfinite, values)), f"{query} gave {values}"


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(command):
    status, output = promtool(*command.split())
    assert status == 0, output


def test_every_alert_has_a_test_in_which_it_fires():
    tests = yaml.safe_load((EXAMPLES / "alerts_test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]}
    assert fired == {rule["alert"] for rule in RULES}


def test_only_the_names_kept_from_llama_server_break_conventions(server):
    status, output = promtool("check", "metrics", text=server.request("/metrics")[1].decode())
    assert status == 3, output  # it was read, and there are remarks: on their colon, for one
    assert [line for line in output.splitlines() if line and not line.startswith("llamacpp:")] == []


def test_a_label_comes_through_whole(prometheus, server):
    [series] = prometheus.get("query", {"query": "outrider_info"})["result"]
    assert series["metric"]["model"] == server.get("/v1/models")["data"][0]["id"]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_watches_a_quantity_that_exists(prometheus, rule):
    check_has_data(prometheus, re.fullmatch(r"(.+) (?:==|>=?) [\d.]+", rule["expr"])[1])


def test_the_rules_run_and_a_full_queue_raises_its_alert(prometheus):
    wait_until(lambda: prometheus.values('ALERTS{alertname="OutriderRefusing"}'), "the alert")
    [group] = prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)


@pytest.mark.parametrize("name", PANEL_QUERIES)
def test_a_panel_has_data(prometheus, name):
    check_has_data(prometheus, fill_variables(PANEL_QUERIES[name]))


def test_the_variables_of_the_dashboard_have_values(prometheus, server):
    found = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            found[variable["name"]] = prometheus.get(f"label/{label}/values", {"match[]": fill_variables(selector)})
    assert found == {"job": ["outrider"], "instance": [server.url.removeprefix("http://")]}
