"""Credentials reach their hosts and never the jail; the caller's proxy is used, and its password kept."""

import base64
import gzip
import json
import threading

import pytest
from egress.egress_servers import Greeter, Proxy

from jailer._base.errors import PolicyError, UnsupportedError
from jailer._egress.gate import Gate
from jailer._jail.jail import Jail
from jailer._policy.network import Secret

VALUE = "sk-real/value+0123456789"
STARS = "*" * len(VALUE)
CURL = 'curl -sS -H "Authorization: Bearer $KEY"'


@pytest.fixture
def api(jail, serve):
    server = serve(tls=True)
    hosts = [server.entry(), server.entry("other.test")]
    return jail(allow_hosts=hosts, secrets={"KEY": Secret(VALUE, hosts=["good.test"])}), server


def test_the_value_reaches_its_host_in_headers_only(api):
    box, server = api
    placeholder = box.run("printf %s $KEY").stdout
    result = box.run(f'{CURL} -d "$KEY" {server.url()}?$KEY')
    assert json.loads(result.stdout)["authorization"] == f"Bearer {STARS}"
    box.run(f"{CURL} {server.url(name='other.test')}")
    mine, other = server.seen
    assert mine.headers["authorization"] == f"Bearer {VALUE}"
    assert (mine.target, mine.body) == (f"/?{placeholder}", placeholder.encode())
    assert other.headers["authorization"] == f"Bearer {placeholder}"


def test_the_jail_holds_no_value_and_no_key(api):
    seen = api[0].run("env; cat /etc/jailer/*").stdout
    assert "KEY=" in seen and "BEGIN CERTIFICATE" in seen
    assert VALUE not in seen and "PRIVATE KEY" not in seen


def test_tls_is_opened_only_for_the_secrets_hosts(api):
    box, server = api
    issuer = "curl -sv {} 2>&1 | grep issuer:"
    assert "jailer CA" in box.run(issuer.format(server.url())).stdout
    assert "test-ca" in box.run(issuer.format(server.url(name="other.test"))).stdout


def test_the_certificate_passes_strict_verification(api):
    box, server = api
    verify = f"openssl s_client -x509_strict -verify_return_error -connect {server.entry()}"
    assert "Verify return code: 0" in box.run(verify).stdout


def test_basic_authentication(api):
    box, server = api
    result = box.run(f'curl -sS -u "me:$KEY" {server.url()}')
    token = base64.b64encode(f"me:{VALUE}".encode()).decode()
    assert server.seen[0].headers["authorization"] == f"Basic {token}"
    assert json.loads(result.stdout)["authorization"].rstrip("=*") == "Basic "


def test_echoes_are_masked_in_headers_across_chunks_and_under_gzip(api):
    box, server = api

    def in_pieces(handler):
        handler.start(Transfer_Encoding="chunked")
        for byte in VALUE.encode():
            handler.chunk(bytes([byte]))
        handler.chunk(b"")

    padding = "a" * 600_000
    server.routes["/pieces"] = in_pieces
    server.routes["/header"] = lambda h: h.reply(b"", X_Echo=VALUE)
    server.routes["/gzip"] = lambda h: h.reply(
        gzip.compress((padding + VALUE).encode()), Content_Encoding="gzip"
    )
    server.routes["/br"] = lambda h: h.reply(VALUE.encode(), Content_Encoding="br")
    assert box.run(f"curl -s {server.url('/pieces')}").stdout == STARS
    assert f"X-Echo: {STARS}" in box.run(f"curl -si {server.url('/header')}").stdout
    assert box.run(f"{CURL} --compressed {server.url('/gzip')}").stdout == padding + STARS
    assert box.run(f"{CURL} -i {server.url('/br')}").stdout.startswith("HTTP/1.1 502")
    assert {request.headers["accept-encoding"] for request in server.seen} == {"identity"}
    assert box.run(f"{CURL} -X TRACE {server.url()}").denials


def test_a_streamed_reply_streams(api):
    box, server = api
    heard = threading.Event()

    def events(handler):
        handler.start(Transfer_Encoding="chunked")
        handler.chunk(b"data: first\n")
        handler.chunk(b"data: in time\n" if heard.wait(10) else b"data: too late\n")
        handler.chunk(b"")

    server.routes |= {"/events": events, "/heard": lambda h: (heard.set(), h.reply(b""))}
    result = box.run(f"{CURL} -N {server.url('/events')} | {{ read; curl -s {server.url('/heard')}; cat; }}")
    assert result.stdout == "data: in time\n"


def test_a_function_is_called_for_each_request_and_its_failure_tells_nothing(jail, serve, caplog):
    server, tokens = serve(tls=True), ["first-token\n", "second-token", "bad\r\nX: third-token"]

    def token():
        if not tokens:
            raise RuntimeError("fourth-token")
        return tokens.pop(0)

    box = jail(allow_hosts=[server.entry()], secrets={"KEY": Secret(token, hosts=["good.test"])})
    output = box.run(f"curl -s {server.url()}; {CURL} -i {' '.join([server.url()] * 4)}").stdout
    sent = [request.headers.get("authorization") for request in server.seen]
    assert sent == [None, "Bearer first-token", "Bearer second-token"]
    assert output.count("HTTP/1.1 502") == 2
    assert "-token" not in output + caplog.text


