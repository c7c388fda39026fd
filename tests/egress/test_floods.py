"""Each channel from a jail into the broker, at ten times its limit."""

import os
import socket
import threading
import tracemalloc

import pytest
from egress.egress_servers import Greeter

from jailer import Rule
from jailer._egress import approvals, broker, forward, listeners, resolver, sniff

MIB = 1 << 20
TOO_LONG = 10 * sniff.MAX_HEAD
QUERY = r"lambda name: b'\0\1\1\0\0\1\0\0\0\0\0\0%c%s\4test\0\0\1\0\1' % (len(name), name)"


def python(box, script):
    result = box.run(["python3", "-Sc", "import socket\n" + script])
    assert result.ok, result.stderr
    return result


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def peak():
    """The most that the caller has allocated since the last call."""

    def measure():
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        return most

    tracemalloc.start()
    yield measure
    tracemalloc.stop()


def test_refused_lookups_and_questions(jail, tmp_path):
    asked = []
    box = jail(on_denied=asked.append, audit=tmp_path)
    script = f"""
s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(20); s.connect(('127.64.0.1', 53)); query = {QUERY}
for n in range({10 * approvals.MAX_QUESTIONS}): s.send(query(b'n%d' % n)); s.recv(512)"""
    result = python(box, script)
    (record,) = tmp_path.iterdir()
    assert (len(result.denials), len(asked)) == (64, approvals.MAX_QUESTIONS)
    assert record.read_text().count('"event":"network"') == 500


def test_queries_that_wait(jail):
    answer = threading.Event()
    box = jail(on_denied=lambda denial: answer.wait(30))
    script = f"""
s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(20); s.connect(('127.64.0.1', 53))
query, failed = ({QUERY})(b'other'), 0
for _ in range({10 * resolver.MAX_QUERIES}):
    s.send(query); s.send(query[:14])  # the second is malformed, and so answered at once
    while s.recv(512)[3] & 15 == 2: failed += 1
print(failed)"""
    try:
        assert int(python(box, script).stdout) == 9 * resolver.MAX_QUERIES
    finally:
        answer.set()


def test_allowed_names(jail):
    box = jail(allow_hosts=["*.test"])
    before = descriptors()
    python(box, f"for n in range({10 * listeners.MAX_LISTENERS // 3}): socket.gethostbyname(f'n{{n}}.test')")
    assert descriptors() - before < 20


def test_connections(jail, serve):
    server = serve(Greeter)
    script = f"""
where, held = (socket.gethostbyname('good.test'), {server.port}), []
for _ in range({10 * broker.MAX_CONNECTIONS}):
    if (s := socket.create_connection(where, 20)).recv(3): held.append(s)
print(len(held))"""
    result = python(jail(allow_hosts=[server.entry()]), script)
    assert (int(result.stdout), server.connections) == (broker.MAX_CONNECTIONS,) * 2


def test_forwarded_connections(box, monkeypatch):
    monkeypatch.setattr(forward, "MAX_CONNECTIONS", 16)
    script = """import socket
server, held = socket.create_server(('127.0.0.1', 8000)), []
while True: held.append(server.accept()[0]); held[-1].send(b'x')"""
    box.spawn(["python3", "-Sc", script])
    box.wait_for_port(8000)
    address = box.forward(8000)
    clients, served = [], 0
    for _ in range(160):
        clients.append(socket.create_connection(address, 20))
        served += len(clients[-1].recv(1))
    for client in clients:
        client.close()
    assert served == 16


HEAD = "b'POST / HTTP/1.1\\r\\nHost: good.test\\r\\n'"
CHUNKED = HEAD + " + b'Transfer-Encoding: chunked\\r\\n\\r\\n'"


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        (f"b'GET /' + b'a' * {TOO_LONG}", b"HTTP/1.1 431"),
        (f"{HEAD} + b'A: b\\r\\n' * {TOO_LONG // 6}", b"HTTP/1.1 431"),
        (f"b'\\r\\n' * {TOO_LONG // 2}", b"HTTP/1.1 431"),
        (f"{CHUNKED} + b'1;' + b' ' * {TOO_LONG}", b"HTTP/1.1 400"),
        (f"{CHUNKED} + b'0\\r\\n' + b'A: b\\r\\n' * {TOO_LONG // 6}", b"HTTP/1.1 400"),
        (f"b'\\x16\\3\\1\\0\\4\\1\\x0a\\0\\0' + b'\\x16\\3\\1\\0\\1a' * {TOO_LONG}", b"\x15\3\3\0\2\2\x31"),
    ],
    ids=["target", "headers", "empty lines", "chunk size", "trailers", "TLS hello"],
)
def test_a_message_that_is_too_long(jail, serve, peak, message, reply):
    server = serve()
    box = jail(allow_hosts=[Rule(server.entry(), methods=["GET", "POST"])])
    script = f"""s = socket.create_connection(('good.test', {server.port}), 20)
try: s.sendall({message})
except ConnectionError: pass
print(s.recv(12))"""
    peak()
    result = python(box, script)
    assert (result.stdout, len(result.denials)) == (f"{reply}\n", 1)
    assert peak() < 8 * MIB


def test_lines_of_blanks_that_would_take_h11_quadratic_time(jail, serve):
    server = serve()
    script = f"""
blanks = b' ' * 65000
for message in 10 * [{HEAD} + b'A:' + blanks + b'\\0\\r\\n\\r\\n', {CHUNKED} + b'1;' + blanks + b'\\nxx\\r\\n']:
    s = socket.create_connection(('good.test', {server.port}), 20); s.sendall(message); print(s.recv(12)[9:].decode())"""
    box = jail(allow_hosts=[Rule(server.entry(), methods=["POST"])])
    assert python(box, script).stdout.split() == ["400"] * 20


def test_a_client_that_does_not_read(jail, serve, peak):
    server, stalled, sent = serve(), threading.Event(), []

    def flood(handler):
        handler.start(Transfer_Encoding="chunked")
        handler.connection.settimeout(0.5)
        try:
            while len(sent) < 4096:
                sent.append(handler.chunk(bytes(65536)))
        finally:
            stalled.set()

    server.routes["/"] = flood
    box = jail(allow_hosts=[server.entry()])
    peak()
    box.spawn(f"curl -s {server.url()} | sleep 60")
    assert stalled.wait(30)
    assert 0 < len(sent) < 4096 and peak() < 8 * MIB
