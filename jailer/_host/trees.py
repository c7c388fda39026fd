"""Measures and deletes trees that a jail wrote, whatever their owners, modes and depth."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from .._base.descriptors import Descriptor, own
from .as_owner import as_owner

MAX_DEPTH = 256
_LEAST = 1024  # for each name, so that a limit on bytes bounds the number of files too
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def remove_tree(path: str) -> None:
    """Delete a folder to which no process writes any more. It may be missing."""
    try:
        _remove(path)
    except PermissionError:
        as_owner(_remove, path)


def _remove(path: str) -> None:
    """It holds one folder open at a time, and climbs back through "..", so no depth is too much."""
    above, top = os.path.split(path)
    try:
        folder = own(os.open, above, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return
    pending = [[top]]  # at each level, the folders that are left
    parents: list[os.stat_result] = []
    while pending[0]:
        if not pending[-1]:
            pending.pop()
            folder = own(os.open, "..", _FOLDER, dir_fd=folder.number)
            if not os.path.samestat(os.fstat(folder.number), parents.pop()):
                raise OSError(errno.EBUSY, "a folder was moved while it was being deleted", path)
        name = pending[-1][-1]
        try:
            os.rmdir(name, dir_fd=folder.number)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            parents.append(os.fstat(folder.number))
            folder = _enter(folder, name)
            pending.append(_unlink_files(folder.number))
            continue
        pending[-1].pop()


def _enter(parent: Descriptor, name: str) -> Descriptor:
    try:
        return own(os.open, name, _FOLDER, dir_fd=parent.number)
    except PermissionError:  # overlayfs makes its work folder with mode 0
        with own(os.open, name, _FOLDER | os.O_PATH, dir_fd=parent.number) as pinned:
            os.chmod(f"/proc/self/fd/{pinned}", 0o700)
        return own(os.open, name, _FOLDER, dir_fd=parent.number)


def _unlink_files(folder: int) -> list[str]:
    """Returns the folders that remain."""
    folders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(entry.name, dir_fd=folder)
    return folders


def room_taken(status: os.stat_result) -> int:
    return max(_LEAST, status.st_blocks * 512)


def tree_size(folder: int, skip: tuple[str, ...] = ()) -> int:
    """The bytes that a tree takes, which may be changing. Raises RecursionError beyond MAX_DEPTH.

    Folders at the top whose names end with one of `skip` are not entered.
    """
    try:
        return _size(folder, skip)
    except PermissionError:
        return as_owner(_size, folder, skip, fds=[folder])


def _size(top: int, skip: tuple[str, ...]) -> int:
    linked: set[int] = set()

    def size_of(parent: int, name: str, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise RecursionError(f"its folders are more than {MAX_DEPTH} deep")
        total, folders = 0, []
        try:
            opened = own(os.open, name, _FOLDER, dir_fd=parent)
        except OSError as error:
            if error.errno in _GONE:
                return 0
            raise
        with opened as folder:
            with os.scandir(folder) as entries:
                for entry in entries:
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    total += _LEAST if status.st_ino in linked else room_taken(status)
                    if stat.S_ISDIR(status.st_mode):
                        folders += [] if not depth and entry.name.endswith(skip) else [entry.name]
                    elif status.st_nlink > 1:
                        linked.add(status.st_ino)
            return total + sum([size_of(folder, inner, depth + 1) for inner in folders])

    return size_of(top, ".", 0)
