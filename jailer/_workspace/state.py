"""What one path holds, in a form that can be compared, kept and pickled."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .content import Content, Spool, Spooled
from .cursor import Cursor, folders_above, split
from .entries import PERMISSIONS, Allowance, Entry, read_chunks

# A key sums up a state in a string. It depends on content alone, so it holds across reboots and copies.
ABSENT = ""
UNKNOWN = "?"  # the host changed the path before its first state was noted
CLASH = "!"  # on the host this is another spelling of a path that is being removed

_READ_ATTEMPTS = 3
_TIME_STEP_NS = 1000  # less than a write takes, so that no time lies in the future


class State(NamedTuple):
    """`digest` is git's name for the content. "other" is a special file, or one that cannot be read."""

    kind: Literal["file", "folder", "link", "other"]
    mode: int = 0
    digest: str = ""
    size: int = 0
    mtime_ns: int = 0
    content: Content | Spooled | None = None  # of a link, its target

    def chunks(self) -> Iterator[bytes]:
        return iter(()) if self.content is None else self.content.chunks()

    def data(self) -> bytes:
        return b"".join(self.chunks())

    def target(self) -> str:
        return os.fsdecode(self.data()) if self.kind == "link" else ""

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


def in_order(changes: Iterable[Change]) -> Iterator[Change]:
    """Those that have a new state, oldest first, with times that start now and keep their order.

    A build tool then finds stale what was stale before, and takes all of them for newer than its own files.
    """
    states = [(change.new, change) for change in changes if change.new]
    now, last = time.time_ns(), None
    for state, change in sorted(states, key=lambda pair: pair[0].mtime_ns):
        if state.mtime_ns != last:
            now, last = now + _TIME_STEP_NS, state.mtime_ns
        yield change._replace(new=state._replace(mtime_ns=now))


def hold_dependents(changes: Sequence[Change], held: set[str], always_staying: Iterable[str] = ()) -> None:
    """Adds to `held`: a folder cannot go while something stays in it, nor a path come without its folder."""
    occupied = folders_above([*always_staying, *(c.path for c in changes if c.path in held and c.old)])
    missing: set[str] = set()
    for path, _, old, new in changes:
        if (path in occupied and not is_folder(new)) or split(path)[0] in missing:
            held.add(path)
        if path in held and is_folder(new) and not is_folder(old):
            missing.add(path)


def hasher(size: int, algorithm: str = "sha1") -> hashlib._Hash:
    """The start of the id that git gives to `size` bytes of content."""
    new = hashlib.sha1 if algorithm == "sha1" else hashlib.sha256
    return new(b"blob %d\0" % size, usedforsecurity=False)


def hex_digest(digest: hashlib._Hash, chunks: Iterable[bytes]) -> str:
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def file_state(data: bytes, mode: int = 0o644, mtime_ns: int = 0) -> State:
    return State("file", mode, hex_digest(hasher(len(data)), [data]), len(data), mtime_ns, Content((data,)))


def link_state(target: str, mtime_ns: int) -> State:
    return file_state(os.fsencode(target), PERMISSIONS, mtime_ns)._replace(kind="link")


def read_state(
    cursor: Cursor,
    path: str,
    status: os.stat_result | None,
    spool: Spool | None,
    allowance: Allowance | None = None,
) -> State | None:
    """The state of a path that had `status` a moment ago. A file's content is kept only with a `spool`."""
    if status is None:
        return None
    if stat.S_ISDIR(status.st_mode):
        return State("folder", status.st_mode & PERMISSIONS, mtime_ns=status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        if (target := cursor.target(path)) is None:
            return None
        link = link_state(target, status.st_mtime_ns)
        return link._replace(content=spool.keep(link.chunks(), link.size)) if spool else link
    if not stat.S_ISREG(status.st_mode):
        return State("other")
    with cursor.file(path) as opened:
        if opened and allowance:
            allowance.charge(path, opened[1])
        return None if opened is None else read_file(*opened, spool)


def read_file(fd: int, status: os.stat_result, spool: Spool | None) -> State:
    """The state of an open file. One that is being written is read again, but never past its first size."""
    limit, mode = status.st_size, status.st_mode & PERMISSIONS
    sparse = status.st_blocks * 512 < status.st_size // 2
    for _ in range(_READ_ATTEMPTS):
        expected = min(limit, status.st_size)
        state = state_of(read_chunks(fd, expected), expected, spool, sparse=sparse)
        before, status = status, os.fstat(fd)
        if (state.size, before.st_mtime_ns) == (expected, status.st_mtime_ns):
            break
    return state._replace(mode=mode, mtime_ns=status.st_mtime_ns)


def state_of(chunks: Iterable[bytes], size: int, spool: Spool | None, *, sparse: bool = False) -> State:
    """A file's state, with no mode or time yet. `chunks` should hold `size` bytes, and may hold fewer."""
    digest, seen = hasher(size), 0

    def hashed() -> Iterator[bytes]:
        nonlocal seen
        for chunk in chunks:
            seen += len(chunk)
            digest.update(chunk)
            yield chunk

    content = None
    if spool is None:
        deque(hashed(), maxlen=0)
    else:
        content = spool.keep(hashed(), size, sparse=sparse)
    if content is not None and seen != size:  # the digest begins with the size
        return state_of(content.chunks(), seen, None)._replace(content=content)
    return State("file", 0, digest.hexdigest(), seen, 0, content)


def read_host(
    cursor: Cursor,
    path: str,
    spool: Spool | None = None,
    keep_up_to: int = 2**62,
    allowance: Allowance | None = None,
) -> State | None:
    """The state of a path on the host, whose modes are not ours to lift."""
    try:
        status = cursor.stat(path)
        is_kept = status and status.st_size <= keep_up_to
        return read_state(cursor, path, status, spool if is_kept else None, allowance)
    except PermissionError:
        return State("other")
