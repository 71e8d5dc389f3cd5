"""Drivers, modules and their faults, with stand-ins for both."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from live_server import BINARY, PATIENCE_S, LiveServer, wait_until
from stand_in_gpu import FOLDER, run_with, stand_in_gpu
from tiny_model import complete

MIB = 2**20
MODULE, MODULE_12 = "liboutrider-cuda.so", "liboutrider-cuda12.so"
NEVER = 10 * PATIENCE_S  # as --gpu-wait, it fails a test that waits where that cannot help


def inspect_gpu(env, *flags, binary=BINARY):
    result = run_with(env, "inspect", "gpu", "--json", *flags, binary=binary)
    return result.returncode, json.loads(result.stdout)


def refusal(model, env, *flags):
    result = run_with(env, "serve", "-m", model, "--port", 0, "-ngl", 99, "--gpu-wait", NEVER, *flags)
    assert result.returncode == 1, result.stderr
    assert "Remedy: " in result.stderr and "-ngl 0 uses the CPU" in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def both_modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    for name in (MODULE, MODULE_12):
        shutil.copy(FOLDER / MODULE, folder / name)
    return {"OUTRIDER_MODULE_DIR": str(folder)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cuda_version": 12040}, ["too old", "CUDA 12.4", "CUDA 13.0", "580 or later", MODULE_12]),
        ({"init_error": 803}, ["different versions", "error 803", "reboot"]),
        ({"init_error": 804}, ["forward-compatibility", "cuda-compat"]),
        ({"init_error": 34}, ["stub", "LD_LIBRARY_PATH"]),
        ({"init_error": 4242}, ["cuInit gave error 4242", "nvidia-smi"]),
        ({"capability": 70}, ["no module has code", "capability 7.0", "machine code: 75 80", MODULE_12]),
        ({"capability": 61}, ["capability 6.1", "7.0 or later"]),
        ({"capability": 130}, ["capability 13.0", "build Outrider on this machine"]),
        ({"kernel_error": 209}, ["no code for this card", "error 209", "Stand-in GPU (9.0)"]),
        ({"capability": 130, "ptx": 80, "kernel_error": 222}, ["PTX is newer", "upgrade"]),
        ({"crash_in": "driver"}, ["crashed", "while starting the driver", "for CUDA 13.0"]),
        ({"crash_in": "kernel"}, ["crashed", "while running a kernel", "Stand-in GPU"]),
    ],
)
def test_a_lasting_fault_ends_the_start_at_once(model, settings, words):
    message = refusal(model, stand_in_gpu(**settings))
    assert [word for word in words if word not in message] == []


def test_no_driver(model):
    env = stand_in_gpu() | {"LD_LIBRARY_PATH": ""}
    if run_with(env, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')", binary=sys.executable).returncode == 0:
        pytest.skip("this machine has a driver")
    assert "no NVIDIA driver" in refusal(model, env)
    status, report = inspect_gpu(env)
    assert (status, report["devices"], [pool["name"] for pool in report["pools"]]) == (0, [], ["host"])
    assert "install the NVIDIA driver" in report["fault"]["remedy"]


def test_both_versions_of_a_mismatched_driver_are_named(model, tmp_path):
    shutil.copy(FOLDER / "libcuda.so.1", tmp_path / "libcuda.so.580.95.05")
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580.95.05")
    (tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    (tmp_path / "proc/driver/nvidia/version").write_text(
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.133.20  Release Build\nGCC version:  gcc 12.2.0\n"
    )
    env = stand_in_gpu(init_error=803) | {"LD_LIBRARY_PATH": str(tmp_path)}
    message = refusal(model, env, "--system-root", tmp_path)
    assert "kernel module 570.133.20" in message and "libcuda.so.580.95.05" in message


def test_a_missing_or_damaged_file(model, tmp_path):
    env = stand_in_gpu() | {"OUTRIDER_MODULE_DIR": str(tmp_path)}
    assert f"no CUDA module ({MODULE}) in {tmp_path}" in refusal(model, env)
    assert "no CUDA module" in refusal(model, env | {"STAND_IN_INIT_ERROR": "100"})
    stand_in = (FOLDER / MODULE).read_bytes()
    (tmp_path / MODULE).write_bytes(stand_in.replace(b"libstdc++.so.6", b"libmissing.so6"))
    assert "libmissing.so6: cannot open" in refusal(model, env)
    (tmp_path / MODULE).write_bytes(stand_in[:10000])
    assert "reinstall Outrider" in refusal(model, env)
    shutil.copy(FOLDER / "libcuda.so.1", tmp_path / MODULE)
    assert "lacks the function outrider_describe_cuda_build" in refusal(model, env)


@pytest.mark.parametrize("states_interface", [True, False])
def test_a_module_of_another_build_is_never_used(model, tmp_path, states_interface):
    digest = re.search(rb'return "(\w+)"', (BINARY.parent / "kernels/cuda_loader/interface.cpp").read_bytes())[1]
    part = digest if states_interface else b"outrider_cuda_interface"
    (tmp_path / MODULE).write_bytes((FOLDER / MODULE).read_bytes().replace(part, b"0" * len(part)))
    env = stand_in_gpu() | {"OUTRIDER_MODULE_DIR": str(tmp_path)}
    message = refusal(model, env)
    assert "from another build" in message and "rebuild both" in message
    assert f"is {'0' * 16 if states_interface else 'not stated'}, and the program's is {digest.decode()}" in message
    plan = run_with(env, "inspect", "plan", "-m", model, "--assume-device", "discrete:8G")
    assert plan.returncode == 1 and "from another build" in plan.stderr

    shutil.copy(FOLDER / MODULE, tmp_path / MODULE_12)
    assert inspect_gpu(env)[1]["devices"][0]["module"] == str(tmp_path / MODULE_12)
    assert "from another build" in refusal(model, env | {"STAND_IN_CAPABILITY": "110"})


def test_a_gpu_that_is_not_there(model):
    assert "no CUDA2: the driver shows 2 GPUs" in refusal(model, stand_in_gpu(num_gpus=2), "-dev", "CUDA2")
    assert "unset CUDA_VISIBLE_DEVICES" in refusal(model, stand_in_gpu(init_error=100) | {"CUDA_VISIBLE_DEVICES": ""})


def test_a_driver_that_is_starting_is_waited_for(model, tmp_path):
    env = stand_in_gpu(init_error=100, ready_file=tmp_path / "ready")
    message = refusal(model, env, "--gpu-wait", 1)
    assert "waiting up to 1 s" in message and "sees no GPU" in message
    with LiveServer("-m", model, "-c", 256, "-ngl", 99, "--gpu-wait", NEVER, env=env, wait_for_model=False) as server:
        wait_until(lambda: "waiting up to" in server.log(), "the wait")
        (tmp_path / "ready").touch()
        wait_until(lambda: server.request("/health")[0] == 200, "the model")
        assert "Stand-in GPU" in server.log()


def test_the_cpu_serves_if_no_layers_were_asked_for(model):
    env = stand_in_gpu(init_error=100)
    with LiveServer("-m", model, "-c", 256, "-ngl", "auto", "--gpu-wait", NEVER, env=env) as fallback:
        assert len(complete(fallback)["tokens"]) == 12
        assert "sees no GPU" in fallback.log() and "Remedy: " in fallback.log()


def test_ngl_0_never_loads_the_driver(model, tmp_path):
    env = stand_in_gpu(event_file=tmp_path / "events")
    with LiveServer("-m", model, "-c", 256, "-ngl", 0, env=env) as server:
        complete(server)
        assert str(FOLDER) not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert not (tmp_path / "events").exists()
    with LiveServer("-m", model, "-c", 256, "-ngl", 99, env=env) as server:
        events = [line.split() for line in (tmp_path / "events").read_text().splitlines()]
        assert [name for name, _ in events] == ["loaded", "init"]  # one probe, and no context
        assert str(server.process.pid) not in [process for _, process in events]


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({}, MODULE),
        ({"cuda_version": 12020}, MODULE_12),
        ({"capability": 70}, MODULE_12),
        ({"capability": 110}, MODULE),
        ({"kernel_error": 209}, MODULE_12),
        ({"crash_in": "kernel"}, MODULE_12),
    ],
)
def test_the_module_that_suits_is_chosen(both_modules, settings, chosen):
    status, report = inspect_gpu(stand_in_gpu(**settings) | both_modules)
    assert status == 0 and os.path.basename(report["devices"][0]["module"]) == chosen


def test_the_server_loads_the_module_that_passed(model, both_modules):
    with LiveServer("-m", model, "-c", 256, "-ngl", 99, env=stand_in_gpu(crash_in="kernel") | both_modules) as server:
        assert "Stand-in GPU, CUDA 12" in server.log() and len(complete(server)["tokens"]) == 12


@pytest.mark.parametrize("folder", ["bin", "lib/outrider"])
def test_where_modules_are_found(tmp_path, folder):
    prefix = tmp_path / 'an "odd" folder'
    for name in ("bin", "lib/outrider"):
        (prefix / name).mkdir(parents=True)
    binary = shutil.copy(BINARY, prefix / "bin")
    module = shutil.copy(FOLDER / MODULE, prefix / folder)
    (tmp_path / "link").symlink_to(binary)
    _, report = inspect_gpu(stand_in_gpu() | {"OUTRIDER_MODULE_DIR": ""}, binary=tmp_path / "link")
    assert report["devices"][0]["module"] == module


@pytest.mark.parametrize(
    ("settings", "free_mib"), [({}, 15384), ({"nvml_error": 9}, 15084), ({"mig_slices": 2}, 15084)]
)
def test_free_memory_comes_from_nvml_or_else_from_a_context(settings, free_mib):
    status, report = inspect_gpu(stand_in_gpu(taken_mib=1000, num_gpus=2, **settings))
    assert status == 0 and [device["free_bytes"] for device in report["devices"]] == [free_mib * MIB] * 2
    assert [pool["name"] for pool in report["pools"]] == ["host", "cuda:0", "cuda:1"]
    assert report["pools"][1]["budget_bytes"] == (free_mib - 256) * MIB


def test_inspect_gpu_in_words():
    good = run_with(stand_in_gpu(integrated=1, capability=121), "inspect", "gpu")
    assert good.returncode == 0 and "ran a kernel" in good.stdout and "\nunified " in good.stdout
    bad = run_with(stand_in_gpu(kernel_error=214), "inspect", "gpu")
    assert bad.returncode == 1 and "uncorrectable" in bad.stdout and "remedy: reset the GPU" in bad.stdout


def test_a_probe_works_where_children_are_reaped_unasked():
    command = ["bash", "-c", 'trap "" CHLD; exec "$0" inspect gpu', BINARY]
    env = os.environ | stand_in_gpu()
    assert subprocess.run(command, env=env, capture_output=True, timeout=PATIENCE_S).returncode == 0
