"""The file layout that snapshots and saved changes share. docs/formats.md describes it."""

from __future__ import annotations

import hashlib
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

from .._base.descriptors import own
from .._base.errors import PolicyError
from .._base.wording import show
from .container_index import MAX_INDEX, MAX_RECORDS, Index, Layout, Record, Stored, Tree, encode, read_index
from .content import Spool
from .cursor import TreeError, tree_order
from .entries import CHUNK, PAGE, Entry, data_runs, least_storage, read_chunks
from .replace import new_file, write_chunks
from .state import State, hex_digest, link_state, state_of

_HEADER = struct.Struct(">16sI")  # magic, version
_INDEX_AT = struct.Struct(">Q")
_CHECKSUM_SIZE = 32


class Format(NamedTuple):
    """A kind of file. `version` is the one that is written, and the newest that is read."""

    magic: bytes
    version: int
    name: str
    opened_by: str


SNAPSHOT = Format(b"jailer snapshot\n", 2, "snapshot", "Sandbox(snapshot=...)")
CHANGES = Format(b"jailer changes\n\0", 1, "changes file", "Changes.load() or `jailer changes`")

Row = tuple[Tree, Entry, str]  # the string is the record's base


def rows_of(tree: Tree, states: Iterable[tuple[str, str, State | None]]) -> Iterator[Row]:
    """Rows for each (path, base, state), parents first. Paths that share one State are hard links."""
    first_names: dict[int, str] = {}
    for path, base, state in sorted(states, key=lambda item: tree_order(item[0])):
        if state is None:
            entry = Entry(path, "removed")
        elif state.kind == "file" and (first := first_names.setdefault(id(state), path)) != path:
            entry = Entry(path, "hardlink", state.mode, state.mtime_ns, state.size, first)
        else:
            entry = state.entry(path)
        yield tree, entry, base


