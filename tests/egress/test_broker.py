"""The Broker's own life, seen from the caller. The test plays the client, with sockets of real jails."""

import gc
import os
import socket
import sys
import threading
import time

import pytest
from egress.egress_servers import Echo

from jailer._base.errors import SandboxClosedError, UnsupportedError
from jailer._egress.broker import Broker
from jailer._policy.network import Rule, Secret

QUERY = b"\0\7\1\0\0\1\0\0\0\0\0\0\4good\4test\0\0\1\0\1"


@pytest.fixture
def spaces(jail):
    """For each of two jails with no broker yet, a function that makes sockets in its network."""
    return [jail(resolve={})._session.jail.network.sockets for _ in range(2)]


def started(space, server, secrets=None, on_decision=lambda decision: None):
    broker = Broker(
        [Rule(server.entry())], {"good.test": "127.0.0.1"}, secrets or {}, on_decision=on_decision
    )
    broker.start(space)
    return broker


def connect(space, server):
    udp, tcp = space([(socket.AF_INET, socket.SOCK_DGRAM), (socket.AF_INET, socket.SOCK_STREAM)])
    with udp:
        udp.settimeout(10)
        udp.sendto(QUERY, ("127.64.0.1", 53))
        tcp.settimeout(10)
        tcp.connect((socket.inet_ntoa(udp.recv(512)[-4:]), server.port))
    return tcp


def echoes(client):
    client.send(b"\0")
    return client.recv(1) == b"\0"


def threads():
    return sum(thread.name == "jailer-egress" for thread in threading.enumerate())


def test_brokers_share_one_thread_and_close_leaves_nothing(spaces, serve):
    server = serve(Echo)
    gc.collect()
    before = set(os.listdir("/proc/self/fd"))
    brokers = [started(space, server) for space in spaces]
    with connect(spaces[0], server) as first, connect(spaces[1], server) as second:
        assert all(echoes(client) for client in (first, second, first, second))
        assert threads() == 1
        brokers[0].close()
        with pytest.raises(ConnectionError):
            echoes(first)
        assert echoes(second)
        brokers[1].close()
        brokers[1].close()
    for _ in range(500):  # the server's own ends close on its own threads
        if set(os.listdir("/proc/self/fd")) == before:
            break
        time.sleep(0.01)
    assert (set(os.listdir("/proc/self/fd")), threads()) == (before, 0)
    with pytest.raises(SandboxClosedError):
        brokers[0].allow("other.test")


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_has_brokers_of_its_own_and_leaves_the_parents_alone(spaces, serve, jail):
    server = serve(Echo)
    broker = started(spaces[0], server)
    with connect(spaces[0], server) as client:
        assert echoes(client)
        if (child := os.fork()) == 0:
            try:
                broker.close()
                with pytest.raises(SandboxClosedError):
                    broker.disconnect()
                own = jail(resolve={})._session.jail.network.sockets
                broker = started(own, server)
                gc.collect()
                os._exit(0 if echoes(connect(own, server)) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert echoes(client)
    with connect(spaces[0], server) as client:
        assert echoes(client)
    broker.close()


def test_decisions_come_first_and_hold_no_secret_or_query(spaces, serve):
    server, decisions = serve(), []
    secrets = {
        "A": Secret("fixed-value", hosts=["good.test"]),
        "B": Secret(lambda: "fresh", hosts=["good.test"]),
    }
    broker = started(
        spaces[0], server, secrets, lambda decision: (time.sleep(0.05), decisions.append(decision))
    )
    assert broker.secret_values() == {"fixed-value"}
    with connect(spaces[0], server) as client:
        key = broker.environment()["B"].encode()
        client.send(b"GET /fixed-value?q HTTP/1.1\r\nHost: good.test\r\nKey: %s\r\n\r\n" % key)
        client.send(b"GET / HTTP/1.1\r\nHost: a\x1bb\r\n\r\n")
        assert any(b" 403 " in data for data in iter(lambda: client.recv(999), b""))
        assert [(d.allowed, d.host, d.port, d.method, d.path) for d in decisions] == [
            (True, "good.test", server.port, None, None),
            (True, "good.test", server.port, "GET", "/***********"),
            (False, "a%1Bb", server.port, None, None),
        ]
    broker.close()
    assert broker.secret_values() == {"fixed-value", "fresh"}


def test_what_cannot_be_recorded_is_not_let_through(spaces, serve):
    server = serve()
    broker = started(spaces[0], server, on_decision=lambda decision: 1 / 0)
    with connect(spaces[0], server) as client:
        client.send(b"GET / HTTP/1.1\r\nHost: good.test\r\n\r\n")
        assert (client.recv(12), server.connections) == (b"HTTP/1.1 502", 0)
    broker.close()


def test_a_client_that_gives_up_ends_the_servers_connection(spaces, serve):
    server, arrived, ended = serve(), threading.Event(), threading.Event()
    server.routes["/"] = lambda h: (arrived.set(), h.rfile.read(), ended.set())
    broker = started(spaces[0], server)
    with connect(spaces[0], server) as client:
        client.send(b"GET / HTTP/1.1\r\nHost: good.test\r\n\r\n")
        assert arrived.wait(10)
    assert ended.wait(10)
    broker.close()


def test_a_plain_allowlist_needs_no_certificates_and_no_cryptography(monkeypatch):
    monkeypatch.setitem(sys.modules, "jailer._egress.authority", None)
    broker = Broker([Rule("good.test")], {}, {}, on_decision=print)
    assert (broker.environment(), list(broker.files())) == ({}, ["/etc/resolv.conf"])
    with pytest.raises(UnsupportedError, match=r"jailer\[tls\]"):
        Broker([Rule("good.test", methods=["GET"])], {}, {}, on_decision=print)
