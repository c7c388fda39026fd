"""Whom the broker trusts upstream, and the files and variables that tell the jail's clients whom to trust."""

from __future__ import annotations

import base64
import binascii
import contextlib
import functools
import hashlib
import os
import re
import ssl
import struct
from typing import NamedTuple

BUNDLE = "/etc/jailer/ca-bundle.pem"
JAVA_STORE = "/etc/jailer/ca-bundle.jks"
WGETRC = "/etc/jailer/wgetrc"
VARIABLES = {
    "SSL_CERT_FILE": BUNDLE,  # OpenSSL, and so Python, httpx and Ruby; Go; uv
    "CURL_CA_BUNDLE": BUNDLE,
    "REQUESTS_CA_BUNDLE": BUNDLE,
    "PIP_CERT": BUNDLE,
    "GIT_SSL_CAINFO": BUNDLE,
    "NODE_EXTRA_CA_CERTS": BUNDLE,
    "npm_config_cafile": BUNDLE,  # an npmrc with a cafile of its own would hide the one above
    "SYSTEM_WGETRC": WGETRC,  # with GnuTLS, wget reads no variable for this
    "CARGO_HTTP_CAINFO": BUNDLE,
    "AWS_CA_BUNDLE": BUNDLE,
    "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={JAVA_STORE}",
}
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_MAX_BUNDLE = 4 * 1024 * 1024
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*+)-----END CERTIFICATE-----")


class Roots(NamedTuple):
    """The caller's certificate authorities, as they stood when a broker was made."""

    file: str | None
    version: tuple[int, int]  # of the file: a changed one misses the caches
    folder: str | None
    custom: bool  # whether the jail lacks them, since they are not the system's

    @classmethod
    def find(cls) -> Roots:
        system = next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)
        file = os.environ.get("SSL_CERT_FILE") or system or ssl.get_default_verify_paths().cafile
        folder = os.environ.get("SSL_CERT_DIR") or None
        if file is None or not os.path.isfile(file):
            return cls(None, (0, 0), folder, False)
        status = os.stat(file)
        custom = system is None or not os.path.samestat(status, os.stat(system))
        return cls(os.path.abspath(file), (status.st_mtime_ns, status.st_size), folder, custom)


@functools.lru_cache(maxsize=4)
def client_context(roots: Roots) -> ssl.SSLContext:
    """A context that verifies the server. Loading a system's bundle takes tens of milliseconds."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    if roots.file or roots.folder:
        context.load_verify_locations(roots.file, roots.folder)
    return context


def jail_files(roots: Roots, authority: bytes | None) -> dict[str, bytes]:
    """The caller's roots and the broker's own (in DER), for OpenSSL and for Java.

    The variables replace a client's usual roots, and hosts whose TLS is not opened still need those.
    """
    count, pem, entries = _encoded(roots)
    if authority is not None:
        count, pem, entries = count + 1, _pem(authority) + pem, _java_entry("jailer", authority) + entries
    store = struct.pack("!3I", 0xFEEDFEED, 2, count) + entries
    # The JKS format fixes both the hash and the phrase; "changeit" is the password that Java's tools assume.
    digest = hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store, usedforsecurity=False)
    return {BUNDLE: pem, JAVA_STORE: store + digest.digest(), WGETRC: f"ca_certificate = {BUNDLE}\n".encode()}


@functools.lru_cache(maxsize=4)
def _encoded(roots: Roots) -> tuple[int, bytes, bytes]:
    text = b""
    if roots.file is not None:
        with open(roots.file, "rb") as file:
            text = file.read(_MAX_BUNDLE)
    certificates = []
    for body in _CERTIFICATE.findall(text):  # and nothing else: such a file may hold a private key too
        with contextlib.suppress(binascii.Error):
            certificates.append(base64.b64decode(body))
    entries = (_java_entry(f"root-{number}", der) for number, der in enumerate(certificates))
    return len(certificates), b"".join(map(_pem, certificates)), b"".join(entries)


def _pem(der: bytes) -> bytes:
    return ssl.DER_cert_to_PEM_cert(der).encode()


def _java_entry(alias: str, der: bytes) -> bytes:
    trusted_certificate, created = 2, 0
    head = struct.pack("!IH", trusted_certificate, len(alias)) + alias.encode()
    return head + struct.pack("!QH5sI", created, 5, b"X.509", len(der)) + der
