"""Runs llama.cpp's server, from the PATH, as an oracle."""

import http.client
import json
import socket
import subprocess
import tempfile
from pathlib import Path

from live_server import PATIENCE_S, wait_until


class LlamaServer:
    """It listens on a socket file of its own, so no port can be taken."""

    def __init__(self, model):
        self._folder = tempfile.TemporaryDirectory()
        self._socket = Path(self._folder.name) / "llama.sock"
        self._log = Path(self._folder.name) / "log"
        flags = ["--host", self._socket, "-c", 1024, "-np", 1, "-t", 1, "-ngl", 0, "-fa", "off", "--swa-full"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(["llama-server", "-m", model, *map(str, flags)], stdout=log, stderr=log)

    def __enter__(self):
        try:
            wait_until(self._is_ready, "llama-server")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text(errors="replace")[-3000:]
        try:
            return self._request("GET", "/health")[0] == 200
        except OSError:
            return False

    def _request(self, method, path, body=None):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE_S)
            connection.sock.connect(str(self._socket))
            connection.request(method, path, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def logprobs(self, prompt, num_tokens):
        """Of the likeliest tokens after the prompt, by id."""
        # A lone byte would be held back as part of a character, so a word is made to win. The bias is not reported.
        body = {"prompt": prompt, "n_predict": 1, "n_probs": num_tokens, "logit_bias": [[prompt[0], 100]]}
        status, reply = self._request("POST", "/completion", body)
        assert status == 200, reply
        return {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
