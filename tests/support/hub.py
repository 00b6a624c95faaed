"""A mirror of the Hugging Face hub on loopback. It serves files by name, and no listing."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT, NEWER = "c0ffee" + "0" * 34, "decade" + "0" * 34


@contextmanager
def outage():
    """A hub that fails every request. Yields the address, and the files asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.extend(re.findall(r"/resolve/\w+/(.*)", self.path))
            self.send_error(503)

        do_GET = do_HEAD

    with _served(Handler) as address:
        yield address, asked


@contextmanager
def mirror(root, *, stale, moving):
    """Each folder `root/OWNER/NAME` is a repository. Yields the address, and the files sent.

    Only `stale` is served by commit and known to the API, which names a newer commit than the
    files of `main` do. `moving` gets a commit when its tokenizer is asked for.
    """
    sent, commits = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            by_commit = f"/{stale}/resolve/{NEWER}/"
            asked = self.path.replace(by_commit, f"/{stale}/resolve/main/")
            named = re.fullmatch(r"/([\w-]+/[\w-]+)/resolve/main/(\w[\w.-]*)", asked)
            path = named and root / named[1] / named[2]
            data = path.read_bytes() if path and path.is_file() else None
            if re.fullmatch(rf"/api/models/{stale}(/revision/main)?", self.path):
                data = json.dumps({"id": stale, "sha": NEWER}).encode()
            if path == root / moving / "tokenizer.json":
                commits[moving] = NEWER
            commit = NEWER if by_commit in self.path else commits.get(named and named[1], COMMIT)
            self.send_response(404 if data is None else 200)
            if data is not None:
                self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            elif path:
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if path.parent.exists() else "RepoNotFound"
                )
            elif "/tree/" in self.path and "additional_chat_templates" in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", str(len(data or b"")))
            self.end_headers()
            return data

        def do_GET(self):
            if (data := self.do_HEAD()) is not None:
                sent.append(self.path.rpartition("/")[2])
                self.wfile.write(data)

    with _served(Handler) as address:
        yield address, sent


@contextmanager
def _served(handler):
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
