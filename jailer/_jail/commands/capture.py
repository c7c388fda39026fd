"""Keeps a command's output in bounded memory."""

import collections

_SHORTEST_WITH_NOTE = 1024


class Capture:
    """Keeps the head and the tail of a stream, within a limit."""

    __slots__ = ("_head", "_limit", "_room", "_tail", "_tail_size", "total")

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._room = float("inf") if limit is None else (limit + 1) // 2
        self._head = bytearray()
        self._tail: collections.deque[bytes] = collections.deque()
        self._tail_size = self.total = 0

    @property
    def truncated(self) -> bool:
        return self._limit is not None and self.total > self._limit

    def add(self, data: bytes) -> None:
        self.total += len(data)
        if len(data) <= self._room:
            self._head += data
            self._room -= len(data)
            return
        assert self._limit is not None
        if self._room:
            self._head += data[: int(self._room)]
            data, self._room = data[int(self._room) :], 0
        if self._tail and len(self._tail[-1]) < 4096:  # or single bytes would cost forty each
            self._tail[-1] += data
        else:
            self._tail.append(data)
        self._tail_size += len(data)
        while self._tail and self._tail_size - len(self._tail[0]) >= self._limit // 2:
            self._tail_size -= len(self._tail.popleft())

    def content(self, *, text: bool) -> str | bytes:
        if not self.total:
            return "" if text else b""
        head, tail = bytes(self._head), b"".join(self._tail)
        if self._limit is not None and self.truncated:
            kept = self._limit // 2
            if text and self._limit >= _SHORTEST_WITH_NOTE:  # within the limit, like all else
                kept -= 64
                head += b"\n[... %d bytes left out ...]\n" % (self.total - len(head) - kept)
            tail = tail[len(tail) - kept :]
        return (head + tail).decode("utf-8", "replace") if text else head + tail
