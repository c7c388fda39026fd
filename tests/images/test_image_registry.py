"""Pulls from a real registry, and from a scripted one for tokens, redirects and broken connections."""

import base64
import importlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from images.image_building import ARCHITECTURE, INDEX, contents, file, left_in, root_of, tar
from images.image_fixtures import PASSWORD, USER, need, serve_registry, skopeo_copy

from jailer._base.errors import PolicyError, SetupError, UnsupportedError
from jailer._images.login import find_login
from jailer._images.pull import pull_image
from jailer._images.store import open_image
from jailer._policy.image_reference import parse_reference

oras_defaults = pytest.importorskip("oras.defaults", reason="needs jailer[images]")
client = importlib.import_module("jailer._images.registry")  # it needs oras
transport = importlib.import_module("jailer._images.transport")

ONE, TWO = tar(file("a", "1")), tar(file("a", "2"))
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
pytestmark = pytest.mark.usefixtures("image_store")


def push(path, name, *options):
    skopeo_copy("--dest-tls-verify=false", *options, f"oci:{path}:latest", f"docker://{name}")


def read(name):
    with open_image(name) as image:
        return contents(root_of(image))


def configure(**config):
    Path(os.environ["DOCKER_CONFIG"], "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("repository", "options"),
    [
        ("oci", []),
        ("a.b/docker", ["--format=v2s2"]),
        ("zstd", ["--dest-compress", "--dest-compress-format=zstd"]),
    ],
)
def test_by_tag_and_by_digest(layout, registry, repository, options, tmp_path):
    layers = tar(file("a", repository)), tar(file("b", repository))
    push(layout.write(*layers), f"{registry}/{repository}:1", f"--digestfile={tmp_path}/digest", *options)
    digest = (tmp_path / "digest").read_text()
    for name in (f"{registry}/{repository}@{digest}", f"{registry}/{repository}:1"):
        with open_image(name) as image:
            assert (image.digest, contents(root_of(image))) == (digest, {"a": repository, "b": repository})


def test_several_architectures(layout, registry):
    manifests = [
        layout.image(layer, architecture=name) | {"platform": {"os": "linux", "architecture": name}}
        for layer, name in ((TWO, "s390x"), (ONE, ARCHITECTURE))
    ]
    push(layout.publish(latest=layout.document(INDEX, manifests=manifests)), f"{registry}/multi", "--all")
    assert read(f"{registry}/multi") == {"a": "1"}


def test_a_tag_moves_only_when_pulled(layout, registry):
    name = f"{registry}/moving"
    push(layout.write(ONE), name)
    assert read(name) == {"a": "1"}
    push(layout.write(TWO), name)
    assert read(name) == {"a": "1"}
    pull_image(name).close()
    assert read(f"{name}:latest") == {"a": "2"}
    with pytest.raises(PolicyError, match="no such image or tag"):
        read(f"{name}:other")


def test_debian(debian_layout, registry):
    push(debian_layout, f"{registry}/debian")
    with open_image(f"{registry}/debian") as image:
        assert Path(root_of(image), "srv/app/hello.txt").read_text() == "hello\n"


def test_a_login(layout, private_registry):
    name = f"{private_registry}/private"
    push(layout.write(ONE), name, f"--dest-creds={USER}:{PASSWORD}")
    Path(os.environ["NETRC"]).write_text("default login someone password else\n")
    for auths in (
        {},
        {private_registry: {"username": USER, "password": "wrong"}},
        {"other.test": {"auth": BASIC}},
    ):
        configure(auths=auths)
        with pytest.raises(PolicyError, match=f"docker login {private_registry}"):
            read(name)
    configure(credsStore="that-is-not-installed")
    with pytest.raises(SetupError, match="docker-credential-that-is-not-installed"):
        read(name)
    configure(auths={f"https://{private_registry}/v1/": {"auth": BASIC}})
    assert read(name) == {"a": "1"}


