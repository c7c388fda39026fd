"""Writes a layer's tar file, within the bounds that reading it will apply. tarfile only makes the headers."""

from __future__ import annotations

import errno
import os
import tarfile
from typing import BinaryIO

from .._base.errors import SetupError
from .._base.units import KIB, MIB, format_size
from .._base.wording import show
from .bounds import MAX_HEADER, Budget
from .metadata import PAX_PREFIX, Metadata
from .streams import CHUNK

_MAX_ENTRY_HEADER = MAX_HEADER // 2  # the rest is for the map of a sparse file
_MAX_PARTS = 2000
_MAX_SPARSE_DATA = 8**11 - MIB  # more needs a pax record, which tarfile takes for the size with the holes
_LEAST_HOLE = 64 * KIB
_LEAST_SPARSE = MIB  # of holes. Not every tool reads sparse entries, so a file with less is written whole


class TarWriter:
    """Entries in the pax format, with no names of users and no time but the modification's."""

    def __init__(self, out: BinaryIO, budget: Budget) -> None:
        self._out, self._budget = out, budget

    def add(self, name: str, kind: bytes, meta: Metadata, time: int, target: str = "") -> None:
        entry = _entry(name, meta, time)
        entry.type, entry.linkname = kind, target
        self._write_header(entry, name)

    def add_file(self, name: str, meta: Metadata, file: int, status: os.stat_result) -> None:
        """Exactly the size in `status` is written, however the file changes meanwhile."""
        entry, size = _entry(name, meta, status.st_mtime_ns), status.st_size
        self._budget.add_holes(size)
        parts = _data_parts(file, size) if size - status.st_blocks * 512 >= _LEAST_SPARSE else [(0, size)]
        if sum(length for _, length in parts) > _MAX_SPARSE_DATA:
            parts = [(0, size)]
        entry.size = sum(length for _, length in parts)
        listing = b""
        if entry.size < size:  # GNU's sparse format 1.0
            listing = b"%d\n" % (len(parts) + 1) + b"".join(b"%d\n%d\n" % at for at in (*parts, (size, 0)))
            listing += _padding(len(listing))
            sparse = {"major": "1", "minor": "0", "name": name, "realsize": str(size)}
            entry.pax_headers = {**entry.pax_headers, **{f"GNU.sparse.{key}": sparse[key] for key in sparse}}
            entry.name = "GNUSparseFile.0/data"
            entry.size += len(listing)
        self._write_header(entry, name)
        self._out.write(listing)
        for offset, length in parts:
            for start in range(offset, offset + length, CHUNK):
                wanted = min(CHUNK, offset + length - start)
                self._out.write(os.pread(file, wanted, start).ljust(wanted, b"\0"))
        self._out.write(_padding(entry.size))

    def finish(self) -> None:
        self._out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _write_header(self, entry: tarfile.TarInfo, name: str) -> None:
        header = entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if len(header) > _MAX_ENTRY_HEADER:
            limit = format_size(_MAX_ENTRY_HEADER)
            raise SetupError(f"cannot store {show('/' + name)}: its name and attributes take over {limit}")
        self._budget.add_holes(len(header) + tarfile.BLOCKSIZE)  # with the most that padding can take
        self._out.write(header)


def _entry(name: str, meta: Metadata, time: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.uid, entry.gid, entry.mode = meta.uid, meta.gid, meta.mode
    entry.mtime, fraction = divmod(max(time, 0), 10**9)
    records = {
        PAX_PREFIX + key: value.decode("utf-8", "surrogateescape")
        for key, value in sorted(meta.attributes.items())
    }
    entry.pax_headers = records | ({"mtime": f"{entry.mtime}.{fraction:09}"} if fraction else {})
    return entry


def _data_parts(file: int, size: int) -> list[tuple[int, int]]:
    """The offset and length of each run of data. Small holes count as data, so that the runs are few."""
    least_hole = max(_LEAST_HOLE, size // _MAX_PARTS)
    parts: list[tuple[int, int]] = []
    end = 0
    while end < size:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
            if start >= size:
                break
            gap, end = start - end, min(size, max(start + 1, os.lseek(file, start, os.SEEK_HOLE)))
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        if parts and gap < least_hole:
            start = parts.pop()[0]
        parts.append((start, end - start))
    return parts


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
