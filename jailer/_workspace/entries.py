"""A file tree as a stream of entries: how files travel into a jail and out of it."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from .._base.units import GIB, MIB, format_size
from .._base.wording import show
from .cursor import MAX_ENTRIES, Cursor, TreeError, by_descriptor, check_path, join, split
from .replace import new_file, new_link, write_chunks

CHUNK = MIB
PAGE = 4096
PERMISSIONS = 0o777
WIDEST = 4  # one character beyond ASCII can make each character of a str take this many bytes
MAX_PATH_BYTES = 256 * MIB
MAX_UNSTORED = GIB

ORDINARY = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)  # the kinds that enter and leave a jail
_ZEROS = bytes(PAGE)

Kind = Literal["file", "folder", "link", "removed", "moved", "hardlink"]
Skip = Callable[[str, bool], bool]


def no_chunks() -> Iterator[bytes]:
    return iter(())


class Entry(NamedTuple):
    """One step of building a tree. "removed" is one unlink or rmdir.

    "moved" renames `target` to `path`, and "hardlink" makes `path` another name for the earlier file
    `target`. For these two, `target` starts from the same folder as `path`.

    `mode` holds the nine permission bits. `chunks()` gives a file's content in pieces of at most 1 MiB, until
    the next entry is drawn: never more than `size` bytes, and fewer only if the file shrinks meanwhile.
    """

    path: str
    kind: Kind
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    target: str = ""
    chunks: Callable[[], Iterator[bytes]] = no_chunks


class Allowance:
    """Counts the bytes that reading files will yield, and refuses too many.

    Holes and hard links cost a jail nothing, so its own limits do not bound what a reader gets. Where the
    caller names no limit, the bound follows from what the files really occupy.
    """

    def __init__(self, max_bytes: int | None = None) -> None:
        self._max_bytes = max_bytes
        self._total = 0
        self._stored = 0
        self._linked: set[tuple[int, int]] = set()

    def charge(self, path: str, status: os.stat_result) -> None:
        self._total += status.st_size
        if self._max_bytes is not None:
            if self._total > self._max_bytes:
                raise TreeError(f"with {show(path)} the files hold more than {format_size(self._max_bytes)}")
            return
        inode = (status.st_dev, status.st_ino)
        if inode not in self._linked:
            self._stored += min(status.st_size, status.st_blocks * 512)
        if status.st_nlink > 1:
            self._linked.add(inode)
        if self._stored < least_storage(self._total):
            raise TreeError(
                f"with {show(path)}, sparse or hard-linked files make {format_size(self._stored)} of storage "
                f"read as {format_size(self._total)}; the limit is twice the storage plus "
                f"{format_size(MAX_UNSTORED)}"
            )


def walk(
    cursor: Cursor, top: str = "", skip: Skip | None = None, listing: Callable[[str], list[str]] | None = None
) -> Iterator[tuple[str, os.stat_result]]:
    """Everything beneath `top`, special files too, in order of name and parents first.

    `listing(folder)` stands in for `cursor.names`. A name that it leaves out is not looked at.
    """
    entries = path_bytes = 0
    names_in = listing or cursor.names

    def paths_in(folder: str) -> Iterator[str]:
        nonlocal entries, path_bytes
        names = names_in(folder)
        entries += len(names)
        size = len(names) * len(folder) + sum(map(len, names))
        path_bytes += size if folder.isascii() and "".join(names).isascii() else WIDEST * size
        if entries > MAX_ENTRIES or path_bytes > MAX_PATH_BYTES:
            raise TreeError(
                f"with {show(folder or '.')} the tree has more than {MAX_ENTRIES:,} entries, "
                f"or more than {format_size(MAX_PATH_BYTES)} of paths"
            )
        return map(join(folder, "").__add__, names)

    pending = [paths_in(top)]
    while pending:
        for path in pending[-1]:
            if (status := cursor.stat(path)) is None:
                continue
            is_folder = stat.S_ISDIR(status.st_mode)
            if skip is not None and skip(path, is_folder):
                continue
            check_path(path)
            yield path, status
            if is_folder:
                pending.append(paths_in(path))
                break
        else:
            pending.pop()


def data_runs(chunk: bytes) -> list[tuple[int, int]]:
    """The (start, end) of each run of pages that are not all zeros. What lies between can be a hole."""
    runs: list[tuple[int, int]] = []
    for start in range(0, len(chunk), PAGE):
        end = min(start + PAGE, len(chunk))
        if not chunk.startswith(_ZEROS[: end - start], start):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    return runs


def least_storage(size: int) -> int:
    """The storage that files of this total size must occupy to pass an Allowance."""
    return max(0, size - MAX_UNSTORED + 1) // 2


def read_chunks(fd: int, size: int, start: int = 0) -> Iterator[bytes]:
    """At most `size` bytes of a file, however it grows."""
    end = start + size
    while start < end and (chunk := os.pread(fd, min(CHUNK, end - start), start)):
        start += len(chunk)
        yield chunk


def read_tree(
    dir_fd: int,
    *,
    skip: Skip | None = None,
    max_bytes: int | None = None,
    unlock: bool = False,
    hardlinks: bool = False,
) -> Iterator[Entry]:
    """The files, folders and links beneath a folder, parents first. Raises TreeError past a limit.

    `skip(path, is_folder)` leaves a path out, with all beneath it. `unlock` gets past modes that shut out the
    owner by changing them for a moment, so it is for a jail's own files only. With `hardlinks`, each further
    name of a file is a "hardlink" entry.
    """
    allowance = Allowance(max_bytes)
    first_names: dict[tuple[int, ...], str] = {}
    with Cursor(dir_fd, unlock=unlock) as cursor:
        for path, status in walk(cursor, skip=skip):
            mode = status.st_mode & PERMISSIONS
            if stat.S_ISDIR(status.st_mode):
                yield Entry(path, "folder", mode, status.st_mtime_ns)
            elif stat.S_ISLNK(status.st_mode):
                if (target := cursor.target(path)) is not None:
                    yield Entry(path, "link", mode, status.st_mtime_ns, target=target)
            elif stat.S_ISREG(status.st_mode):
                with cursor.file(path) as opened:
                    if opened is None:
                        continue
                    fd, status = opened
                    allowance.charge(path, status)
                    first = path
                    if hardlinks and status.st_nlink > 1:
                        inode = (status.st_dev, status.st_ino, status.st_mtime_ns)
                        first = first_names.setdefault(inode, path)
                    if first == path:
                        yield from _file_entry(path, fd, status)
                    else:
                        yield Entry(path, "hardlink", mode, status.st_mtime_ns, status.st_size, first)


def _file_entry(path: str, fd: int, status: os.stat_result) -> Iterator[Entry]:
    current, mode = True, status.st_mode & PERMISSIONS

    def check() -> None:
        if not current:  # by now the descriptor's number may be another file's
            raise ValueError(f"the content of {show(path)} was asked for after the next entry was drawn")

    def chunks() -> Iterator[bytes]:
        check()
        for chunk in read_chunks(fd, status.st_size):
            yield chunk
            check()

    try:
        yield Entry(path, "file", mode, status.st_mtime_ns, status.st_size, chunks=chunks)
    finally:
        current = False


def write_tree(entries: Iterable[Entry], destination: str) -> None:
    """Build a tree in a host folder, which is made if need be. Files and links in the way are replaced."""
    os.makedirs(destination, exist_ok=True)
    made: list[Entry] = []
    with Cursor.at(destination) as cursor:
        for entry in entries:
            check_path(entry.path)
            folder, name = split(entry.path)
            try:
                if entry.kind != "folder":
                    _write(cursor.folder(folder), name, entry)
                elif _make_folder(cursor.folder(folder), name):
                    made.append(entry)
            except OSError as error:
                error.filename, error.filename2 = os.path.join(destination, entry.path), None
                raise
        # Last, and children first: a folder's own mode may forbid filling it.
        for entry in reversed(made):
            handle = by_descriptor(cursor.folder(entry.path))
            os.utime(handle, ns=(entry.mtime_ns, entry.mtime_ns))
            os.chmod(handle, entry.mode & PERMISSIONS)


def _write(folder_fd: int, name: str, entry: Entry) -> None:
    if entry.kind == "link":
        new_link(folder_fd, name, entry.target)
        return
    assert entry.kind == "file", "the other kinds are written only into a jail"
    with new_file(folder_fd, name) as fd:
        write_chunks(fd, entry.chunks())
        os.fchmod(fd, entry.mode & PERMISSIONS)
        os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))


def _make_folder(parent_fd: int, name: str) -> bool:
    """Returns False if the folder was there already."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=parent_fd).st_mode):
            return False
        os.unlink(name, dir_fd=parent_fd)
    os.mkdir(name, 0o700, dir_fd=parent_fd)
    return True
