"""An image that is held open, and the folders that hold its files. This is on the path of every start."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from typing import Any, NamedTuple

from .._base.descriptors import Descriptor, own
from .._host.ids import IdMap
from .store_layout import Folders, lock_folder, view_name

_MAX_VIEW_RECORD = 8192


class View(NamedTuple):
    """An image's layers, unpacked with one choice of ids."""

    top: str
    layers: tuple[str, ...]  # folders in `top`, the topmost first

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(f"{self.top}/{name}" for name in self.layers)


class Image(contextlib.AbstractContextManager["Image"]):
    """A stored image. Its files stay until `close()` or the end of the process, even if it is removed.

    Links in a view are the image's own and may point anywhere: resolve paths inside it, never on the host.
    """

    def __init__(self, folders: Folders, image_id: str, digest: str, lock: Descriptor) -> None:
        self.folders, self.id, self.digest = folders, image_id, digest
        self.folder = f"{folders.images}/{image_id}"
        with open(f"{self.folder}/image.json", "rb", buffering=0) as file:
            settings = json.loads(file.read())
        self.env: dict[str, str] = settings["env"]
        self.working_dir: str | None = settings["working_dir"]
        self.diff_ids: list[str] = settings["layers"]  # the lowest first
        self._lock = lock

    @property
    def config(self) -> dict[str, Any]:
        """The whole OCI configuration, as a new dict. Most of it is unchecked, and may be of any type."""
        with open(f"{self.folder}/config.json", "rb") as file:
            config: dict[str, Any] = json.load(file)
        return config

    def view(self, ids: IdMap | None) -> View:
        """The layers with these ids, or with one owner and open to all. They are unpacked if need be."""
        top = f"{self.folders.views}/{view_name(ids)}"
        with contextlib.suppress(FileNotFoundError, ValueError):
            with own(os.open, f"{self.folder}/view-{view_name(ids)}", os.O_RDONLY) as record:
                layers = tuple(json.loads(os.read(record, _MAX_VIEW_RECORD)))
            os.stat(f"{top}/{layers[0]}" if layers else top)
            return View(top, layers)
        from .views import make_view

        return View(top, make_view(self.folders, self.id, self.diff_ids, ids))

    def close(self) -> None:
        self._lock.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def hold(folders: Folders, image_id: str, digest: str) -> Image | None:
    """Mark a stored image as in use. None if it is not there, or its settings are damaged."""
    lock = lock_folder(f"{folders.images}/{image_id}", fcntl.LOCK_SH)
    if lock is None:
        return None
    try:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return Image(folders, image_id, digest, lock)
    except BaseException:
        lock.close()
        raise
    lock.close()
    return None