def write(
    path: str | os.PathLike[str],
    form: Format,
    layout: Layout,
    heading: Mapping[str, object],
    rows: Iterable[Row],
) -> None:
    """Whatever happens, `path` is afterwards as it was, or a whole new file that the reader has accepted."""
    folder, name = os.path.split(os.path.abspath(path))
    failure = f"cannot save a {form.name} as {os.fspath(path)}"
    try:
        with own(os.open, folder, os.O_RDONLY | os.O_DIRECTORY) as folder_fd:
            with suppress(FileNotFoundError):
                if stat.S_IFMT(os.lstat(name, dir_fd=folder_fd).st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
                    raise PolicyError(f"{failure}: it is not a regular file")
            with new_file(folder_fd, name) as fd:
                os.fchmod(fd, 0o600)
                write_chunks(fd, _with_checksum(_body(form, heading, rows)))
                try:
                    _verify(fd, form, layout)
                except ValueError as error:
                    raise PolicyError(f"{failure}: a reader would say that it {error}") from None
                os.fsync(fd)
            os.fsync(folder_fd)
    except OSError as error:
        error.add_note(f"while saving the {form.name} {os.fspath(path)}")
        raise


def _with_checksum(chunks: Iterable[bytes]) -> Iterator[bytes]:
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
        yield chunk
    yield checksum.digest()


def _body(form: Format, heading: Mapping[str, object], rows: Iterable[Row]) -> Iterator[bytes]:
    yield _HEADER.pack(form.magic, form.version)
    index = bytearray(encode(heading))
    total = data = 0
    sizes: dict[tuple[Tree, str], int] = {}
    for count, (tree, entry, base) in enumerate(rows):
        size = stored = crc = 0
        for block in _blocks(entry.chunks()):
            packed = _pack(block)
            size, stored, crc = size + len(block), stored + len(packed), zlib.crc32(packed, crc)
            yield packed
        if size:
            sizes[tree, entry.path] = size
        total += sizes.get((tree, entry.target), 0) if entry.kind == "hardlink" else size
        data += stored
        path, kind, mode, mtime_ns, _, target, _ = entry
        index += encode(Record(tree, path, kind, mode, mtime_ns, size, crc, target, base, stored))
        if len(index) > MAX_INDEX or count >= MAX_RECORDS:
            raise TreeError(f"with {show(path)} there are too many paths for one {form.name}")
    # Zeros that took room in the jail are left out too, and without padding they could pass for a bomb.
    padding = max(0, least_storage(total) - data)
    for start in range(0, padding, CHUNK):
        yield bytes(min(CHUNK, padding - start))
    yield bytes(index) + _INDEX_AT.pack(_HEADER.size + data + padding)


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces of exactly CHUNK and a shorter last one."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        whole = len(rest) - len(rest) % CHUNK
        yield from (rest[start : start + CHUNK] for start in range(0, whole, CHUNK))
        rest = rest[whole:]
    if rest:
        yield rest


def _pages(size: int) -> int:
    return -(-size // PAGE)


def _map_size(size: int) -> int:
    return -(-_pages(size) // 8)


def _pack(block: bytes) -> bytes:
    """A map with one bit for each page, and then the pages that are not all zeros."""
    runs = data_runs(block)
    present = sum((1 << _pages(end)) - (1 << _pages(start)) for start, end in runs)
    return b"".join([present.to_bytes(_map_size(len(block))), *(block[start:end] for start, end in runs)])


def _unpack(read: Callable[[int], bytes], size: int) -> bytes:
    present = int.from_bytes(read(_map_size(size)))
    if present == (1 << _pages(size)) - 1:
        return read(size)
    lengths = [min(PAGE, size - start) for start in range(0, size, PAGE)]
    return b"".join([read(n) if present >> page & 1 else bytes(n) for page, n in enumerate(lengths)])


def _verify(fd: int, form: Format, layout: Layout) -> tuple[int, Index]:
    """The file's version and index. A ValueError says what is wrong, as the rest of a sentence about it."""
    status = os.fstat(fd)
    header = os.pread(fd, _HEADER.size, 0) if stat.S_ISREG(status.st_mode) else b""
    for other in (SNAPSHOT, CHANGES):
        if other != form and header.startswith(other.magic):
            raise ValueError(f"is a {other.name}, not a {form.name}: open it with {other.opened_by}")
    if not header or not form.magic.startswith(header[: len(form.magic)]):
        raise ValueError(f"is not a jailer {form.name}")
    checked = status.st_size - _CHECKSUM_SIZE
    if checked < _HEADER.size + _INDEX_AT.size or len(header) < _HEADER.size:
        raise ValueError("is damaged: it is cut short")
    version = _HEADER.unpack(header)[1]
    if version > form.version:
        raise ValueError(
            f"comes from a newer jailer: it has format {version}, and this release reads up to {form.version}"
        )
    checksum = hex_digest(hashlib.sha256(), read_chunks(fd, checked))
    if version < 1 or checksum != os.pread(fd, _CHECKSUM_SIZE, checked).hex():
        raise ValueError("is damaged or cut short: its checksum does not match")
    end = checked - _INDEX_AT.size
    start = int.from_bytes(os.pread(fd, _INDEX_AT.size, end))
    try:
        packed = (form, version) != (SNAPSHOT, 1)
        return version, read_index(fd, range(_HEADER.size, start), end, layout, packed=packed)
    except (ValueError, TreeError) as error:
        raise ValueError(f"is damaged: {error}") from None


class Container:
    """An open file, checked from end to end. Any number of threads may read from it."""

    def __init__(self, path: str | os.PathLike[str], form: Format, layout: Layout) -> None:
        self._name = f"the {form.name} {os.fspath(path)}"
        try:
            self._file = own(os.open, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                self.version, self._index = _verify(self._file.number, form, layout)
            except BaseException:
                self._file.close()
                raise
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise self._refusal(str(error)) from None

    def records(self, tree: Tree, keep: Callable[[str], bool] | None = None) -> list[Stored]:
        return [item for item in self._index.trees.get(tree, []) if keep is None or keep(item.record.path)]

    def entries_of(self, records: Iterable[Stored]) -> Iterator[Entry]:
        """Of several names of one file, the first among `records` brings the content."""
        first_names: dict[str, str] = {}
        for item in records:
            path, source = item.record.path, item.source
            entry = Entry(path, source.kind, source.mode, source.mtime_ns, source.size, source.target)
            if source.kind != "file":
                yield entry
            elif (first := first_names.setdefault(source.path, path)) != path:
                yield entry._replace(kind="hardlink", target=first)
            else:
                yield entry._replace(chunks=partial(self._chunks, source, item.offset))

    def states_of(self, records: list[Stored], spool: Spool) -> Iterator[tuple[Record, State | None]]:
        """Each record's state, with its content copied into `spool` and its digest computed from that."""
        states: dict[str, State | None] = {}
        for (record, source, _), entry in zip(records, self.entries_of(records), strict=True):
            state: State | None = None
            if entry.kind == "hardlink":
                state = states[entry.target]
            elif entry.kind == "file":
                sparse = source.stored is not None and source.stored < source.size // 2
                state = state_of(entry.chunks(), entry.size, spool, sparse=sparse)
                state = states[entry.path] = state._replace(mode=entry.mode, mtime_ns=entry.mtime_ns)
            elif entry.kind == "link":
                state = link_state(entry.target, entry.mtime_ns)
            elif entry.kind == "folder":
                state = State("folder", entry.mode, mtime_ns=entry.mtime_ns)
            yield record, state

    def files(self, tree: Tree, spool: Spool) -> dict[str, State]:
        return {record.path: state for record, state in self.states_of(self.records(tree), spool) if state}

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _refusal(self, reason: str) -> PolicyError:
        return PolicyError(f"{self._name} {reason}")

    def _chunks(self, record: Record, offset: int) -> Iterator[bytes]:
        end, crc = offset + record.length, 0
        damaged = f"is damaged: {show(record.path)} in it is malformed, or changed after it was opened"

        def read(size: int) -> bytes:
            nonlocal offset, crc
            data = b"".join(read_chunks(fd, min(size, end - offset), offset))
            if len(data) != size:
                raise self._refusal(damaged)
            offset, crc = offset + size, zlib.crc32(data, crc)
            return data

        try:  # a descriptor of its own, which close() in another thread cannot take away
            file = self._file.duplicate()
        except OSError:
            if self._file:
                raise
            raise self._refusal("is closed") from None
        with file as fd:
            for left in range(record.size, 0, -CHUNK):
                size = min(left, CHUNK)
                chunk = read(size) if record.stored is None else _unpack(read, size)
                # Before the last piece, since a reader may stop at that.
                if size == left and (offset, crc) != (end, record.crc32):
                    raise self._refusal(damaged)
                yield chunk
