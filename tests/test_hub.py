"""hf:// sources: against a stand-in server on loopback, and against the real hub."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from safetensors.numpy import save

from q8codec import quantize_model, verify_model
from support import MODELS, Q8, TINY_Q8, normal

INDEX = {"weight_map": {"a.weight": "one.safetensors", "b.weight": "two.safetensors"}}
SHARDED = {
    "model.safetensors.index.json": json.dumps(INDEX).encode(),
    "one.safetensors": save({"a.weight": normal(2, 32)}),
    "two.safetensors": save({"b.weight": normal(2, 32)}),
}
SPLIT = {f"f16/{path.name}": path.read_bytes() for path in MODELS.glob("split-0*")}
FILES = SHARDED | SPLIT | {"pytorch_model.bin": b"unwanted", "q8.gguf": TINY_Q8.read_bytes()}
COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, name, _, revision, *file = map(
            unquote, urlparse(self.path).path.removeprefix("/api/models").split("/")
        )
        file = "/".join(file)
        if name != "model":
            self.reply(
                403 if name == "gated" else 404,
                error="GatedRepo" if name == "gated" else "RepoNotFound",
            )
        elif revision not in ("main", "v1", "refs/pr/1", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif self.path.startswith("/api"):
            listing = [
                {"type": "file", "path": path, "size": len(data), "oid": "0"}
                for path, data in FILES.items()
            ]
            self.reply(200, json.dumps(listing).encode())
        elif file in FILES:
            self.server.fetched.add(file)
            self.reply(200, FILES[file])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        tag = hashlib.sha256(body).hexdigest()
        for header in {
            "Content-Length": len(body),
            "ETag": tag,
            "X-Repo-Commit": COMMIT,
            "X-Error-Code": error,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def inspect(address, **variables):
            environment = {
                k: v for k, v in os.environ.items() if not k.startswith("HF_")
            } | variables
            environment |= {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path),
                "NO_PROXY": "127.0.0.1",
            }
            command = [*Q8, "inspect", f"hf://{address}", "--json"]
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        server.inspect = inspect
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "needed"),
    [
        ("a/model", SHARDED),
        ("a/model@v1/q8.gguf", ["q8.gguf"]),
        ("a/model@refs/pr/1/f16", SPLIT),
        ("a/model/f16/split-00002-of-00003.gguf", SPLIT),
    ],
)
def test_only_the_files_needed_are_fetched_and_then_work_offline(hub, address, needed):
    online = hub.inspect(address)
    assert online.returncode == 0, online.stderr
    assert hub.fetched == set(needed)
    assert hub.inspect(address, HF_HUB_OFFLINE="1").stdout == online.stdout


@pytest.mark.parametrize(
    ("address", "variables", "words"),
    [
        ("a/gated", {}, "gated"),
        ("a/gated/q8.gguf", {}, "gated"),
        ("a/absent", {}, "no such model"),
        ("a/model@v9", {}, "no such revision"),
        ("a/model/absent.gguf", {}, "no such file"),
        ("a/model", {"HF_HUB_OFFLINE": "1"}, "not in the cache"),
        ("gpt2", {}, "hf://owner/name"),
    ],
)
def test_messages(hub, address, variables, words):
    done = hub.inspect(address, **variables)
    assert done.returncode == 2
    assert words in done.stderr.splitlines()[-1].split(address)[-1]


@pytest.mark.download
def test_minilm(tmp_path):
    source, rmse = "hf://sentence-transformers/all-MiniLM-L6-v2", {}
    for method in ("reference", "refined"):
        quantize_model(source, tmp_path / method, method=method)
        report = verify_model(tmp_path / method, source)
        assert (report.ok, report.exact) == (True, method == "reference")
        rmse[method] = max(tensor.check.rmse for tensor in report.tensors if tensor.check)
    assert rmse["refined"] < rmse["reference"]
