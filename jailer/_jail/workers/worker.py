"""A worker is a process in the jail that is confined already, and waits to be told what to run."""

from __future__ import annotations

from collections.abc import Sequence

from ..._host.cgroups.command import CommandGroup
from ..._host.identity import Identity
from ..wire import channel
from ..wire.channel import Record
from ..wire.steps import Step


class Worker:
    """The caller's handle on a worker. It owns its descriptors, and only borrows its cgroup."""

    def __init__(
        self, socket: int, cgroup: CommandGroup | None, steps: Sequence[Step], *, forked: bool = False
    ) -> None:
        self.socket, self.cgroup = socket, cgroup
        self.steps = steps  # those that it has been sent, to name one that failed
        self.forked = forked  # it is a fork of the preloaded interpreter, and goes on without an exec
        self.listener = -1  # of its seccomp filter
        self.pid = self.parent = 0  # as the jail numbers them, once it waits
        self._pipes: list[int] = []

    def connect(self) -> int:
        """Make its socket, and return the other end."""
        self.socket, theirs = channel.socket_pair()
        return theirs

    def add_pipe(self, owner: Identity) -> int:
        """Make a pipe for its stdout or stderr, and return the writing end."""
        reading, writing = channel.pipe(owner, reading=True)
        self._pipes.append(reading)
        return writing

    @property
    def has_pipes(self) -> bool:
        return bool(self._pipes)

    def take_pipes(self) -> list[int]:
        pipes, self._pipes = self._pipes, []
        return pipes

    def take_listener(self) -> int:
        listener, self.listener = self.listener, -1
        return listener

    def hear(self, record: Record) -> None:
        if record.kind == channel.WAITING:
            self.pid, self.parent = record.pid, record.parent
        elif record.kind == channel.SENT:
            (self.listener,) = record.fds

    def wait_until_ready(self) -> bool:
        """False if it has ended."""
        while not self.pid:
            record = channel.wait_for_record(self.socket)
            if record.kind not in (channel.WAITING, channel.SENT):
                return False
            self.hear(record)
        return True

    def close(self) -> None:
        """A worker that still waits exits when its socket closes."""
        fds, self.socket = [self.socket, self.take_listener(), *self.take_pipes()], -1
        channel.close_all(fds)
