"""Reads the merged tree of an image in this process, with its true owners, modes and attributes."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from .._host.identity import roots_ids
from .._host.stored_ids import stored_ids
from . import metadata
from .bounds import MAX_LINKS_FOLLOWED
from .folders import Image
from .stack import Stack


class Entry(NamedTuple):
    """One file of an image."""

    path: str  # absolute, and through no link
    mode: int  # with the file's type, as in st_mode
    uid: int
    gid: int
    size: int
    mtime_ns: int
    target: str  # of a symbolic link
    attributes: dict[str, bytes]
    inode: int  # the same for hard links to one file


class ImageTree:
    """Paths are the image's, and its links resolve inside it. Errors are OSErrors, as on a real tree.

    The image must stay open. None is the empty image.
    """

    def __init__(self, image: Image | None) -> None:
        self._ids = stored_ids(several=bool(roots_ids()))  # a view of which the caller can read all
        self._stack = Stack(image.view(self._ids).paths if image else (), self._ids)

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """The path without links. What is missing of it is kept as it is. `follow` is for its last part."""
        real, pending, links = ".", path.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if part == "..":
                real = real.rpartition("/")[0] or "."
            elif part not in ("", "."):
                kind, place = self._stack.look(f"{real}/{part}")
                if kind == stat.S_IFLNK and (follow or pending):
                    if (links := links + 1) > MAX_LINKS_FOLLOWED:
                        raise _error(errno.ELOOP, path)
                    target = os.readlink(place)
                    pending += target.split("/")[::-1]
                    real = "." if target.startswith("/") else real
                elif kind not in (None, stat.S_IFDIR) and any(pending):
                    raise _error(errno.ENOTDIR, path)
                else:
                    real = f"{real}/{part}"
        return real[1:] or "/"

    def entry(self, path: str, *, follow: bool = False) -> Entry | None:
        return self._entry(self.resolve(path, follow=follow))

    def listdir(self, path: str) -> list[str]:
        """The names in a folder, sorted."""
        entry = self.entry(path, follow=True)
        if entry is None or not stat.S_ISDIR(entry.mode):
            raise _error(errno.ENOTDIR if entry else errno.ENOENT, path)
        return self._stack.listing(f".{entry.path}".rstrip("/"))

    def walk(self, path: str) -> Iterator[Entry]:
        """All that is beneath a folder, in the order of names, and each folder before what it holds."""
        real = self.resolve(path).rstrip("/")
        for name in self.listdir(real):
            if entry := self._entry(f"{real}/{name}"):
                yield entry
                if stat.S_ISDIR(entry.mode):
                    yield from self.walk(entry.path)

    def open(self, path: str) -> BinaryIO:
        """A regular file."""
        real = self.resolve(path)
        kind, place = (stat.S_IFDIR, "") if real == "/" else self._stack.look(f".{real}")
        if kind != stat.S_IFREG:
            raise _error({None: errno.ENOENT, stat.S_IFDIR: errno.EISDIR}.get(kind, errno.EINVAL), path)
        return open(place, "rb")

    def _entry(self, real: str) -> Entry | None:
        if real == "/":
            return Entry(real, stat.S_IFDIR | 0o755, 0, 0, 0, 0, "", {}, 0)
        kind, place = self._stack.look(f".{real}")
        if kind is None:
            return None
        status, (uid, gid, mode, attributes) = os.lstat(place), metadata.read_true(place, self._ids)
        size = status.st_size if kind == stat.S_IFREG else 0
        target = os.readlink(place) if kind == stat.S_IFLNK else ""
        return Entry(real, kind | mode, uid, gid, size, status.st_mtime_ns, target, attributes, status.st_ino)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
