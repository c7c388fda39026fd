"""Reading an untrusted tar file from front to back, in bounded memory and time.

tarfile only parses the headers.
"""

from __future__ import annotations

import io
import re
import tarfile
from collections.abc import Iterator
from typing import Any, cast

from .._base.units import KIB, format_size
from .bounds import MAX_EXTENDED_HEADERS, MAX_HEADER, Effort
from .streams import CHUNK, Damaged

_PARSER_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)
_PAX_TYPES = (b"x", b"g", b"X")
_PAX_RECORD = re.compile(rb"([0-9]{1,20}) [^=]++=")
_LONG_NUMBER = re.compile(rb"[0-9]{32,}")


class TarReader:
    """Yields the entries of a tar stream, and raises Damaged if it is malformed."""

    def __init__(self, source: io.BufferedReader[Any], effort: Effort) -> None:
        self._source = source
        self._effort = effort
        self._stream = _Forward(source, effort)
        self._tar: tarfile.TarFile | None = None
        self.file_bytes = 0

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while entry := self._next():
            if entry.size < 0:
                raise Damaged("a tar entry has a negative size")
            self._effort.earn(entries=1)
            self._effort.spend(len(entry.sparse or ()), "sparse files")
            self.file_bytes += entry.size if entry.isreg() else 0
            yield entry
        # tarfile takes a header that it cannot parse for the end of the archive.
        if self._stream.last_read.strip(b"\0"):
            raise Damaged("a tar header is damaged")

    def content(self, entry: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
        """The pieces of the regular file that the iteration has just reached, each with its offset."""
        # tarfile's own reader takes quadratic time over the parts of a sparse file.
        parts = [(0, entry.size)] if entry.sparse is None else cast(list[tuple[int, int]], entry.sparse)
        position = 0
        for offset, size in (part for part in parts if part[1]):
            if not position <= offset < offset + size <= entry.size:
                raise Damaged("the parts of a sparse file are out of order")
            position = offset
            while left := offset + size - position:
                if not (data := self._stream.read(min(left, CHUNK))):
                    raise Damaged("the tar data ends in the middle of a file")
                yield position, data
                position += len(data)

    def _next(self) -> tarfile.TarInfo | None:
        if self._tar is None and not self._source.peek(1):
            return None
        self._stream.header_room, self._stream.headers = MAX_HEADER, 0
        try:
            if self._tar is None:
                self._tar = tarfile.TarFile(
                    fileobj=cast(Any, self._stream), encoding="utf-8", tarinfo=_Header
                )
            entry = self._tar.next()
        except _PARSER_ERRORS as error:
            raise Damaged(f"it is not a sound tar file: {error}") from None
        self._stream.header_room = None
        # Both would grow with every entry.
        cast(Any, self._tar).members.clear()
        self._tar.pax_headers = {}
        return entry


class _Header(tarfile.TarInfo):
    """Tells the stream of each header before tarfile reads what belongs to it."""

    __slots__ = ()

    def _proc_member(self, archive: Any) -> Any:  # the method that tarfile's source offers to subclasses
        archive.fileobj.found(self)
        return cast(Any, super())._proc_member(archive)


class _Forward:
    """The file that tarfile sees. It never goes back, and it caps what is read as headers."""

    def __init__(self, source: io.BufferedReader[Any], effort: Effort) -> None:
        self._source = source
        self._effort = effort
        self._pax_is_next = False
        self.headers = 0
        self._seekable = source.seekable()
        self._position = 0
        self.header_room: int | None = None
        self.last_read = b""

    def found(self, header: tarfile.TarInfo) -> None:
        self._pax_is_next = header.type in _PAX_TYPES
        if self.headers > MAX_EXTENDED_HEADERS:
            raise Damaged(f"a tar entry has more than the limit of {MAX_EXTENDED_HEADERS} extended headers")
        self.headers += 1

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        left = position - self._position
        if left < 0:
            raise Damaged("a tar entry points backwards")
        if self._seekable:
            self._source.seek(position)
        else:
            while left and (skipped := self._source.read(min(left, CHUNK))):
                left -= len(skipped)
        self._position = position

    def read(self, size: int) -> bytes:
        if self.header_room is not None:
            self.header_room -= size
            if size < 0 or self.header_room < 0:
                raise Damaged(f"a tar header is larger than the limit of {format_size(MAX_HEADER)}")
            self._effort.spend(1 + size // KIB, "tar headers")
        data = self._source.read(size)
        if self._pax_is_next:
            self._pax_is_next = False
            self._effort.spend(_cost_of_pax(data), "tar headers")
        if not data and size == 1 and self.header_room is not None:
            data = b"\0"  # tarfile probes the padding after a file, and `umoci insert` leaves the last out
        self._position += len(data)
        self.last_read = data
        return data


def _cost_of_pax(data: bytes) -> int:
    """Checks that records do not overlap, and counts the steps that tarfile will take over them.

    Before Python 3.11.10 it takes quadratic time over digits, and quadratic memory over overlapping records.
    """
    position = records = 0
    end = len(data.rstrip(b"\0"))
    while position < end and data[position]:
        record = _PAX_RECORD.match(data, position)
        position += int(record[1]) if record else 0
        if not record or not record.end() < position <= end or data[position - 1] != ord("\n"):
            raise Damaged("a tar header has a damaged pax record")
        records += 1
    return records + sum(len(number) ** 2 for number in _LONG_NUMBER.findall(data)) // 2000
