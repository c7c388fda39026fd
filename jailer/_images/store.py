"""Opening an image for a jail. This is on the path of every start, so all slow work lives in pull.py."""

from __future__ import annotations

import fcntl
import json
import os
from typing import Self

from .._base.errors import PolicyError
from .folders import Folders, lock_folder
from .names import canonical, read_name, record_path, stamp_of


class Image:
    """An unpacked image. Its files stay until `close()` or the end of the process, even if it is removed.

    Links under `root` are the image's own and may point anywhere: resolve paths inside it, never on the host.
    """

    def __init__(self, folder: str, digest: str, lock: int) -> None:
        with open(f"{folder}/image.json", "rb", buffering=0) as file:
            settings = json.loads(file.read())
        self.root = f"{folder}/rootfs"
        self.digest = digest
        self.env: dict[str, str] = settings["env"]
        self.working_dir: str | None = settings["working_dir"]
        self._locks = [lock]

    def close(self) -> None:
        try:
            lock = self._locks.pop()  # atomic, so two threads cannot both close the descriptor
        except IndexError:
            return
        os.close(lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_image(image: str) -> Image:
    """The image at an absolute path or a registry reference, pulled and unpacked first if need be."""
    name = canonical(image)
    try:
        if stored := _open_stored(name):
            return stored
    except (OSError, PolicyError):
        pass  # a pull mends it, or meets the same fault and words it
    from .pull import pull_image

    return pull_image(name)


def hold(folders: Folders, image_id: str, digest: str) -> Image | None:
    """Mark a stored image as in use. None if it is not there, or its settings are damaged."""
    folder = f"{folders.images}/{image_id}"
    lock = lock_folder(folder, fcntl.LOCK_SH)
    if lock is None:
        return None
    image = None
    try:
        if os.path.isdir(f"{folder}/rootfs"):
            image = Image(folder, digest, lock)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    finally:
        if image is None:
            os.close(lock)
    return image


def _open_stored(name: str) -> Image | None:
    folders = Folders()
    record = read_name(record_path(folders, name)) if folders.is_private() else None
    if record is None or record.stamp != stamp_of(name):
        return None
    return hold(folders, record.id, record.digest)
