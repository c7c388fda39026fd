"""The caller's ends of a command's input and output."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import signal
import struct

from ..._host.identity import Identity
from ..wire import linux
from ..wire.steps import CWD, Steps
from .instance import Jail
from .worker import Worker, pipe

REPLY_FD = 9  # in the jail, for a command that answers apart from its output
_SMALL_PIPE, _LARGE_PIPE = 1 << 16, 1 << 20
_BACKLOG = 8 << 20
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
        head, tail = bytes(self._head), b"".join(self._tail)
        if self._limit is not None and self.truncated:
            kept = self._limit // 2
            if text and self._limit >= _SHORTEST_WITH_NOTE:  # within the limit, like all else
                kept -= 64
                head += b"\n[... %d bytes left out ...]\n" % (self.total - len(head) - kept)
            tail = tail[len(tail) - kept :]
        return (head + tail).decode("utf-8", "replace") if text else head + tail


class Output:
    """One stream. Once a reader is attached it loses nothing, and the program waits for that reader."""

    def __init__(self, name: str, fd: int, limit: int | None) -> None:
        self.name, self.fd = name, fd
        self.capture = Capture(limit)
        self.backlog: collections.deque[bytes] | None = None
        self.queued = 0
        self._chunk = _SMALL_PIPE

    @property
    def is_full(self) -> bool:
        return self.queued >= _BACKLOG

    def attach(self) -> None:
        if self.backlog is None:
            so_far = self.capture.content(text=False)
            assert isinstance(so_far, bytes)
            self.backlog, self.queued = collections.deque([so_far] if so_far else []), len(so_far)

    def read(self) -> bytes | None:
        """What has arrived, which is kept too. Empty at the end, and None if there is nothing yet."""
        try:
            data = os.read(self.fd, self._chunk)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # how a terminal says that its other side is closed
                raise
            return b""
        if data:
            self.capture.add(data)
            if self.backlog is not None:
                self.backlog.append(data)
                self.queued += len(data)
            if self._chunk == _SMALL_PIPE and self.capture.total > _LARGE_PIPE:
                self._widen()
        return data

    def _widen(self) -> None:
        import fcntl

        self._chunk = _LARGE_PIPE
        with contextlib.suppress(OSError):  # a terminal, or the user's quota of pipe memory is spent
            fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)


class Feed:
    """The input. Where SIGPIPE would kill the caller, it holds the reading end too, to prevent one."""

    def __init__(self, fd: int, reading_end: int = -1) -> None:
        self.fd, self._reading_end = fd, reading_end
        self.queue: collections.deque[memoryview] = collections.deque()
        self.ending = self.broken = False

    def write(self) -> None:
        try:
            while self.queue:
                written = os.write(self.fd, self.queue[0])
                if rest := self.queue.popleft()[written:]:
                    self.queue.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:  # no one reads it any more
            self.broken = True
            self.queue.clear()

    def close(self) -> None:
        fds, self.fd, self._reading_end = (self.fd, self._reading_end), -1, -1
        for fd in fds:
            if fd >= 0:
                os.close(fd)


class Stdio:
    """Makes the descriptors, and the steps that put the program's ends in place."""

    def __init__(self) -> None:
        self.feed: Feed | None = None
        self.outputs: list[Output] = []
        self.given: list[int] = []  # they arrive in the slots from 1 on
        self.terminal = -1
        self._targets: list[tuple[int, ...]] = []

    def add_input(self, owner: Identity) -> None:
        reading, writing = pipe(owner)
        is_safe = signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN  # as Python leaves it
        self.feed = Feed(writing, -1 if is_safe else reading)
        self._give(reading if is_safe else os.dup(reading), (0,))
        os.set_blocking(writing, False)

    def take_over(self, worker: Worker, limit: int | None) -> None:
        """Use the stdout and stderr that the worker has already."""
        (out, err), worker.pipes = worker.pipes, []
        self.outputs += Output("stdout", out, limit), Output("stderr", err, limit)

    def add_output(self, name: str, targets: tuple[int, ...], owner: Identity, limit: int | None) -> None:
        reading, writing = pipe(owner)
        self.outputs.append(Output(name, reading, limit))
        self._give(writing, targets)
        os.set_blocking(reading, False)

    def add_terminal(self, jail: Jail, size: tuple[int, int], limit: int | None) -> None:
        """One of the jail's own, so that it has a name there, and the caller's stays out of reach."""
        import fcntl

        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        steps = (
            Steps().about("open a terminal").do("OPEN", CWD, "/dev/ptmx", flags | os.O_NONBLOCK, 0, keep=1)
        )
        (master,) = jail.ask(steps.do("SEND", 1, 1))
        self.outputs.append(Output("stdout", master, limit))
        self.feed = Feed(os.dup(master))
        self.terminal = os.dup(master)
        fcntl.ioctl(master, linux.TIOCSPTLCK, bytes(4))
        self.resize(*size)
        self._give(fcntl.ioctl(master, linux.TIOCGPTPEER, flags), (0, 1, 2))

    def resize(self, rows: int, columns: int) -> None:
        import fcntl

        fcntl.ioctl(self.terminal, linux.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _give(self, fd: int, targets: tuple[int, ...]) -> None:
        self.given.append(fd)
        self._targets.append(targets)

    def steps(self) -> Steps:
        key = (tuple(self._targets), self.terminal >= 0)
        if key not in _connections:
            _connections[key] = _connect(*key)
        return _connections[key]

    def close_given(self) -> None:
        while self.given:
            os.close(self.given.pop())

    def close(self) -> None:
        self.close_given()
        if self.feed:
            self.feed.close()
        fds, self.terminal = [self.terminal], -1
        for output in self.outputs:
            fds.append(output.fd)
            output.fd = -1
        for fd in fds:
            if fd >= 0:
                os.close(fd)


_connections: dict[tuple[tuple[tuple[int, ...], ...], bool], Steps] = {}


def _connect(targets: tuple[tuple[int, ...], ...], is_terminal: bool) -> Steps:
    steps = Steps().about("connect the standard streams")
    for slot, numbers in enumerate(targets, 1):
        for number in numbers:
            steps.do("DUP", slot, number, 0)
    return steps.do("IOCTL_VALUE", 1, linux.TIOCSCTTY, 0) if is_terminal else steps
