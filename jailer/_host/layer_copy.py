"""Copies a stack of overlayfs layers into one folder that overlayfs reads as it read the stack.

A jail wrote the layers and may be changing them, so every step goes through a descriptor and follows no link.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Iterator, Sequence

from .._base.descriptors import Descriptor, own
from .._base.errors import SetupError
from .as_owner import as_owner
from .ids import IdMap
from .layers import OPAQUE, is_whiteout
from .trees import MAX_DEPTH, remove_tree, room_taken

ORIGIN = "user.overlay.origin"  # on whatever was copied up from a lower layer

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_FOLDER = _READ | os.O_DIRECTORY
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
_OF_OVERLAY = "user.overlay."
_ESCAPED = "user.overlay.overlay."  # how overlayfs stores a name of its own that a program has set
# The attributes that hold ids, and the offset of the first. Each further one lies eight bytes on.
_IDS_FROM = {"security.capability": 20, "system.posix_acl_access": 8, "system.posix_acl_default": 8}
_LINKS = "hard-links"


def copy_layers(
    layers: Sequence[int], parent: int, name: str, *, complete: bool = False, ids: tuple[IdMap, IdMap] | None
) -> int:
    """Makes the folder `name` in `parent`, and returns the room that it takes. The topmost layer is first.

    `complete` says that nothing lies beneath the layers, so that the copy needs no record of deletions.
    Owners move from the first of `ids` to the second. With None, all files become the caller's, and keep
    only their permission bits.
    """
    return as_owner(_copy_layers, list(layers), parent, name, complete, ids, fds=[*layers, parent])


def _copy_layers(
    layers: list[int], parent: int, name: str, complete: bool, ids: tuple[IdMap, IdMap] | None
) -> int:
    os.mkdir(_LINKS, 0o700, dir_fd=parent)
    with own(os.open, _LINKS, _FOLDER, dir_fd=parent) as links, contextlib.ExitStack() as stack:
        tops = [stack.enter_context(own(os.open, ".", _FOLDER, dir_fd=layer)) for layer in layers]
        copier = _Copier(links, ids, is_plain=complete and len(layers) == 1)
        copier.folder(tops, parent, name, depth=0, masked=complete, opaque=False)
    remove_tree(f"/proc/self/fd/{parent}/{_LINKS}")
    return copier.size


def _has_mark(fd: int, name: str) -> bool:
    """Whether an open file or folder has one of overlayfs's attributes."""
    try:
        value = os.getxattr(fd, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return False
        raise
    return name != OPAQUE or value == b"y"


class _Copier:
    """`links` is a folder in which each file with several names has one more, while the copy is made."""

    def __init__(self, links: int, ids: tuple[IdMap, IdMap] | None, *, is_plain: bool) -> None:
        self._links, self._for_caller = links, ids is None
        # Only a root caller's jails have other ids than the stored ones, and those are one run of numbers.
        self._moving, self._shift = range(0), 0
        if ids and ids[0] != ids[1]:
            (_, first, count), (_, new_first, _) = ids[0].uids[0], ids[1].uids[0]
            self._moving, self._shift = range(first, first + count), new_first - first
        self._is_plain = is_plain  # no overlay wrote it, so what looks like overlayfs's marks is not
        self._linked: set[str] = set()
        self.size = 0

    def folder(
        self, sources: list[int], parent: int, name: str, *, depth: int, masked: bool, opaque: bool
    ) -> None:
        """`masked` says that nothing of lower layers shows in it."""
        if depth > MAX_DEPTH:
            raise SetupError(f"the jail's files cannot be copied: its folders are more than {MAX_DEPTH} deep")
        status = os.fstat(sources[0])
        os.mkdir(name, 0o700, dir_fd=parent)
        self.size += room_taken(status)
        with own(os.open, name, _FOLDER, dir_fd=parent) as copy:
            holders: dict[str, list[int]] = {}
            for source in sources:
                for inner in set(os.listdir(source)):
                    holders.setdefault(inner, []).append(source)
            for inner, found_in in holders.items():
                self._entry(found_in, copy, inner, depth + 1, masked)
            if opaque:
                os.setxattr(copy, OPAQUE, b"y")
            self._finish(sources[0], copy, status, not masked and _has_mark(sources[-1], ORIGIN))

    def _entry(self, holders: list[int], parent: int, name: str, depth: int, masked: bool) -> None:
        try:
            status = os.lstat(name, dir_fd=holders[0])
        except FileNotFoundError:
            return
        if stat.S_ISDIR(status.st_mode):
            with contextlib.ExitStack() as stack:
                sources, opaque = self._merged(holders, name, stack)
                if sources:
                    marks = {"masked": masked or opaque, "opaque": opaque and not masked}
                    self.folder(sources, parent, name, depth=depth, **marks)
        elif stat.S_ISREG(status.st_mode):
            self._file(holders, parent, name, masked)
        elif not is_whiteout(status):
            self._special(holders[0], parent, name, status)
        elif not masked:
            os.mknod(name, stat.S_IFCHR, 0, dir_fd=parent)
            self.size += room_taken(status)

    def _merged(self, holders: list[int], name: str, stack: contextlib.ExitStack) -> tuple[list[int], bool]:
        """The folders that show through one another, and whether they hide all that is beneath them."""
        sources: list[int] = []
        for holder in holders:
            if not (opened := _open(holder, name, _FOLDER)):
                return sources, True
            sources.append(stack.enter_context(opened))
            if not self._is_plain and _has_mark(sources[-1], OPAQUE):
                return sources, True
        return sources, False

    def _file(self, holders: list[int], parent: int, name: str, masked: bool) -> None:
        if not (opened := _open(holders[0], name, _READ)):
            return
        with opened as source:
            status = os.fstat(source)
            if not stat.S_ISREG(status.st_mode):
                return
            inode = f"{status.st_dev}-{status.st_ino}-{status.st_mtime_ns}"
            if inode in self._linked:
                os.link(inode, name, src_dir_fd=self._links, dst_dir_fd=parent, follow_symlinks=False)
                return
            self.size += room_taken(status)
            with own(os.open, name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent) as copy:
                _copy_content(source, copy, status.st_size)
                if status.st_nlink > 1:
                    os.link(name, inode, src_dir_fd=parent, dst_dir_fd=self._links, follow_symlinks=False)
                    self._linked.add(inode)
                self._finish(source, copy, status, not masked and _was_copied_up(holders[-1], name))

    def _special(self, holder: int, parent: int, name: str, status: os.stat_result) -> None:
        if stat.S_ISLNK(status.st_mode):
            try:
                target = os.readlink(name, dir_fd=holder)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.EINVAL):
                    return
                raise
            os.symlink(target, name, dir_fd=parent)
        elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            os.mknod(name, stat.S_IFMT(status.st_mode), dir_fd=parent)
            os.chmod(name, status.st_mode & 0o777, dir_fd=parent)
        else:
            return
        self.size += room_taken(status)
        if not self._for_caller:
            os.chown(name, *self._owner(status), dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=parent, follow_symlinks=False)

    def _finish(self, source: int, copy: int, status: os.stat_result, copied_up: bool) -> None:
        """The owner comes first, since a change of it clears setuid bits and capabilities."""
        if copied_up:
            os.setxattr(copy, ORIGIN, b"")
        if not self._for_caller:
            os.fchown(copy, *self._owner(status))
            for name in self._attributes(source):
                os.setxattr(copy, name, self._with_moved_ids(name, os.getxattr(source, name)))
        os.fchmod(copy, status.st_mode & (0o777 if self._for_caller else 0o7777))
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _moved(self, number: int) -> int:
        return number + self._shift if number in self._moving else number

    def _owner(self, status: os.stat_result) -> tuple[int, int]:
        return self._moved(status.st_uid), self._moved(status.st_gid)

    def _with_moved_ids(self, name: str, value: bytes) -> bytes:
        moved = bytearray(value)
        for at in range(_IDS_FROM[name], len(value) - 3, 8) if name in _IDS_FROM else ():
            struct.pack_into("<I", moved, at, self._moved(*struct.unpack_from("<I", value, at)))
        return bytes(moved)

    def _attributes(self, source: int) -> Iterator[str]:
        for name in os.listxattr(source):
            if name.startswith(_OF_OVERLAY):
                if name.startswith(_ESCAPED):
                    yield name
            elif name.startswith("user.") or name in _IDS_FROM:
                yield name


