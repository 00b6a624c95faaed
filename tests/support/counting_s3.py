"""Just enough of S3 on loopback to store objects, and to count the requests for them."""

import io
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def unchunked(file):
    chunks = []
    while size := int(file.readline().partition(b";")[0], 16):
        chunks.append(file.read(size))
        file.readline()
    while file.readline().strip():  # its trailers
        pass
    return b"".join(chunks)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_): ...

    def reply(self, body=b"", code=200, size=None, **headers):
        self.server.requests[self.command] += 1
        self.send_response(code)
        for name, value in ({"Content-Length": size or len(body), "ETag": '"1"'} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            data = unchunked(self.rfile)
        else:
            data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        return unchunked(io.BytesIO(data)) if self.headers["Content-Encoding"] else data

    def do_PUT(self):
        url = urlsplit(self.path)
        number = int(parse_qs(url.query).get("partNumber", [0])[0])
        self.server.parts.setdefault(url.path, {})[number] = self.body()
        self.reply()

    def do_POST(self):
        self.body()
        name = "Initiate" if "uploads" in self.path else "Complete"
        result = f"{name}MultipartUploadResult"
        self.reply(f"<{result}><UploadId>1</UploadId></{result}>".encode())

    def parts(self):
        return [each for _, each in sorted(self.server.parts.get(self.path, {}).items())]

    def do_HEAD(self):
        self.reply(code=200 if self.parts() else 404, size=sum(map(len, self.parts())))

    def do_GET(self):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        whole = b"".join(self.parts())
        stated = {"Content-Range": f"bytes {first}-{last}/{len(whole)}"}
        self.reply(whole[first : last + 1], 206, **stated)


@contextmanager
def counting_s3():
    """Yields a mirror's URI, and the number of requests so far by their method."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.parts = Counter(), {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        options = f"scheme=http&region=none&endpoint_override=127.0.0.1:{server.server_port}"
        try:
            yield f"s3://made:up@bucket/run?{options}", server.requests
        finally:
            server.shutdown()
