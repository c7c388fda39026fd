"""Turns a stream of file entries into steps, so that files are written from inside the jail."""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from errno import EEXIST, EISDIR, ENOENT
from typing import TYPE_CHECKING

from .._launch import linux
from .._launch.steps import CWD, Steps

if TYPE_CHECKING:
    from .._workspace.tree import Entry

KEEP_MODE = -1  # of an entry: a new file gets the usual mode, and an old one keeps its own
_BATCH_BYTES, _BATCH_STEPS = 2 << 20, 4000
_FILE = 2


def batches(entries: Iterable[Entry], top: str = "", folder: int = CWD) -> Iterator[Steps]:
    """Programs of bounded size, to be run in order. Paths start at `top`, or in the slot `folder`."""
    writer = _Writer(folder)
    made: dict[str, Entry] = {}
    for entry in entries:
        path = os.path.join(top, entry.path)
        made.pop(path, None)
        if entry.kind == "folder":
            made[path] = entry
        yield from writer.add(path, entry)
    for path, entry in reversed(made.items()):  # last: a folder's own mode may forbid filling it
        writer.set_attributes(path, entry)
        yield from writer.full_batch()
    if writer.steps:
        yield writer.steps


def folders_above(path: str) -> list[str]:
    """Each folder on the way to an absolute path, from the top."""
    return list(itertools.accumulate(path.split("/")[:-1], "{}/{}".format))[1:]


class _Writer:
    def __init__(self, folder: int) -> None:
        self.steps, self._size, self._folder = Steps(), 0, folder

    def full_batch(self) -> Iterator[Steps]:
        if self._size >= _BATCH_BYTES or len(self.steps) >= _BATCH_STEPS:
            steps, self.steps, self._size = self.steps, Steps(), 0
            yield steps

    def _about(self, path: str) -> Steps:
        return self.steps.about(f"write {path}", "file", path)

    def add(self, path: str, entry: Entry) -> Iterator[Steps]:
        steps, folder = self._about(path), self._folder
        if entry.kind == "folder":
            steps.do("MKDIR", folder, path, 0o755, tolerate=[EEXIST])
            if entry.mode != KEEP_MODE:  # one that was there may be closed
                steps.do("CHMOD", folder, path, entry.mode & 0o777 | 0o700)
        elif entry.kind == "file":
            yield from self._write(path, entry)
        else:
            steps.do("UNLINK", folder, path, 0, tolerate=[ENOENT, EISDIR])
            if entry.kind == "link":
                steps.do("SYMLINK", entry.target, folder, path)
            else:
                steps.do("UNLINK", folder, path, linux.AT_REMOVEDIR, tolerate=[ENOENT])
        yield from self.full_batch()

    def _write(self, path: str, entry: Entry) -> Iterator[Steps]:
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
        self.steps.do("OPEN", self._folder, path, flags | os.O_CREAT, 0o644, keep=_FILE)
        self.steps.do("TRUNCATE", _FILE, 0)  # which only a regular file allows
        for chunk in entry.chunks():
            for batch in self.full_batch():
                yield batch
                self._about(path).do("OPEN", self._folder, path, flags | os.O_APPEND, 0, keep=_FILE)
            self.steps.do("WRITE", _FILE, chunk)
            self._size += len(chunk)
        self.set_attributes(path, entry)

    def set_attributes(self, path: str, entry: Entry) -> None:
        if entry.mode != KEEP_MODE:
            times = struct.pack("<qq", *divmod(entry.mtime_ns, 10**9)) * 2
            steps = self._about(path).do("UTIME", self._folder, path, times, 0)
            steps.do("CHMOD", self._folder, path, entry.mode & 0o777)
