"""The checks on one HTTP request, and the changes made to it on its way out. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

import h11

from .._policy.network import normalise_name
from .allowlist import Allowlist
from .credentials import Headers
from .decision import Decision, Refused, printable, refusal
from .messages import header, without

_ABSOLUTE = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)
# With these, some servers serve another method, path or host than the one that was checked.
_OVERRIDES = (
    b"x-http-method",
    b"x-http-method-override",
    b"x-method-override",
    b"x-original-url",
    b"x-rewrite-url",
    b"x-forwarded-host",
    b"forwarded",
)


class Checked(NamedTuple):
    """A request that passed the checks, in the form in which it is sent on."""

    method: str
    path: bytes
    query: bytes  # with its "?"
    headers: Headers


def check(request: h11.Request, name: str, port: int, allowlist: Allowlist, *, has_secret: bool) -> Checked:
    """The request as it may be sent to name:port. Raises Refused."""
    method, target, headers = request.method.decode(), request.target, request.headers.raw_items()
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
    path = allowlist.check_request(name, port, method, path)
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
    return Checked(method, path, mark + query, without(headers, b"proxy-authorization", b"proxy-connection"))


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
