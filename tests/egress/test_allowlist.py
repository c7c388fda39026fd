"""Names, ports, addresses and protocols, as a program in the jail meets them."""

import hashlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from egress.egress_servers import Echo, Greeter

from jailer._base.errors import PolicyError
from jailer._egress import approvals, broker, carrier, connection, listeners, names
from jailer._policy.network import Rule


def targets(result):
    return [denial.target for denial in result.denials]


def talk(box, server, script):
    """Run Python with `s` connected to the server."""
    start = f"import socket, time\nwhere = ('good.test', {server.port})\n"
    start += "s = socket.create_connection(where, 20)\n"
    return box.run(["python3", "-Sc", start + script])


def send(box, server, data):
    box.write_file("data", data)
    return talk(box, server, "s.sendall(open('data', 'rb').read()); print(s.makefile('rb').read().decode())")


def test_names_match_by_whole_labels_and_no_query_leaves(jail, host_names):
    box = jail(allow_hosts=["good.test", "*.wild.test"])
    known = ["good.test", "GOOD.Test.", "a.wild.test", "a.b.wild.test"]
    unknown = ["notgood.test", "a.good.test", "good.test.other.test", "wild.test", "notwild.test"]
    result = box.run(f"for n in {' '.join(known + unknown)}; do getent ahosts $n >/dev/null && echo $n; done")
    assert result.stdout.split() == known
    assert targets(result) == unknown
    assert result.denials[0].hint == 'add "notgood.test" to allow_hosts'
    assert host_names.asked == []


def test_the_jail_has_no_route_and_cannot_dial_the_hosts_loopback(jail, serve):
    server = serve()
    result = jail(allow_hosts=[server.entry()]).run(
        f"cat /proc/net/route; curl -s {server.url(name='127.0.0.1')}"
    )
    assert (result.exit_code, len(result.stdout.splitlines()), server.connections) == (7, 1, 0)


def test_another_port_gets_a_denial_and_a_403(jail, serve):
    good, other = serve(), serve()
    box = jail(allow_hosts=[good.entry(), other.entry("other.test")])
    for port in (80, other.port):
        result = box.run(f"curl -si http://good.test:{port}/")
        assert result.stdout.startswith("HTTP/1.1 403")
        assert targets(result) == [f"good.test:{port}"]
        assert result.denials[0].hint == f'add "good.test:{port}" to allow_hosts'
        assert result.denials[0].hint in result.stdout
    result = box.run("curl -sS https://good.test/")
    assert (targets(result), "access denied" in result.stderr) == (["good.test:443"], True)
    assert targets(box.run("cat </dev/tcp/good.test/22")) == ["good.test:22"]
    assert good.connections == other.connections == 0


def test_a_name_that_leads_to_loopback_needs_resolve(jail, serve, host_names):
    server = serve()
    host_names["good.test"] = ["127.0.0.1"]
    result = jail(allow_hosts=[server.entry()], resolve={}).run(f"curl -si {server.url()}")
    assert result.stdout.startswith("HTTP/1.1 403")
    assert (targets(result), server.connections) == ([server.entry()], 0)
    assert "resolve=" in result.denials[0].hint


def test_only_checked_addresses_are_dialled_and_each_in_turn(jail, serve, host_names, monkeypatch):
    server = serve()
    host_names["good.test"] = ["127.0.0.2", "127.0.0.1"]  # nothing listens on the first
    box = jail(allow_hosts=[server.entry()], resolve={})
    monkeypatch.setattr("jailer._egress.dial.is_public", lambda address: address == "127.0.0.2")
    result = box.run(f"curl -si {server.url()}")
    assert (result.stdout[:12], result.denials, server.connections) == ("HTTP/1.1 502", [], 0)
    monkeypatch.setattr("jailer._egress.dial.is_public", lambda address: True)
    assert box.run(f"curl -sf {server.url()}").exit_code == 0
    assert host_names.asked == ["good.test"]


def test_each_requests_host_is_checked(jail, serve):
    server = serve()
    box = jail(allow_hosts=[server.entry()])
    first = "GET /1 HTTP/1.1\r\nHost: Good.Test.\r\n\r\n"
    for second in (
        "GET /2 HTTP/1.1\r\nHost: other.test",
        "GET http://other.test/2 HTTP/1.1\r\nHost: good.test",
    ):
        result = send(box, server, f"{first}{second}\r\n\r\n")
        assert result.stdout.startswith("HTTP/1.1 200") and "HTTP/1.1 403" in result.stdout
        assert targets(result) == [server.entry("other.test")]
    assert [request.target for request in server.seen] == ["/1", "/1"]


