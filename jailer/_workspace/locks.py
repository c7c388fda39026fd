"""Keeping apply() and overlays apart: overlays share a flock on the folder, and apply() takes it alone."""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet, WeakValueDictionary

from .._base.descriptors import Descriptor, own
from .._base.errors import JailerError, PolicyError
from .._base.forks import after_fork

PATIENCE = 60.0
_POLL = 0.005


class Share:
    """This process's lock on one folder: one descriptor, however many jails use it. Its users hold it."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.users: WeakSet[object] = WeakSet()


_shares: WeakValueDictionary[tuple[int, int], Share] = WeakValueDictionary()
_guard = threading.RLock()  # re-entrant, because the garbage collector may close a jail at any point


@after_fork
def _forget_in_child() -> None:
    # A child that kept the descriptors would keep the folders locked after its parent's death.
    global _guard
    _guard = threading.RLock()
    for share in list(_shares.values()):
        share.descriptor.close()
    _shares.clear()


def share(path: str, user: object) -> Share:
    """Note an overlay on a folder, until `release(user)`. Waits for an apply() that is under way."""
    for _ in _attempts(path):
        with _guard, own(os.open, path, os.O_RDONLY | os.O_DIRECTORY) as fd:
            folder = _identity(fd)
            if (held := _shares.get(folder)) is None or not held.descriptor:
                held = _shares[folder] = Share(own(os.dup, fd))
            held.users.add(user)
            # It is closed if its last other user was collected just now.
            if held.descriptor and _try_lock(held.descriptor.number, fcntl.LOCK_SH):
                return held
            release(user)
    raise AssertionError("_attempts() raises when it is over")


def release(user: object) -> None:
    """It may be called again, or for one that has no share."""
    with _guard:
        for held in list(_shares.values()):
            if user in held.users and len(held.users) == 1 and held.descriptor:
                with held.descriptor as fd:
                    _unlock(fd)
            held.users.discard(user)


@contextmanager
def alone(path: str) -> Iterator[int]:
    """A descriptor of the folder, with no overlay on it. Waits for another apply(), but not for a jail."""
    with own(os.open, path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        if (held := _shares.get(_identity(fd))) and held.users:
            raise _in_use(path)
        try:
            _lock_alone(fd, path)
            yield fd
        finally:
            _unlock(fd)


def _lock_alone(fd: int, path: str) -> None:
    found_shared = 0
    for _ in _attempts(path):
        if _try_lock(fd, fcntl.LOCK_EX):
            return
        if _try_lock(fd, fcntl.LOCK_SH):  # an overlay, unless the other apply() has just ended
            _unlock(fd)
            found_shared += 1
            if found_shared == 5:
                raise _in_use(path)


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


def _unlock(fd: int) -> None:
    """Closing is not enough while a child that C code forked has a copy."""
    _try_lock(fd, fcntl.LOCK_UN)
