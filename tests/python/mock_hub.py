"""A mock hub on 127.0.0.1, and the fixtures that point a program at it."""

import hashlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit

import pytest

REPO = "acme/tiny"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SECRET = "s3cret"
DATA = random.Random(0).randbytes(1_000_000)
WANTED = {
    "README.md": b"card",
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "LICENSE": b"",
    "additional_chat_templates/tool use.jinja": b"{{ tools }}",
    WEIGHTS: DATA,
}
UNWANTED = {"demo.py": b"a", "pytorch_model.bin": b"b", "consolidated.safetensors": b"c", "../LICENSE": b"d"}


def tag_of(name, data):
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Like the hub, redirects small files within its host and large ones to a storage host."""

    def log_message(self, *args):
        pass

    def reply(self, code, headers=(), body=b"", stop_at=None):
        self.send_response(code)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stop_at])

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append(
            SimpleNamespace(method=self.command, path=self.path, headers=self.headers, time=time.monotonic())
        )
        _, kind, rest = unquote(urlsplit(self.path).path).split("/", 2)
        if kind == "api":
            self.send_listing(hub, rest)
        elif kind in ("storage", "small"):
            self.send_file(hub, rest)
        else:
            self.redirect(hub, rest.split("/", 3)[3])

    do_HEAD = do_GET

    def send_listing(self, hub, path):
        repo, revision = path.removeprefix("models/").split("/revision/")
        if repo not in (REPO, *hub.other_repos):
            return self.reply(401)
        if revision not in ("main", "refs/pr/1", hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if hub.listing_stalls:
            return hub.finished.wait(30)
        if hub.listing_refusals:
            return self.reply(*hub.listing_refusals.pop(0))
        listing = {
            "sha": hub.commit,
            "siblings": [{"rfilename": name} for name in hub.other_repos.get(repo, hub.files)],
        }
        self.reply(200, body=json.dumps(listing).encode())

    def redirect(self, hub, name):
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if name == WEIGHTS and hub.file_refusals.get(self.command):
            return self.reply(*hub.file_refusals[self.command].pop(0))
        data = hub.files[name]
        headers = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": f'"{hub.tags.get(name, tag_of(name, data))}"'}
        if name.endswith(".safetensors"):
            headers |= {
                "X-Linked-Size": len(data),
                "Location": f"{hub.storage}/storage/{quote(name)}?Signature={SECRET}",
            }
            return self.reply(302, headers, b"Found")
        self.reply(307, headers | {"Location": f"/small/{quote(name)}"}, b"Moved")

    def send_file(self, hub, name):
        data = hub.files[name]
        fault = hub.faults.pop(0) if name == WEIGHTS and self.command == "GET" and hub.faults else None
        if fault == "busy":
            return self.reply(503, body=b"Busy")
        if fault == "stall":
            return hub.finished.wait(30)
        if isinstance(fault, threading.Barrier):
            fault.wait(20)
        if fault == "denied":
            return self.reply(403)
        if fault == "slow":
            time.sleep(0.3)
        start = 0 if fault == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        body = {"corrupt": data[::-1], "long": data + b"!"}.get(fault, data)[start:]
        headers = {"ETag": f'W/"{tag_of(name, data)}"', "X-Repo-Commit": hub.commit}
        self.reply(206 if start else 200, headers, body, stop_at=1000 if fault == "cut" else None)


class Hub:
    def __init__(self):
        self.files = WANTED | UNWANTED
        self.commit = "a" * 40
        self.token = None
        self.tags = {}
        self.faults = []  # one for each request for the weights' contents
        self.listing_refusals = []  # the status and the headers for each request for the list of files
        self.file_refusals = {}  # the same for the weights, by method
        self.listing_stalls = False
        self.other_repos = {}  # each lists some of the files
        self.requests = []
        self.servers = []
        self.finished = threading.Event()
        self.endpoint, self.storage = self.serve(), self.serve()

    def serve(self, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def stop(self):
        self.finished.set()
        while self.servers:
            server = self.servers.pop()
            server.shutdown()
            server.server_close()

    def weight_requests(self):
        return [r for r in self.requests if r.method == "GET" and r.path.startswith("/storage/")]

    def shard(self, *names):
        del self.files[WEIGHTS]
        self.files[INDEX] = json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(names)}}).encode()


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.stop()


@pytest.fixture
def environment(hub, tmp_path):
    """Built from nothing, so that no token, proxy or cache of the user's takes part."""
    kept = {key: value for key, value in os.environ.items() if key == "LD_LIBRARY_PATH" or key.endswith("SAN_OPTIONS")}
    return kept | {"HOME": str(tmp_path), "HF_ENDPOINT": hub.endpoint}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ".cache/huggingface/hub/models--acme--tiny"


@pytest.fixture
def locate(build_dir, environment, tmp_path):
    def run(*args, expect="ok", saying="", umask=-1, **settings):
        command = [build_dir / "tests/hub/locate_driver", *args]
        done = subprocess.run(
            command, env=environment | settings, cwd=tmp_path, capture_output=True, timeout=30, umask=umask
        )
        assert (done.returncode, done.stderr) == (0, b"") and SECRET.encode() not in done.stdout
        result = SimpleNamespace(**json.loads(done.stdout))
        assert result.status == expect and saying in result.text, result
        return result

    return run


@pytest.fixture
def run_client(environment):
    pytest.importorskip("huggingface_hub")

    def run(code, **settings):
        command = [sys.executable, "-c", f"import huggingface_hub as hf\n{code}"]
        done = subprocess.run(command, env=environment | settings, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def contents(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }
