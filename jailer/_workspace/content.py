"""Where the content of changed files is kept: in memory at first, and on disk once there is much of it."""

from __future__ import annotations

import errno
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._base.descriptors import Descriptor, own
from .._base.interrupts import uninterrupted
from .._base.units import MIB
from .entries import read_chunks
from .replace import write_chunks

IN_MEMORY = 32 * MIB


def temporary_folder() -> str:
    """TMPDIR, or else /var/tmp, which unlike /tmp is seldom kept in memory."""
    import tempfile

    on_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK | os.X_OK)
    return "/var/tmp" if on_disk else tempfile.gettempdir()


def temporary_file() -> Descriptor:
    """A file with no name."""
    try:
        return own(os.open, temporary_folder(), os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
    return uninterrupted(_named_for_a_moment)


def _named_for_a_moment() -> Descriptor:
    import tempfile

    with tempfile.TemporaryFile(dir=temporary_folder(), buffering=0) as file:
        return own(os.dup, file.fileno())


class Content(NamedTuple):
    """Content in memory. With `packed`, each piece is compressed."""

    pieces: tuple[bytes, ...]
    packed: bool = False

    def chunks(self) -> Iterator[bytes]:
        return map(zlib.decompress, self.pieces) if self.packed else iter(self.pieces)


class Spooled:
    """Content on disk. It is pickled as a Content, so that the pickle needs no other file."""

    __slots__ = ("_file", "_size", "_start")

    def __init__(self, file: Descriptor, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def chunks(self) -> Iterator[bytes]:
        yield from read_chunks(self._file.number, self._size, self._start)

    def __reduce__(self) -> tuple[Any, ...]:
        return Content, (tuple(zlib.compress(chunk, 1) for chunk in self.chunks()), True)


class Spool:
    """Keeps the content of many files, of which at most IN_MEMORY bytes stay in memory. For one thread."""

    def __init__(self) -> None:
        self._room = IN_MEMORY
        self._file: Descriptor | None = None  # it is closed when no content refers to it any more

    def keep(self, chunks: Iterable[bytes], size: int, *, sparse: bool = False) -> Content | Spooled:
        """`chunks` hold at most `size` bytes. A `sparse` file goes to disk, where its holes take no room."""
        if size <= self._room and not (sparse and size > MIB):
            self._room -= size
            return Content(tuple(chunks))
        try:
            file = self._file = self._file or temporary_file()
            start = os.lseek(file.number, 0, os.SEEK_END)
            write_chunks(file.number, chunks)
        except OSError as error:
            error.add_note("while keeping a jail's changes in a temporary file; TMPDIR says where")
            raise
        return Spooled(file, start, os.lseek(file.number, 0, os.SEEK_CUR) - start)
