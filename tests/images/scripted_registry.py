"""A registry on loopback whose answers a test writes."""

import contextlib
import http.server
import random
import threading

import pytest
from images.image_building import file, tar


@pytest.fixture
def scripted(layout):
    """Starts servers of one image. `script(request, body)` returns true if it has answered by itself."""
    noise = random.Random(1).randbytes(400_000).hex()
    manifest = layout.image(tar(file("a", noise)), compress=bytes)

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                if self.rfile.peek(1).startswith(b"\x16"):  # a TLS handshake
                    self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
                else:
                    super().handle()

        def do_GET(self):
            last = self.path.rpartition("/")[2]
            blob = layout.blob_path(manifest["digest"] if "/manifests/" in self.path else last)
            body = blob.read_bytes() if "/v2/app/" in self.path else b""
            if not self.server.script(self, body):
                self.reply(200, body)

        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in ({"Content_Length": len(body)} | headers).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body)
            return True

        def log_message(self, *arguments):
            pass

    with contextlib.ExitStack() as stack:

        def start(script):
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.script = script
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        start.expected = {"a": noise}
        yield start
