"""A STAND-IN for the Hugging Face Hub, which pods cannot reach.

It serves one gated repository under any name. `push` moves a branch, also while pods start.
"""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_standin"

_ROUTES = {
    "tree": r"/api/models/[^/]+/[^/]+/tree/(?P<revision>[^/]+)",
    "lookup": r"/api/models/[^/]+/[^/]+(/revision/(?P<revision>[^/]+))?",
    "file": r"/[^/]+/[^/]+/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


class Hub(ThreadingHTTPServer):
    def __init__(self, host, folder):
        super().__init__((host, 0), _Handler)
        self.url, self.downloaded = f"http://{host}:{self.server_port}", set()
        self.commits, self.branches = {}, {}  # the files of each commit; the commit of each branch
        self.push(folder)
        self.lookups = []  # the branch of each request that named one
        self.after_lookup = lambda: None
        self.failures = {}  # by route, the status, body and headers to answer with
        self.weights_may_go = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @property
    def files(self):
        return self.commits[self.branches["main"]]

    def push(self, folder, branch="main"):
        """Points the branch at a commit of the folder's files, and returns that commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _hash(repr([(name, _hash(data)) for name, data in files.items()]).encode())
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def client_env(self, cache):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(cache)}

    def __exit__(self, *_):
        self.weights_may_go.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        matches = {route: re.fullmatch(pattern, path) for route, pattern in _ROUTES.items()}
        route = next((route for route, found in matches.items() if found), None)
        if route is None:
            return self._send(404, b"")
        if route in hub.failures:
            return self._send(*hub.failures[route])
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        commit = revision = unquote(matches[route]["revision"] or "main")
        if revision in hub.branches:
            commit = hub.branches[revision]
            hub.lookups.append(revision)
            hub.after_lookup()
        if commit not in hub.commits:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if route == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": _hash(data)}
                for path, data in files.items()
            ]
            return self._send(200, json.dumps(entries).encode())
        if route == "lookup":
            info = {"id": "m", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self._send(200, json.dumps(info).encode())
        name = unquote(matches[route]["file"])
        if self.command == "GET":
            hub.downloaded.add(name)
            if name.endswith(".safetensors"):
                hub.weights_may_go.wait(240)
        return self._send(200, files[name], {"X-Repo-Commit": commit, "ETag": _hash(files[name])})

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")


def _hash(data):
    return hashlib.sha1(data).hexdigest()
