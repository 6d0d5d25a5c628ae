"""A stand-in for Hugging Face on loopback: the Hub, and the storage that it redirects to.

It counts what it sends, can be slow, and fails as a test tells it to.
"""

import hashlib
import json
import os
import re
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlparse

COMMIT, TOKEN = "1" * 40, "hf_made_up"
_ROUTE = re.compile(r"(?:/api)?(?:/models)?/(datasets/)?a/([^/]+)/(\w+)/([^/]+)/?(.*)")
_CHUNK = 1 << 18
_IN_GIT = (".json", ".md", ".txt", ".jinja")  # the Hub serves these itself


class Request(NamedTuple):
    method: str
    action: str  # revision, tree or resolve on the Hub, and "stored" on the storage
    repository: str
    revision: str
    file: str
    first: int | None  # of the range
    token: str | None
    link: int  # the number of the redirect that led to the storage


def files_in(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _size(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _chunks(content, start, end):
    with ExitStack() as stack:
        file = stack.enter_context(content.open("rb")) if isinstance(content, Path) else None
        for at in range(start, end, _CHUNK):
            size = min(_CHUNK, end - at)
            if file:
                file.seek(at)
            yield file.read(size) if file else content[at : at + size]


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, url = self.server.hub, urlparse(self.path)
        time.sleep(hub.latency)
        if not (route := _ROUTE.match(url.path)):
            return self.reply(404)
        kind, name, action, revision, file = (unquote(part or "") for part in route.groups())
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        link = int(url.query) if action == "stored" else 0
        token = self.headers.get("Authorization")
        first = asked and int(asked[1])
        request = Request(self.command, action, name, revision, file, first, token, link)
        with hub.lock:
            hub.requests.append(request)
            self.fault = hub.fault(request)
        if self.fault == "silence":
            self.close_connection = True
            return hub.closing.wait()
        if isinstance(self.fault, int | tuple):
            status, headers = self.fault if isinstance(self.fault, tuple) else (self.fault, {})
            return self.reply(status, **headers)
        if (files := hub.repositories.get(kind + name)) is None:
            return self.refuse(404, "RepoNotFound")
        if revision not in ("main", "v1", "refs/pr/1", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        if action == "revision":
            return self.reply(200, json.dumps({"id": f"a/{name}", "sha": COMMIT}).encode())
        if action == "tree":
            return self.list(files, file)
        if action == "resolve" and name in hub.gated and token != f"Bearer {TOKEN}":
            return self.refuse(401, "GatedRepo")
        if file not in files:
            return self.refuse(404, "EntryNotFound")
        content = files[file]
        tag = hashlib.sha256(bytes(content)).hexdigest()
        if action == "resolve" and not file.endswith(_IN_GIT):
            there = (
                f"{hub.storage}/{kind}a/{name}/stored/{COMMIT}/{quote(file)}?{len(hub.requests)}"
            )
            linked = {"X-Linked-Etag": tag, "X-Linked-Size": _size(content)}
            return self.reply(302, Location=there, **linked)
        return self.send_file(file, content, tag, None if self.fault == "no ranges" else asked)

    do_HEAD = do_GET

    def list(self, files, top):
        listing = [
            {"type": "file", "path": path, "size": _size(content), "oid": "0"}
            for path, content in files.items()
            if path.startswith(top)
        ]
        if listing:
            self.reply(200, json.dumps(listing).encode())
        else:
            self.refuse(404, "EntryNotFound")

    def send_file(self, name, content, tag, asked):
        hub, size, fault = self.server.hub, _size(content), self.fault
        start, end = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        start += fault == "other range"
        headers = {"ETag": tag}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size + (fault == 'other size')}"
        sent_end = (start + end + 1) // 2 if fault in ("cut", "short", "stall") else end
        self.start(206 if asked else 200, (sent_end if fault == "short" else end) - start, headers)
        for chunk in _chunks(content, start, sent_end) if self.command == "GET" else ():
            hub.take_turn(name, len(chunk))
            self.wfile.write(chunk)
        self.close_connection = fault in ("cut", "stall")
        if fault == "stall":
            hub.closing.wait()

    def start(self, status, size, headers):
        self.send_response(status)
        for header in ({"Content-Length": size, "X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(*header)
        self.end_headers()

    def reply(self, status, body=b"", **headers):
        self.start(status, len(body), headers)
        self.wfile.write(body if self.command == "GET" else b"")

    def refuse(self, status, code):
        self.reply(status, **{"X-Error-Code": code})

    def log_message(self, *_):
        pass


class MockHub:
    """`repositories` maps each name after "a/" to its files, which are bytes or paths.

    `fault` gets each `Request`, and may give a status, a status with headers, or one of "cut",
    "short", "stall", "silence", "no ranges", "other range" and "other size".
    """

    def __init__(self, repositories, latency, bytes_a_second):
        self.repositories, self.latency, self._rate = repositories, latency, bytes_a_second
        self.lock, self.closing, self._free_at = threading.Lock(), threading.Event(), 0
        self.gated, self.fault = set(), lambda request: None
        self.requests, self.sent = [], {}  # `sent` counts the bytes of each file

    def take_turn(self, name, size):
        """All connections share the one limit."""
        with self.lock:
            self.sent[name] = self.sent.get(name, 0) + size
            # A line buffers a little, so a thread that wakes late has not left it idle.
            self._free_at = due = max(self._free_at, time.monotonic() - 0.01) + size / self._rate
        time.sleep(max(due - time.monotonic(), 0))

    def environment(self, home, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        ours = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            # As for most users of Windows. Wine only pretends to make a link.
            "HF_HUB_DISABLE_SYMLINKS": str(os.name == "nt"),
            "NO_PROXY": "127.0.0.1",
        }
        return inherited | variables | ours


@contextmanager
def mock_hub(repositories, latency=0.0, bytes_a_second=float("inf")):
    hub, addresses = MockHub(repositories, latency, bytes_a_second), []
    with ExitStack() as stack:
        for _ in ("the Hub", "its storage"):
            server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
            server.hub, server.request_queue_size = hub, 64
            stack.enter_context(server).server_bind()
            server.server_activate()
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            addresses.append(f"http://127.0.0.1:{server.server_port}")
        hub.endpoint, hub.storage = addresses
        stack.callback(hub.closing.set)
        yield hub
