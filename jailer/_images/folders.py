"""The store's place and layout, and the locks on its folders.

    STORE/                          mode 700
        v1/names/HASH               what a path or a reference stood for when it was last pulled
        v1/images/ID/image.json     the image's variables, working directory and size
        v1/images/ID/rootfs/        its files
        v1/work/...                 images being unpacked or deleted

ID is the SHA-256 of the image's configuration, which lists the digest of every layer. An image enters and
leaves images/ by one rename, so whatever is there is whole. The locks are flocks on the folders themselves,
which end with their process: shared on an image in use, exclusive on a folder in work/.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._base.descriptors import Descriptor, own
from .._base.errors import PolicyError, SetupError
from .._host.ids import IdMap

VARIABLE = "JAILER_IMAGE_STORE"


class Folders:
    """The paths of the store's folders."""

    def __init__(self) -> None:
        self.top = _location()
        self.names = f"{self.top}/v1/names"
        self.images = f"{self.top}/v1/images"
        self.work = f"{self.top}/v1/work"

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
                f"set {VARIABLE} to a folder of your own"
            )
        if status.st_mode & 0o777 != 0o700:
            # Do not change the mode of a folder that serves some other purpose.
            if not all(re.fullmatch(r"v[0-9]+|lost\+found", name) for name in os.listdir(self.top)):
                raise SetupError(
                    f"the image store {self.top} must have mode 700, and holds other files: "
                    f"set {VARIABLE} to a new or empty folder"
                )
            os.chmod(self.top, 0o700)
        for folder in (self.names, self.images, self.work):
            os.makedirs(folder, exist_ok=True)


class View(NamedTuple):
    """An image's layers, unpacked with one choice of ids."""

    top: str
    layers: tuple[str, ...]  # folders in `top`, the topmost first


class Image(contextlib.AbstractContextManager["Image"]):
    """An unpacked image. Its files stay until `close()` or the end of the process, even if it is removed.

    Links under `root` are the image's own and may point anywhere: resolve paths inside it, never on the host.
    """

    def __init__(self, folder: str, digest: str, lock: Descriptor) -> None:
        with open(f"{folder}/image.json", "rb", buffering=0) as file:
            settings = json.loads(file.read())
        self.root = f"{folder}/rootfs"
        self.id = os.path.basename(folder)
        self.digest = digest
        self.env: dict[str, str] = settings["env"]
        self.working_dir: str | None = settings["working_dir"]
        self._lock = lock

    def view(self, ids: IdMap | None) -> View:
        return View(os.path.dirname(self.root), ("rootfs",))

    def close(self) -> None:
        self._lock.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def hold(folders: Folders, image_id: str, digest: str) -> Image | None:
    """Mark a stored image as in use. None if it is not there, or its settings are damaged."""
    folder = f"{folders.images}/{image_id}"
    lock = lock_folder(folder, fcntl.LOCK_SH)
    if lock is None:
        return None
    try:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if os.path.isdir(f"{folder}/rootfs"):
                return Image(folder, digest, lock)
    except BaseException:
        lock.close()
        raise
    lock.close()
    return None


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


def _location() -> str:
    if chosen := os.environ.get(VARIABLE):
        return os.path.abspath(os.path.expanduser(chosen))
    data = os.environ.get("XDG_DATA_HOME", "")
    if not data.startswith("/"):  # the XDG specification says to ignore a relative path
        data = os.path.expanduser("~/.local/share")
    if not data.startswith("/"):
        raise PolicyError(f"no home folder is known to keep images in: set {VARIABLE}")
    return f"{data}/jailer/images"
