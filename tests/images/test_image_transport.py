"""Where a login goes, the forms of a challenge, and the bounds on what a registry sends."""

import base64
import email.utils
import importlib
import itertools
import json
import os
import time
import tracemalloc
import types
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from images.image_building import contents, root_of
from images.image_fixtures import PASSWORD, USER

from jailer._base.errors import PolicyError, SetupError
from jailer._images.challenges import parse_challenges
from jailer._images.store import open_image

pytest.importorskip("oras.defaults", reason="needs jailer[images]")
transport = importlib.import_module("jailer._images.transport")

BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
OWN_SCOPE = "repository:app:pull"


def read(address):
    with open_image(f"{address}/app") as image:
        return contents(root_of(image))


def log_in(address):
    config = {"auths": {address: {"username": USER, "password": PASSWORD}}}
    Path(os.environ["DOCKER_CONFIG"], "config.json").write_text(json.dumps(config))


def token(request):
    return request.reply(200, b'{"access_token": "t"}')


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that a pull asks for, which take no time."""
    taken = []
    clock = types.SimpleNamespace(sleep=taken.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(transport, "time", clock)
    return taken


@pytest.mark.parametrize("redirected", ["/blobs/", "/manifests/", "/token"])
@pytest.mark.parametrize("userinfo", ["", "someone:else@"])
def test_no_credential_follows_a_redirect(scripted, tmp_path, monkeypatch, redirected, userinfo):
    monkeypatch.delenv("NETRC")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".netrc").write_text("default login made-up password made-up\n")
    elsewhere = []

    def storage(request, body):
        elsewhere.append([request.headers[name] for name in ("Authorization", "Cookie")])
        if not request.path.startswith("/again"):
            return request.reply(302, Location=f"/again{request.path}")
        return "/token" in request.path and token(request)

    def script(request, body):
        if request.headers["Authorization"] != (BASIC if "/token" in request.path else "Bearer t"):
            return request.reply(401, WWW_Authenticate=f'Bearer realm="http://{address}/token"')
        if not request.path.startswith("/moved"):  # the registry itself still needs the credential
            return request.reply(308, Location=f"/moved{request.path}", Set_Cookie="a=1")
        if redirected in request.path:
            return request.reply(307, Location=f"http://{userinfo}{other}{request.path}")
        return "/token" in request.path and token(request)

    other, address = scripted(storage), scripted(script)
    log_in(address)
    assert read(address) == scripted.expected
    assert elsewhere and all(seen == [None, None] for seen in elsewhere)


def test_an_address_is_judged_as_it_is_dialled():
    assert not transport.is_loopback("http://a.test\\@127.0.0.1/")
    assert transport.origin("https://A.test:443/x") == transport.origin("https://a.test")
    others = ["http://a.test:443", "https://a.test:444", "https://b.a.test", "https://b.test\\@a.test"]
    assert transport.origin("https://a.test") not in map(transport.origin, others)


@pytest.mark.parametrize(
    ("header", "query"),
    [
        ('bearer REALM="{}", Service = "s"', {"service": ["s"]}),
        ("Bearer realm={},service=s", {"service": ["s"]}),
        ('Basic realm="a, Bearer realm=x", Bearer realm="{}"', {}),
        ('Negotiate YWJj==,, Bearer realm="{}", Other realm="x", service="x"', {}),
        ('Bearer service="",error="a \\"b\\", c",realm="{}?x=1"', {"x": ["1"]}),
        ('Bearer realm="{}",service="a\\\\b"', {"service": ["a\\b"]}),
        ('Bearer realm="{}",scope="a:b:pull,push c:d:*"', {"scope": [OWN_SCOPE, "a:b:pull,push", "c:d:*"]}),
        ('Basic realm="x"\r\nWWW-Authenticate: Bearer realm="{}"', {}),
        (None, {}),
    ],
)
def test_the_forms_of_a_challenge(scripted, header, query):
    asked = []

    def script(request, body):
        if request.path.startswith("/token"):
            asked.append(parse_qs(urlsplit(request.path).query))
            return token(request)
        if request.headers["Authorization"] == "Bearer t":
            return False
        if header is None and request.path != "/v2/":
            return request.reply(401)
        challenge = (header or 'Bearer realm="{}"').format(f"http://{address}/token")
        return request.reply(401, WWW_Authenticate=challenge)

    address = scripted(script)
    assert read(address) == scripted.expected
    assert asked == [{"scope": [OWN_SCOPE]} | query]


def test_basic_after_another_scheme(scripted):
    def script(request, body):
        return request.headers["Authorization"] != BASIC and request.reply(
            401, WWW_Authenticate="NTLM, BASIC"
        )

    log_in(address := scripted(script))
    assert read(address) == scripted.expected


def test_a_challenge_is_read_in_one_pass():
    for text in ('a="' + '\\"' * 200_000, "a" + " " * 400_000, 'a="b ' * 100_000):
        assert parse_challenges(f"Bearer realm=r, {text}")["bearer"]["realm"] == "r"


@pytest.mark.parametrize(
    ("status", "body", "error", "message"),
    [
        (401, b"", PolicyError, "docker login"),
        (429, b"", SetupError, "rate of pulls"),
        (503, b"", SetupError, "out of service"),
        (404, b"", SetupError, "token service .* 404"),
        (200, b'["hunter2"]', SetupError, "malformed"),
        (200, b'{"token": ["hunter2"]}', SetupError, "malformed"),
        (200, b'{"token": "hunter2\\r\\nA: b"}', SetupError, "malformed"),
        (200, b"[" * 9999, SetupError, "malformed"),
        (200, bytes(10 << 20), SetupError, "unreasonable size"),
    ],
    ids=lambda value: str(value[:20] if isinstance(value, bytes) else value),
)
def test_a_token_service_that_fails(scripted, pauses, status, body, error, message):
    service = scripted(lambda request, _: request.reply(status, body))
    address = scripted(
        lambda request, _: request.reply(401, WWW_Authenticate=f"Bearer realm={service}/token")
    )
    with pytest.raises(error, match=message) as caught:
        read(address)
    assert "hunter2" not in str(caught.value)


def test_a_busy_registry_is_given_the_time_that_it_asks_for(scripted, pauses):
    soon, past = (email.utils.formatdate(time.time() + ahead, usegmt=True) for ahead in (50, -50))
    answers = [(429, "7"), (503, soon), (429, past), (429, "-1"), None, (429, "0")]

    def script(request, body):
        answer = answers.pop(0) if answers else None
        return answer and request.reply(answer[0], Retry_After=answer[1])

    assert read(scripted(script)) == scripted.expected
    assert pauses == [7, pytest.approx(35, abs=15), 2, 4, 0]


@pytest.mark.parametrize(
    ("asked", "taken"), [("", [0.5, 1, 2, 4]), ("61", []), ("9" * 5000, [])], ids=["usual", "long", "huge"]
)
def test_waiting_has_an_end(scripted, pauses, asked, taken):
    with pytest.raises(SetupError, match="rate of pulls"):
        read(scripted(lambda request, body: request.reply(429, Retry_After=asked)))
    assert pauses == taken


def test_the_pauses_of_one_pull_are_counted_together(scripted, pauses):
    turns = itertools.cycle([True, True, False])
    with pytest.raises(SetupError, match="asks for 60 seconds"):
        read(scripted(lambda request, body: next(turns) and request.reply(429, Retry_After=60)))
    assert pauses == [60] * 5


OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def streaming(start, piece, count, pause=0.0):
    def script(request, body):
        request.wfile.write(start)
        for _ in range(count):
            request.wfile.write(piece)
            time.sleep(pause)
        return True

    return script


@pytest.mark.parametrize(
    ("message", "start", "piece"),
    [
        ("framing of unreasonable size", OK, b"A: " + b"a" * 60_000 + b"\r\n"),
        ("framing of unreasonable size", b"", b"HTTP/1.1 100 Continue\r\nA: " + b"a" * 60_000 + b"\r\n\r\n"),
        ("framing of unreasonable size", CHUNKED + b"0\r\n", b"A: " + b"a" * 60_000 + b"\r\n"),
        ("framing of unreasonable size", CHUNKED, b"1;" + b"a" * 60_000 + b"\r\n \r\n"),
        ("broke off", CHUNKED + b"-1\r\n", bytes(60_000)),
        ("larger than the limit of 4M", OK + b"\r\n", bytes(60_000)),
        ("answered HTTP 400", b"HTTP/1.1 400 Bad\r\n\r\n", bytes(60_000)),
        ("redirect of unreasonable size", b"HTTP/1.1 307 Go\r\nLocation: /\r\n\r\n", bytes(60_000)),
    ],
    ids=["headers", "interim", "trailers", "extensions", "negative chunk", "manifest", "error", "redirect"],
)
def test_an_answer_of_40_megabytes_is_not_held(scripted, message, start, piece):
    address = scripted(streaming(start, piece, 700))
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match=message):
            read(address)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("start", [OK + b"A: ", OK + b"\r\n", b"HTTP/1.1 307 Go\r\nLocation: /\r\n\r\n"])
def test_a_server_that_sends_a_byte_at_a_time(scripted, monkeypatch, start):
    monkeypatch.setattr(transport, "TIMEOUT", 0.1)
    with pytest.raises(SetupError, match="timed out"):
        read(scripted(streaming(start, b" ", 500, pause=0.01)))


@pytest.mark.parametrize(
    ("message", "status", "headers"),
    [
        ("more than 10 times", 307, {"Location": "/again"}),
        ("malformed address", 307, {"Location": "http://[/"}),
        ("malformed address", 307, {"Location": "/\xff"}),
        ("malformed address", 307, {"Location": "http://127.0.0.1:99999/"}),
        ("without TLS", 307, {"Location": "file:///etc/hostname"}),
        ("malformed challenge", 401, {"WWW_Authenticate": "Basic " + "a=b," * 10_000}),
        ("neither Bearer nor Basic", 401, {"WWW_Authenticate": "Negotiate"}),
    ],
)
def test_answers_that_lead_nowhere(scripted, message, status, headers):
    with pytest.raises(SetupError, match=message):
        read(scripted(lambda request, _: request.reply(status, **headers)))
