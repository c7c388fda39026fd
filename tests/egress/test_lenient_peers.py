"""A server that forgives much sees no request that the rules refuse, and what curl forgives passes."""

import json

import pytest
from egress.egress_servers import Echo, Web

from jailer import Rule, Secret
from jailer._egress import paths, sniff

HIDDEN = b"DELETE /admin HTTP/1.1\r\nHost: other.test\r\n\r\n"
SEND = """
import json, socket, sys, time
statuses = []
for pieces in json.load(sys.stdin):
    s = socket.create_connection(("good.test", int(sys.argv[1])), 20)
    try:
        for number, piece in enumerate(pieces):
            time.sleep(.3 if number else 0)
            s.sendall(piece.encode("latin-1"))
        s.shutdown(socket.SHUT_WR)
        statuses.append(s.makefile("rb").read().decode("latin-1"))
    except OSError:
        statuses.append("")
print(json.dumps(statuses))"""


class Careless(Web):
    """Like most handlers of http.server, it leaves a body unread."""

    def read_body(self):
        return b""


def replies(box, server, *requests):
    """Each request goes on a connection of its own. A list is sent in pieces, with pauses."""
    pieces = [[p.decode("latin-1") for p in (r if isinstance(r, list) else [r])] for r in requests]
    result = box.run(["python3", "-Sc", SEND, str(server.port)], input=json.dumps(pieces))
    assert result.ok, result.stderr
    return json.loads(result.stdout)


def statuses(*arguments):
    return [reply[9:12] for reply in replies(*arguments)]


def request(line, *headers, body=b""):
    return b"\r\n".join([line + b" HTTP/1.1", b"Host: good.test", *headers, b"", body])


def hiding(method, *headers):
    return request(method + b" /ok", b"Content-Length: %d" % len(HIDDEN), *headers, body=HIDDEN)


@pytest.mark.parametrize("limits", [{"methods": ["GET", "HEAD", "OPTIONS"]}, {"paths": ["/ok"]}])
def test_a_get_has_no_body_under_a_narrowing_rule(jail, serve, limits):
    server = serve(Careless)
    box = jail(allow_hosts=[Rule(server.entry(), **limits)])
    chunked = request(b"GET /ok", b"Transfer-Encoding: chunked", body=b"0\r\n\r\n")
    assert statuses(box, server, *map(hiding, (b"GET", b"HEAD", b"OPTIONS")), chunked) == ["403"] * 4
    (denial,) = box.run(f"curl -s -X GET -d x {server.url('/ok')}").denials
    assert (denial.target, server.seen) == (f"GET {server.entry()}/ok", [])
    assert statuses(box, server, request(b"GET /ok", b"Content-Length: 0")) == ["200"]


@pytest.mark.parametrize(
    ("limits", "method"),
    [({"methods": ["GET", "POST"]}, b"POST"), ({"paths": ["/ok"]}, b"DELETE"), ({}, b"GET")],
)
def test_an_unread_body_is_no_request_and_the_client_keeps_its_connection(jail, serve, limits, method):
    server = serve(Careless)
    box = jail(allow_hosts=[Rule(server.entry(), **limits)])
    (reply,) = replies(box, server, hiding(method, b"Connection: keep-alive") + request(b"GET /ok/next"))
    assert [seen.target for seen in server.seen] == ["/ok", "/ok/next"]
    assert (reply.count("HTTP/1.1 200"), server.connections) == (2, 2)


def test_no_odd_first_line_gets_round_the_check_of_the_host(jail, serve):
    server, rest = serve(Careless), b"\r\nHost: other.test\r\n\r\n"
    shapes = (
        b"?GET / HTTP/1.1",
        b"GET?/ HTTP/1.1",
        b"GET /?HTTP/1.1",
        b"GET / HTTP/1.1?",
        b"GET?/",
        b"GET x?",
    )
    odd = [bytes([byte]) for byte in (0, 1, 9, 11, 12, 13, 0x1C, 0x1F, 0x20, 0x7F, 0x85, 0xA0)]
    requests = [shape.replace(b"?", byte) + rest for shape in shapes for byte in odd]
    requests += [b"A" * 99 + b" / HTTP/1.1" + rest, b"G(T / HTTP/1.1" + rest, b"GET /\r\n x" + rest]
    requests += [[b"\x1c", b"GET / HTTP/1.1" + rest], [b"GET /\r\n", rest[2:]]]
    assert set(statuses(jail(allow_hosts=[server.entry()]), server, *requests)) <= {"400", "403"}
    assert not any("host" in seen.headers for seen in server.seen)