def test_credential_helpers(tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-test"
    helper.write_text(
        "#!/bin/sh\nread -r server\n"
        '[ "$1 $server" = "get a.test" ] || { echo credentials not found; exit 1; }\n'
        """echo '{"Username": "u", "Secret": "s"}'\n"""
    )
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for config in ({"credsStore": "test"}, {"credHelpers": {"a.test": "test"}}):
        configure(auths={"a.test": {"auth": BASIC}}, **config)
        assert (find_login("a.test"), find_login("b.test")) == (("u", "s"), None)
    configure(auths={"a.test": {"auth": "hunter2"}})
    with pytest.raises(SetupError, match="malformed") as caught:
        find_login("a.test")
    assert "hunter2" not in str(caught.value)


def test_certificates_are_checked(layout, tmp_path, monkeypatch):
    need("openssl")
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with serve_registry(tmp_path, tls=f"tls: {{certificate: {certificate}, key: {key}}}") as address:
        push(layout.write(ONE), f"{address}/app")
        with pytest.raises(SetupError, match="REQUESTS_CA_BUNDLE"):
            read(f"{address}/app")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert read(f"{address}/app") == {"a": "1"}


def test_short_names_belong_to_the_default_registry():
    default = oras_defaults.registry
    expected = (default.default_v2_registry["host"], "library/app", default.index_server)
    for name in ("app", "library/app", f"{default.index_name}/app"):
        assert client.locate(parse_reference(name)) == expected
    assert client.locate(parse_reference("images.test/app")) == ("images.test", "app", "images.test")


def test_only_this_machine_counts_as_loopback():
    hosts = ["localhost:1", "127.0.0.1", "[::1]:1", "localhost.test", "127.0.0.1.test", "localhost@a.test"]
    assert [transport.is_loopback(f"http://{host}/") for host in hosts] == [True] * 3 + [False] * 3


def test_without_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "jailer._images.registry")
    monkeypatch.setitem(sys.modules, "oras.defaults", None)
    with pytest.raises(UnsupportedError, match=r"jailer\[images\]"):
        read("images.test/app")


@pytest.mark.parametrize("logged_in", [False, True])
def test_tokens_are_renewed_and_kept_from_the_storage_host(scripted, logged_in):
    logins, at_storage, valid = [], [], set()
    storage = scripted(lambda request, body: at_storage.append(request.headers["Authorization"]))

    def script(request, body):
        given = request.headers["Authorization"]
        if request.path.startswith("/token?"):
            logins.append(given)
            valid.add(f"Bearer t{len(logins)}")
            return request.reply(200, json.dumps({"token": f"t{len(logins)}"}).encode())
        if given not in valid:
            return request.reply(401, WWW_Authenticate=f'Bearer realm="http://{address}/token",scope="pull"')
        valid.remove(given)  # each token serves once
        return "/blobs/" in request.path and request.reply(307, Location=f"http://{storage}{request.path}")

    address = scripted(script)
    configure(auths={address: {"auth": BASIC}} if logged_in else {})
    assert read(f"{address}/app") == scripted.expected
    assert logins == [f"Basic {BASIC}" if logged_in else None] * 3
    assert at_storage == [None, None]


def test_a_challenge_from_the_storage_host_gets_no_login(scripted):
    seen = []

    def challenge(request, body):
        seen.append(request.headers["Authorization"])
        return request.reply(401, WWW_Authenticate=f'Bearer realm="http://{storage}/token"')

    storage = scripted(challenge)
    address = scripted(lambda request, body: request.reply(307, Location=f"http://{storage}{request.path}"))
    configure(auths={address: {"auth": BASIC}})
    with pytest.raises(PolicyError, match="refused access"):
        read(f"{address}/app")
    assert seen == [None]


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download(scripted, image_store, honours_range):
    def script(request, body):
        if honours_range and (wanted := request.headers["Range"]):
            return request.reply(206, body[int(wanted.removeprefix("bytes=").rstrip("-")) :])
        return len(body) > 500_000 and request.reply(200, body[:500_000], Content_Length=len(body))

    name = f"{scripted(script)}/app"
    if honours_range:
        assert read(name) == scripted.expected
    else:
        with pytest.raises(SetupError, match="broke off"):
            read(name)
        assert left_in(image_store) == []


def test_a_pinned_digest_is_checked(scripted):
    with pytest.raises(SetupError, match="does not match its digest"):
        read(f"{scripted(lambda request, body: False)}/app@sha256:{'0' * 64}")


@pytest.mark.parametrize(
    ("message", "status", "body", "headers"),
    [
        ("rate of pulls", 429, b"", {"Retry_After": 0}),
        ("not valid JSON", 200, b"<html>", {}),
        ("larger than the limit", 200, bytes(5_000_000), {}),
        ("unreasonable size", 307, bytes(2_000_000), {"Location": "/elsewhere"}),
        ("malformed challenge", 401, b"", {"WWW_Authenticate": "Bearer"}),
        ("without TLS", 307, b"", {"Location": "http://storage.test/"}),
        ("without TLS", 401, b"", {"WWW_Authenticate": 'Bearer realm="http://login.test/"'}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_answers(scripted, message, status, body, headers):
    address = scripted(lambda request, _: request.reply(status, body, **headers))
    with pytest.raises(SetupError, match=message):
        read(f"{address}/app")


def test_a_silent_registry_times_out(scripted, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT", 0.3)
    over = threading.Event()
    address = scripted(lambda request, body: over.wait(10))
    try:
        with pytest.raises(SetupError, match="timed out"):
            read(f"{address}/app")
    finally:
        over.set()
