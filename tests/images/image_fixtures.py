"""Fixtures for tests that use images. Another folder's conftest.py imports the ones that it needs."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from images import debian_image
from images.image_building import Layout, file, tar

USER, PASSWORD = "tester", "a test:password"


def need(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def skopeo_copy(*arguments: str) -> None:
    need("skopeo")
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *arguments], check=True)


@pytest.fixture
def image_store(tmp_path, monkeypatch) -> Path:
    """An empty store and Docker configuration, no proxy, and no way to look up a host but loopback."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith(("JAILER_IMAGE_", "ORAS_")):
            monkeypatch.delenv(name)
    (tmp_path / "docker").mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "docker/skopeo.json"))
    monkeypatch.setenv("NETRC", str(tmp_path / "docker/netrc"))
    monkeypatch.setenv("JAILER_IMAGE_STORE", str(tmp_path / "store"))
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"a test tried to reach {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return tmp_path / "store"


@pytest.fixture
def layout(tmp_path, image_store) -> Layout:
    return Layout(tmp_path / "layout")


@pytest.fixture(scope="session")
def programs():
    """A layer with a few of the host's programs and their libraries: no bash, no Python, no /etc."""
    paths = {f"bin/{name}": shutil.which(name) for name in ("cat", "id", "getent", "ls")}
    paths["bin/sh"] = "/bin/sh"
    linked = subprocess.check_output(["ldd", *paths.values()], text=True)
    paths |= {path[1:]: path for path in re.findall(r"(/\S+) \(0x", linked)}
    return tar(*(file(name, Path(path).read_bytes(), mode=0o755) for name, path in paths.items()))


@pytest.fixture(scope="session")
def debian_layout() -> str:
    """The path of a real image with python3. debian_image has its ENV and WORKING_DIR."""
    if reason := debian_image.why_unavailable():
        pytest.skip(reason)
    return str(debian_image.ensure())


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """HOST:PORT of a real registry on loopback, open to all."""
    with serve_registry(tmp_path_factory.mktemp("registry")) as address:
        yield address


@pytest.fixture(scope="session")
def private_registry(tmp_path_factory):
    """The same, for USER with PASSWORD only."""
    need("htpasswd")
    folder = tmp_path_factory.mktemp("private-registry")
    subprocess.run(["htpasswd", "-cbB", folder / "users", USER, PASSWORD], check=True, capture_output=True)
    with serve_registry(
        folder, auth=f"auth: {{htpasswd: {{realm: tests, path: {folder}/users}}}}"
    ) as address:
        yield address


@contextlib.contextmanager
def serve_registry(folder: Path, auth: str = "", tls: str = ""):
    need("docker-registry")
    (folder / "config.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/data}}}}\n"
        f"http: {{addr: '127.0.0.1:0', {tls}}}\n{auth}\n"
    )
    with open(folder / "log", "w") as log:
        command = [shutil.which("docker-registry"), "serve", folder / "config.yml"]
        server = subprocess.Popen(command, stdout=log, stderr=log, env={})
    try:
        deadline = time.monotonic() + 60
        while not (started := re.search(r"listening on (127\.0\.0\.1:\d+)", (folder / "log").read_text())):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.02)
        yield started[1]
    finally:
        server.kill()
        server.wait()
