"""System calls that some builds of Python leave out. conda's are built for a libc too old to know of them."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

# The numbers are the same on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _MFD_CLOEXEC = 424, 434, 1


def _libc(function: str, *arguments: int | bytes) -> int:
    import ctypes

    wide = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


P_PIDFD = 3
pidfd_open: Callable[[int], int] = getattr(
    os, "pidfd_open", lambda pid: _libc("syscall", _PIDFD_OPEN, pid, 0)
)
pidfd_send_signal: Callable[[int, int], object] = getattr(
    signal,
    "pidfd_send_signal",
    lambda fd, number: _libc("syscall", _PIDFD_SEND_SIGNAL, int(fd), number, 0, 0),
)
memfd_create: Callable[[str], int] = getattr(
    os, "memfd_create", lambda name: _libc("memfd_create", name.encode(), _MFD_CLOEXEC)
)
