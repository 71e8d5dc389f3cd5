"""The install, the tarball and the .deb of the build that OUTRIDER_BINARY lies in, each serving from another folder."""

import hashlib
import re
import shutil
import subprocess

import pytest
from live_server import BINARY, ROOT, LiveServer, make_model

BUILD = BINARY.parent
UNITS = {"outrider.service", "outrider@.service", "outrider.socket"}
LEFT_TO_THE_SYSTEM = r"ld-|lib(c|m|mvec|gcc_s|stdc\+\+|curl|ssl|crypto|systemd|z)\.so"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pack(generator, folder, pattern):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder)
    (package,) = folder.glob(pattern)
    checksum = package.with_name(package.name + ".sha256").read_text().split()[0]
    assert checksum == hashlib.sha256(package.read_bytes()).hexdigest()
    return package


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model("qwen35-tiny", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def generate(binary, model):
    with LiveServer("-m", model, "-c", 256, "-t", 1, binary=binary) as server:
        assert server.request("/")[0] == 200
        fields = {"prompt": [300, 417], "n_predict": 8, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        return server.post("/completion", fields)["tokens"]


def check_install(prefix, model):
    program = prefix / "bin" / "outrider"
    tokens = generate(program, model)
    assert len(tokens) == 8 and tokens == generate(BINARY, model)
    assert re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", run("readelf", "-d", program)) == ["$ORIGIN/../lib/outrider"]
    assert {path.name for path in (prefix / "lib/systemd/system").iterdir()} == UNITS
    assert (prefix / "share/doc/outrider/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert not (prefix / "include").exists()
    if (BUILD / "liboutrider-cuda.so").exists():
        report = subprocess.run([program, "inspect", "gpu", "--json"], capture_output=True, text=True).stdout
        assert f"{prefix}/lib/outrider/liboutrider-cuda" in report


def test_cmake_install(tmp_path, model):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    check_install(tmp_path / "prefix", model)


def test_the_tarball_runs_wherever_it_is_moved(tmp_path, model):
    run("tar", "xf", pack("TGZ", tmp_path / "packed", "*.tar.gz"))
    (unpacked,) = tmp_path.glob("outrider-*")
    prefix = unpacked.rename(tmp_path / "another name")
    check_install(prefix, model)

    program = prefix / "bin" / "outrider"
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "-d", program))
    bundled = [name for name in needed if not re.match(LEFT_TO_THE_SYSTEM, name)]
    found = dict(re.findall(r"(\S+) => (.*) \(0x", run("ldd", program)))
    licences = [path.name.removeprefix("lib") for path in (prefix / "share/doc/outrider/licenses").iterdir()]
    assert bundled
    for name in bundled:
        assert found[name].startswith(str(prefix))
        assert any(name.removeprefix("lib").startswith(licence) for licence in licences), name
    assert [path for path in (prefix / "lib/outrider").iterdir() if re.match(LEFT_TO_THE_SYSTEM, path.name)] == []


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs dpkg-dev")
def test_the_deb_installs_keeps_its_settings_and_purges(tmp_path, model):
    package = pack("DEB", tmp_path / "packed", "*.deb")
    assert "libspdlog" in run("dpkg-deb", "--field", package, "Depends")
    assert "Inst outrider" in run("apt-get", "--simulate", "--reinstall", "install", package)

    root = tmp_path / "root"  # it has no other package, so the dependencies were checked above
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", f"--log={tmp_path}/log", "--force-depends,not-root,script-chrootless,bad-path"]
    run(*dpkg, "--install", package)
    check_install(root / "usr", model)
    assert list((root / "usr/lib/outrider").glob("libspdlog*")) == []

    settings = root / "etc/outrider/outrider.env"
    assert settings.stat().st_mode & 0o077 == 0
    settings.write_text("LLAMA_ARG_MODEL=mine.gguf\n")
    run(*dpkg, "--install", package)
    assert settings.read_text() == "LLAMA_ARG_MODEL=mine.gguf\n"
    run(*dpkg, "--purge", "outrider")
    assert not settings.exists() and not (root / "usr/bin/outrider").exists()
