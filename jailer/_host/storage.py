"""The folders on disk in which jails keep what they write.

    STORAGE/            mode 700
        v1/NAME/        one jail's files, or a state that its forks share

Whoever uses a folder holds a shared flock on it, which ends with the process. So a folder that can be locked
exclusively was left by a caller that was killed, and any other caller may delete it.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import time

from .._base import locations
from .._base.descriptors import Descriptor, own
from .._base.errors import JailerError, PolicyError, SetupError, UnsupportedError
from .mounts import MountTable
from .trees import remove_tree

VARIABLE = locations.STORAGE_VARIABLE
_SWEEP_EVERY = 2.0
_UNSUITABLE = {"tmpfs": "lies in memory", "ramfs": "lies in memory", "overlay": "lies on an overlay"}

_swept: dict[str, float] = {}
_checked: dict[str, str] = {}


def storage_top() -> str:
    """The folder that holds all the others. It is made and checked on first use."""
    if (location := locations.storage()) is None:
        raise PolicyError(f"no home folder is known to keep a jail's files in: set {VARIABLE}")
    if location not in _checked or not os.path.isdir(_checked[location]):
        try:
            _checked[location] = _prepare(location)
        except OSError as error:
            raise SetupError(
                f"the storage folder {location} cannot be used ({error.strerror}): set {VARIABLE} to another"
            ) from None
    return _checked[location]


def _prepare(location: str) -> str:
    os.makedirs(location, 0o700, exist_ok=True)
    real, status = os.path.realpath(location), os.stat(location)
    remedy = f"set {VARIABLE} to an empty folder of your own on a local disk"
    if status.st_uid != os.geteuid():
        raise SetupError(f"the storage folder {location} belongs to another user: {remedy}")
    if status.st_mode & 0o777 != 0o700:
        if set(os.listdir(real)) - {"v1", "lost+found"}:  # it serves some other purpose
            raise SetupError(
                f"the storage folder {location} must have mode 700, and holds other files: {remedy}"
            )
        os.chmod(real, 0o700)
    if problem := _UNSUITABLE.get(MountTable().kind_at(real)):
        raise UnsupportedError(f"the storage folder {location} {problem}: {remedy}")
    os.makedirs(f"{real}/v1", exist_ok=True)
    os.chmod(f"{real}/v1", 0o755)  # a fork's init looks up its states in it
    return f"{real}/v1"


class StorageFolder:
    """One folder of the storage. It holds nothing until `create`, and `remove` may be begun again."""

    def __init__(self, path: str) -> None:
        self.path, self.handle = path, Descriptor()
        self._owner = os.getpid()

    def create(self) -> None:
        while not self.handle:  # a sweep may take it away before it is locked
            os.mkdir(self.path, 0o700)
            self.handle = _lock(self.path, fcntl.LOCK_SH)
        top, now = os.path.dirname(self.path), time.monotonic()
        if now - _swept.get(top, -math.inf) > _SWEEP_EVERY:
            _swept[top] = now
            sweep(top)

    def remove(self) -> None:
        """What cannot be deleted now is left to a later sweep."""
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError, JailerError):
                remove_tree(self.path)
        self.handle.close()


def sweep(top: str) -> None:
    for path in [f"{top}/{name}" for name in os.listdir(top)]:
        with contextlib.suppress(OSError, JailerError):
            if lock := _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                with lock:
                    remove_tree(path)


def _lock(path: str, operation: int) -> Descriptor:
    """An empty Descriptor if the folder is gone or, with LOCK_NB, in use."""
    with contextlib.suppress(FileNotFoundError, BlockingIOError):
        folder = own(os.open, path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        fcntl.flock(folder.number, operation)
        if os.fstat(folder.number).st_nlink:
            return folder
    return Descriptor()