@pytest.mark.parametrize(
    ("request_text", "status"),
    [
        ("CONNECT other.test:443 HTTP/1.1\r\nHost: good.test", 403),
        ("GET / HTTP/1.1\r\nHost: good.test:1", 403),
        ("GET / HTTP/1.1\r\nHost: good.test\r\nHost: other.test", 400),
        ("GET  /  http/1.1\r\nHost: other.test", 400),
        ("POST / HTTP/1.1\r\nHost: good.test\r\nContent-Length: 1\r\nTransfer-Encoding: chunked", 400),
        pytest.param("GET / HTTP/1.1\r\nHost: good.test\r\nA: " + "a" * 70_000, 431, id="long head"),
    ],
)
def test_doubtful_requests_are_refused(jail, serve, request_text, status):
    server = serve()
    result = send(jail(allow_hosts=[server.entry()]), server, request_text + "\r\n\r\n")
    assert result.stdout.startswith(f"HTTP/1.1 {status}")
    assert (len(result.denials), server.seen) == (1, [])


def test_a_request_sent_slowly_is_not_taken_for_another_protocol(jail, serve):
    server = serve()
    script = r"s.send(b'GE'); time.sleep(.3); s.send(b'T / HTTP/1.1\r\nHost: good.test\r\n\r\n'); s.recv(9)"
    assert talk(jail(allow_hosts=[server.entry()]), server, script).denials
    assert all("host" not in request.headers for request in server.seen)


def test_the_tls_server_name_is_checked(jail, serve):
    server = serve(tls=True)
    result = jail(allow_hosts=[server.entry()]).run(
        f"curl -sS --connect-to ::good.test: {server.url(name='other.test')}"
    )
    assert (result.exit_code, targets(result), server.seen) == (35, [server.entry("other.test")], [])


def test_a_redirect_is_a_new_request(jail, serve):
    good, other = serve(), serve()
    good.routes["/"] = lambda h: h.reply(b"", 302, Location=other.url(name="other.test"))
    result = jail(allow_hosts=[good.entry()]).run(f"curl -sL {good.url()}")
    assert (targets(result), other.connections) == (["other.test"], 0)


@pytest.mark.parametrize("tls", [False, True])
def test_methods_and_paths(jail, serve, tls):
    server = serve(tls=tls)
    box = jail(allow_hosts=[Rule(server.entry(), methods=["get"], paths=["/pub"])])
    curl = "curl -s --path-as-is -H 'X-HTTP-Method-Override: PUT' -H 'Upgrade: websocket'"
    assert box.run(f"{curl} -f '{server.url('/x/..//%70ub/a?q=/../1')}'").exit_code == 0
    for options, path, target in [
        ("-d x", "/pub/a?key=hidden", f"POST {server.entry()}/pub/a"),
        ("", "/public", f"GET {server.entry()}/public"),
        ("", "/pub/%2e%2e/admin", f"GET {server.entry()}/admin"),
        ("", "/pub/..%2fadmin", f"GET {server.entry()}/pub/..%2fadmin"),
    ]:
        result = box.run(f"{curl} -i {options} '{server.url(path)}'")
        assert (result.stdout[:12], targets(result)) == ("HTTP/1.1 403", [target])
        assert result.denials[0].hint in result.stdout
    (request,) = server.seen
    assert request.target == "/pub/a?q=/../1"
    assert not {"x-http-method-override", "upgrade"} & set(request.headers)


def test_a_narrowed_port_carries_nothing_but_http(jail, serve):
    server = serve(Echo)
    result = send(jail(allow_hosts=[Rule(server.entry(), methods=["GET"])]), server, b"\0\1\2")
    assert (targets(result), server.connections) == ([server.entry()], 0)


def test_http2_without_tls_passes_except_on_the_webs_ports(jail, serve, monkeypatch):
    server, script = serve(Echo), r"s.send(b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n'); print(s.recv(3))"
    box = jail(allow_hosts=[server.entry()])
    assert talk(box, server, script).stdout == "b'PRI'\n"
    monkeypatch.setattr(connection, "WEB_PORTS", (server.port,))
    result = talk(box, server, script)
    assert (result.stdout, targets(result)) == ("", [server.entry()])


