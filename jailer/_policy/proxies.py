"""The caller's own HTTP proxies, as the usual variables name them. No I/O."""

from __future__ import annotations

import base64
import os
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from .._base.errors import UnsupportedError


@dataclass(frozen=True)
class Proxy:
    """The address and login of one HTTP proxy."""

    host: str
    port: int
    tls: bool
    token: bytes | None = field(repr=False)  # for Basic authentication

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + self.token)] if self.token else []


class Proxies:
    """Chooses the caller's proxy, if any, for a host."""

    def __init__(self) -> None:
        self._plain = _proxy("http_proxy", "all_proxy")
        self._tunnel = _proxy("https_proxy", "all_proxy")
        self._direct = _variable("no_proxy").lower().replace(",", " ").split()

    @property
    def in_use(self) -> bool:
        return bool(self._plain or self._tunnel) and "*" not in self._direct

    def choose(self, name: str, port: int, *, plain_http: bool) -> Proxy | None:
        for entry in self._direct:
            domain, _, number = entry.lstrip("*.").partition(":")
            if entry == "*" or (number in ("", str(port)) and f".{name}".endswith(f".{domain.rstrip('.')}")):
                return None
        return self._plain if plain_http else self._tunnel


def _variable(name: str) -> str:
    if name in os.environ:
        return os.environ[name].strip()
    # Under CGI, HTTP_PROXY is a header of somebody's request.
    if name == "http_proxy" and "REQUEST_METHOD" in os.environ:
        return ""
    return os.environ.get(name.upper(), "").strip()


def _proxy(*names: str) -> Proxy | None:
    name = next(filter(_variable, names), None)
    if name is None:
        return None
    text = _variable(name)
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    except ValueError:
        url, port = urlsplit(""), None
    if url.scheme not in ("http", "https") or not url.hostname or port is None:
        # Going round it could break the network's rules. The value is not quoted: it may hold a password.
        raise UnsupportedError(
            f"the variable {name} (or {name.upper()}) must be an http:// or https:// URL for allow_hosts to "
            "chain through it: correct it, or unset it to connect directly"
        )
    token = None
    if url.username is not None:
        token = base64.b64encode(os.fsencode(f"{unquote(url.username)}:{unquote(url.password or '')}"))
    return Proxy(url.hostname, port, url.scheme == "https", token)
