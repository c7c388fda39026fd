"""Reaching an allowed host from the caller's side, directly or through the caller's proxy."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

import h11

from .._policy.proxies import Proxies, Proxy
from . import routes, trust
from .addresses import is_public, unwrapped
from .decision import Refused, Unreachable, refusal
from .loop import Workers
from .messages import Side
from .streams import SocketStream, Stream, TlsStream

Opener: TypeAlias = Callable[[socket.socket], SocketStream]

CONNECT_TIMEOUT = 30.0
_NEXT_ADDRESS_AFTER = 3.0
_CACHE_SECONDS, _CACHED_NAMES = 30.0, 256


def lookup(name: str) -> list[str]:
    """The name's addresses from the host's resolver, the families in turn in case one has no route."""
    found = [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    first = [address for address in found if (":" in address) == (":" in found[0])]
    pairs = itertools.zip_longest(first, [address for address in found if address not in first])
    return [address for pair in pairs for address in pair if address]


class Dialler:
    """Looks up allowed hosts and opens connections to them."""

    def __init__(self, resolve: Mapping[str, str], roots: trust.Roots) -> None:
        self.resolve = resolve
        self._roots = roots
        self.proxies = Proxies()
        self._workers = Workers(8)
        self._cache: dict[str, tuple[float, list[str]]] = {}
        self._context: ssl.SSLContext | None = None

    def proxy(self, name: str, port: int, *, plain_http: bool) -> Proxy | None:
        return None if name in self.resolve else self.proxies.choose(name, port, plain_http=plain_http)

    async def dial(
        self, name: str, port: int, opener: Opener, *, plain_http: bool, tls: bool, named: bool
    ) -> Stream:
        """A stream to the host, or for plain HTTP to the proxy if any. Raises Refused or Unreachable.

        Only a host that a rule has `named` may be this machine, at a public address.
        """
        proxy = self.proxy(name, port, plain_http=plain_http)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                stream: Stream
                if proxy is None:
                    stream = await _connect(await self._addresses(name, port, named), port, opener)
                else:
                    stream = await self._reach_proxy(proxy, name, port, opener, named)
                    if not plain_http:
                        await _tunnel(stream, proxy, f"{name}:{port}")
                return await self._secure(stream, name) if tls else stream
        except ssl.SSLCertVerificationError as error:
            cause = f"its certificate is not trusted ({error.verify_message}); see the caller's SSL_CERT_FILE"
        except (OSError, h11.ProtocolError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
        raise Unreachable(f"cannot reach {name}:{port}{' through the proxy' if proxy else ''}: {cause}")

    async def _addresses(self, name: str, port: int, named: bool) -> list[str]:
        """The addresses that may be dialled. The caller must use these, and not look the name up again."""
        if name in self.resolve:
            return [self.resolve[name]]
        if not (public := list(filter(is_public, await self._lookup(name)))):
            reason = "the name leads to a private, loopback or link-local address"
            raise Refused(refusal(name, port, reason, f'name its address: resolve={{"{name}": ADDRESS}}'))
        if elsewhere := [address for address in public if named or not _is_this_machine(address)]:
            return elsewhere
        reason = 'the name leads to the caller\'s own machine, which "*" does not cover'
        raise Refused(refusal(name, port, reason, f'name "{name}" itself in allow_hosts'))

    async def _lookup(self, name: str) -> list[str]:
        expiry, addresses = self._cache.get(name, (0.0, []))
        if expiry < time.monotonic():
            try:
                addresses = await self._workers.run(lambda: lookup(name))
            except socket.gaierror:
                self._remember(name, [], 1.0)
                raise
            self._remember(name, addresses, _CACHE_SECONDS)
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "the name has no address")
        return addresses

    def _remember(self, name: str, addresses: list[str], seconds: float) -> None:
        if len(self._cache) >= _CACHED_NAMES:
            self._cache.clear()
        self._cache[name] = time.monotonic() + seconds, addresses

    async def _reach_proxy(self, proxy: Proxy, name: str, port: int, opener: Opener, named: bool) -> Stream:
        try:
            await self._addresses(name, port, named)
        except socket.gaierror:  # behind a proxy, outside names often resolve only there
            self._remember(name, [], _CACHE_SECONDS)
        stream = await _connect(await self._lookup(proxy.host), proxy.port, opener)
        return await self._secure(stream, proxy.host) if proxy.tls else stream

    async def _secure(self, stream: Stream, name: str) -> Stream:
        self._context = self._context or await self._workers.run(lambda: trust.client_context(self._roots))
        secured = TlsStream(stream, self._context, name)
        await secured.handshake()
        return secured


def _is_this_machine(address: str) -> bool:
    return any(map(routes.is_local, {address, unwrapped(address)}))


async def _connect(addresses: list[str], port: int, opener: Opener) -> SocketStream:
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_NEXT_ADDRESS_AFTER):
                return await _connect_one(address, port, opener)
    return await _connect_one(addresses[-1], port, opener)


async def _connect_one(address: str, port: int, opener: Opener) -> SocketStream:
    stream = opener(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
    try:
        await stream.connect((address, port))
    except BaseException:
        stream.close()
        raise
    return stream


async def _tunnel(stream: Stream, proxy: Proxy, target: str) -> None:
    side = Side(stream, h11.CLIENT)
    headers = [(b"Host", target.encode()), *proxy.headers()]
    await side.send(h11.Request(method="CONNECT", target=target, headers=headers))
    await side.send(h11.EndOfMessage())
    reply = await side.reply()
    if not 200 <= reply.status_code < 300:
        raise Unreachable(f"the caller's proxy answered {reply.status_code} for {target}")
