"""The egress broker, against direct connections to a server of our own on loopback."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jailer

from ..baselines import bare, cold
from ..harness import CHECKOUT, Bench, Call, Trial, expect, interleave, succeeded, timed
from ..tables import Table, at_least, at_most

_HOST, _LOOPBACK = "bench.test", "127.0.0.1"
_DIRECT, _JAILED = "direct", "through the broker"

# Prints the milliseconds that each batch of simultaneous requests took.
_CLIENT = """
import socket, time
for _ in range({batches}):
    began = time.perf_counter()
    links = [socket.create_connection(({host!r}, {port})) for _ in range({together})]
    for link in links:
        link.sendall(b"GET /crowd/{together} HTTP/1.1\\r\\nHost: {host}:{port}\\r\\n\\r\\n")
    for link in links:
        with link, link.makefile("rb") as answer:
            assert answer.readline().startswith(b"HTTP/1.1 200")
    print((time.perf_counter() - began) * 1000)
"""


def measure(bench: Bench) -> Iterator[Table]:
    certificate = _certificate(bench.folder)
    # With a proxy variable, the broker would send our traffic elsewhere.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"SSL_CERT_FILE": str(certificate[0])} if certificate else {}
    with mock.patch.dict(os.environ, env, clear=True), _server(certificate) as ports:
        yield _cold_start(bench, ports[0])
        yield from _connections(bench, ports[0])
        yield _download(bench, ports, certificate)


def _certificate(folder: Path) -> list[Path]:
    if not shutil.which("openssl"):
        return []
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", f"/CN={_HOST}"]
    name = ["-addext", f"subjectAltName=DNS:{_HOST}"]
    succeeded(bare(["openssl", *request, *name, "-out", certificate, "-keyout", key])())
    return [certificate, key]


@contextlib.contextmanager
def _server(certificate: list[Path]) -> Iterator[list[int]]:
    command = [sys.executable, "-m", "benchmarks.web_server", *map(str, certificate)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=CHECKOUT) as server:
        assert server.stdout
        ports = [int(port) for port in server.stdout.readline().split()]
        expect(ports, "the server did not start")
        yield ports


def _allowing(port: int, **rule: Any) -> dict[str, Any]:
    return {"allow_hosts": [jailer.Rule(f"{_HOST}:{port}", **rule)], "resolve": {_HOST: _LOOPBACK}}


def _cold_start(bench: Bench, port: int) -> Table:
    trials = {"no network": timed(cold()), "with allow_hosts": timed(cold(**_allowing(port)))}
    table = Table("cold", "Cold start with an allowlist", "ms", interleave(trials, bench.size(200, 20)))
    return table.compare("with allow_hosts", "no network", at_most(1.5))


def _connections(bench: Bench, port: int) -> Iterator[Table]:
    def printed(call: Call) -> Trial:
        def trial() -> list[float]:
            result = call()
            succeeded(result)
            return [float(line) for line in result.stdout.split()]

        return trial

    def compared(together: int, batches: int) -> dict[str, list[float]]:
        outside, inside = (
            _CLIENT.format(host=host, port=port, together=together, batches=batches)
            for host in (_LOOPBACK, _HOST)
        )
        calls = {_DIRECT: bare([sys.executable, "-c", outside]), _JAILED: lambda: box.run_python(inside)}
        return interleave({name: printed(call) for name, call in calls.items()}, bench.size(10, 2), warm_up=1)

    with jailer.Sandbox(**_allowing(port)) as box:
        table = Table("connection", "A new connection and one request", "ms", compared(1, 50))
        table.notes.append("The jail looks the name up each time. The direct client is given the address.")
        yield table.compare(_JAILED, _DIRECT, at_most(2, "added"))
        table = Table("crowd", "200 connections at once", "ms", compared(200, 1))
        table.notes.append("The server answers only when all 200 are open, and every answer is checked.")
        yield table.compare(_JAILED, _DIRECT)


def _download(bench: Bench, ports: list[int], certificate: list[Path]) -> Table:
    mebibytes = bench.size(1024, 64)
    title = f"A download of {mebibytes:,} MiB with curl"
    if not shutil.which("curl"):
        return Table("download", title, "MiB/s", {}, skipped={"all": "curl is not on PATH"})

    def speed(call: Call) -> Trial:
        def check(result: Any) -> None:
            succeeded(result)
            expect(int(result.stdout) == mebibytes << 20, f"{int(result.stdout)} bytes came through")

        return lambda: mebibytes / timed(call, check)() * 1000

    def curl(scheme: str, port: int, *options: str) -> list[str]:
        url = f"{scheme}://{_HOST}:{port}/bytes/{mebibytes}"
        return ["curl", "-q", "-fsS", "-o", "/dev/null", "-w", "%{size_download}", *options, url]

    def direct(scheme: str, port: int, *options: str) -> Trial:
        return speed(bare(curl(scheme, port, "--resolve", f"{_HOST}:{port}:{_LOOPBACK}", *options)))

    def jailed(scheme: str, port: int, *options: str, **rule: Any) -> Trial:
        box = stack.enter_context(jailer.Sandbox(**_allowing(port, **rule)))
        if certificate:
            box.upload(certificate[0])
        return speed(lambda: box.run(curl(scheme, port, *options)))

    skipped, opened = {}, f"HTTPS, {_JAILED}, opened for a rule on methods"
    with contextlib.ExitStack() as stack:
        trials = {f"HTTP, {_DIRECT}": direct("http", ports[0]), f"HTTP, {_JAILED}": jailed("http", ports[0])}
        if not certificate:
            skipped["HTTPS"] = "openssl is not on PATH"
        else:
            trials[f"HTTPS, {_DIRECT}"] = direct("https", ports[1], "--cacert", str(certificate[0]))
            trials[f"HTTPS, {_JAILED}"] = jailed("https", ports[1], "--cacert", certificate[0].name)
            if importlib.util.find_spec("cryptography"):
                trials[opened] = jailed("https", ports[1], methods=["GET"])
            else:
                skipped[opened] = "cryptography is not installed"
        samples = interleave(trials, bench.size(3, 1), warm_up=1)
    table = Table("download", title, "MiB/s", samples, skipped=skipped)
    for name in samples:
        if _JAILED in name:
            table.compare(name, f"{name.partition(',')[0]}, {_DIRECT}", at_least(0.5))
    return table
