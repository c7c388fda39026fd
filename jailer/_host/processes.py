"""Signals a jail's processes from outside. A pid can be reused at any moment, so each is opened first."""

from __future__ import annotations

import contextlib
import errno
import os
import signal

from .._base import syscalls
from .._base.descriptors import Descriptor, own
from . import pseudo

_BATCH = 32  # descriptors open at once


def kill_listed(listing: str) -> int:
    """Kill the processes that a cgroup.procs file names. Returns how many it named."""
    # Parents go first, or a shell would see its child die, say so, and run its next command.
    pids = sorted(pseudo.read(listing).split(), key=int)
    for start in range(0, len(pids), _BATCH):
        pidfds = {}
        for pid in pids[start : start + _BATCH]:
            try:
                pidfds[pid] = own(syscalls.pidfd_open, int(pid))
            except OSError as error:
                if error.errno == errno.EMFILE and pidfds:
                    pidfds.popitem()  # to read the list with. The next round gets the rest
                    break
        for pid in sorted(pidfds.keys() & pseudo.read(listing).split(), key=int):
            with contextlib.suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(pidfds[pid].number, signal.SIGKILL)
    return len(pids)


def kill_descendants(proc: int, ancestor: int, *, insist: bool) -> bool:
    """Kill what descends from a subreaper. `proc` is the jail's /proc, so no other process is in reach.
    True once none is left. With `insist`, the subreaper is killed after its last descendant."""
    children: dict[str, list[str]] = {}
    with _opened(proc, ".") as listing:  # with an offset of its own
        names = os.listdir(listing)
    for pid in names:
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
                syscalls.pidfd_send_signal(process, signal.SIGKILL)
                found += fields[0] != "Z"
    # It exits with its last descendant, unless the workload stops it.
    if fields := _stat(proc, f"{ancestor}/stat"):
        with contextlib.suppress(OSError), _opened(proc, str(ancestor)) as process:
            syscalls.pidfd_send_signal(process, signal.SIGKILL if insist and not found else signal.SIGCONT)
    return not (found or fields)


def _opened(folder: int, path: str) -> Descriptor:
    return own(os.open, path, os.O_RDONLY, dir_fd=folder)


def _stat(folder: int, path: str) -> list[str]:
    try:
        with _opened(folder, path) as fd:
            return pseudo.stat_fields(os.read(fd, 4096).decode("latin-1"))
    except (FileNotFoundError, ProcessLookupError):
        return []
