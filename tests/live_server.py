"""Runs the real program for a test. Needs only the standard library.

OUTRIDER_BINARY names the program (default build/outrider), and OUTRIDER_NGL its -ngl (default 0, the CPU).
"""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
BINARY = Path(os.environ.get("OUTRIDER_BINARY", ROOT / "build" / "outrider")).resolve()
NGL = os.environ.get("OUTRIDER_NGL", "0")
PATIENCE_S = 300  # only ends a test that hangs


def wait_until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return result


def make_model(shape: str, folder: Path) -> Path:
    subprocess.run([sys.executable, ROOT / "tools" / "make_model.py", shape, folder], check=True)
    return folder / f"{shape}.gguf"


class LiveServer:
    """`with LiveServer("-m", path, "-c", 4096) as server:` serves on a free port until the block ends.

    A server that has crashed by then, or whose status is not `exit_status`, fails the test with its log.
    `launcher` is a command that ends by replacing itself with the server. connect() speaks plain HTTP over TCP only.
    """

    def __init__(
        self,
        *flags: object,
        env: dict[str, str] | None = None,
        wait_for_model: bool = True,
        binary: Path = BINARY,
        exit_status: int = 0,
        launcher: Sequence[object] = (),
        stdin: int | None = None,
    ) -> None:
        self._exit_status = exit_status
        self._log = tempfile.NamedTemporaryFile(prefix="outrider-", suffix=".log")
        command = [str(part) for part in (*launcher, binary, "serve", "--port", 0, "-ngl", NGL, *flags)]
        environment = os.environ | (env or {})
        self.process = subprocess.Popen(command, stdin=stdin, stdout=self._log, stderr=self._log, env=environment)
        try:
            self.url = self._wait_for_log(r'listening on (\w+://[^\s"]+)')[1]
            if wait_for_model:
                self._wait_for_log(r"ready: ")
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise
        scheme, place = self.url.split("://", 1)
        host, port = (place, "0") if scheme == "unix" else place.rsplit(":", 1)
        self.address = (host.strip("[]"), int(port))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        status, log = self.stop(), self.log()
        self._log.close()
        if status != self._exit_status:
            raise RuntimeError(f"the server ended with status {status}:\n{log[-6000:]}")

    def _wait_for_log(self, pattern: str) -> re.Match[str]:
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log()), pattern)
        if match := re.search(pattern, self.log()):
            return match
        raise RuntimeError(f"the server ended with status {self.process.returncode}:\n{self.log()}")

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(how)
        try:
            return self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(*self.address, timeout=PATIENCE_S)

    def request(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> tuple[int, bytes]:
        """A GET without a body, else a POST. A body that is not bytes is sent as JSON."""
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = self.connect()
        try:
            connection.request("GET" if body is None else "POST", path, payload, headers or {})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def _succeed(self, path: str, body: Any) -> bytes:
        status, reply = self.request(path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {reply!r}")
        return reply

    def get(self, path: str) -> Any:
        return json.loads(self._succeed(path, None))

    def post(self, path: str, body: Any) -> Any:
        return json.loads(self._succeed(path, body))

    def stream(self, path: str, body: dict[str, Any]) -> list[Any]:
        """Every event's JSON; a closing [DONE] stays a string."""
        blocks = self._succeed(path, body | {"stream": True}).decode().split("\n\n")
        payloads = [block.removeprefix("data: ") for block in blocks if block.startswith("data: ")]
        return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]

    def metrics(self) -> dict[str, float]:
        """By name, labels included."""
        lines = self._succeed("/metrics", None).decode().splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}
