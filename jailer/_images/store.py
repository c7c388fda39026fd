"""Opening an image for a jail. This is on the path of every start, so all slow work lives in pull.py."""

from __future__ import annotations

import contextlib

from .._base.errors import PolicyError
from .folders import Folders, Image, hold
from .names import canonical, read_name, record_path, stamp_of


def open_image(image: str) -> Image:
    """The image at an absolute path or a registry reference, pulled and unpacked first if need be."""
    name = canonical(image)
    if stored := open_stored(name):
        return stored
    from .pull import pull_image

    return pull_image(name)


def open_stored(name: str) -> Image | None:
    """The image that the store has under a canonical name, if that is up to date."""
    with contextlib.suppress(OSError, PolicyError):  # a pull repairs the fault, or reports it properly
        folders = Folders()
        record = read_name(record_path(folders, name)) if folders.is_private() else None
        if record and record.stamp == stamp_of(name):
            return hold(folders, record.id, record.digest)
    return None