def _open(folder: int, name: str, flags: int) -> Descriptor:
    """An empty Descriptor if the name is gone, or is another kind of thing."""
    try:
        try:
            return own(os.open, name, flags | os.O_NOATIME, dir_fd=folder)
        except PermissionError:
            return own(os.open, name, flags, dir_fd=folder)
    except OSError as error:
        if error.errno in _GONE:
            return Descriptor()
        raise


def _was_copied_up(folder: int, name: str) -> bool:
    with contextlib.suppress(OSError):
        os.getxattr(f"/proc/self/fd/{folder}/{name}", ORIGIN, follow_symlinks=False)
        return True
    return False


def _copy_content(source: int, copy: int, size: int) -> None:
    """At most `size` bytes, however the file grows. Its holes stay holes."""
    at = 0
    while at < size:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
            end = min(size, os.lseek(source, at, os.SEEK_HOLE))
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                break
            raise
        while at < end:
            at = at + copied if (copied := _copy_range(source, copy, at, end - at)) else size
    os.ftruncate(copy, size)


def _copy_range(source: int, copy: int, start: int, length: int) -> int:
    try:  # on btrfs and xfs the two files then share their blocks
        return os.copy_file_range(source, copy, length, start, start)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    os.lseek(copy, start, os.SEEK_SET)
    return os.sendfile(copy, source, start, length)