@pytest.mark.parametrize("message", [b"ping", b"PING\r\n", b"\0\0\0\x08", b"SET key value"])
@pytest.mark.parametrize(("handler", "greeting"), [(Echo, b""), (Greeter, b"220 hello\r\n")])
def test_other_protocols_pass_whoever_speaks_first(jail, serve, handler, greeting, message):
    server = serve(handler)
    script = f"""
f = s.makefile('rb'); heard = f.read({len(greeting)})
s.send({message!r}); heard += f.read({len(message)})
s.shutdown(socket.SHUT_WR); print(heard + f.read())"""
    assert (
        talk(jail(allow_hosts=[server.entry()]), server, script).stdout
        == f"{greeting + message + b'<end>'}\n"
    )


@pytest.mark.parametrize("mode", ["plain", "tls", "opened"])
def test_large_bodies_arrive_whole_on_one_connection(jail, serve, mode):
    server, data = serve(tls=mode != "plain"), random.Random(1).randbytes(8 << 20)
    server.routes["/sized"] = data
    server.routes["/chunked"] = lambda h: (h.start(Transfer_Encoding="chunked"), h.chunk(data), h.chunk(b""))
    server.routes["/closed"] = lambda h: (h.start(Connection="close"), h.wfile.write(data))
    box = jail(allow_hosts=[Rule(server.entry(), paths=["/*"] if mode == "opened" else None)])
    box.write_file("data", data)
    steps = [
        f"-sI -o head {server.url('/sized')}",
        f"-s -T data {server.url('/sized')}",
        f"-s -T data -H 'Transfer-Encoding: chunked' {server.url('/chunked')}",
        f"-s {server.url('/closed')}",
    ]
    result = box.run(f"curl {' --next '.join(steps)} | sha256sum")
    assert result.stdout.split()[0] == hashlib.sha256(data * 3).hexdigest()
    assert [request.body == data for request in server.seen] == [False, True, True, False]
    assert server.connections == 1


def test_a_reply_that_breaks_off_is_an_error_for_the_client(jail, serve):
    server = serve()

    def half(handler):
        handler.start(Transfer_Encoding="chunked")
        handler.chunk(b"half")
        handler.close_connection = True

    server.routes["/"] = half
    assert jail(allow_hosts=[server.entry()]).run(f"curl -s {server.url()}").exit_code in (18, 56)


def test_an_upgraded_connection_carries_bytes_both_ways(jail, serve):
    server = serve()
    server.routes["/"] = lambda h: (h.start(101, Upgrade="websocket"), h.wfile.write(h.rfile.read(4).upper()))
    script = r"""
s.send(b'GET / HTTP/1.1\r\nHost: good.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n')
f = s.makefile('rb')
while f.readline().strip(): pass
s.send(b'ping'); print(f.read(4))"""
    assert talk(jail(allow_hosts=[server.entry()]), server, script).stdout == "b'PING'\n"


def test_the_jails_own_servers_keep_working(jail, serve):
    server = serve()
    script = """
for address in [('127.0.0.1', where[1]), ('0.0.0.0', 8080)]:
    own = socket.create_server(address)
    socket.create_connection(('localhost', address[1])).send(b'mine')
    print(own.accept()[0].recv(9).decode())"""
    result = talk(jail(allow_hosts=[server.entry()]), server, script)
    assert (result.stdout, result.denials) == ("mine\nmine\n", []), result.stderr


def test_a_port_that_the_jail_holds_on_every_address_is_reported(jail):
    script = "import socket; s = socket.create_server(('', 8080)); socket.gethostbyname('good.test')"
    box = jail(resolve={})  # a jail that began with no network gets listeners
    box.allow("good.test:8080")
    (denial,) = box.run(["python3", "-c", script]).denials
    assert (denial.target, "127.0.0.1" in denial.hint) == ("good.test:8080", True)


def test_allow_works_at_once_even_for_an_address_looked_up_before(jail, serve):
    first, second = serve(), serve()
    box = jail(allow_hosts=[first.entry()])
    address = box.run("getent ahosts good.test").stdout.split()[0]
    box.allow(second.entry(), second.entry("other.test"))
    assert box.run(f"curl -sf --connect-to ::{address}: {second.url()}").exit_code == 0
    assert box.run(f"curl -sf {second.url(name='other.test')}").exit_code == 0
    with pytest.raises(PolicyError, match="certificate authority"):
        box.allow(Rule("good.test", methods=["GET"]))


