"""The units, as systemd's own checker reads them. Nothing here starts one."""

import os
import re
import shutil
import subprocess

import pytest
from live_server import BINARY, ROOT

SERVICES = ["outrider.service", "outrider@.service"]
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs the package systemd")


def directives(unit):
    return re.findall(r"^(\w+)=(.*)$", (ROOT / "systemd" / unit).read_text(), re.MULTILINE)


def analyze(*arguments):
    env = os.environ | {"SYSTEMD_LOG_LEVEL": "notice"}
    result = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, env=env)
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def units(tmp_path):
    """Copies that name the built program, since the checker wants it to exist."""
    for name in [*SERVICES, "outrider.socket"]:
        text = (ROOT / "systemd" / name).read_text()
        (tmp_path / name).write_text(text.replace("ExecStart=outrider ", f'ExecStart="{BINARY}" '))
    return tmp_path


@needs_systemd
@pytest.mark.parametrize("name", ["outrider.service", "outrider@1.service", "outrider.socket"])
def test_verify_has_nothing_to_say(units, name):
    status, text = analyze("verify", units / name)
    assert (status, [line for line in text.splitlines() if "outrider" in line]) == (0, [])


@needs_systemd
def test_verify_would_notice_a_slip(units):
    unit = units / "outrider.service"
    unit.write_text(unit.read_text().replace("ProtectHome=", "ProtectHoem="))
    assert "ProtectHoem" in analyze("verify", unit)[1]


@needs_systemd
def test_the_sandbox_is_tight(units):
    status, text = analyze("security", "--offline=true", "--threshold=30", units / "outrider.service")
    assert status == 0, text


@needs_systemd
def test_the_filter_allows_the_calls_of_cuda_and_of_the_probe():
    def calls(group):
        names = analyze("syscall-filter", group)[1].split()[1:]
        return set(names).union(*(calls(name) for name in names if name.startswith("@")))

    allowed = calls(dict(directives("outrider.service"))["SystemCallFilter"])
    assert set("ioctl mmap mprotect mlock mbind get_mempolicy sched_setaffinity memfd_create".split()) <= allowed
    assert set("clone clone3 vfork execve wait4 kill prlimit64 madvise fadvise64 alarm".split()) <= allowed


@pytest.mark.parametrize("unit", SERVICES)
def test_nothing_shuts_out_the_gpu(unit):
    harmful = "PrivateDevices DevicePolicy DeviceAllow ProtectClock MemoryDenyWriteExecute ProcSubset PrivateUsers"
    assert not set(harmful.split()) & dict(directives(unit)).keys()


def test_the_template_differs_only_in_what_names_its_instance():
    single, template = (set(directives(unit)) for unit in SERVICES)
    assert {name for name, _ in single - template} == {"Description", "RuntimeDirectory"}
    assert all("%i" in value for _, value in template - single)
