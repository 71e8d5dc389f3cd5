"""The image and the manifest, as far as they can be checked without Docker or a cluster."""

import re
import shutil
import subprocess

import pytest
from live_server import ROOT, LiveServer, make_model

yaml = pytest.importorskip("yaml")
kubernetes_validate = pytest.importorskip("kubernetes_validate")

FOLDER = ROOT / "deploy" / "kubernetes"
OBJECTS = {item["kind"]: item for item in yaml.safe_load_all((FOLDER / "outrider.yaml").read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]
CONTAINER = POD["spec"]["containers"][0]


@pytest.mark.parametrize("kind", OBJECTS)
def test_the_manifest_follows_the_schemas(kind):
    kubernetes_validate.validate(OBJECTS[kind], kubernetes_validate.latest_version(), strict=True)


def test_every_selector_finds_the_pods():
    monitor = yaml.safe_load((FOLDER / "pod-monitor.yaml").read_text())
    labels = POD["metadata"]["labels"]
    assert OBJECTS["Service"]["spec"]["selector"] == labels
    for item in (OBJECTS["Deployment"], OBJECTS["PodDisruptionBudget"], monitor):
        assert item["spec"]["selector"]["matchLabels"] == labels


def test_the_pods_flags_probes_and_metric_are_the_programs(tmp_path):
    (tmp_path / "api-key").write_text("key")
    flags = [flag.replace("/secrets", str(tmp_path)) for flag in CONTAINER["args"]]
    (tmp_path / "pod.conf").write_text("\n".join(flags))  # a file, so that the test's own -m and -ngl override it
    with LiveServer("--config", tmp_path / "pod.conf", "-m", make_model("qwen35-tiny", tmp_path), "-c", 1024) as server:
        assert "is ignored" not in server.log()
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.request(CONTAINER[probe]["httpGet"]["path"])[0] == 200
        assert server.request("/metrics")[0] == 401
        metrics = server.request("/metrics", headers={"Authorization": "Bearer key"})[1].decode()
    name = OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"]["metric"]["name"]
    assert re.search(rf"^{name} 0$", metrics, re.MULTILINE)
    (rule,) = yaml.safe_load((FOLDER / "adapter-values.yaml").read_text())["rules"]["custom"]
    assert rule["seriesQuery"].startswith(name + "{")


@pytest.mark.skipif(not shutil.which("hadolint"), reason="needs hadolint")
def test_the_dockerfile_passes_hadolint():
    result = subprocess.run(["hadolint", ROOT / "deploy" / "Dockerfile"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
