"""Programs out and records in, over a socket to init or to one of its forks."""

from __future__ import annotations

import errno
import os
import select
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._host.identity import Identity
from .native import ffi, lib

STARTED, SENT, WAITING, FAILED, EXITED, REFUSED = range(1, 7)  # enum record_kind
ENDED = 0  # not a record: the other side is gone
PATIENCE = 60.0


class Record(NamedTuple):
    """One answer from init or a worker. native/wire.h describes the fields."""

    kind: int
    step: int = 0
    error: int = 0
    status: int = 0
    pid: int = 0
    parent: int = 0
    alone: bool = False
    fds: Sequence[int] = ()

    @classmethod
    def of(cls, raw: Any, fds: Sequence[int] = ()) -> Record:
        return cls(raw.kind, raw.step, raw.error, raw.status, raw.pid, raw.parent, bool(raw.alone), fds)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def socket_pair() -> tuple[int, int]:
    ends = ffi.new("int[2]")
    checked(lib.jailer_socketpair(ends))
    return ends[0], ends[1]


def pipe(owner: Identity, *, reading: bool) -> tuple[int, int]:
    """The caller's end, which never blocks, and then the jail's. `reading` says which the caller's is."""
    ends, ours = ffi.new("int[2]"), 0 if reading else 1
    # The jail's user must own it, or a program could not open /dev/stdout.
    checked(lib.jailer_pipe(ends, ours, owner.uid if owner.changed else -1, owner.gid))
    return ends[ours], ends[1 - ours]


def send(socket: int, data: bytes | memoryview, fds: Sequence[int] = (), *, wait: bool = True) -> int:
    """Returns how much was sent: everything, unless `wait` is off."""
    sent: int = lib.jailer_send(socket, ffi.from_buffer(data), len(data), fds or ffi.NULL, len(fds), wait)
    return 0 if sent == -errno.EAGAIN else checked(sent)


def receive(socket: int) -> Record | None:
    """The next record, or None if it has not come yet."""
    message = ffi.new("struct message *")
    got = lib.jailer_receive(socket, message)
    if got == -errno.EAGAIN:
        return None
    if got <= 0:
        return Record(ENDED)
    if message.fd_count < 0:
        checked(-errno.EMFILE)
    return Record.of(message.record, ffi.unpack(message.fds, message.fd_count) if message.fd_count else ())


def wait_for_record(socket: int) -> Record:
    poller = select.poll()
    poller.register(socket, select.POLLIN)
    while poller.poll(PATIENCE * 1000):
        if record := receive(socket):
            return record
    raise TimeoutError(errno.ETIMEDOUT, "the jail's init does not answer")


def close_all(fds: Sequence[int]) -> None:
    """Negative numbers are skipped."""
    lib.jailer_close(fds, len(fds))
