"""The jail's name server, as glibc, musl and a client of RFC 7766 meet it."""

import shutil
import subprocess

import pytest

from jailer._egress import dns, resolver

CLIENT = r"""
import socket, struct
SERVER = ("127.64.0.1", 53)
def query(number, name, flags=0x100):
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    return struct.pack("!6H", number, flags, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"
def framed(packet):
    return len(packet).to_bytes(2, "big") + packet
def answer(file):
    packet = file.read(int.from_bytes(file.read(2), "big"))
    return int.from_bytes(packet[:2], "big"), packet[3] & 15
"""
LOOKUP = """#include <netdb.h>
#include <stdio.h>
int main(int count, char **names) {
    struct addrinfo *found;
    for (int n = 1; n < count; n++) printf("%d ", getaddrinfo(names[n], 0, 0, &found) == 0);
}"""


def client(box, script):
    result = box.run(["python3", "-Sc", CLIENT + script])
    assert result.ok, result.stderr
    return result


def test_glibc_looks_up_over_tcp(jail, serve):
    server = serve()
    script = f"curl -sf -o /dev/null {server.url()} && echo reached; getent ahosts other.test"
    result = jail(allow_hosts=[server.entry()]).run(script, env={"RES_OPTIONS": "use-vc"})
    assert (result.stdout, [denial.target for denial in result.denials]) == ("reached\n", ["other.test"])


def test_queries_over_tcp_may_be_cut_anywhere_and_sent_without_waiting(jail):
    script = """
s = socket.create_connection(SERVER, 20); s.setsockopt(6, socket.TCP_NODELAY, 1); file = s.makefile("rb")
for byte in framed(query(1, "good.test")): s.send(bytes([byte]))
s.sendall(framed(query(2, "other.test")) + framed(query(3, "good.test").ljust(65535, b"\\0")))
s.sendall(framed(query(4, "good.test")[:-3]) + framed(query(5, "good.test", 0x2800)))
s.shutdown(socket.SHUT_WR)
print([answer(file) for _ in range(5)], file.read())"""
    codes = [dns.NO_ERROR, dns.NO_SUCH_NAME, dns.NO_ERROR, dns.FORMAT_ERROR, dns.NOT_IMPLEMENTED]
    assert client(jail(allow_hosts=["good.test"]), script).stdout == f"{list(enumerate(codes, 1))} b''\n"


def test_a_malformed_datagram_is_answered_and_a_reply_is_not(jail):
    script = """
s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(20); s.connect(SERVER)
s.send(query(1, "good.test", 0x8000)); s.send(query(2, "good.test")[:-3])
print(list(s.recv(512)[:4]))"""
    assert client(jail(allow_hosts=["good.test"]), script).stdout == f"[0, 2, 129, {dns.FORMAT_ERROR}]\n"


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="musl-gcc is not installed")
def test_musl_looks_up_a_name_of_one_label(jail, tmp_path):
    subprocess.run(
        ["musl-gcc", "-static", "-xc", "-o", tmp_path / "lookup", "-"], input=LOOKUP.encode(), check=True
    )
    box = jail(allow_hosts=["db", "good.test"])
    box.write_file("lookup", (tmp_path / "lookup").read_bytes())
    result = box.run("chmod +x lookup; ./lookup db db. good.test other", timeout=20)
    assert (result.stdout, [denial.target for denial in result.denials]) == ("1 1 1 0 ", ["other"])


def test_ten_times_too_many_tcp_clients_leave_udp_working(jail, monkeypatch):
    monkeypatch.setattr(resolver, "CLIENT_TIMEOUT", 600)
    script = f"""
held = []
for _ in range({10 * resolver.MAX_CLIENTS}):
    s = socket.create_connection(SERVER, 20)
    try:
        s.send(framed(query(1, "good.test")))
        if s.recv(99): held.append(s)
    except ConnectionError: pass
print(len(held), socket.gethostbyname("good.test"))"""
    assert client(jail(allow_hosts=["good.test"]), script).stdout == f"{resolver.MAX_CLIENTS} 127.64.0.2\n"


def test_a_tcp_client_that_never_finishes_its_query_is_dropped(jail, monkeypatch):
    monkeypatch.setattr(resolver, "CLIENT_TIMEOUT", 0.2)
    script = """
import time
s = socket.create_connection(SERVER, 20)
try:
    for _ in range(400): s.send(b"\\xff"); time.sleep(.05)
except ConnectionError: print("dropped")"""
    assert client(jail(allow_hosts=["good.test"]), script).stdout == "dropped\n"
