"""The store's place and layout, and the locks on its folders.

    STORE/                          mode 700
        v2/names/HASH               what a path or a reference stands for
        v2/steps/HASH               the image that a step of a build gave
        v2/digests/HASH             the image with a digest. Unlike the two above, it keeps no image
        v2/images/ID/config.json    the configuration, byte for byte
        v2/images/ID/image.json     its variables, working directory and layers
        v2/images/ID/view-VIEW      the folders that make up a view, once they are all there
        v2/images/ID/converted      an empty file, if the image came from version 1 and so has no owners
        v2/blobs/DIFF/data          a layer as it came, and beside it layer.json, which describes it
        v2/views/VIEW/CHAIN/        a layer unpacked for overlayfs, with one choice of ids
        v2/caches/HASH/files/       a cache mount of builds
        v2/work/...                 what is being made or deleted

ID is the SHA-256 of the configuration, DIFF the digest of a layer's plain tar, and CHAIN a hash of a layer
and all beneath it. Everything enters and leaves by one rename, so whatever is there is whole. The locks are
flocks on the folders themselves, which end with their process: shared on an image or a cache in use,
exclusive on a folder in work/, and exclusive on v2/ for the moment in which things enter or leave.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._base.descriptors import Descriptor, own
from .._base.errors import PolicyError, SetupError
from .._base.locations import STORE_VARIABLE, image_store
from .._host.ids import IdMap

CONVERTED = "converted"

_T = TypeVar("_T")


class Folders:
    """The paths of the store's folders."""

    def __init__(self) -> None:
        self.top = _location()
        self.current = f"{self.top}/v2"
        self.names = f"{self.current}/names"
        self.steps = f"{self.current}/steps"
        self.digests = f"{self.current}/digests"
        self.images = f"{self.current}/images"
        self.blobs = f"{self.current}/blobs"
        self.views = f"{self.current}/views"
        self.caches = f"{self.current}/caches"
        self.work = f"{self.current}/work"
        self.old_names = f"{self.top}/v1/names"
        self.old_images = f"{self.top}/v1/images"
        self.old_work = f"{self.top}/v1/work"

    def is_private(self) -> bool:
        status = os.stat(self.top)
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077

    def prepare(self) -> None:
        """Create the store, or check that the one which exists is the caller's alone."""
        os.makedirs(self.top, 0o700, exist_ok=True)
        status = os.stat(self.top)
        if status.st_uid != os.geteuid():
            raise SetupError(
                f"the image store {self.top} belongs to another user, who could change the images in it: "
                f"set {STORE_VARIABLE} to a folder of your own"
            )
        if status.st_mode & 0o777 != 0o700:
            # Do not change the mode of a folder that serves some other purpose.
            if not all(re.fullmatch(r"v[0-9]+|lost\+found", name) for name in os.listdir(self.top)):
                raise SetupError(
                    f"the image store {self.top} must have mode 700, and holds other files: "
                    f"set {STORE_VARIABLE} to a new or empty folder"
                )
            os.chmod(self.top, 0o700)
        records = (self.names, self.steps, self.digests)
        for folder in (*records, self.images, self.blobs, self.views, self.caches, self.work):
            os.makedirs(folder, exist_ok=True)

    def while_locked(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Do short work while nothing else enters or leaves the store. No interrupt can strand the lock."""
        with own(os.open, self.current, os.O_RDONLY | os.O_DIRECTORY) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                return work(*arguments)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def view_name(ids: IdMap | None) -> str:
    return ids.name if ids else "flat"


def lock_folder(path: str, operation: int) -> Descriptor | None:
    """A descriptor that holds the lock, or None if the folder is gone or, with LOCK_NB, taken."""
    try:
        folder = own(os.open, path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(folder.number, operation)
        # The lock's last holder may have moved the folder away.
        if os.path.samestat(os.fstat(folder.number), os.stat(path)):
            return folder
        folder.close()
    except BaseException as error:
        folder.close()  # now, since a traceback that is kept would keep the lock
        if not isinstance(error, BlockingIOError | FileNotFoundError):
            raise
    return None


@contextlib.contextmanager
def lock_alone(path: str, *, wait: bool = False) -> Iterator[bool]:
    """Holds a folder's exclusive lock during the block. It yields False if the lock could not be had."""
    with (
        lock_folder(path, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)) or contextlib.nullcontext() as lock
    ):
        try:
            yield lock is not None
        finally:
            if lock is not None:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def entries(folder: str) -> list[str]:
    """The paths of what is in a folder, which may be missing."""
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _location() -> str:
    if location := image_store():
        return location
    raise PolicyError(f"no home folder is known to keep images in: set {STORE_VARIABLE}")
