"""Signals a jail's processes from outside. A pid can be reused at any moment, so each is opened first."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

from . import pseudo

_BATCH = 32  # descriptors open at once


def kill_listed(listing: str) -> int:
    """Kill the processes that a cgroup.procs file names. Returns how many it named."""
    # Parents go first, or a shell would see its child die, say so, and run its next command.
    pids = sorted(pseudo.read(listing).split(), key=int)
    for start in range(0, len(pids), _BATCH):
        pidfds = {}
        try:
            for pid in pids[start : start + _BATCH]:
                with contextlib.suppress(OSError):
                    pidfds[pid] = os.pidfd_open(int(pid))
            for pid in sorted(pidfds.keys() & pseudo.read(listing).split(), key=int):
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pidfds[pid], signal.SIGKILL)
        finally:
            for fd in pidfds.values():
                os.close(fd)
    return len(pids)


def kill_descendants(proc: int, ancestor: int) -> int:
    """Kill what descends from a process. `proc` is the jail's /proc, so no other process is in reach.
    Returns how many were alive."""
    children: dict[str, list[str]] = {}
    for pid in os.listdir(proc):
        if pid.isdigit() and (fields := _stat(proc, f"{pid}/stat")):
            children.setdefault(fields[1], []).append(pid)
    tree = [str(ancestor)]
    for pid in tree:
        tree += children.pop(pid, [])
    members, found = set(tree), 0
    for pid in tree[1:]:
        # A descriptor of /proc/PID is as good as a pidfd.
        with contextlib.suppress(OSError), _opened(proc, pid) as process:
            if (fields := _stat(process, "stat")) and fields[1] in members:
                signal.pidfd_send_signal(process, signal.SIGKILL)
                found += 1
    # The ancestor is a subreaper that exits with its last descendant, unless one of them stopped it.
    if fields := _stat(proc, f"{ancestor}/stat"):
        with contextlib.suppress(OSError), _opened(proc, str(ancestor)) as process:
            signal.pidfd_send_signal(process, signal.SIGCONT)
    return found + 1 if fields else found


@contextlib.contextmanager
def _opened(folder: int, path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)


def _stat(folder: int, path: str) -> list[str]:
    try:
        with _opened(folder, path) as fd:
            return pseudo.stat_fields(os.read(fd, 4096).decode("latin-1"))
    except OSError:
        return []
