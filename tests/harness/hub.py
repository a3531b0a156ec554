"""A fake Hugging Face Hub on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote

COMMIT = "0" * 40
TIMEOUT_SECONDS = 10  # the default of huggingface_hub


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.requests, self.fetched = {}, [], []
        self.tamper = lambda name, content: content  # None gives a 404; truncated content stalls the connection
        self.closing = Event()

    def get_environment(self, home):
        """Return the variables that point huggingface_hub at this server, and override inherited settings."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": str(TIMEOUT_SECONDS),
            "HF_HUB_DOWNLOAD_TIMEOUT": str(TIMEOUT_SECONDS),
            "NO_PROXY": "*",
        }

    def __enter__(self):
        Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        repo, _, rest = path.removeprefix("/api/models").partition(f"/{COMMIT}")
        *repo, kind = repo.strip("/").split("/") if COMMIT in path else (repo.strip("/"), "revision")
        if not (directory := self.server.repos.get("/".join(repo))):
            return self.send_body(404, b"")
        if kind == "resolve":
            return self.send_file(directory, rest[1:])
        files = [_build_entry(directory, file) for file in sorted(directory.rglob("*")) if file.is_file()]
        listing = files if kind == "tree" else {"id": "any/model", "sha": COMMIT, "siblings": files}
        return self.send_body(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def send_file(self, directory, name):
        content = (directory / name).read_bytes()
        if self.command == "HEAD":
            tag = hashlib.sha256(content).hexdigest()
            return self.send_body(200, b"", {"Content-Length": len(content), "ETag": tag, "X-Repo-Commit": COMMIT})
        self.server.fetched.append(name)
        if (sent := self.server.tamper(name, content)) is None:
            return self.send_body(404, b"")
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.send_body(206 if start else 200, sent[start:], {"Content-Length": len(content) - start})
        return len(sent) < len(content) and self.server.closing.wait()

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for key, value in (headers or {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _build_entry(directory, file):
    """Return the listing entry of `file`, with the keys of both the tree and the revision API."""
    content, name = file.read_bytes(), file.relative_to(directory).as_posix()
    size, git_id = len(content), hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "rfilename": name, "size": size, "oid": git_id, "blobId": git_id}
    if file.suffix == ".safetensors":
        digest = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": digest, "sha256": digest, "size": size, "pointerSize": 1}
    return entry
