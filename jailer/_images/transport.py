"""GET requests to hosts that are not trusted: where a credential may go, and how long an answer may take.

Redirects are followed here. requests would add a login from ~/.netrc to each, and read its whole body.
"""

from __future__ import annotations

import calendar
import contextlib
import email.utils
import functools
import http.client
import io
import ipaddress
import re
import socket
import time
from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import urljoin

import requests
import urllib3
from requests.adapters import HTTPAdapter

from .._base.errors import SetupError
from .._base.units import KIB, MIB
from .._base.wording import show

TIMEOUT = 60  # seconds for a connection, for the headers of an answer, and for each piece of its body
PIECE = 64 * KIB
_MAX_RECEIVED = MIB  # for the headers, and for each piece with its framing
_MAX_SMALL_BODY = MIB
_MAX_REDIRECTS = 10
_BUSY = (429, 500, 502, 503, 504)
_PAUSES = (0.5, 1, 2, 4)  # before each new attempt, unless the server says how long
_MAX_PAUSE = 60
_MAX_PAUSED = 300  # in one pull


class NoTls(SetupError):
    """A host answered, but not with TLS."""


class Transport:
    """The connections of one pull."""

    def __init__(self) -> None:
        self.plain_loopback = False
        self._paused = 0.0
        self._session = _Session()

    def close(self) -> None:
        self._session.close()

    def get(self, url: str, headers: dict[str, str], authorization: str | None) -> requests.Response:
        """The last answer, with its body unread. Only `url`'s own origin is given `authorization`."""
        for _ in range(_MAX_REDIRECTS + 1):
            sent = {**headers, "Authorization": authorization} if authorization else headers
            response = self._get_when_free(url, sent)
            if not response.is_redirect:
                return response
            read_small(response)
            try:
                target = urljoin(url, response.headers["Location"].encode("latin-1").decode())
            except ValueError:
                raise SetupError(f"{host_of(url)} redirects to a malformed address") from None
            if origin(target) != origin(url):
                authorization = None
            url = target
        raise SetupError(f"the registry redirects more than {_MAX_REDIRECTS} times")

    def _get_when_free(self, url: str, headers: dict[str, str]) -> requests.Response:
        pauses = iter(_PAUSES)
        while (response := self._send(url, headers)).status_code in _BUSY:
            response.close()
            usual, asked = next(pauses, None), _retry_after(response)
            pause = (usual or 0) if asked is None else asked
            self._paused += pause
            if usual is None or pause > _MAX_PAUSE or self._paused > _MAX_PAUSED:
                why = "it limits the rate of pulls, so log in or wait"
                why = why if response.status_code == 429 else "it is out of service, so try again later"
                wait = f" (it asks for {asked:.0f} seconds)" if asked else ""
                raise SetupError(f"{host_of(url)} answered HTTP {response.status_code}: {why}{wait}")
            time.sleep(pause)
        return response

    def _send(self, url: str, headers: dict[str, str]) -> requests.Response:
        local, host = is_loopback(url), host_of(url)
        scheme = origin(url)[0]
        if scheme != "https" and not (scheme == "http" and local and self.plain_loopback):
            raise SetupError(f"the registry points to {host} without TLS, which is refused")
        try:
            request = self._session.prepare_request(requests.Request("GET", url, headers))
            settings = self._session.merge_environment_settings(request.url, {}, True, None, None)
            if local:
                settings["proxies"] = {}
            return self._session.send(request, timeout=TIMEOUT, allow_redirects=False, **settings)
        except requests.exceptions.SSLError as error:
            raise (SetupError if "CERTIFICATE" in str(error) else NoTls)(
                f"no trusted connection to {host}: {root_cause(error)}; "
                "for a private certificate authority, set REQUESTS_CA_BUNDLE"
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise SetupError(f"cannot reach {host}: {root_cause(error)}") from None


def read_small(response: requests.Response) -> bytes:
    """The body of a redirect or of a token, which then is closed."""
    body = bytearray()
    with contextlib.closing(response):
        try:
            while piece := response.raw.read(PIECE, decode_content=False):
                body += piece
                if len(body) > _MAX_SMALL_BODY:
                    raise SetupError("the registry sent a token or a redirect of unreasonable size")
        except urllib3.exceptions.HTTPError as error:
            raise SetupError(
                f"the answer of {host_of(response.url)} broke off: {root_cause(error)}"
            ) from None
    return bytes(body)


def origin(url: str) -> tuple[str | None, str, int | None]:
    """The scheme, host and port, by the parser that makes the connection: parsers differ over a backslash."""
    try:
        parts = urllib3.util.parse_url(url)
    except ValueError:
        raise SetupError("the registry points to a malformed address") from None
    return parts.scheme, parts.host or "", parts.port or (443 if parts.scheme == "https" else 80)


def host_of(url: str) -> str:
    """For messages. The rest of an address may hold a signed token."""
    _, host, port = origin(url)
    host = host if len(host) <= 255 and host.isprintable() else show(host)
    return host if port in (80, 443) else f"{host}:{port}"


def is_loopback(url: str) -> bool:
    host = origin(url)[1]
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def root_cause(error: BaseException) -> str:
    """The innermost error. The outer ones quote the address, which for a redirect holds a signed token."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    text = re.sub(r"\?\S+", "", str(error))[:300] or type(error).__name__
    return text if text.isprintable() else ascii(text)


def _retry_after(response: requests.Response) -> float | None:
    """The seconds that the server asks for, as a number or as a date (RFC 9110, section 10.2.3)."""
    text = response.headers.get("Retry-After", "").strip()
    if re.fullmatch("[0-9]+", text):
        return min(float(text), 1e9)
    with contextlib.suppress(ValueError, OverflowError, IndexError):
        if date := email.utils.parsedate_tz(text[:100]):
            seconds = calendar.timegm(date[:6]) - (date[9] or 0) - time.time()
            return seconds if seconds > 0 else None
    return None


class _Session(requests.Session):
    """A session that adds no login, keeps no cookie and knows of no redirect."""

    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request  # or else it looks in ~/.netrc, and in the address
        self.headers["Accept-Encoding"] = "identity"
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        retry = urllib3.Retry(connect=1, read=1, other=0, respect_retry_after_header=False)
        for scheme in ("https://", "http://"):
            self.mount(scheme, _Adapter(max_retries=retry))

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None


class _Adapter(HTTPAdapter):
    """Makes each connection read its answers as _Answer."""

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        # This is the one method that gets every pool, a proxy's too, in all versions of requests.
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
        conn.ConnectionCls = _with_answers(type(conn).ConnectionCls)


@functools.cache
def _with_answers(connection: type) -> type:
    return type(connection.__name__, (connection,), {"response_class": _Answer})


class _Answer(http.client.HTTPResponse):
    """An answer whose headers, and then each read of its body, must come in bounded time and bytes.

    A socket's timeout starts anew with each byte, and http.client reads any number of trailers.
    """

    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self._metered = _Metered(sock, self.fp.detach())
        self.fp = io.BufferedReader(self._metered)

    def read(self, amt: int | None = None) -> bytes:
        self._metered.renew()
        return super().read(amt)


class _Metered(io.RawIOBase):
    """Reads from a socket until its allowance of time or of bytes is used up."""

    def __init__(self, sock: socket.socket, raw: Any) -> None:
        self._socket, self._raw = sock, raw
        self.renew()

    def renew(self) -> None:
        self._deadline, self._room = time.monotonic() + TIMEOUT, _MAX_RECEIVED

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._raw.close()
        super().close()

    def readinto(self, buffer: Any, /) -> int:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        if self._room <= 0:
            raise http.client.HTTPException("it sent headers or framing of unreasonable size")
        self._socket.settimeout(left)
        count: int = self._raw.readinto(buffer)
        self._room -= count
        return count
