"""Putting a file or link in place in one step, so that a kill leaves the old one or the new one."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from .._base.descriptors import own
from .cursor import by_descriptor


def temporary_name(name: str) -> str:
    """For a writer that holds a lock. It is always the same, so a second try clears what a kill left."""
    import hashlib

    return f".jailer-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.tmp"


@contextmanager
def new_file(folder_fd: int, name: str, temporary: str | None = None) -> Iterator[int]:
    """A descriptor to write to. When the block ends well, the file takes the place of `name`."""
    with _renamed(folder_fd, name, temporary) as temporary:
        try:  # a file with no name leaves nothing behind if this process is killed
            file, named = own(os.open, ".", os.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=folder_fd), False
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            flags = os.O_CREAT | os.O_EXCL | os.O_RDWR
            file, named = own(os.open, temporary, flags, 0o600, dir_fd=folder_fd), True
        with file as fd:
            yield fd
            if not named:
                os.link(by_descriptor(fd), temporary, dst_dir_fd=folder_fd, follow_symlinks=True)


def new_link(
    folder_fd: int, name: str, target: str, owner: tuple[int, int] | None = None, temporary: str | None = None
) -> None:
    with _renamed(folder_fd, name, temporary) as temporary:
        os.symlink(target, temporary, dir_fd=folder_fd)
        if owner is not None:
            with where_allowed():
                os.chown(temporary, *owner, dir_fd=folder_fd, follow_symlinks=False)


def write_chunks(fd: int, chunks: Iterable[bytes]) -> None:
    """Write at the end of a file. A piece that is all zeros becomes a hole."""
    ends_in_hole = False
    for chunk in filter(None, chunks):
        ends_in_hole = chunk[0] == 0 and chunk == bytes(len(chunk))
        if ends_in_hole:
            os.lseek(fd, len(chunk), os.SEEK_CUR)
            continue
        rest = memoryview(chunk)
        while rest:
            rest = rest[os.write(fd, rest) :]
    if ends_in_hole:
        os.ftruncate(fd, os.lseek(fd, 0, os.SEEK_CUR))


@contextmanager
def where_allowed() -> Iterator[None]:
    """For owners and attributes, which some callers may not set and some filesystems do not keep."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENODATA):
            raise


@contextmanager
def _renamed(folder_fd: int, name: str, temporary: str | None) -> Iterator[str]:
    if temporary is None:
        temporary = f".jailer-{os.urandom(8).hex()}.tmp"
    else:
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder_fd)
    try:
        yield temporary
        os.rename(temporary, name, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder_fd)
        raise
