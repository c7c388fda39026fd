"""Linked jails, and a jail's own servers on the ports that it also dials."""

import errno
import json

import pytest
from egress.egress_servers import Greeter
from leftovers import Leftovers, descriptors

import jailer
from jailer._egress import broker, carrier, routes
from jailer._sandbox.links import link

# It greets with its name and the client's address, echoes, and has a last word once the client has ended.
SERVER = """
import socket, sys, threading
name, address, port, reuse = sys.argv[1:]
s = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(reuse))
s.bind((address, int(port))); s.listen(512)
print("up", flush=True)
def serve(c, peer):
    with c:
        c.sendall(f"{name} {peer[0]}\\n".encode())
        while data := c.recv(1 << 16): c.sendall(data)
        c.sendall(b"<end>")
while True: threading.Thread(target=serve, args=s.accept()).start()
"""
CLIENT = """
import socket, threading, time
def dial(name, port=8080): return socket.create_connection((name, port), 10)
def greet(name, port=8080):
    try:
        with dial(name, port) as c: return c.recv(99).split()[0].decode()
    except OSError as error: return type(error).__name__
"""
REFUSED = "ConnectionRefusedError"


@pytest.fixture
def group(jail):
    def make(*names, **options):
        boxes = {name: jail(on_denied=lambda denial: False, **options) for name in names}
        link(dict.fromkeys(boxes.values(), boxes))
        return boxes.values()

    return make


def listen(box, name, address="0.0.0.0", port=8080, reuse=1):
    box.write_file("/tmp/server.py", SERVER)
    start = f"python3 -IS /tmp/server.py {name} {address} {port} {reuse}"
    result = box.run(f"rm -f /tmp/up; mkfifo /tmp/up; {start} >/tmp/up 2>&1 & head -1 /tmp/up")
    assert result.stdout == "up\n"


def client(box, script):
    return box.run(["python3", "-IS", "-c", CLIENT + script])


def says(box, script):
    result = client(box, script)
    assert result.ok, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_two_services_serve_and_dial_the_same_port(group, address):
    a, b = group("a", "b")
    listen(a, "A", address)
    assert says(a, "print(greet('b'), greet('a'))") == f"{REFUSED} A"
    b.run(["sh", "-c", 'python3 -IS -c "$0" >/dev/null 2>&1 &', CLIENT + "c = dial('a'); time.sleep(60)"])
    b.run("until grep -q ':1F90 .* 01 ' /proc/net/tcp; do sleep .01; done", timeout=10)
    listen(b, "B", address)  # while its connection to a:8080 is open
    for box in (a, b):
        assert says(box, "print(greet('a'), greet('B.'), greet('a', 81))") == f"A B {REFUSED}"


def test_a_finished_connection_leaves_its_port_to_a_server_without_reuseaddr(group):
    a, b = group("a", "b")
    b.run("python3 -IS -m http.server 8080 >/dev/null 2>&1 &")
    b.wait_for_port(8080)
    script = "c = dial('b'); c.send(b'GET / HTTP/1.0\\n\\n'); print(c.makefile().read()[:12])"
    assert says(a, script) == "HTTP/1.0 200"  # and the server closed first
    listen(a, "A", reuse=0)
    assert says(a, script) == "HTTP/1.0 200"


def test_half_close_flow_control_and_addresses(group):
    a, b = group("a", "b")
    listen(b, "B")
    script = """
c = dial('b'); f = c.makefile('rb')
print(f.readline().split()[1].decode() == socket.gethostbyname('a') == c.getsockname()[0])
block, sent = bytes(range(256)) * 256, 0
c.settimeout(0.3)
try:
    while sent < 1 << 28: sent += c.send(block[sent % 256:])
except TimeoutError: print('stalled')
c.settimeout(10); c.shutdown(socket.SHUT_WR)
print(f.read() == (block * (sent // len(block) + 1))[:sent] + b'<end>')"""
    assert says(a, script).split() == ["True", "stalled", "True"]


def test_only_named_services_are_reached_and_not_their_loopback(jail, group):
    a, b, c = (jail(on_denied=lambda denial: False) for _ in range(3))
    link({a: {"b": b, "alias.example.com": b, "me": None}, b: {"c": c}, c: {}})
    x, _, _ = group("x", "y", "z")
    for box, name in ((a, "A"), (b, "B"), (c, "C")):
        listen(box, name)
    listen(b, "hidden", "127.0.0.1", 9000)
    by_address = "print(*[greet(f'10.89.0.{n}') for n in (2, 3, 4)])"
    assert says(a, "print(greet('alias.example.com'), greet('me'), greet('c'), greet('b', 9000))") == (
        f"B A gaierror {REFUSED}"
    )
    assert says(a, by_address) == f"A B {REFUSED}"
    assert says(b, by_address) == f"{REFUSED} B C"
    assert says(x, by_address) == f"{REFUSED} {REFUSED} {REFUSED}"
    assert says(jail(), by_address) == "OSError OSError OSError"
    assert [box.enforced["network"] for box in (a, b, c)] == [
        f"allowlist; services: {names}" for names in ("b", "10.89.0.2, c", "b")
    ]
    udp = client(a, "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('b', 53))")
    assert "Network is unreachable" in udp.stderr


def test_a_service_wins_over_an_allowed_host_and_gets_no_secret(group, serve):
    server = serve()
    secrets = {"KEY": jailer.Secret("the-real-value", hosts=["good.test"])}
    a, b = group("a", "good.test", allow_hosts=[server.entry(), server.entry("other.test")], secrets=secrets)
    listen(b, "B", port=server.port)
    script = f"""
import os
c = dial('good.test', {server.port}); key = os.environ['KEY']
c.send(f'GET / HTTP/1.1\\r\\nHost: good.test\\r\\nKey: {{key}}\\r\\n\\r\\n'.encode()); c.shutdown(1)
text = c.makefile().read(); print(text[0], key in text)"""
    assert (says(a, script), server.connections) == ("B True", 0)
    assert a.run(f"curl -fsS {server.url(name='other.test')}").ok


