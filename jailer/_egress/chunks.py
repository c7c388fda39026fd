"""Reading a chunked HTTP body.

h11's reader is not used: one crafted line of sizes or trailers takes it quadratic time, with the GIL held.
"""

from __future__ import annotations

import asyncio
import re

import h11

from .sniff import MAX_HEAD
from .streams import Stream

_SIZE = re.compile(rb"([0-9A-Fa-f]{1,20})[ \t]*+(?:;.*+)?", re.DOTALL)
_LINES_AT_ONCE = 256  # after which the other connections get their turn


class Chunks:
    """Takes one chunked body from a stream. Extensions and trailers are dropped."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._buffer = bytearray()
        self._left = 0  # of the current chunk
        self._lines = 0
        self._begun = False

    async def read(self) -> bytes:
        """The next piece, or nothing at the end, by when the stream has back what was read ahead."""
        if not self._left:
            if self._begun and await self._line():
                raise h11.RemoteProtocolError("a chunk is longer than its size")
            if not (size := _SIZE.fullmatch(await self._line())):
                raise h11.RemoteProtocolError("a chunk has no size")
            self._left, self._begun = int(size[1], 16), True
            if not self._left:
                await self._skip_trailers()
                self._stream.pending = bytes(self._buffer) + self._stream.pending
                return b""
        if not self._buffer:
            await self._fill()
        data = bytes(self._buffer[: self._left])
        del self._buffer[: len(data)]
        self._left -= len(data)
        return data

    async def _skip_trailers(self) -> None:
        room = MAX_HEAD
        while line := await self._line():
            if (room := room - len(line)) < 0:
                raise h11.RemoteProtocolError("the trailers are too long")

    async def _line(self) -> bytes:
        self._lines += 1
        if self._lines % _LINES_AT_ONCE == 0:
            await asyncio.sleep(0)
        searched = 0
        while (end := self._buffer.find(b"\n", searched, MAX_HEAD)) < 0:
            if (searched := len(self._buffer)) >= MAX_HEAD:
                raise h11.RemoteProtocolError("a line between chunks is too long")
            await self._fill()
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line.removesuffix(b"\r")

    async def _fill(self) -> None:
        if not (data := await self._stream.recv()):
            raise h11.RemoteProtocolError("the peer left in the middle of a body")
        self._buffer += data
