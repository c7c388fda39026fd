"""Reads the tar file of an ADD. Its content goes to one file of jailer's, and none of its names to the host."""

from __future__ import annotations

import bz2
import functools
import io
import lzma
import stat
import tarfile
from collections.abc import Iterator
from typing import IO, Any, cast

from .._base.errors import PolicyError
from .._base.wording import show
from .._images import metadata
from .._images.bounds import Budget
from .._images.streams import Checked, Damaged, Readable, decompressed
from .._images.tar import TarReader
from .sources import File, Source
from .trees import Node

_TYPES = {tarfile.DIRTYPE: stat.S_IFDIR, tarfile.SYMTYPE: stat.S_IFLNK, tarfile.FIFOTYPE: stat.S_IFIFO}


def unpacked(source: Source, spool: str) -> Source:
    """A folder with the archive's files, or the source itself if it is no tar file. `spool` is a new path."""
    files: dict[str, File] = {}
    is_archive, budget = False, Budget()
    with source.file.open() as packed, open(spool, "xb") as out:
        try:
            stream = Checked(_decompressed(cast(Any, packed), budget), None, budget.add_bytes)
            reader = TarReader(io.BufferedReader(stream), budget.effort)
            for entry in reader:
                is_archive = True
                budget.add_entry()
                name = _name(entry.name, source)
                if entry.islnk():
                    files[name] = _linked(entry, files.get(_name(entry.linkname, source)), source)
                elif entry.isreg():
                    budget.add_holes(entry.size if entry.sparse is not None else 0)
                    files[name] = _spooled(entry, reader.content(entry), out, spool)
                elif entry.type in _TYPES:
                    files[name] = File(_node(entry, _TYPES[entry.type]))
        except Damaged as error:
            if is_archive:
                raise PolicyError(f"cannot unpack {show(source.name)}: {error}") from None
    files.pop("", None)  # the destination keeps its own owner and mode
    return Source("", File(Node(stat.S_IFDIR | 0o755)), tuple(files.items())) if is_archive else source


def _decompressed(packed: io.BufferedReader[Any], budget: Budget) -> Readable:
    start = packed.peek(6)
    if start.startswith(b"\xfd7zXZ\0"):
        return _Guarded(lzma.LZMAFile(packed))
    return _Guarded(bz2.BZ2File(packed)) if start.startswith(b"BZh") else decompressed(packed, budget.effort)


class _Guarded:
    """Raises Damaged in place of a decompressor's own errors."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def read(self, size: int, /) -> bytes:
        try:
            return self._stream.read1(size)
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise Damaged(f"its compressed data is damaged: {error}") from None


def _name(written: str, archive: Source) -> str:
    parts = [part for part in written.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in written:
        raise PolicyError(f"{show(archive.name)} holds {show(written)}, and no name in it may have .. or NUL")
    return "/".join(parts)


def _linked(entry: tarfile.TarInfo, target: File | None, archive: Source) -> File:
    if target is None or target.node.is_folder:
        raise PolicyError(
            f"{show(archive.name)} has a hard link to {show(entry.linkname)}, which is no file in it"
        )
    return target


def _node(entry: tarfile.TarInfo, kind: int) -> Node:
    uid, gid, mode, attributes = metadata.of_entry(entry)
    target, time = entry.linkname if entry.issym() else "", metadata.time_of(entry) / 1e9
    return Node(kind | mode, uid, gid, 0, time, target, tuple(sorted(attributes.items())))


def _spooled(entry: tarfile.TarInfo, pieces: Iterator[tuple[int, bytes]], out: IO[bytes], spool: str) -> File:
    start = out.tell()
    for offset, data in pieces:
        out.seek(start + offset)
        out.write(data)
    out.truncate(out.seek(start + entry.size))
    node = _node(entry, stat.S_IFREG)._replace(size=entry.size, identity=object())
    return File(node, functools.partial(_open_at, spool, start))


def _open_at(path: str, offset: int) -> IO[bytes]:
    file = open(path, "rb")  # noqa: SIM115 (the caller closes it)
    file.seek(offset)
    return file
