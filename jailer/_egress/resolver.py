"""The jail's name server. It answers from the rules alone, and passes no query on."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import socket
import struct

from .._base.names import RESOLVER
from .._policy.network import WEB_PORTS, normalise_name
from . import dns
from .decision import printable, refusal
from .gate import Gate
from .listeners import Listeners
from .loop import log

_MAX_QUERIES = 256
_SSH = 22
_MAX_WATCHED = 8
_SIOCSIFADDR = 0x8916


class Resolver:
    """Answers DNS queries, and opens the listeners for each allowed name."""

    def __init__(self, sock: socket.socket, gate: Gate, listeners: Listeners) -> None:
        self.socket = sock
        self._gate = gate
        self._listeners = listeners
        self._queries: set[asyncio.Task[None]] = set()
        sock.setblocking(False)
        sock.bind((RESOLVER, 53))
        _add_address(sock)

    def start(self) -> None:
        if self.socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self.socket.fileno(), self._receive)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.socket.fileno())
        self.socket.close()
        for task in self._queries:
            task.cancel()

    def _receive(self) -> None:
        try:
            packet, client = self.socket.recvfrom(512)
        except OSError:
            return
        if (query := dns.parse_query(packet)) is None:
            return
        if len(self._queries) >= _MAX_QUERIES:
            return self._send(dns.reply(query, dns.SERVER_FAILURE), client)
        task = asyncio.create_task(self._serve(query, client))
        self._queries.add(task)
        task.add_done_callback(self._queries.discard)

    def _send(self, packet: bytes, client: tuple[str, int]) -> None:
        with contextlib.suppress(OSError):
            self.socket.sendto(packet, client)

    async def _serve(self, query: dns.Query, client: tuple[str, int]) -> None:
        try:
            packet = await self._answer(query)
        except Exception:  # the jail has ended, or the caller is out of descriptors
            log.debug("no listener could be opened in the jail", exc_info=True)
            packet = dns.reply(query, dns.SERVER_FAILURE)
        self._send(packet, client)

    async def _answer(self, query: dns.Query) -> bytes:
        gate, name = self._gate, normalise_name(query.name.decode("latin-1"))
        if name is None:
            if query.name:
                gate.report(refusal(printable(query.name), None, "this is no host name", "correct the name"))
            return dns.reply(query, dns.NO_SUCH_NAME)
        if not gate.allowlist.allows(name, None) and _is_harmless(name):
            return dns.reply(query, dns.NO_SUCH_NAME)
        if not await gate.admits(name, None):
            gate.report(gate.allowlist.denial(name, None))
            return dns.reply(query, dns.NO_SUCH_NAME)
        if query.type != dns.A:
            return dns.reply(query, dns.NO_ERROR)
        allowed = sorted(gate.allowlist.ports(name))
        address, taken = await self._listeners.open(name, allowed + self._watched(allowed))
        for port in set(taken).intersection(allowed):
            reason = "a server in the jail holds this port on every address"
            gate.report(refusal(name, port, reason, "bind that server to 127.0.0.1, or to another port"))
        return dns.reply(query, dns.NO_ERROR, address)

    def _watched(self, allowed: list[int]) -> list[int]:
        """Ports that get a listener only to explain a refusal. On any other, the kernel refuses.

        A listener keeps the jail's servers from binding its port on 0.0.0.0, so the likes of 8080 stay free.
        """
        named = (port for rule in self._gate.allowlist.rules for port in rule.ports)
        others = [port for port in dict.fromkeys((*WEB_PORTS, _SSH, *named)) if port not in allowed]
        return others[:_MAX_WATCHED]


def _is_harmless(name: str) -> bool:
    """Whether programs ask for such a name in passing, with no wish to reach another host."""
    return f".{name}".endswith((".in-addr.arpa", ".ip6.arpa", ".localhost"))


def _add_address(sock: socket.socket) -> None:
    """Give the jail an IPv4 address besides 127.0.0.1, without which AI_ADDRCONFIG fails IPv4 lookups."""
    request = struct.pack("16sH2x4s16x", b"lo:jailer", socket.AF_INET, socket.inet_aton(RESOLVER))
    with contextlib.suppress(OSError):
        fcntl.ioctl(sock, _SIOCSIFADDR, request)
