"""The real program, started as llama-server's units and containers start it."""

import os
import subprocess

import pytest
from live_server import BINARY, NGL, PATIENCE_S, LiveServer, wait_until


def run(*arguments, **variables):
    return subprocess.run(
        [BINARY, *arguments], capture_output=True, text=True, env=os.environ | variables, timeout=PATIENCE_S
    )


def test_variables_alone_start_a_server(model, tmp_path):
    settings = {"MODEL": model, "PORT": 0, "CTX_SIZE": 256, "N_GPU_LAYERS": NGL, "ALIAS": "by-variable", "NO_MMAP": 1}
    env = os.environ | {f"LLAMA_ARG_{name}": str(value) for name, value in settings.items()}
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen([BINARY], env=env, stderr=output) as process:
        try:
            wait_until(lambda: process.poll() is not None or "ready: " in log.read_text(), "the start")
        finally:
            process.terminate()
    assert process.returncode == 0 and "ready: by-variable" in log.read_text()
    assert log.read_text().count("LLAMA_ARG_NO_MMAP is ignored") == 1


def test_a_file_from_windows_with_flags_of_an_old_unit(model, tmp_path):
    config = tmp_path / "server.conf"
    config.write_text(f'Model = "{model}"\nctx_size = 256\nalias = by-file\n', encoding="utf-8-sig", newline="\r\n")
    old = "--no-mmap --mlock -fa -cb --jinja -ctk f16 --no-context-shift --chat-template chatml".split()
    with LiveServer("--config", config, *old) as server:
        assert server.get("/v1/models")["data"][0]["id"] == "by-file"
        assert server.log().count(" is ignored: ") == 5
        prompt = server.post("/apply-template", {"messages": [{"role": "user", "content": "a"}]})["prompt"]
        assert prompt == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory"), ("large", "1 MiB")])
def test_a_file_that_cannot_be_read(tmp_path, name, cause):
    (tmp_path / "large").write_text("#" * (2**20 + 1))
    result = run("--config", tmp_path / name)
    assert result.returncode == 2 and str(tmp_path / name) in result.stderr and cause in result.stderr


def test_a_template_with_a_syntax_error_stops_start_up(model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}\n{% if %}")
    result = run("-m", model, "--port", "0", "--chat-template-file", tmp_path / "chat.jinja")
    assert result.returncode == 1 and "--chat-template-file cannot be read: line 2" in result.stderr


def test_offline_takes_a_named_file_from_llama_servers_cache(model, tmp_path):
    snapshot = tmp_path / "models--owner--repo" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "tiny-Q4_K_M.gguf").write_text("the default, which is not a model")
    (snapshot / "wanted.gguf").symlink_to(model)
    env = {"LLAMA_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_ENDPOINT": "no-scheme://unused"}
    with LiveServer("-hf", "owner/repo", "-hff", "wanted.gguf", "--offline", "-c", 256, env=env) as server:
        assert "using the cached copy" not in server.log()  # as it says after trying the hub


def test_help_needs_no_valid_environment():
    assert run("--help", LLAMA_ARG_PORT="x", LLAMA_ARG_ENDPOINT_METRICS="x").returncode == 0
