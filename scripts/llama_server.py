"""Runs llama-server (b9222) on this machine's loopback address, for tests.

with serving("--model", "bge.gguf", "--reranking") as post:
    post("/rerank", query="...", documents=["..."])
"""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager

from llama_cpp import program

HOST = "127.0.0.1"
_SECONDS = 120


def free_port():
    with socket.create_server((HOST, 0)) as unused:
        return unused.getsockname()[1]


def _request(port, path, body=None):
    with closing(http.client.HTTPConnection(HOST, port, timeout=_SECONDS)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        reply = connection.getresponse()
        content = json.load(reply)
    if reply.status != http.HTTPStatus.OK:
        raise ConnectionError(f"llama-server answered {reply.status}: {content}")
    return content


def _is_ready(port):
    try:
        return bool(_request(port, "/health"))
    except ConnectionError:
        return False


@contextmanager
def serving(*arguments, port=None):
    """Gives a function that posts its keywords to a path, and returns the answer."""
    port = port or free_port()
    own = ["--host", HOST, "--port", port, "--threads", 1, "--no-warmup"]
    command = list(map(str, [program("llama-server"), *arguments, *own]))
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + _SECONDS
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield lambda path, **body: _request(port, path, body)
        finally:
            server.kill()
