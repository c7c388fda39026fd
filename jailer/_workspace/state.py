"""What one path holds, in a form that can be compared, kept and pickled."""

from __future__ import annotations

import hashlib
import os
import stat
import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .cursor import Cursor
from .tree import PERMISSIONS, Entry, read_chunks

# A key sums up a state in a string. It depends on content alone, so it holds across reboots and copies.
ABSENT = ""
UNKNOWN = "?"  # the host changed the path before its first state was noted
CLASH = "!"  # on the host this is another spelling of a path that is being removed

_READ_ATTEMPTS = 3


class Content(NamedTuple):
    pieces: tuple[bytes, ...]
    packed: bool = False

    def chunks(self) -> Iterator[bytes]:
        return map(zlib.decompress, self.pieces) if self.packed else iter(self.pieces)


class State(NamedTuple):
    """`digest` is git's name for the content. "other" is a special file, or one that cannot be read."""

    kind: Literal["file", "folder", "link", "other"]
    mode: int = 0
    digest: str = ""
    size: int = 0
    mtime_ns: int = 0
    content: Content | None = None  # of a link, its target

    def chunks(self) -> Iterator[bytes]:
        return iter(()) if self.content is None else self.content.chunks()

    def target(self) -> str:
        return os.fsdecode(b"".join(self.chunks())) if self.kind == "link" else ""

    def entry(self, path: str) -> Entry:
        assert self.kind != "other"
        if self.kind == "file":
            return Entry(path, "file", self.mode, self.mtime_ns, self.size, chunks=self.chunks)
        return Entry(path, self.kind, self.mode, self.mtime_ns, target=self.target())


class Change(NamedTuple):
    """`base` is the key of what the jail started from, `old` what the host held when the change was read."""

    path: str
    base: str
    old: State | None
    new: State | None


def key(state: State | None) -> str:
    return ABSENT if state is None else f"{state.kind}:{state.mode:o}:{state.digest}"


def is_folder(state: State | None) -> bool:
    return state is not None and state.kind == "folder"


def hasher(size: int) -> hashlib._Hash:
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def link_state(target: str, mtime_ns: int) -> State:
    raw = os.fsencode(target)
    digest = hasher(len(raw))
    digest.update(raw)
    return State("link", PERMISSIONS, digest.hexdigest(), len(raw), mtime_ns, Content((raw,)))


def read_state(cursor: Cursor, path: str, status: os.stat_result | None, *, keep: bool) -> State | None:
    """The state of a path that had `status` a moment ago. `keep` retains a file's content."""
    if status is None:
        return None
    if stat.S_ISDIR(status.st_mode):
        return State("folder", status.st_mode & PERMISSIONS, mtime_ns=status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        target = cursor.target(path)
        return None if target is None else link_state(target, status.st_mtime_ns)
    if not stat.S_ISREG(status.st_mode):
        return State("other")
    with cursor.file(path) as opened:
        return None if opened is None else read_file(*opened, keep=keep)


def read_file(fd: int, status: os.stat_result, *, keep: bool) -> State:
    """The state of an open file. One that is being written is read again, but never past its first size."""
    limit, mode = status.st_size, status.st_mode & PERMISSIONS
    # Holes are kept compressed, so that the caller pays about as much memory as the jail did.
    packed = status.st_blocks * 512 < status.st_size // 2
    for _ in range(_READ_ATTEMPTS):
        expected, size, pieces = min(limit, status.st_size), 0, []
        digest = hasher(expected)
        for chunk in read_chunks(fd, expected):
            size += len(chunk)
            digest.update(chunk)
            if keep:
                pieces.append(zlib.compress(chunk, 1) if packed else chunk)
        before, status = status, os.fstat(fd)
        if (size, before.st_mtime_ns) == (expected, status.st_mtime_ns):
            break
    content = Content(tuple(pieces), packed) if keep else None
    if content is not None and size != expected:
        digest = hasher(size)
        for chunk in content.chunks():
            digest.update(chunk)
    return State("file", mode, digest.hexdigest(), size, status.st_mtime_ns, content)


def read_host(cursor: Cursor, path: str, *, keep_up_to: int = -1) -> State | None:
    """The state of a path on the host, whose modes are not ours to lift."""
    try:
        status = cursor.stat(path)
        return read_state(cursor, path, status, keep=status is not None and status.st_size <= keep_up_to)
    except PermissionError:
        return State("other")
