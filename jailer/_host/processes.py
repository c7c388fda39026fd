"""Signals a jail's processes from outside. A pid can be reused at any moment, so each is pinned first."""

from __future__ import annotations

import contextlib
import os
import signal

from . import pseudo

_BATCH = 32  # descriptors open at once


def kill_listed(listing: str) -> int:
    """Kill the processes that a cgroup.procs file names. Returns how many it named."""
    # Parents go first, or a shell would see its child die, say so, and run its next command.
    pids = sorted(pseudo.read(listing).split(), key=int)
    for start in range(0, len(pids), _BATCH):
        pinned = {}
        try:
            for pid in pids[start : start + _BATCH]:
                with contextlib.suppress(OSError):
                    pinned[pid] = os.pidfd_open(int(pid))
            for pid in sorted(pinned.keys() & pseudo.read(listing).split(), key=int):
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pinned[pid], signal.SIGKILL)
        finally:
            for fd in pinned.values():
                os.close(fd)
    return len(pids)


def kill_descendants(proc: int, ancestor: int) -> int:
    """Kill what descends from a process. `proc` is the jail's /proc, so no other process is in reach.
    Returns how many were alive."""
    children: dict[str, list[str]] = {}
    for pid in os.listdir(proc):
        if pid.isdigit() and (fields := _stat(proc, f"{pid}/stat")):
            children.setdefault(fields[1], []).append(pid)
    family = [str(ancestor)]
    for pid in family:
        family += children.pop(pid, [])
    members, found = set(family), 0
    for pid in family[1:]:
        with contextlib.suppress(OSError):
            process = os.open(pid, os.O_RDONLY, dir_fd=proc)  # as good as a pidfd
            try:
                if (fields := _stat(process, "stat")) and fields[1] in members:
                    signal.pidfd_send_signal(process, signal.SIGKILL)
                    found += 1
            finally:
                os.close(process)
    # The ancestor is a subreaper that exits with its last descendant, unless one of them stopped it.
    if fields := _stat(proc, f"{ancestor}/stat"):
        with contextlib.suppress(OSError):
            process = os.open(str(ancestor), os.O_RDONLY, dir_fd=proc)
            try:
                signal.pidfd_send_signal(process, signal.SIGCONT)
            finally:
                os.close(process)
    return found + bool(fields)


def _stat(folder: int, path: str) -> list[str]:
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=folder)
        try:
            return pseudo.stat_fields(os.read(fd, 4096).decode("latin-1"))
        finally:
            os.close(fd)
    except OSError:
        return []
