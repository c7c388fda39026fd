"""Turns a stream of file entries into steps, so that files are written from inside the jail."""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from errno import EEXIST, EISDIR, ENOENT

from .._workspace.entries import Entry, data_runs, least_storage
from .wire import linux, slots
from .wire.steps import CWD, Steps

KEEP_MODE = -1  # of an entry: a new file gets the usual mode, and an old one keeps its own
_BATCH_BYTES, _BATCH_STEPS = 2 << 20, 4000


def batches(
    entries: Iterable[Entry], top: str = "", folder: int = CWD, *, holes: bool = False
) -> Iterator[Steps]:
    """Programs of bounded size, to be run in order. Paths start at `top`, or in the slot `folder`.

    With `holes`, a file's pages of zeros take no room.
    """
    writer = _Writer(top, folder, holes)
    made: dict[str, Entry] = {}
    for entry in entries:
        made.pop(entry.path, None)
        if entry.kind == "folder":
            made[entry.path] = entry
        elif entry.kind == "moved" and entry.target in made:
            for path in [path for path in made if f"{path}/".startswith(f"{entry.target}/")]:
                made[entry.path + path.removeprefix(entry.target)] = made.pop(path)
        yield from writer.add(entry)
    for path in sorted(made, reverse=True):  # last, and children first: a folder's mode may forbid filling it
        writer.set_attributes(made[path]._replace(path=path))
        yield from writer.full_batch()
    if writer.steps:
        yield writer.steps


def folders_above(path: str) -> list[str]:
    """Each folder on the way to an absolute path, from the top."""
    return list(itertools.accumulate(path.split("/")[:-1], "{}/{}".format))[1:]


class _Writer:
    """Collects the steps for one entry after another, and cuts them into programs."""

    def __init__(self, top: str, folder: int, holes: bool) -> None:
        self.steps, self._size = Steps(), 0
        self._top, self._start, self._holes = top, folder, holes
        self._folder = slots.TOP_FOLDER if top else folder
        self._total = self._stored = 0  # the size of all files so far, and how much of it is not holes

    def full_batch(self) -> Iterator[Steps]:
        if self._size >= _BATCH_BYTES or len(self.steps) >= _BATCH_STEPS:
            steps, self.steps, self._size = self.steps, Steps(), 0
            yield steps

    def _about(self, path: str) -> Steps:
        full = os.path.join(self._top, path)
        self.steps.about(f"write {full}", "file", full)
        if self._top and not self.steps:  # joined to the top, a path might be too long for the kernel
            flags = os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC
            self.steps.do("OPEN", self._start, self._top, flags, 0, keep=slots.TOP_FOLDER)
        self._size += len(path)
        return self.steps

    def add(self, entry: Entry) -> Iterator[Steps]:
        path, folder = entry.path, self._folder
        steps = self._about(path)
        self._total += entry.size
        if entry.kind == "folder":
            steps.do("MKDIR", folder, path, 0o755, tolerate=[EEXIST])
            if entry.mode != KEEP_MODE:  # one that was there may be closed
                steps.do("CHMOD", folder, path, entry.mode & 0o777 | 0o700)
        elif entry.kind == "file":
            yield from self._write(entry)
        elif entry.kind == "moved":
            steps.do("RENAME", folder, entry.target, folder, path, 0)
        else:
            steps.do("UNLINK", folder, path, 0, tolerate=[ENOENT, EISDIR])
            if entry.kind == "link":
                steps.do("SYMLINK", entry.target, folder, path)
                self.set_attributes(entry)
            elif entry.kind == "hardlink":
                steps.do("LINK", folder, entry.target, folder, path, 0)
            else:
                steps.do("UNLINK", folder, path, linux.AT_REMOVEDIR, tolerate=[ENOENT])
        yield from self.full_batch()

    def _write(self, entry: Entry) -> Iterator[Steps]:
        # A hole is made by extending the file, since every write goes to its end.
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
        self.steps.do("OPEN", self._folder, entry.path, flags | os.O_CREAT, 0o644, keep=slots.FILE)
        self.steps.do("TRUNCATE", slots.FILE, 0)  # which only a regular file allows
        holes = self._holes and entry.size > 0  # plain bytes state no size, and have no holes to keep
        offset = length = 0
        for chunk in entry.chunks():
            for batch in self.full_batch():
                yield batch
                self._about(entry.path).do("OPEN", self._folder, entry.path, flags, 0, keep=slots.FILE)
            # With more holes than an Allowance accepts, the files could not be read out of the jail again.
            to_come = max(0, entry.size - offset - len(chunk))
            dense = not holes or self._stored + to_come < least_storage(self._total)
            for start, end in [(0, len(chunk))] if dense else data_runs(chunk):
                if length < offset + start:
                    self.steps.do("TRUNCATE", slots.FILE, offset + start)
                self.steps.do("WRITE", slots.FILE, chunk[start:end])
                length = offset + end
                self._size += end - start
                self._stored += end - start
            offset += len(chunk)
        if length < offset:
            self.steps.do("TRUNCATE", slots.FILE, offset)
        self.set_attributes(entry)

    def set_attributes(self, entry: Entry) -> None:
        if entry.mode == KEEP_MODE:
            return
        steps, is_link = self._about(entry.path), entry.kind == "link"
        times = struct.pack("<qq", *divmod(entry.mtime_ns, 10**9)) * 2
        steps.do("UTIME", self._folder, entry.path, times, linux.AT_SYMLINK_NOFOLLOW if is_link else 0)
        if not is_link:
            steps.do("CHMOD", self._folder, entry.path, entry.mode & 0o777)
