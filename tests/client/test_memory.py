"""The governor in the real program. /proc is a folder of the test's own."""

import json
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from live_server import BINARY, PATIENCE_S, LiveServer, wait_until

MIB = 1 << 20


def write_meminfo(root, available_mib):
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc" / "new").write_text(f"MemTotal: {64 << 20} kB\nMemAvailable: {available_mib << 10} kB\n")
    (root / "proc" / "new").replace(root / "proc" / "meminfo")


def metric(server, start):
    lines = server.request("/metrics")[1].decode().splitlines()
    return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(start))


def test_when_others_eat_the_memory_the_cache_goes_back_and_requests_wait(model, tmp_path):
    snapshots = 'outrider_memory_used_bytes{pool="host",purpose="snapshots"}'
    body = {"prompt": list(range(300, 400)), "n_predict": 4, "temperature": 0}
    write_meminfo(tmp_path, 32_000)
    with LiveServer("-m", model, "-c", 4096, "-t", 1, "--metrics", "--system-root", tmp_path) as server:
        expected = server.post("/completion", body)["content"]
        assert metric(server, snapshots) > 0

        write_meminfo(tmp_path, 100)
        wait_until(lambda: metric(server, "outrider_memory_short") == 1, "the shortage")
        wait_until(lambda: metric(server, snapshots) == 0, "the cache to go")
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(server.post, "/completion", body)
            wait_until(lambda: metric(server, "llamacpp:requests_deferred") == 1, "the request to wait")
            assert server.get("/health") == {"status": "ok"}
            assert not reply.done()
            write_meminfo(tmp_path, 32_000)
            assert (reply.result()["content"], reply.result()["timings"]["cache_n"]) == (expected, 0)
        assert metric(server, snapshots) > 0
        assert "other processes have taken the memory" in server.log()


def test_a_prompt_waits_if_its_pages_would_make_memory_short(model, tmp_path):
    write_meminfo(tmp_path, 32_000)
    flags = ("-c", 131072, "-t", 1, "--metrics", "--fit-target", 64, "--system-root", tmp_path)
    with LiveServer("-m", model, *flags) as server:
        write_meminfo(tmp_path, 40)  # more than half of the reserve, which is no shortage yet
        before = metric(server, "outrider_memory_used_bytes")
        connection = server.connect()
        connection.request("POST", "/completion", json.dumps({"prompt": [300] * 120_000}))
        wait_until(lambda: metric(server, "outrider_memory_short") == 1, "the pages to be denied")
        assert metric(server, "llamacpp:requests_deferred") == 1
        assert metric(server, "outrider_memory_used_bytes") - before <= 8 * MIB
        connection.close()


def test_loading_under_any_limit_of_address_space_ends_with_a_clear_error(model):
    """Each limit makes another allocation the one that fails, until the model loads."""
    if b"__asan_init" in BINARY.read_bytes():
        pytest.skip("AddressSanitizer needs terabytes of addresses")

    def start(limit_bytes, *arguments):
        def limit():
            resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))

        command = [BINARY, *map(str, arguments)]
        return subprocess.Popen(command, preexec_fn=limit, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    limits = iter(range(16 * MIB, 4096 * MIB, 3 * MIB))
    for limit_bytes in limits:  # until the libraries can be mapped
        with start(limit_bytes, "--version") as process:
            if process.wait(PATIENCE_S) == 0:
                break
    causes = set()
    for limit_bytes in limits:
        flags = ("--port", 0, "-ngl", 0, "-t", 2, "--threads-http", 1, "-c", 16384, "-np", 2)
        with start(limit_bytes, "serve", "-m", model, *flags) as process:
            line = ""
            for line in process.stdout:
                if "ready: " in line:
                    process.kill()
                    assert len(causes) > 2
                    return
            assert (process.wait(PATIENCE_S), "memory" in line) == (1, True), line
            causes.add(line)
    pytest.fail("the model never loaded")
