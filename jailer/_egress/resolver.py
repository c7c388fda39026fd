"""The jail's name server. It answers from the rules alone, and passes no query on."""

from __future__ import annotations

import asyncio
import contextlib
import socket

from .._base.names import RESOLVER
from .._policy.network import is_local_name, normalise_name
from . import dns
from .decision import printable, refusal
from .gate import Gate
from .listeners import Listeners, accept_from
from .loop import log
from .streams import SocketStream

MAX_QUERIES = 256  # over UDP, waiting for their answers
MAX_CLIENTS = 64  # over TCP
CLIENT_TIMEOUT = 10.0  # for a TCP client to send a whole query, or to take an answer
_READ_AT_ONCE = 4096


class Resolver:
    """Answers DNS queries over UDP and TCP, and opens the listeners, if any, for each allowed name."""

    def __init__(
        self, udp: socket.socket, tcp: socket.socket, gate: Gate, listeners: Listeners | None
    ) -> None:
        self._udp, self._tcp = udp, tcp
        self._gate = gate
        self._listeners = listeners
        self._queries: set[asyncio.Task[None]] = set()
        self._clients: dict[asyncio.Task[None], SocketStream] = {}
        for sock in (udp, tcp):
            sock.setblocking(False)
        udp.bind((RESOLVER, 53))
        # If a server of the jail holds TCP port 53 on every address, lookups over UDP still work.
        with contextlib.suppress(OSError):
            tcp.bind((RESOLVER, 53))
            tcp.listen(MAX_CLIENTS)

    def sockets(self) -> list[socket.socket]:
        return [self._udp, self._tcp, *(stream.socket for stream in self._clients.values())]

    def start(self) -> None:
        if self._udp.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._udp.fileno(), self._receive)
            if self._tcp.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                accept_from(self._tcp, self._accepted)

    def close(self) -> None:
        for sock in (self._udp, self._tcp):
            asyncio.get_running_loop().remove_reader(sock.fileno())
            sock.close()
        for task in (*self._queries, *self._clients):
            task.cancel()
        for stream in self._clients.values():
            stream.close()

    def _receive(self) -> None:
        try:
            packet, client = self._udp.recvfrom(512)
        except OSError:
            return
        if (query := dns.parse_query(packet)) is None:
            return self._send(dns.rejection(packet), client)
        if len(self._queries) >= MAX_QUERIES:
            return self._send(dns.reply(query, dns.SERVER_FAILURE), client)
        task = asyncio.create_task(self._serve_datagram(query, client))
        self._queries.add(task)
        task.add_done_callback(self._queries.discard)

    def _send(self, packet: bytes | None, client: tuple[str, int]) -> None:
        if packet is not None:
            with contextlib.suppress(OSError):
                self._udp.sendto(packet, client)

    async def _serve_datagram(self, query: dns.Query, client: tuple[str, int]) -> None:
        self._send(await self._reply(query), client)

    def _accepted(self, sock: socket.socket) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            return sock.close()
        stream = SocketStream(sock, _READ_AT_ONCE)
        task = asyncio.create_task(self._serve_stream(stream))
        self._clients[task] = stream
        task.add_done_callback(lambda done: self._clients.pop(done).close())

    async def _serve_stream(self, stream: SocketStream) -> None:
        """RFC 7766: each message follows its length, and a client may send several without waiting."""
        with contextlib.suppress(OSError):  # which includes TimeoutError
            while True:
                async with asyncio.timeout(CLIENT_TIMEOUT):
                    packet = await _take(stream, int.from_bytes(await _take(stream, 2)))
                query = dns.parse_query(packet)
                if (answer := await self._reply(query) if query else dns.rejection(packet)) is None:
                    return
                async with asyncio.timeout(CLIENT_TIMEOUT):
                    await stream.send(len(answer).to_bytes(2) + answer)
                await asyncio.sleep(0)

    async def _reply(self, query: dns.Query) -> bytes:
        try:
            return await self._answer(query)
        except Exception:  # the jail has ended, or the caller is out of descriptors
            log.debug("no listener could be opened in the jail", exc_info=True)
            return dns.reply(query, dns.SERVER_FAILURE)

    async def _answer(self, query: dns.Query) -> bytes:
        gate, name = self._gate, normalise_name(query.name.decode("latin-1"))
        if name is None:
            if query.name:
                gate.report(refusal(printable(query.name), None, "this is no host name", "correct the name"))
            return dns.reply(query, dns.NO_SUCH_NAME)
        if gate.service and name in gate.service.addresses:
            return dns.reply(query, dns.NO_ERROR, gate.service.addresses[name])
        if not gate.allowlist.allows(name, None) and is_local_name(name):
            return dns.reply(query, dns.NO_SUCH_NAME)
        if not await gate.admits(name, None):
            gate.report(gate.allowlist.denial(name, None))
            return dns.reply(query, dns.NO_SUCH_NAME)
        if query.type != dns.A:
            return dns.reply(query, dns.NO_ERROR)
        if self._listeners:
            taken = await self._listeners.open(name, gate.allowlist.answered_ports(name))
            for port in gate.allowlist.ports(name).intersection(taken):
                reason = "a server in the jail holds this port on every address"
                gate.report(refusal(name, port, reason, "bind that server to 127.0.0.1, or to another port"))
        return dns.reply(query, dns.NO_ERROR, gate.names.address_of(name))


async def _take(stream: SocketStream, size: int) -> bytes:
    while len(stream.pending) < size:
        if not await stream.fill():
            raise ConnectionResetError("the client has left")
    data, stream.pending = stream.pending[:size], stream.pending[size:]
    return data
