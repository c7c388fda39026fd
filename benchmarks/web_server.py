"""The server for the group `network`, on loopback. It prints its ports, and ends with its stdin.

Given a certificate and a key, it serves TLS on a second port.
"""

from __future__ import annotations

import socketserver
import ssl
import sys
import threading

_MEBIBYTE = bytes(1 << 20)
_crowds: dict[int, threading.Barrier] = {}


class _Handler(socketserver.StreamRequestHandler):
    """/bytes/N sends N MiB. /crowd/N answers only when N requests are waiting together."""

    def handle(self) -> None:
        _, kind, number = self.rfile.readline().split()[1].split(b"/")
        while self.rfile.readline().strip():
            pass
        count = int(number)
        if kind == b"crowd":
            _crowds.setdefault(count, threading.Barrier(count, timeout=30)).wait()
            count = 0
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % (count << 20)
        )
        for _ in range(count):
            self.wfile.write(_MEBIBYTE)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


def main(certificate: list[str]) -> None:
    servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2 if certificate else 1)]
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate[0], certificate[1])
        servers[1].socket = context.wrap_socket(servers[1].socket, server_side=True)
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print(*(server.server_address[1] for server in servers), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1:])
