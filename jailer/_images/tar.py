"""Reading an untrusted tar file from front to back, in bounded memory. tarfile only parses the headers."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator
from typing import Any, cast

from .._base.units import format_size
from .bounds import MAX_HEADER
from .streams import CHUNK, Damaged

_PARSER_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)


class TarReader:
    """Yields the entries of a tar stream, and raises Damaged if it is malformed."""

    def __init__(self, source: io.BufferedReader[Any]) -> None:
        self._source = source
        self._stream = _Forward(source)
        self._tar: tarfile.TarFile | None = None

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while entry := self._next():
            if entry.size < 0:
                raise Damaged("a tar entry has a negative size")
            yield entry
        # tarfile takes a header that it cannot parse for the end of the archive.
        if self._stream.last_read.strip(b"\0"):
            raise Damaged("a tar header is damaged")

    def content(self, entry: tarfile.TarInfo) -> Iterator[bytes]:
        """The bytes of the regular file that the iteration has just reached."""
        assert self._tar is not None
        file = self._tar.extractfile(entry) if entry.sparse is not None else self._stream
        assert file is not None
        left = entry.size
        while left:
            try:
                data = file.read(min(left, CHUNK))
            except _PARSER_ERRORS:
                data = b""
            if not data:
                raise Damaged("the tar data ends in the middle of a file")
            left -= len(data)
            yield data

    def _next(self) -> tarfile.TarInfo | None:
        if self._tar is None and not self._source.peek(1):
            return None
        self._stream.header_room = MAX_HEADER
        try:
            if self._tar is None:
                self._tar = tarfile.TarFile(fileobj=cast(Any, self._stream), encoding="utf-8")
            entry = self._tar.next()
        except _PARSER_ERRORS as error:
            raise Damaged(f"it is not a sound tar file: {error}") from None
        self._stream.header_room = None
        # Both would grow with every entry.
        cast(Any, self._tar).members.clear()
        self._tar.pax_headers = {}
        return entry


class _Forward:
    """The file that tarfile sees. It never goes back, and it caps what is read as headers."""

    def __init__(self, source: io.BufferedReader[Any]) -> None:
        self._source = source
        self._seekable = source.seekable()
        self._position = 0
        self.header_room: int | None = None
        self.last_read = b""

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
        data = self._source.read(size)
        if not data and size == 1 and self.header_room is not None:
            data = b"\0"  # tarfile probes the padding after a file, and `umoci insert` leaves the last out
        self._position += len(data)
        self.last_read = data
        return data
