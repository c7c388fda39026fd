"""What every connection through the broker has: a task, its sockets, and a limit on idle time."""

from __future__ import annotations

import abc
import asyncio
import socket
import time

from .streams import SocketStream

IDLE_TIMEOUT = 900.0


class Carrier(abc.ABC):
    """Runs `_carry` as a task on the shared loop, and closes the sockets when that ends."""

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self.streams: list[SocketStream] = []
        self._timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, self._check_idle)
        self.task = asyncio.create_task(self._run())

    def abort(self) -> None:
        """End it now. No byte that is still queued gets out."""
        self.task.cancel()
        self._timer.cancel()
        for stream in self.streams:
            stream.reset()

    @abc.abstractmethod
    async def _carry(self) -> None: ...

    async def _run(self) -> None:
        try:
            await self._carry()
        finally:
            self._timer.cancel()
            for stream in self.streams:
                stream.close()

    def _open(self, sock: socket.socket) -> SocketStream:
        self.streams = [stream for stream in self.streams if stream.socket.fileno() >= 0]
        self.streams.append(SocketStream(sock, self._chunk))
        return self.streams[-1]

    def _check_idle(self) -> None:
        last_active = max((stream.last_active for stream in self.streams), default=0.0)
        if (left := last_active + IDLE_TIMEOUT - time.monotonic()) <= 0:
            return self.abort()
        self._timer = asyncio.get_running_loop().call_later(left, self._check_idle)
