"""Takes a jail's connections without listening, so that the jail's own servers can have every port.

A raw socket gets a copy of each SYN, and a routing rule drops the answer of the jail's kernel. The broker
then refuses with a reset, or connects from the address that was dialled to the client that still waits. TCP
joins two such connects into one connection: the simultaneous open of RFC 9293, section 3.5.
"""

from __future__ import annotations

import array
import asyncio
import contextlib
import errno
import socket
import struct
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from .._base.errors import JailerError
from . import routes, segments
from .listeners import MakeSockets, close_all
from .loop import Workers, log
from .segments import Attempt, Endpoint

MAX_ATTEMPTS = 1024  # with those that became connections. Past it a SYN is ignored, and is sent again
SPARE_SOCKETS = 16
_READ_AT_ONCE = 64
_QUEUE = 1 << 20
_OPEN_TIMEOUT = 5.0
_SO_ATTACH_FILTER, _IP_PKTINFO, _IP_BIND_ADDRESS_NO_PORT, _TCP_REPAIR = 26, 8, 24, 19
_TCP, NETLINK = (socket.AF_INET, socket.SOCK_STREAM), (socket.AF_NETLINK, socket.SOCK_RAW)


class Interceptor:
    """Runs `on_attempt` as a task for each SYN. Of its methods, only `join_services` blocks."""

    def __init__(
        self,
        raw: socket.socket,
        netlink: socket.socket,
        make_sockets: MakeSockets,
        on_attempt: Callable[[Attempt], Coroutine[Any, Any, None]],
    ) -> None:
        """Raises OSError, with the jail's network as it was, if the kernel does not allow this."""
        self._raw, self._make_sockets, self._on_attempt = raw, make_sockets, on_attempt
        self._attempts: dict[Attempt, asyncio.Task[None]] = {}
        self._spare: list[socket.socket] = []
        self._opening: set[socket.socket] = set()
        self._fetching = asyncio.Lock()
        self._worker = Workers(1)  # a jail that is slow to answer must not stall the others
        program = array.array("B", segments.FILTER)
        raw.setblocking(False)
        raw.setsockopt(
            socket.SOL_SOCKET,
            _SO_ATTACH_FILTER,
            struct.pack("HP", len(program) // 8, program.buffer_info()[0]),
        )
        with contextlib.suppress(BlockingIOError):
            while True:  # what came before the filter
                raw.recv(1)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, routes.MARK)
        routes.hold_replies(netlink)

    def join_services(self, address: str) -> None:
        with self._make_sockets([NETLINK])[0] as netlink:
            routes.join_services(netlink, address)

    def start(self) -> None:
        if self._raw.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._raw.fileno(), self._read)

    def sockets(self) -> list[socket.socket]:
        return [self._raw, *self._spare, *self._opening]

    def close(self) -> None:
        for task in self._attempts.values():
            task.cancel()
        for sock in self._opening:
            asyncio.get_running_loop().remove_writer(sock.fileno())
        asyncio.get_running_loop().remove_reader(self._raw.fileno())
        close_all(self.sockets())

    def refuse(self, attempt: Attempt) -> None:
        self._send(segments.refusal(attempt), attempt.server, attempt.client)

    async def accept(self, attempt: Attempt) -> socket.socket:
        return await self.connect(attempt.server, attempt.client, _OPEN_TIMEOUT)

    def release(self, attempt: Attempt) -> None:
        """Ends the broker's TIME_WAIT, which would keep the port from a server without SO_REUSEADDR.

        The client's kernel resets an ACK for a connection that it has forgotten; see RFC 1337.
        """
        self._send(segments.stale(attempt), attempt.client, attempt.server)

    async def connect(self, source: Endpoint, destination: Endpoint, timeout: float) -> socket.socket:
        """A connection within the jail's network. Raises OSError."""
        sock = await self._socket()
        with self._while_opening(sock):
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, routes.MARK)
            _bind(sock, source)
            if sock.connect_ex(destination) == errno.EINPROGRESS and sock.connect_ex(destination):
                await _until_writable(sock, timeout)
            sock.getpeername()  # fails unless it is connected
        return sock

    @contextlib.contextmanager
    def _while_opening(self, sock: socket.socket) -> Iterator[None]:
        self._opening.add(sock)
        try:
            yield
        except BaseException:
            sock.close()
            raise
        finally:
            self._opening.discard(sock)

    async def _socket(self) -> socket.socket:
        async with self._fetching:
            if not self._spare and self._raw.fileno() >= 0:
                with contextlib.suppress(JailerError):  # the jail has ended, or descriptors have run out
                    self._spare = await self._worker.run(
                        lambda: self._make_sockets([_TCP] * SPARE_SOCKETS), discard=close_all
                    )
            if not self._spare or self._raw.fileno() < 0:
                close_all(self._spare)
                raise ConnectionRefusedError("no socket could be opened in the jail")
            return self._spare.pop()

    def _read(self) -> None:
        with contextlib.suppress(OSError):  # nothing more has come
            for _ in range(_READ_AT_ONCE):
                attempt = segments.parse(self._raw.recv(segments.KEPT))
                if attempt not in self._attempts and len(self._attempts) < MAX_ATTEMPTS:
                    self._attempts[attempt] = asyncio.create_task(self._serve(attempt))

    async def _serve(self, attempt: Attempt) -> None:
        try:
            await self._on_attempt(attempt)
        except Exception:
            log.debug("a connection of the jail could not be taken", exc_info=True)
            self.refuse(attempt)
        finally:
            del self._attempts[attempt]

    def _send(self, segment: bytes, source: Endpoint, destination: Endpoint) -> None:
        origin = (socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("=i4s4x", 0, socket.inet_aton(source[0])))
        with contextlib.suppress(OSError):
            self._raw.sendmsg([segment], [origin], 0, (destination[0], 0))


def _bind(sock: socket.socket, source: Endpoint) -> None:
    sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind(source)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        # A server of the jail has the port on every address. A socket in repair mode may bind beside it.
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        sock.bind(source)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 0)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # which leaving that mode has cleared


async def _until_writable(sock: socket.socket, timeout: float) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(sock.fileno(), ready.set)
    try:
        async with asyncio.timeout(timeout):
            await ready.wait()
    finally:
        if sock.fileno() >= 0:  # once closed, the number may be another socket's
            loop.remove_writer(sock.fileno())
