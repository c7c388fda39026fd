"""What a jail started from."""

from __future__ import annotations

import os

from .hiding import Hiding
from .moment import Moment


class Baseline:
    """A copy notes every path. An overlay notes only the moment, and learns a path when it first changes."""

    def __init__(self, root: str, hide: tuple[str, ...]) -> None:
        self.root = root
        self.start = Moment()
        self.hiding = Hiding(root, hide)
        self.keys: dict[str, str] = {}  # path -> key of the host's state
        self.resumed: dict[str, str] = {}  # the same, from a snapshot; these win
        self.stamps: dict[str, tuple[int, ...]] = {}  # of a copy's files as they were put in place
        self.left_out: set[str] = set()  # special files, which a copy lacks
        self.is_copy = False

    def known(self, path: str) -> str | None:
        return self.resumed.get(path, self.keys.get(path))

    def rebase(self, path: str, key: str) -> None:
        """The host has caught up with the jail at this path."""
        self.keys[path] = key
        self.resumed.pop(path, None)
        self.stamps.pop(path, None)


def stamp(status: os.stat_result) -> tuple[int, ...]:
    # On tmpfs a write through mmap can leave mtime and ctime alone, but the mapping itself sets atime.
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_atime_ns
