import contextlib
import os
import socket

import pytest
from egress.egress_servers import LOOPBACK, Server, Web, make_certificate

import jailer
from jailer._egress import dial


@pytest.fixture(autouse=True)
def host_names(monkeypatch):
    """What the caller's resolver knows. The machine's own, its proxies and its roots are out of reach."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)

    class Names(dict):
        asked: list[str]

    names = Names()
    names.asked = []

    def lookup(name):
        names.asked.append(name)
        if name not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return names[name]

    monkeypatch.setattr(dial, "lookup", lookup)
    return names


@pytest.fixture
def jail():
    """Opens sandboxes in which good.test and other.test resolve to the host's loopback by default."""
    with contextlib.ExitStack() as boxes:
        yield lambda **options: boxes.enter_context(jailer.Sandbox(**{"resolve": LOOPBACK} | options))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture
def serve(certificate, host_names, monkeypatch):
    """Starts servers on loopback. The caller trusts those with TLS, through SSL_CERT_FILE."""
    servers = []

    def start(handler=Web, *, tls=False):
        if tls:
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate[1]))
        servers.append(Server(handler, certificate[0] if tls else None))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
