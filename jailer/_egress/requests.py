"""The checks on one HTTP request, and the changes made to it on its way out. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import h11

from .._policy.network import normalise_name
from .allowlist import Allowlist
from .credentials import Headers
from .decision import Decision, Refused, printable, refusal
from .messages import header, lenient_name, without

_ABSOLUTE = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)
# With these, some servers serve another method, path or host than the one that was checked.
_OVERRIDES = (
    b"x-http-method",
    b"x-http-method-override",
    b"x-method-override",
    b"x-original-method",
    b"x-forwarded-method",
    b"x-original-url",
    b"x-original-uri",
    b"x-rewrite-url",
    b"x-forwarded-uri",
    b"x-forwarded-host",
    b"x-original-host",
    b"x-http-host-override",
    b"x-host",
    b"forwarded",
)
_METHOD_PARAMETERS = (b"-method", b"-httpmethod", *_OVERRIDES[:3])  # "_method" and "$httpMethod"
_FRAMING = (b"host", b"content-length", b"transfer-encoding")
_WITHOUT_BODY = ("GET", "HEAD", "OPTIONS", "TRACE")
_WITH_BODY = ("POST", "PUT", "PATCH")
_CONTROL = re.compile(rb"[\0-\x08\x0a-\x1f\x7f]")


class Checked(NamedTuple):
    """A request that passed the checks, in the form in which it is sent on."""

    method: str
    path: bytes
    query: bytes  # with its "?"
    headers: Headers
    is_last: bool  # on its connection to the server


def check(
    request: h11.Request, name: str, port: int, allowlist: Allowlist, *, has_secret: bool, target: bytes = b""
) -> Checked:
    """The request as it may be sent to name:port. `target` replaces the one that h11 read. Raises Refused."""
    method, target = request.method.decode(), target or request.target
    headers = _with_one_framing(request.headers.raw_items())
    if absolute := _ABSOLUTE.fullmatch(target):
        _check_host(absolute[1], name, port)
        target = absolute[2] if absolute[2].startswith(b"/") else b"/" + absolute[2]
    if method.upper() == "CONNECT" or not (target.startswith(b"/") or target == b"*"):
        reason = "the request treats the host as a proxy"
        raise Refused(refusal(name, port, reason, "connect to the final host, and add that to allow_hosts"))
    if (host := header(headers, b"host")) is None:  # HTTP/1.0
        headers.insert(0, (b"Host", f"{name}:{port}".removesuffix(":80").encode()))
    else:
        _check_host(host, name, port)
    if header(headers, b"transfer-encoding") and header(headers, b"content-length"):
        raise h11.RemoteProtocolError("the body has two lengths")

    path, mark, query = target.partition(b"?")
    if allowlist.limits_requests(name, port) and (other := _method_in(query)):
        allowlist.check_request(name, port, other, path)
    path = allowlist.check_request(name, port, method, path)
    if allowlist.narrows(name, port) and any(_CONTROL.search(value) for _, value in headers):
        raise h11.RemoteProtocolError("a control character in a header")
    if is_last := _may_hide_a_request(method, path, headers, name, port, allowlist):
        headers = [*without(headers, b"connection", b"keep-alive", b"upgrade"), (b"Connection", b"close")]
    inspected = has_secret or allowlist.narrows(name, port)
    upgrade = (header(headers, b"upgrade") or b"").lower()
    # After a switch of protocols nothing is checked, and HTTP/2 would carry requests of its own.
    if b"h2" in upgrade or allowlist.limits_methods(name, port) or (inspected and upgrade != b"websocket"):
        headers = without(headers, b"upgrade", b"http2-settings")
    if inspected:
        headers = without(headers, *_OVERRIDES)
    if has_secret:  # a compressed echo cannot be masked
        headers = without(headers, b"accept-encoding", b"sec-websocket-extensions")
        headers.append((b"Accept-Encoding", b"identity"))
    headers = without(headers, b"proxy-authorization", b"proxy-connection")
    return Checked(method, path, mark + query, headers, is_last)


def _with_one_framing(headers: Headers) -> Headers:
    """Without the likes of Content_Length, by which a server could find another end of the request."""
    options = (header(headers, b"connection") or b"").split(b",")
    if any(lenient_name(option.strip()) in _FRAMING for option in options):  # a proxy would drop that header
        raise h11.RemoteProtocolError("Connection names a header that must stay")
    return [
        (key, value) for key, value in headers if key.lower() in _FRAMING or lenient_name(key) not in _FRAMING
    ]


def _method_in(query: bytes) -> str | None:
    """The method that web frameworks would take from the query, in place of the request's own."""
    pairs = (unquote_to_bytes(pair.replace(b"+", b" ")).partition(b"=") for pair in re.split(rb"[&;]", query))
    named = (value for key, _, value in pairs if lenient_name(key.strip()) in _METHOD_PARAMETERS)
    methods = {value.upper().decode("latin-1") for value in named if value}
    if len(methods) > 1:
        raise h11.RemoteProtocolError("the query names several methods")
    return methods.pop() if methods else None


def _may_hide_a_request(
    method: str, path: bytes, headers: Headers, name: str, port: int, allowlist: Allowlist
) -> bool:
    """A server that leaves a body unread takes it for the next request, unless told that none follows."""
    if not (header(headers, b"transfer-encoding") or int(header(headers, b"content-length") or 0)):
        return False
    if not allowlist.limits_requests(name, port):
        return method not in _WITH_BODY
    if method.upper() in _WITHOUT_BODY:
        reason = f"a server could take the body of a {method.upper()} for another request"
        raise Refused(refusal(name, port, reason, "send no body, or use POST", method, printable(path)))
    return True


def other_host(claimed: bytes, where: str, name: str, port: int) -> Decision:
    """The refusal of a client that dials one name and asks for another, as shared servers allow."""
    other = normalise_name(claimed.decode("latin-1")) or printable(claimed)
    reason = f"{where} is not {name}:{port}, which was dialled"
    return refusal(other, port, reason, "connect to the host by its own name, and add that to allow_hosts")


def _check_host(authority: bytes, name: str, port: int) -> None:
    host, _, number = authority.partition(b":")
    if normalise_name(host.decode("latin-1")) != name or number not in (b"", b"%d" % port):
        claimed = re.split(rb"[:/?]", authority.rpartition(b"@")[2])[0]
        raise Refused(other_host(claimed, "the request's Host", name, port))
