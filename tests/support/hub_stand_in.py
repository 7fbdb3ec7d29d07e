"""A STAND-IN for the Hugging Face Hub, which pods cannot reach. It serves one gated model."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_standin"
_COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, host, folder):
        super().__init__((host, 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.url, self.downloaded = f"http://{host}:{self.server_port}", set()
        self.weights_may_go = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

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
        files, name = self.server.files, self.path.partition("?")[0].rpartition("/")[2]
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": _hash(data)}
                for path, data in files.items()
            ]
            self._send(200, json.dumps(entries).encode())
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": path} for path in files]
            self._send(200, json.dumps({"id": "m", "sha": _COMMIT, "siblings": siblings}).encode())
        else:
            if self.command == "GET":
                self.server.downloaded.add(name)
                if name.endswith(".safetensors"):
                    self.server.weights_may_go.wait(240)
            self._send(200, files[name], {"X-Repo-Commit": _COMMIT, "ETag": _hash(files[name])})

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")


def _hash(data):
    return hashlib.sha1(data).hexdigest()
