"""A worker is a process in the jail that is confined already, and waits to be told what to run."""

from __future__ import annotations

from collections.abc import Sequence

from ..._base.descriptors import Descriptor
from ..._host.cgroups.command import CommandGroup
from ..wire import channel
from ..wire.channel import Inbox, Record
from ..wire.steps import Step


class Worker:
    """The caller's handle on a worker. It owns its descriptors, and only borrows its cgroup."""

    def __init__(
        self, socket: Descriptor, cgroup: CommandGroup | None, steps: Sequence[Step], *, forked: bool = False
    ) -> None:
        self.socket, self.cgroup = socket, cgroup
        self.steps = steps  # those that it has been sent, to name one that failed
        self.forked = forked  # it is a fork of the preloaded interpreter, and goes on without an exec
        self.inbox: Inbox = []
        self.pipes: list[Descriptor] = []  # its stdout and stderr, unless its command is given others
        self.pid = self.parent = 0  # as the jail numbers them, once it waits
        self.listener = Descriptor()  # of its seccomp filter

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
        channel.close_all([self.socket, self.listener, *self.pipes])