def test_disconnect_ends_open_connections_and_only_allow_reopens(jail, serve):
    server, arrived, finished = serve(), threading.Event(), threading.Event()
    server.routes["/wait"] = lambda h: (arrived.set(), finished.wait(30))
    box = jail(allow_hosts=[server.entry(), server.entry("other.test")], on_denied=lambda denial: True)
    address = box.run("getent ahosts good.test").stdout.split()[0]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.run, f"curl -s -m 10 {server.url('/wait')}")
        assert arrived.wait(10)
        box.disconnect()
        assert waiting.result().exit_code == 56
    finished.set()
    assert targets(box.run(f"curl -s {server.url()}")) == ["good.test"]
    assert targets(box.run(f"curl -s --connect-to ::{address}: {server.url()}")) == [server.entry()]
    assert server.connections == 1
    box.allow(server.entry())
    result = box.run(f"curl -sf {server.url()} && curl -s {server.url(name='other.test')}")
    assert (targets(result), server.connections) == (["other.test"], 2)


def test_on_denied_approves_a_host_and_then_a_port(jail, serve):
    first, second, asked = serve(), serve(), []

    def approve(denial):
        asked.append(denial.target)
        return first.entry("other.test") if denial.port is None else True

    box = jail(allow_hosts=[second.entry()], on_denied=approve)
    result = box.run(f"curl -sf {first.url(name='other.test')} && curl -sf {second.url(name='other.test')}")
    assert (result.exit_code, result.denials) == (0, [])
    assert asked == ["other.test", second.entry("other.test")]


async def _coroutine():
    return True


@pytest.mark.parametrize(
    "answer", [lambda: False, lambda: None, lambda: "no", lambda: 1 / 0, _coroutine, sys.exit]
)
def test_anything_but_a_yes_is_a_no_and_is_asked_once(jail, answer):
    asked = []
    box = jail(allow_hosts=["good.test"], on_denied=lambda denial: asked.append(denial) or answer())
    result = box.run("getent ahosts other.test || getent ahosts other.test")
    assert (result.stdout, targets(result), len(asked)) == ("", ["other.test"], 1)


def test_an_open_question_stalls_nothing_and_a_late_yes_is_a_no(jail, serve, monkeypatch):
    server, asked, answer = serve(), threading.Event(), threading.Event()
    monkeypatch.setattr(approvals, "ANSWER_TIMEOUT", 1.0)
    box = jail(allow_hosts=[server.entry()], on_denied=lambda denial: asked.set() or answer.wait(30))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.run, "getent ahosts other.test")
        assert asked.wait(10)
        assert box.run(f"curl -sf {server.url()}").exit_code == 0
        assert targets(waiting.result()) == ["other.test"]
    answer.set()
    assert box.run("getent ahosts other.test").stdout == ""


def test_200_connections_at_once_and_a_limit_above_that(jail, serve):
    server = serve(Greeter)
    script = f"""
held = [s] + [socket.create_connection(where, 20) for _ in range({broker.MAX_CONNECTIONS + 9})]
print(sum(c.recv(3) == b'220' for c in held))"""
    result = talk(jail(allow_hosts=[server.entry()]), server, script)
    assert 200 <= int(result.stdout) == broker.MAX_CONNECTIONS
    assert targets(result) == [server.entry()]


def test_an_idle_connection_is_closed_and_a_busy_one_is_not(jail, serve, monkeypatch):
    monkeypatch.setattr(carrier, "IDLE_TIMEOUT", 0.5)
    server = serve(Echo)
    script = r"for _ in range(8): s.send(b'\0'); s.recv(1); time.sleep(.1)" + "\nprint('alive'); s.recv(1)"
    result = talk(jail(allow_hosts=[server.entry()]), server, script)
    assert (result.stdout, "ConnectionResetError" in result.stderr) == ("alive\n", True)


def test_listeners_are_bounded_however_many_names_are_looked_up(jail):
    box = jail(resolve={})
    box.allow("*.wild.test")
    box.run(["python3", "-c", "import socket\nfor n in range(150): socket.gethostbyname(f'n{n}.wild.test')"])
    assert 100 < int(box.run("grep -c ' 0A ' /proc/net/tcp").stdout) <= listeners.MAX_LISTENERS
    assert "502" in box.run("curl -sf --show-error http://n0.wild.test/").stderr


def test_the_name_that_was_unused_longest_loses_its_address(monkeypatch):
    monkeypatch.setattr(names, "MAX_NAMES", 2)
    table = names.Names()
    given = [table.address_of(name) for name in ("a", "b", "a", "c")]
    assert given == ["127.64.0.2", "127.64.0.3", "127.64.0.2", "127.64.0.4"]
    assert list(map(table.name_at, given)) == ["a", None, "a", "c"]
