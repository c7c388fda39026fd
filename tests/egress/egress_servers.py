"""Servers on loopback for the jail to reach, or not to reach."""

import contextlib
import http.server
import json
import select
import socket
import socketserver
import ssl
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

LOOPBACK = {"good.test": "127.0.0.1", "other.test": "127.0.0.1"}


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class Server(socketserver.ThreadingTCPServer):
    """`routes` maps a path to bytes, or to a function of the handler. Any other path echoes the request."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, handler, context=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.context = context
        self.routes, self.seen, self.connections = {}, [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, client_address):
        self.connections += 1
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.context:
                request = stack.enter_context(self.context.wrap_socket(request, server_side=True))
            super().finish_request(request, client_address)

    def entry(self, name="good.test"):
        return f"{name}:{self.port}"

    def url(self, path="/", name="good.test"):
        return f"http{'s' if self.context else ''}://{name}:{self.port}{path}"


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def log_message(self, *args):
        pass

    def serve(self):
        headers = {key.lower(): value for key, value in self.headers.items()}
        self.server.seen.append(Seen(self.command, self.path, headers, self.read_body()))
        route = self.server.routes.get(urlsplit(self.path).path)
        if callable(route):
            return route(self)
        self.reply(json.dumps(headers).encode() if route is None else route)

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, body, status=200, **headers):
        self.start(status, Content_Length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def start(self, status=200, **headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


class Proxy(Web):
    """Tunnels every CONNECT to `server.behind`, whatever it names, and answers other requests itself."""

    def do_CONNECT(self):
        self.server.seen.append(
            Seen("CONNECT", self.path, {k.lower(): v for k, v in self.headers.items()}, b"")
        )
        self.close_connection = True
        if self.server.behind is None:
            return self.reply(str(self.headers).encode(), 407)
        with socket.create_connection(("127.0.0.1", self.server.behind.port)) as far:
            self.start()
            other = {far: self.connection, self.connection: far}
            while True:
                for ready in select.select(list(other), [], [])[0]:
                    if not (data := ready.recv(1 << 16)):
                        return None
                    other[ready].sendall(data)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            self.server.seen.append(data)
            self.request.sendall(data)
        self.request.sendall(b"<end>")


class Greeter(Echo):
    def handle(self):
        self.request.sendall(b"220 hello\r\n")
        super().handle()


def make_certificate(folder):
    """A server context for *.test names and the PEM file of its CA, made by openssl and not by jailer."""
    import subprocess

    common = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    names = ",".join(f"DNS:{name}.test" for name in ("good", "other", "proxy"))
    for options in (
        "-subj /CN=test-ca -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
        "-subj /CN=good.test -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:false -addext subjectAltName={names}",
    ):
        subprocess.run(f"{common} {options}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context, folder / "ca.pem"
