import os
import socket
import subprocess

import pytest
from egress.egress_harness import Box
from egress.egress_servers import Server, Web, make_certificate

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


@pytest.fixture(scope="session")
def namespaces_work():
    if subprocess.run(["unshare", "-Urnm", "true"], capture_output=True).returncode:
        pytest.skip("this host gives no user namespaces")


@pytest.fixture
def jail(namespaces_work, tmp_path_factory):
    """Opens sandboxes in which good.test and other.test resolve to the host's loopback by default."""
    boxes = []

    def open_box(**options):
        options.setdefault("resolve", {"good.test": "127.0.0.1", "other.test": "127.0.0.1"})
        boxes.append(Box(tmp_path_factory.mktemp("jail"), **options))
        return boxes[-1]

    yield open_box
    for box in boxes:
        box.close()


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
