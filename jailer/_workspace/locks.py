"""Keeping apply() and overlays apart: overlays share a flock on the folder, and apply() takes it alone."""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._base.errors import JailerError, PolicyError
from .._base.forks import after_fork

PATIENCE = 60.0
_POLL = 0.005


@dataclass(eq=False)
class Share:
    """This process's lock on one folder: one descriptor, however many jails use it."""

    folder: tuple[int, int]
    fd: int
    users: int = 0


_shares: dict[tuple[int, int], Share] = {}
_guard = threading.RLock()  # re-entrant, because the garbage collector may close a jail at any point


@after_fork
def _forget_in_child() -> None:
    # A child that kept the descriptors would keep the folders locked after its parent's death.
    global _guard
    _guard = threading.RLock()
    for share in _shares.values():
        os.close(share.fd)
    _shares.clear()


def share(path: str) -> Share:
    """Note an overlay on a folder. Waits for an apply() that is under way."""
    for _ in _attempts(path):
        with _guard:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            held = None
            try:
                folder = _identity(fd)
                if _try_lock(fd, fcntl.LOCK_SH):
                    held = _shares.setdefault(folder, Share(folder, fd))
                    held.users += 1
                    return held
            finally:
                if held is None or held.fd != fd:
                    _unlock_and_close(fd)
    raise AssertionError("_attempts() raises when it is over")


def release(held: Share) -> None:
    with _guard:
        if _shares.get(held.folder) is not held:  # it is the parent process's
            return
        held.users -= 1
        if not held.users:
            del _shares[held.folder]
            _unlock_and_close(held.fd)


@contextmanager
def alone(path: str) -> Iterator[int]:
    """A descriptor of the folder, with no overlay on it. Waits for another apply(), but not for a jail."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if _identity(fd) in _shares:
            raise _in_use(path)
        found_shared = 0
        for _ in _attempts(path):
            if _try_lock(fd, fcntl.LOCK_EX):
                break
            if _try_lock(fd, fcntl.LOCK_SH):  # an overlay, unless the other apply() has just ended
                _try_lock(fd, fcntl.LOCK_UN)
                found_shared += 1
                if found_shared == 5:
                    raise _in_use(path)
        yield fd
    finally:
        _unlock_and_close(fd)


def _in_use(path: str) -> PolicyError:
    return PolicyError(
        f"nothing was applied, because a sandbox still has an overlay on {path}, and the kernel leaves "
        "changes under an overlay undefined: close every sandbox on that folder first, "
        'or use workspace_mode="copy"'
    )


def _attempts(path: str) -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL)
    raise JailerError(f"{path} has been locked for {PATIENCE:g} s, by an apply() or another program's flock")


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _try_lock(fd: int, operation: int) -> bool:
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some network filesystems cannot lock a folder. There, only this process's overlays are known.
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            raise
    return True


def _unlock_and_close(fd: int) -> None:
    try:  # closing is not enough while a child that C code forked has a copy
        _try_lock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)