@pytest.mark.parametrize("who", ["client", "server", "closed"])
def test_disconnecting_or_closing_either_end_cuts_the_link(group, who):
    a, b = group("a", "b")
    listen(b, "B")
    script = CLIENT + "c = dial('b'); c.recv(99); open('/tmp/held', 'w'); assert c.recv(1)"
    held = a.spawn(["python3", "-IS", "-c", script])
    a.run("until test -e /tmp/held; do sleep .01; done", timeout=10)
    {"client": a.disconnect, "server": b.disconnect, "closed": b.close}[who]()
    assert held.wait().stderr.splitlines()[-1].startswith(("ConnectionResetError", "AssertionError"))
    result = client(a, "print(greet('b'))")
    assert result.stdout.strip() == REFUSED
    expected = ("loopback only", ["b:8080"]) if who == "client" else ("allowlist; services: b", [])
    assert (result.enforced["network"], [denial.target for denial in result.denials]) == expected


def test_links_are_bounded_in_number_and_in_idle_time(group, monkeypatch):
    a, b = group("a", "b")
    listen(b, "B")
    monkeypatch.setattr(broker, "MAX_CONNECTIONS", 20)
    result = client(a, "held = [dial('b') for _ in range(20)]; print(greet('b'))")
    assert (result.stdout.strip(), [denial.target for denial in result.denials]) == (REFUSED, ["b:8080"])
    monkeypatch.setattr(broker, "MAX_CONNECTIONS", 40)
    monkeypatch.setattr(carrier, "IDLE_TIMEOUT", 0.2)
    assert "ConnectionResetError" in client(a, "c = dial('b'); c.recv(99); c.recv(1)").stderr


def test_links_are_on_record_and_leave_nothing_on_the_host():
    def listening():
        with open("/proc/self/net/tcp") as table:
            inodes = {f"socket:[{row[9]}]" for row in map(str.split, table) if row[3] == "0A"}
        return {target for _, target in descriptors() if target in inodes}

    events, before, leftovers = [], listening(), Leftovers.now()
    with jailer.Sandbox(on_denied=print, on_event=events.append) as a, jailer.Sandbox(on_denied=print) as b:
        link({a: {"db": b, "alias": b}, b: {}})
        listen(b, "B")
        assert (says(a, "print(greet('alias'))"), listening()) == ("B", before)
    leftovers.assert_nothing_added()
    assert [e["details"] for e in events if e.get("name") == "link"] == [{"services": ["db", "alias"]}]
    found = [json.dumps(event) for event in events if event["event"] == "network"]
    assert len(found) == 1 and '"db:8080"' in found[0] and "a linked service" in found[0]


def test_bad_links_are_refused_and_change_nothing(jail):
    a, b, plain = jail(), jail(), jail(resolve={})
    plain.allow("good.test")
    for group, message in (
        ({a: {"b c": b}, b: {}}, "no host name"),
        ({a: {"b": b, "B": a}, b: {}}, "two services"),
        ({a: {"b": b}}, "not one of the sandboxes"),
        ({a: {"p": plain}, plain: {}}, "started with allow_hosts or on_denied"),
    ):
        with pytest.raises(jailer.PolicyError, match=message):
            link(group)
    link({a: {"b": b}, b: {}})
    with pytest.raises(jailer.PolicyError, match="only once"):
        link({a: {}})


@pytest.mark.parametrize("server_first", [True, False])
def test_a_jail_serves_on_a_port_that_it_also_dials_on_an_allowed_host(jail, serve, server_first):
    server = serve(Greeter)
    box = jail(allow_hosts=[server.entry()])
    if not server_first:
        assert says(box, f"print(greet('good.test', {server.port}))") == "220"
    listen(box, "own", port=server.port)
    assert (
        says(box, f"print(greet('good.test', {server.port}), greet('localhost', {server.port}))") == "220 own"
    )


@pytest.mark.parametrize("late", [False, True])
def test_root_serves_on_port_80_beside_allowed_hosts(jail, serve, late):
    server = serve(Greeter)
    box = jail(user="root", resolve={}) if late else jail(user="root", allow_hosts=[server.entry()])
    if late:
        assert says(box, "print(greet('localhost', 80))") == REFUSED
        box.allow("good.test")
    assert box.run("getent ahostsv4 good.test").ok
    listen(box, "own", port=80)
    result = box.run("curl -sf --show-error http://good.test/")
    assert ("502" if late else "403") in result.stderr
    assert says(box, "print(greet('localhost', 80))") == "own"


@pytest.mark.parametrize("options", [{"user": "root"}, {"policy": "strict"}])
def test_services_under_other_policies(group, options):
    a, b = group("a", "b", **options)
    port = 22 if "user" in options else 8080
    listen(a, "A", port=port)
    listen(b, "B", port=port)
    assert says(a, f"print(greet('b', {port}))") == "B"


def test_a_kernel_without_routing_rules_has_allowed_hosts_but_no_services(jail, serve, monkeypatch):
    def refuse(netlink):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(routes, "hold_replies", refuse)
    server = serve(Greeter)
    box = jail(allow_hosts=[server.entry()])
    assert says(box, f"print(greet('good.test', {server.port}))") == "220"
    with pytest.raises(jailer.UnsupportedError, match="CONFIG_IP_MULTIPLE_TABLES"):
        link({box: {"me": box}})
