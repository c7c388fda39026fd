"""Reaching paths beneath a folder, one name at a time, so that no link is ever followed."""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Self, TypeVar

from .._base.descriptors import Descriptor, own
from .._base.errors import JailerError
from .._base.forks import after_fork
from .._base.interrupts import uninterrupted
from .._base.wording import show

MAX_DEPTH = 256
MAX_PATH = 4095
MAX_NAME = 255
MAX_ENTRIES = 1_000_000

_OPEN_LEVELS = 8
_HANDLE = os.O_PATH | os.O_NOFOLLOW
# O_NONBLOCK: the name may have become a FIFO since it was listed, or the jail may hold a lease on it.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
# What the kernel says when a name is gone, or is no longer the kind of thing that it was.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)

_T = TypeVar("_T")

# Held around every look at a jail's files, so that no thread takes a mode that another lent for the jail's.
_lending = threading.RLock()
_NO_LOCK = nullcontext()


@after_fork
def _forget_in_child() -> None:
    global _lending
    _lending = threading.RLock()


class TreeError(JailerError):
    """A file tree is past a stated limit, or holds a path that is not acceptable."""


def check_path(path: str) -> None:
    """Refuse a path that could leave its folder, that has two spellings, or that is past the limits."""
    if len(path) <= MAX_NAME and path.isascii():  # most paths, and too short to reach any limit
        framed = f"/{path}/"
        if not ("//" in framed or "/./" in framed or "/../" in framed or "\0" in path):
            return
    try:
        raw = os.fsencode(path)
    except UnicodeError:
        raise TreeError(f"{show(path)} is not a file name") from None
    names = raw.split(b"/")
    if b"\0" in raw or os.fsdecode(raw) != path or any(name in (b"", b".", b"..") for name in names):
        raise TreeError(f"{show(path)} is not a plain relative path")
    if len(names) > MAX_DEPTH:
        raise TreeError(f"{show(path)} is more than {MAX_DEPTH} folders deep")
    if len(raw) > MAX_PATH or max(map(len, names)) > MAX_NAME:
        raise TreeError(f"{show(path)} is longer than {MAX_PATH} bytes, or has a name longer than {MAX_NAME}")


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(path: str) -> tuple[str, str]:
    """(folder, name). The top folder is ""."""
    folder, _, name = path.rpartition("/")
    return folder, name


def tree_order(path: str) -> str:
    """A key for sorting, by which all that is beneath a folder comes right after it."""
    return path.replace("/", "\0")


def parents(path: str) -> Iterator[str]:
    """The folders above a path, nearest first, without the top one."""
    while path := path.rpartition("/")[0]:
        yield path


