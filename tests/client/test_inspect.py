"""outrider inspect plan and measure."""

import json

import pytest
from stand_in_gpu import run_with, stand_in_gpu

MIB, GIB = 2**20, 2**30


def inspect(part, model, *flags, **gpu):
    result = run_with(stand_in_gpu(**gpu), "inspect", part, "-m", model, "-t", 1, "--json", *flags)
    assert result.stdout, result.stderr
    return result, json.loads(result.stdout)


def pools_by_name(report):
    return {pool["name"]: pool for pool in report["pools"]}


def test_a_plan_adds_up_and_follows_the_flags(model):
    result, small = inspect("plan", model, "-c", 4096, "-np", 2, "--port", 1, "--api-key", "k")
    assert result.returncode == 0 and small["fits"]
    assert (small["gpu_layers"], small["context_tokens"], small["sequences"]) == (small["layers"], 4096, 2)
    assert list(pools_by_name(small)) == ["host", "cuda:0"]
    for pool in small["pools"]:
        assert 0 < sum(pool["purposes"].values()) == pool["planned_bytes"] <= pool["budget_bytes"]
    _, large = inspect("plan", model, "-c", 262144, "-np", 2)
    assert large["pools"][1]["planned_bytes"] > small["pools"][1]["planned_bytes"]


def test_a_plan_runs_no_kernel(model):
    assert inspect("plan", model, "-ngl", 99, crash_in="kernel")[0].returncode == 0


def test_a_plan_in_words(model):
    _, report = inspect("plan", model, "-ngl", 0, "-c", 4096)
    result = run_with({}, "inspect", "plan", "-m", model, "-ngl", 0, "-c", 4096, "-t", 1)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["planned", f"{report['pools'][0]['planned_bytes'] / MIB:.1f}"] in rows
    assert ["weights", f"{report['pools'][0]['purposes']['weights'] / MIB:.1f}"] in rows


def test_a_plan_that_does_not_fit(model):
    result, report = inspect("plan", model, "-ngl", 0, "-c", 2**22, "--memory-limit", "512M")
    assert result.returncode == 1 and not report["fits"] and report["refusal"] in result.stderr
    assert report["pools"][0]["planned_bytes"] > report["pools"][0]["budget_bytes"] == 512 * MIB


@pytest.mark.parametrize(
    ("device", "name", "budget_bytes"),
    [("unified:128G", "unified", 120 * GIB), ("discrete:24G", "cuda:0", 24 * GIB - 384 * MIB)],
)
def test_a_plan_for_a_machine_that_is_not_here(model, tmp_path, device, name, budget_bytes):
    result, report = inspect("plan", model, "--assume-device", device, "-ngl", 2, event_file=tmp_path / "events")
    assert result.returncode == 0 and report["gpu_layers"] == 2 and not (tmp_path / "events").exists()
    assert pools_by_name(report)[name]["budget_bytes"] == budget_bytes


def test_a_plan_downloads_nothing(tmp_path):
    env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": "not-an-address"}
    result = run_with(env, "inspect", "plan", "-hf", "owner/repo")
    assert result.returncode == 1 and "outrider fetch" in result.stderr and "no complete copy" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "gpu, plan or measure"),
        (["plan"], "-m PATH"),
        (["measure", "-m", "a", "--layers", "some"], "all, half or auto"),
        (["measure", "-m", "a", "--contexts", "4m"], "--contexts"),
    ],
)
def test_bad_command_lines(arguments, cause):
    result = run_with({}, "inspect", *arguments)
    assert result.returncode > 0 and cause in result.stderr


def test_a_sweep_measures_what_fits_and_skips_the_rest(model, tmp_path):
    flags = ("--layers", "half,0", "--contexts", "64k,4096k", "--memory-limit", "512M")
    result, report = inspect("measure", model, *flags, use_file=tmp_path / "use")
    split, skipped, cpu, _ = report["points"]
    assert [point["status"] for point in report["points"]] == ["measured", "skipped"] * 2, result.stderr
    assert "more than its budget" in skipped["cause"]
    assert (split["gpu_layers"] > 0, split["context_tokens"], list(pools_by_name(cpu))) == (True, 65536, ["host"])
    # The pools were filled, and the stand-in's memory was seen from outside.
    assert cpu["pools"][0]["measured_bytes"] > cpu["pools"][0]["purposes"]["kv_cache"] > 8 * MIB
    device = pools_by_name(split)["cuda:0"]
    assert device["measured_bytes"] == split["gauges"]["device_sampled"] == split["gauges"]["device_of_process"]
    assert device["planned_bytes"] >= device["measured_bytes"] > device["purposes"]["kv_cache"]
    is_under = any(pool["verdict"] == "under" for point in report["points"] for pool in point["pools"])
    assert result.returncode == is_under  # a sanitizer's own memory is in no plan


@pytest.mark.parametrize("flags", [(), ("--assume-device", "unified:8G")])
def test_a_plan_under_the_peak_fails(model, tmp_path, flags):
    gpu = {"use_file": tmp_path / "use", "leaked_mib": 2000, "hides_processes": 1}
    result, report = inspect("measure", model, "-ngl", 99, "-c", 256, *flags, **gpu)
    (point,) = report["points"]
    assert result.returncode == 1 and point["pools"][-1]["verdict"] == "under"
    assert point["pools"][-1]["measured_bytes"] > 2000 * MIB and "device_of_process" not in point["gauges"]


def test_a_sweep_without_nvml(model):
    result, report = inspect("measure", model, "-ngl", 99, "-c", 256, nvml_error=9)
    assert report["points"][0]["status"] == "measured" and "cannot be sampled" in result.stderr


def test_a_point_that_fails_says_where_and_why(model):
    result, report = inspect("measure", model, "-ngl", 99, "-c", 256, failing_allocation=2)
    assert result.returncode == 1 and "out of memory" in result.stderr
    assert report["points"][0]["cause"] == "the child exited with status 1 while loading the model"
