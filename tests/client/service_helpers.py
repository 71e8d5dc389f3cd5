"""What the tests of listening, keys, logs and the life cycle share."""

import http.client
import json
import signal
import socket
import ssl
import subprocess
import time
from contextlib import closing

from live_server import BINARY, NGL, PATIENCE_S, LiveServer, wait_until

SMALL = ("-c", 256, "-np", 2, "-t", 1)


def serve(model, *flags, **options):
    return LiveServer("-m", model, *SMALL, *flags, **options)


def failed_start(model, *flags, env=None):
    """The standard error of a start that must fail with status 1."""
    command = [str(part) for part in (BINARY, "-m", model, "--port", 0, "-ngl", NGL, *SMALL, *flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=env)
    assert result.returncode == 1, result.stderr
    return result.stderr


def ask(connection, method, path, fields=None, headers=None):
    """Closes the connection, and returns the response with its body in `text`."""
    with closing(connection):
        connection.request(method, path, None if fields is None else json.dumps(fields), headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def connect_to_file(path):
    connection = http.client.HTTPConnection("localhost", timeout=PATIENCE_S)
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(path))
    return connection


def make_certificate(folder):
    """Writes cert.pem and key.pem, and returns a client's context that trusts only them."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=outrider -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert.pem")


def reload(server):
    count = server.log().count("reloaded")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log().count("reloaded") > count, "the reload")


class Manager:
    """Stands in for systemd's end of the notify socket."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.socket.setblocking(False)
        self.env = {"NOTIFY_SOCKET": str(path), "WATCHDOG_USEC": "200000"}
        self.lines = []

    def listen(self, is_over):
        """For a thread, since the server blocks when the socket's short queue is full."""
        while not is_over.is_set():
            try:
                self.lines += self.socket.recv(4096).decode().split("\n")
            except BlockingIOError:
                time.sleep(0.005)

    def wait_for(self, start, after=0):
        """The index of the first line from `after` on that starts so."""

        def found():
            return [i for i, line in enumerate(self.lines) if i >= after and line.startswith(start)]

        return wait_until(found, start)[0]
