"""The broker's listeners inside a jail that has no Interceptor, such as one that began with no network.

Each allowed name has a loopback address of its own, so the listener that a connection arrives at tells the
name and the port that were dialled. 127.0.0.1 stays the jail's.
"""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from .loop import Workers
from .names import Names

MakeSockets: TypeAlias = Callable[[Sequence[tuple[int, int]]], list[socket.socket]]

MAX_LISTENERS = 256  # with the name server's
_BATCH = 64
_BACKLOG = 512


@dataclass
class _Name:
    """A host name's loopback address in the jail, and its listeners by port."""

    address: str
    listeners: dict[int, socket.socket] = field(default_factory=dict)


class Listeners:
    """Opens listeners when a name is looked up. Past MAX_LISTENERS, it closes the least recently used."""

    def __init__(
        self,
        addresses: Names,
        make_sockets: MakeSockets,
        on_client: Callable[[socket.socket, str, int], object],
    ) -> None:
        self._make_sockets = make_sockets
        self._on_client = on_client
        self._names: dict[str, _Name] = {}
        self._addresses = addresses
        self._opening = asyncio.Lock()
        self._worker = Workers(1)  # a jail that is slow to answer must not stall the others

    def names(self) -> list[str]:
        return list(self._names)

    def sockets(self) -> list[socket.socket]:
        return [listener for entry in self._names.values() for listener in entry.listeners.values()]

    async def open(self, name: str, ports: Sequence[int]) -> list[int]:
        """Returns those of the ports that a server of the jail holds on every address."""
        async with self._opening:
            entry = self._touch(name)
            missing = [port for port in ports[:MAX_LISTENERS] if port not in entry.listeners]
            taken = []
            for start in range(0, len(missing), _BATCH):
                batch = missing[start : start + _BATCH]
                sockets = await self._worker.run(partial(self.fetch, len(batch)), discard=close_all)
                for port, unbound in zip(batch, sockets, strict=True):
                    if not self._listen(name, port, unbound):
                        taken.append(port)
            while len(self._names) > 1 and max(len(self.sockets()), len(self._names)) >= MAX_LISTENERS:
                self._shut(next(other for other in self._names if other != name))
            return taken

    def adopt(self, name: str, port: int, unbound: socket.socket) -> None:
        """Listen with a socket that was fetched already, if the name still has an address."""
        if name in self._names and len(self.sockets()) < 2 * MAX_LISTENERS:
            self._listen(name, port, unbound)
        else:
            unbound.close()

    def close(self) -> None:
        for name in self.names():
            self._shut(name)

    def _touch(self, name: str) -> _Name:
        address = self._addresses.address_of(name)
        entry = self._names.pop(name, None) or _Name(address)
        self._names[name] = entry
        return entry

    def fetch(self, count: int) -> list[socket.socket]:
        """Unbound TCP sockets of the jail. This blocks, so it is not for the loop."""
        return self._make_sockets([(socket.AF_INET, socket.SOCK_STREAM)] * count)

    def _listen(self, name: str, port: int, listener: socket.socket) -> bool:
        entry = self._names[name]
        if port in entry.listeners:
            listener.close()
            return True
        try:
            listener.setblocking(False)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((entry.address, port))
            listener.listen(_BACKLOG)
        except OSError:
            listener.close()
            return False
        entry.listeners[port] = listener
        accept_from(listener, partial(self._accepted, name, port))
        return True

    def _accepted(self, name: str, port: int, client: socket.socket) -> None:
        self._touch(name)
        self._on_client(client, name, port)

    def _shut(self, name: str) -> None:
        for listener in self._names.pop(name).listeners.values():
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()


def accept_from(listener: socket.socket, on_client: Callable[[socket.socket], None]) -> None:
    """Pass each new connection to `on_client`, until the listener is taken off the loop and closed."""
    loop = asyncio.get_running_loop()

    def accept() -> None:
        try:
            client, _ = listener.accept()
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ECONNABORTED):  # out of descriptors: do not spin
                loop.remove_reader(listener.fileno())
                loop.call_later(0.1, accept_from, listener, on_client)
            return
        on_client(client)

    if listener.fileno() >= 0:
        loop.add_reader(listener.fileno(), accept)


def close_all(sockets: Iterable[socket.socket]) -> None:
    for sock in sockets:
        sock.close()