@pytest.mark.parametrize(
    "start",
    [
        b"AMQP\0\0\x09\x01",
        b"OPTIONS rtsp://good.test RTSP/1.0\r\nCSeq: 1\r\n",
        b"GET a\r\nGET user:1\r\n",
        b'<34>web: "GET / HTTP/1.1" 200\n',
        b'{"request": "GET / HTTP/1.1"}\n',
        b"\x93\xa3tag\x01\xaeGET / HTTP/1.1",
    ],
)
def test_other_protocols_are_not_taken_for_http(start):
    assert sniff.classify(start) is sniff.Protocol.OTHER


def test_a_command_named_get_passes_except_under_a_narrowing_rule(jail, serve):
    server = serve(Echo)
    script = f"exec 3<>/dev/tcp/good.test/{server.port}; echo GET key >&3; head -n1 <&3"
    assert jail(allow_hosts=[server.entry()]).run(script).stdout == "GET key\n"
    assert jail(allow_hosts=[Rule(server.entry(), methods=["GET"])]).run(script, timeout=20).denials


def test_a_narrowing_rule_forgives_nothing(jail, serve):
    server = serve(Careless)
    box = jail(allow_hosts=[Rule(server.entry(), methods=["GET"])])
    headers = [b"X-A : b", b"Transfer-Encoding: identity", b"A: b\x1cHost: x", b"Connection: close, Host"]
    malformed = [request(b"GET /?caf\xc3\xa9"), *(request(b"GET /", header) for header in headers)]
    assert statuses(box, server, *malformed) == ["400"] * 5
    assert statuses(box, server, request(b"GET /?_method=GET&_method=PUT")) == ["400"]
    queries = [b"_method=delete", b"a=1&%5Fmethod=PUT", b"$httpMethod=PUT", b"X-HTTP-Method-Override=PUT"]
    assert statuses(box, server, *(request(b"GET /?" + query) for query in queries)) == ["403"] * 4
    assert server.seen == []
    twins = [b"Content_Length: 9", b"Transfer.Encoding: chunked", b"X_Original_URI: /admin"]
    assert statuses(box, server, request(b"GET /?method=PUT&_method=get", *twins)) == ["200"]
    assert server.seen[0].headers == {"host": "good.test"}


def test_a_path_matches_with_and_without_its_parameters():
    assert not paths.matches("/*.png", "/admin;.png")
    assert paths.matches("/pub", "/pub/a;v=1") and paths.matches("/a;v=1", "/a;v=1/b")


@pytest.mark.parametrize("secret", [False, True])
def test_requests_that_curl_sends_pass_where_no_rule_narrows(jail, serve, secret):
    server = serve(tls=secret)
    secrets = {"KEY": Secret("made-up-value", hosts=["good.test"])} if secret else {}
    box = jail(allow_hosts=[server.entry()], secrets=secrets)
    headers = "-H 'X-A : b' -H 'Transfer-Encoding: identity'"
    assert box.run(f"curl -fsS {headers} -d body '{server.url('/?q=café')}'").ok
    (seen,) = server.seen
    assert (seen.target.encode("latin-1").decode(), seen.headers["x-a"], seen.body) == (
        "/?q=café",
        "b",
        b"body",
    )
    assert box.run(f"curl -s -H 'Host : other.test' {server.url()}").denials
    assert len(server.seen) == 1


def test_replies_that_curl_takes_pass(jail, serve):
    server, sized, chunked = serve(), b"Content-Length: 2\r\n\r\nok", b"\r\n2\r\nok\r\n0\r\n\r\n"
    endings = [
        b"X-A : b\r\n" + sized,
        b"X A: b\r\nX-B: a\x0bb\r\n" + sized,
        b"Content-Length : 2\n\nok",
        b"Transfer-Encoding: identity\r\n" + sized,
        b"Transfer-Encoding: identity\r\n\r\nok",
        b"Transfer-Encoding: chunked\r\n" * 2 + chunked,
        b"Transfer-Encoding: identity, Chunked\r\n" + chunked,
        b"Transfer-Encoding: chunked\r\n\r\n2 ;a=b\nok\n0\nA : b\n\n",
    ]
    for number, ending in enumerate(endings):

        def answer(handler, ending=ending):
            handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + ending)
            handler.close_connection = True

        server.routes[f"/{number}"] = answer
    result = jail(allow_hosts=[server.entry()]).run(["curl", "-sS", *map(server.url, server.routes)])
    assert (result.stdout, result.stderr) == ("ok" * len(endings), "")