def folders_above(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def nested(paths: set[str], others: set[str]) -> Iterator[str]:
    """Those of `paths` that lie above or beneath one of `others`, some of them twice.

    It is for paths of any depth, whose folders together would take the square of their length.
    """
    above: dict[bool, list[str]] = {True: [], False: []}  # by whether they are of `paths`
    for path in sorted(paths | others, key=tree_order):
        for stack in above.values():
            while stack and not (path.startswith(stack[-1]) and path.startswith("/", len(stack[-1]))):
                stack.pop()
        if path in others:
            yield from above[True]
            above[True].clear()
        if path in paths:
            if above[False]:
                yield path
            above[True].append(path)
        if path in others:
            above[False].append(path)


def by_descriptor(fd: int) -> str:
    """A name for what `fd` refers to. chmod, open and getxattr take no O_PATH descriptor."""
    return f"/proc/self/fd/{fd}"


class Cursor:
    """Looks up relative paths beneath a folder, and keeps the last few folders open for the next lookup.

    The tree may change at any moment, so a path that is gone is an answer (None), not an error.
    With `unlock`, a mode that shuts out the owner is lifted for the length of one system call.
    """

    def __init__(self, root_fd: int, *, unlock: bool = False) -> None:
        self._root = own(os.dup, root_fd)
        self._unlock = unlock
        self._names: list[str] = []
        self._open: list[Descriptor] = []  # descriptors of the last few of _names
        self._at: str | None = ""

    @classmethod
    def at(cls, folder: str) -> Self:
        with own(os.open, folder, os.O_PATH | os.O_DIRECTORY) as fd:
            return cls(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._rise(0)
        self._root.close()

    def folder(self, path: str) -> int:
        """An O_PATH descriptor of a folder, valid until the next call. Raises OSError if there is none."""
        if path != self._at:
            self._at = None
            names = path.split("/") if path else []
            shared = min(len(names), len(self._names))
            while names[:shared] != self._names[:shared]:
                shared -= 1
            self._rise(shared)
            for name in names[len(self._names) :]:
                self._descend(name)
            self._at = path
        return self._innermost()

    def remove(self, path: str, *, is_folder: bool = False) -> None:
        folder, name = split(path)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=self.folder(folder))

    def stat(self, path: str) -> os.stat_result | None:
        folder, _, name = path.rpartition("/")
        with _lending if self._unlock else _NO_LOCK:
            try:  # a walk's usual case, which is worth a shorter way
                return os.lstat(name or ".", dir_fd=self.folder(folder))
            except FileNotFoundError:
                return None
            except OSError:
                pass
        return self._look(path, lambda fd, name: os.stat(name, dir_fd=fd, follow_symlinks=False))

    def may_have(self, path: str) -> bool:
        """A quick first test, which follows links. A path behind a closed folder counts as missing."""
        return os.access(path, os.F_OK, dir_fd=self._root.number, effective_ids=True)

    def target(self, path: str) -> str | None:
        """Where a link points."""
        try:
            return self._look(path, lambda fd, name: os.readlink(name, dir_fd=fd))
        except OSError as error:
            if error.errno == errno.EINVAL:  # no longer a link
                return None
            raise

    def names(self, path: str) -> list[str]:
        """What a folder holds, sorted."""
        with self._listing(path) as items:
            return sorted({item.name for item in items})  # a name that is made anew can come twice

    def folders_and_files(self, path: str) -> tuple[list[str], list[str]]:
        """The names of a folder's folders, and of all else in it, in no order."""
        if self._unlock and (names := self._names_of_plain_folder(path)) is not None:
            return [], names
        with self._listing(path) as items:
            folders = [item.name for item in items if item.is_dir(follow_symlinks=False)]
        names = [item.name for item in items]
        return folders, list(set(names).difference(folders)) if folders else names

    def _names_of_plain_folder(self, path: str) -> list[str] | None:
        """Where a folder's links count its folders, as on tmpfs and ext4, and its size bounds its names."""
        try:
            handle = self.folder(path)
            status = os.fstat(handle)
            if status.st_nlink != 2 or status.st_size > MAX_ENTRIES:
                return None
            opened = own(os.open, ".", _READ, dir_fd=handle)
        except OSError:
            return None
        with opened as fd:
            return os.listdir(fd)

    @contextmanager
    def _listing(self, path: str) -> Iterator[list[os.DirEntry[str]]]:
        if (opened := self._read(path, _READ | os.O_DIRECTORY)) is None:
            yield []
            return
        with opened as fd:
            with os.scandir(fd) as listing:
                items = list(islice(listing, MAX_ENTRIES + 1))
            if len(items) > MAX_ENTRIES:
                raise TreeError(f"the folder {show(path or '.')} holds more than {MAX_ENTRIES:,} entries")
            yield items

    def file(self, path: str) -> AbstractContextManager[tuple[int, os.stat_result] | None]:
        """A regular file, open for reading, and its status."""
        return self._file(path)

    @contextmanager
    def _file(self, path: str) -> Iterator[tuple[int, os.stat_result] | None]:
        if (opened := self._read(path, _READ)) is None:
            yield None
            return
        with opened as fd:
            with _lending:
                status = os.fstat(fd)
            yield (fd, status) if stat.S_ISREG(status.st_mode) else None

    def attribute(self, path: str, attribute: str) -> bytes | None:
        """An extended attribute of a file or folder."""
        try:
            return self._through_handle(path, lambda name: os.getxattr(name, attribute))
        except OSError as error:
            if error.errno in (errno.ENODATA, errno.ENOTSUP):
                return None
            raise

    def _innermost(self) -> int:
        return (self._open[-1] if self._open else self._root).number

    def _rise(self, depth: int) -> None:
        while len(self._names) > depth and self._open:
            self._names.pop()
            self._open.pop().close()
        if not self._open:  # start again from the top: ".." of a folder that was moved leads anywhere
            self._names.clear()

    def _descend(self, name: str) -> None:
        parent = self._innermost()
        flags = _HANDLE | os.O_DIRECTORY
        try:
            opened = own(os.open, name, flags, dir_fd=parent)
        except PermissionError:
            opened = self._lend(parent, stat.S_IXUSR, lambda: own(os.open, name, flags, dir_fd=parent))
        self._open.append(opened)
        self._names.append(name)
        if len(self._open) > _OPEN_LEVELS:
            self._open.pop(0).close()

    def _look(self, path: str, call: Callable[[int, str], _T]) -> _T | None:
        folder, name = split(path)
        try:
            fd = self.folder(folder)
            return self._lend(fd, stat.S_IXUSR, lambda: call(fd, name or "."))
        except OSError as error:
            if error.errno in _GONE:
                return None
            error.filename = path or "."
            raise

    def _read(self, path: str, flags: int) -> Descriptor | None:
        try:
            return self._look(path, lambda fd, name: own(os.open, name, flags, dir_fd=fd))
        except PermissionError:
            if not self._unlock:
                raise
        return self._through_handle(path, lambda name: own(os.open, name, flags & ~os.O_NOFOLLOW))

    def _through_handle(self, path: str, call: Callable[[str], _T]) -> _T | None:
        """Pin a file or folder first, so that a link put in its place cannot redirect a chmod."""
        pinned = self._look(path, lambda fd, name: own(os.open, name, _HANDLE, dir_fd=fd))
        if pinned is None:
            return None
        with pinned as handle, suppress(NotADirectoryError):
            if stat.S_IFMT(os.fstat(handle).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                return None
            return self._lend(handle, stat.S_IRUSR, lambda: call(by_descriptor(handle)))
        return None

    def _lend(self, fd: int, bit: int, call: Callable[[], _T]) -> _T:
        if not self._unlock:
            return call()
        with _lending:
            for _ in range(100):  # a running jail may take the bit away again
                try:
                    return call()
                except PermissionError:
                    mode = stat.S_IMODE(os.fstat(fd).st_mode)
                if not mode & bit:
                    with suppress(PermissionError):
                        return uninterrupted(partial(_with_mode, fd, mode, mode | bit, call))
            return call()


def _with_mode(fd: int, mode: int, lent: int, call: Callable[[], _T]) -> _T:
    os.chmod(by_descriptor(fd), lent)
    try:
        return call()
    finally:
        if os.fstat(fd).st_mode & 0o777 == lent & 0o777:  # else the jail's chmod is newer
            os.chmod(by_descriptor(fd), mode)