@pytest.mark.parametrize("name", ["good.test", "unnamed.test"])
def test_the_servers_certificate_is_verified(jail, serve, monkeypatch, name):
    server = serve(tls=True)
    if name == "good.test":
        monkeypatch.delenv("SSL_CERT_FILE")
    secrets = {"KEY": Secret(VALUE, hosts=[name])}
    box = jail(allow_hosts=[server.entry(name)], resolve={name: "127.0.0.1"}, secrets=secrets)
    assert "certificate is not trusted" in box.run(f"{CURL} {server.url(name=name)}").stdout
    assert server.seen == []


def test_plain_http_carries_a_secret_only_to_a_resolve_address(jail, serve, host_names, monkeypatch):
    server = serve()
    host_names["other.test"] = ["127.0.0.1"]
    monkeypatch.setattr("jailer._egress.dial.is_public", lambda address: True)
    box = jail(
        allow_hosts=[server.entry("*.test")],
        resolve={"good.test": "127.0.0.1"},
        secrets={"KEY": Secret(VALUE, hosts=["*.test"])},
    )
    result = box.run(f"{CURL} {server.url(name='other.test')}")
    assert ("use https" in result.denials[0].hint, server.seen) == (True, [])
    box.run(f"{CURL} {server.url()}")
    assert server.seen[0].headers["authorization"] == f"Bearer {VALUE}"


def test_a_refusal_that_comes_before_the_caller_has_seen_the_start_is_not_lost(jail, monkeypatch):
    refused, start = threading.Event(), Jail.start

    def slow_start(*args, **keys):
        execution = start(*args, **keys)
        assert refused.wait(30)
        return execution

    report = Gate.report
    monkeypatch.setattr(Gate, "report", lambda *args: (report(*args), refused.set())[0])
    box = jail(allow_hosts=["good.test"])
    monkeypatch.setattr(Jail, "start", slow_start)
    result = box.run(["python3", "-Sc", "import socket; socket.gethostbyname('other.test')"])
    assert [denial.target for denial in result.denials] == ["other.test"]


def test_a_secret_allows_no_host_and_blocks_no_other_protocol(jail, serve):
    server = serve(Greeter)
    box = jail(
        allow_hosts=[server.entry()], secrets={"KEY": Secret(VALUE, hosts=["good.test", "other.test"])}
    )
    assert [denial.target for denial in box.run("curl -s https://other.test").denials] == ["other.test"]
    assert box.run(f"head -c3 </dev/tcp/good.test/{server.port}").stdout == "220"


def test_a_secret_from_a_variable(jail, serve, monkeypatch):
    server = serve()
    options = {
        "allow_hosts": [server.entry()],
        "secrets": {"KEY": {"env": "EGRESS_KEY", "hosts": ["good.test"]}},
    }
    with pytest.raises(PolicyError, match=r"EGRESS_KEY.*is not set"):
        jail(**options)
    monkeypatch.setenv("EGRESS_KEY", VALUE)
    jail(**options).run(f"{CURL} {server.url()}")
    assert server.seen[0].headers["authorization"] == f"Bearer {VALUE}"


TOKEN = base64.b64encode(b"me:p@ssword").decode()


@pytest.fixture(params=["http", "https"])
def proxy(request, serve, host_names, monkeypatch):
    proxy = serve(Proxy, tls=request.param == "https")
    proxy.behind = serve(tls=True)
    host_names["proxy.test"] = ["127.0.0.1"]
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"{request.param}://me:p%40ssword@proxy.test:{proxy.port}")
    return proxy


def test_the_callers_proxy_carries_everything_and_its_password_stays_outside(jail, proxy):
    secrets = {"KEY": Secret(VALUE, hosts=["good.test"])}
    box = jail(allow_hosts=["good.test", "other.test"], resolve={}, secrets=secrets)
    result = box.run(f"{CURL} -f https://good.test https://other.test http://other.test/a?b && env")
    assert result.exit_code == 0, result.stderr
    assert [(r.method, r.target, r.headers["proxy-authorization"]) for r in proxy.seen] == [
        ("CONNECT", "good.test:443", f"Basic {TOKEN}"),
        ("CONNECT", "other.test:443", f"Basic {TOKEN}"),
        ("GET", "http://other.test/a?b", f"Basic {TOKEN}"),
    ]
    assert proxy.behind.seen[0].headers["authorization"] == f"Bearer {VALUE}"
    assert not any("proxy-authorization" in request.headers for request in proxy.behind.seen)
    proxy.behind = None
    refused = box.run("curl -s https://good.test").stdout
    assert "proxy answered 407" in refused
    assert TOKEN.rstrip("=") not in result.stdout + refused and "ssword" not in result.stdout + refused


def test_the_proxy_is_not_asked_for_local_or_exempt_names(jail, proxy, serve, host_names, monkeypatch):
    server = serve()
    host_names["private.test"] = ["127.0.0.1"]
    monkeypatch.setenv("no_proxy", "a.test, .exempt.test")
    box = jail(allow_hosts=[server.entry("*.test")])
    urls = " ".join(server.url(name=name) for name in ("good.test", "private.test", "in.exempt.test"))
    assert box.run(f"curl -s -w '%{{stderr}}%{{http_code}} ' {urls}").stderr.split() == ["200", "403", "502"]
    assert proxy.connections == 0


@pytest.mark.parametrize("url", ["socks5://me:password@proxy.test:1080", "http://me:password@proxy.test:x"])
def test_a_proxy_that_cannot_be_used_is_not_gone_round(jail, monkeypatch, url):
    monkeypatch.setenv("ALL_PROXY", url)
    with pytest.raises(UnsupportedError, match="ALL_PROXY") as caught:
        jail(allow_hosts=["good.test"])
    assert "password" not in str(caught.value)
