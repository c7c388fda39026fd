"""Saving what a jail wrote, and starting another jail from it."""

from __future__ import annotations

import hashlib
import os
import stat
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Self

from .._policy.errors import PolicyError
from .._policy.wording import show, unknown
from .changes import Changes
from .cursor import TreeError
from .replace import new_file, write_chunks
from .resume import replay
from .snapshot_format import (
    CHECKSUM_SIZE,
    HEADER,
    INDEX_AT,
    MAGIC,
    MAX_INDEX,
    MAX_RECORDS,
    VERSION,
    Index,
    Record,
    encode,
    read_index,
)
from .tree import Entry, read_chunks, read_tree
from .workspace import Workspace


def save(
    path: str | os.PathLike[str],
    *,
    workspace: Workspace | None,
    changes: Changes | None,
    folders: Mapping[str, int],
) -> None:
    """Write a snapshot. Whatever happens, `path` is afterwards as it was or the whole new file."""
    if changes is not None and workspace is None:
        raise ValueError("changes need the workspace that they were made in")
    folder, name = os.path.split(os.path.abspath(path))
    try:
        folder_fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with suppress(FileNotFoundError):
                if stat.S_IFMT(os.lstat(name, dir_fd=folder_fd).st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
                    raise PolicyError(
                        f"cannot save a snapshot as {os.fspath(path)}: it is not a regular file"
                    )
            with new_file(folder_fd, name) as fd:
                os.fchmod(fd, 0o600)
                write_chunks(fd, _with_checksum(_body(workspace, changes, folders)))
                os.fsync(fd)
            os.fsync(folder_fd)
        finally:
            os.close(folder_fd)
    except OSError as error:
        error.add_note(f"while saving the snapshot {os.fspath(path)}")
        raise


def _with_checksum(chunks: Iterable[bytes]) -> Iterator[bytes]:
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
        yield chunk
    yield checksum.digest()


def _body(
    workspace: Workspace | None, changes: Changes | None, folders: Mapping[str, int]
) -> Iterator[bytes]:
    yield HEADER.pack(MAGIC, VERSION)
    offset = HEADER.size
    heading = {"workspace": workspace.path if workspace else None, "names": list(folders)}
    index = bytearray(
        encode({**heading, "hide": workspace.hide} if workspace and workspace.hide else heading)
    )
    for count, (tree, entry, base) in enumerate(_contents(changes, folders)):
        size = crc = 0
        for chunk in entry.chunks():
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
            yield chunk
        offset += size
        index += encode(
            Record(tree, entry.path, entry.kind, entry.mode, entry.mtime_ns, size, crc, entry.target, base)
        )
        if len(index) > MAX_INDEX or count >= MAX_RECORDS:
            raise TreeError(f"with {show(entry.path)} there are too many paths for one snapshot")
    yield bytes(index) + INDEX_AT.pack(offset)


def _contents(changes: Changes | None, folders: Mapping[str, int]) -> Iterator[tuple[str | None, Entry, str]]:
    for path, base, _, new in changes._items if changes else ():
        yield None, Entry(path, "removed") if new is None else new.entry(path), base
    for name, fd in folders.items():
        for entry in read_tree(fd, unlock=True):
            yield name, entry, ""


class Snapshot:
    """An open snapshot file, checked from end to end. Any number of threads may replay it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._lock = threading.Lock()
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            self._close = weakref.finalize(self, os.close, self._fd)
            try:
                self._index = self._verify()
            except BaseException:
                self._close()
                raise
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}") from None

    @property
    def workspace(self) -> str | None:
        """The host folder that it was taken on."""
        return self._index.workspace

    @property
    def hide(self) -> tuple[str, ...]:
        """What was hidden from the jail that wrote it, and must stay hidden from the next."""
        return self._index.hide

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._index.trees if name is not None)

    def entries(self, name: str) -> Iterator[Entry]:
        """The content of one of the folders in `names`."""
        if name not in self.names:
            raise unknown(f"folder in the snapshot {self._path}:", name, self.names)
        return self._entries(name)

    def resume(self, workspace: Workspace) -> Iterator[Entry]:
        """What to replay over the workspace, once its overlay or copy is in place.

        From now on its changes are judged against what the first jail saw of the host.
        """
        records = self._index.trees.get(None, [])
        workspace.baseline.resumed.update((record.path, record.base) for record, _ in records)
        return replay(workspace.baseline, self._entries(None))

    def close(self) -> None:
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _refusal(self, reason: str) -> PolicyError:
        return PolicyError(f"the snapshot {self._path} {reason}")

    def _verify(self) -> Index:
        status = os.fstat(self._fd)
        header = os.pread(self._fd, HEADER.size, 0) if stat.S_ISREG(status.st_mode) else b""
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            raise self._refusal("is not a jailer snapshot")
        checked = status.st_size - CHECKSUM_SIZE
        if checked < HEADER.size + INDEX_AT.size:
            raise self._refusal("is damaged: it is cut short")
        version = HEADER.unpack(header)[1]
        if version > VERSION:
            raise self._refusal(
                f"comes from a newer jailer: it has format {version}, and this release reads up to {VERSION}"
            )
        checksum = hashlib.sha256()
        for chunk in read_chunks(self._fd, checked):
            checksum.update(chunk)
        if version < 1 or checksum.digest() != os.pread(self._fd, CHECKSUM_SIZE, checked):
            raise self._refusal("is damaged or cut short: its checksum does not match")
        end = checked - INDEX_AT.size
        try:
            return read_index(self._fd, INDEX_AT.unpack(os.pread(self._fd, INDEX_AT.size, end))[0], end)
        except (ValueError, TreeError) as error:
            raise self._refusal(f"is damaged: {error}") from None

    def _entries(self, tree: str | None) -> Iterator[Entry]:
        for record, offset in self._index.trees.get(tree, []):
            chunks = partial(self._chunks, record, offset)
            yield Entry(
                record.path, record.kind, record.mode, record.mtime_ns, record.size, record.target, chunks
            )

    def _chunks(self, record: Record, offset: int) -> Iterator[bytes]:
        with self._lock:  # a descriptor of its own, which close() in another thread cannot take away
            if not self._close.alive:
                raise self._refusal("is closed")
            fd = os.dup(self._fd)
        try:
            left, crc = record.size, 0
            for chunk in read_chunks(fd, record.size, offset):
                left, crc = left - len(chunk), zlib.crc32(chunk, crc)
                if not left and crc != record.crc32:  # before the last piece: a reader may stop at that
                    break
                yield chunk
            if left or crc != record.crc32:
                raise self._refusal(f"is damaged: {show(record.path)} in it changed after it was opened")
        finally:
            os.close(fd)
