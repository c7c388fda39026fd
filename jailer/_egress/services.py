"""Links between jails: each reaches the others by name, over TCP, as the services of a compose file do."""

from __future__ import annotations

import socket
from collections.abc import Mapping

from .carrier import Carrier
from .dial import CONNECT_TIMEOUT
from .interceptor import Interceptor
from .routes import SERVICES
from .segments import Attempt
from .streams import Pipe, forward, relay

MAX_SERVICES = 250


class Service:
    """One linked jail. Its address is the same in every jail of its group, and means nothing in any other."""

    def __init__(self, number: int, interceptor: Interceptor) -> None:
        self.address = str(SERVICES[2 + number])
        self.addresses: dict[str, str] = {}  # by name
        self.peers: dict[str, tuple[str, Service]] = {}  # by address, each with its first name
        self.connected = True
        self._interceptor = interceptor
        self._incoming: set[Link] = set()

    def learn(self, names: Mapping[str, Service | None]) -> None:
        for name, other in names.items():
            self.addresses[name] = other.address if other else "127.0.0.1"
            if other and other is not self:
                self.peers.setdefault(other.address, (name, other))

    async def dial(self, caller: Service, port: int) -> socket.socket:
        """A connection to this jail's server, which sees the caller's address. Raises OSError."""
        if not self.connected:
            raise ConnectionRefusedError("the service is closed or disconnected")
        return await self._interceptor.connect((caller.address, 0), (self.address, port), CONNECT_TIMEOUT)

    def serve(self, link: Link) -> None:
        self._incoming.add(link)
        link.task.add_done_callback(lambda _: self._incoming.discard(link))

    def disconnect(self) -> None:
        self.connected = False
        for link in self._incoming:
            link.abort()


class Link(Carrier):
    """One connection to a service. No byte is looked at, so no secret is ever filled in."""

    def __init__(
        self,
        caller: Service,
        service: Service,
        interceptor: Interceptor,
        attempt: Attempt,
        pipe: Pipe,
        chunk: int,
    ) -> None:
        self._caller, self._service, self._interceptor = caller, service, interceptor
        self._attempt, self._pipe = attempt, pipe
        super().__init__(chunk)
        service.serve(self)

    def abort(self) -> None:
        if len(self.streams) < 2:  # the client still waits for an answer to its SYN
            self._interceptor.refuse(self._attempt)
        super().abort()

    async def _carry(self) -> None:
        """The server comes first, so that a client whose connect succeeds knows that it listens."""
        try:
            server = self._open(await self._service.dial(self._caller, self._attempt.server[1]))
            client = self._open(await self._interceptor.accept(self._attempt))
            await relay(client, server, forward(server, client, self._pipe), self._pipe)
        except OSError:
            self.abort()
