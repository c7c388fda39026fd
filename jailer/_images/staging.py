"""Making things in work/, and moving them into the store once they are whole and on disk."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

from .._base.descriptors import own
from .._base.errors import PolicyError, SetupError, UnsupportedError
from .._host.trees import remove_tree
from .store_layout import Folders, lock_alone


@contextlib.contextmanager
def errors_about(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{subject}: {error}") from error
    except (PolicyError, UnsupportedError, SetupError) as error:
        kind = SetupError if isinstance(error, SetupError) else type(error)
        raise kind(f"{subject}: {error}") from error.__cause__


@contextlib.contextmanager
def work_folder(folders: Folders, key: str | None = None) -> Iterator[str]:
    """An empty folder that one process has at a time, so that work with the same key is done once."""
    path = f"{folders.work}/{key or os.urandom(8).hex()}"
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        with lock_alone(path, wait=True) as locked:
            if not locked:
                continue
            try:
                if not os.listdir(path):  # or else the process that we waited for was killed
                    yield path
                    return
            finally:
                remove_tree(path)


def set_aside(path: str, work: str) -> None:
    """Take something out of the store in one step. It goes into work/, or a folder in that."""
    os.rename(path, f"{work}/removed-{os.urandom(8).hex()}")


def sync_filesystem(folder: str) -> None:
    """Without this, a power cut soon after a rename could leave a published layer with empty files."""
    with own(os.open, folder, os.O_RDONLY) as opened:
        if ctypes.CDLL(None, use_errno=True).syncfs(opened):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)


def sync_files(folder: str) -> None:
    """The same for a folder of a few files. It does not wait for what jails are writing."""
    for name in [*os.listdir(folder), "."]:
        with own(os.open, f"{folder}/{name}", os.O_RDONLY) as opened:
            os.fsync(opened)
