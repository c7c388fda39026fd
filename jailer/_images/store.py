"""Opening an image for a jail. This is on the path of every start, so all slow work lives elsewhere."""

from __future__ import annotations

import os

from .._base.errors import JailerError, PolicyError
from .folders import Image, hold
from .names import Name, all_names, canonical, read_name, record_path, stamp_of
from .store_layout import CONVERTED, Folders


def open_image(image: str, *, flat: bool = True) -> Image:
    """The image at an absolute path, with a name or with a digest, pulled first if need be.

    A pull unpacks the flat view on the way. Pass `flat=False` if you will ask for another.
    """
    name = canonical(image)
    stored = open_stored(name) or _open_by_digest(name)
    if stored and (flat or not name.startswith("/") or not os.path.exists(f"{stored.folder}/{CONVERTED}")):
        return stored
    from .pull import pull_image

    if stored is None:
        return pull_image(name, flat=flat)
    try:  # version 1 kept no owners, and the layout or archive that has them is at hand
        whole = pull_image(name, flat=False)
    except JailerError:
        return stored
    stored.close()
    return whole


def open_stored(name: str) -> Image | None:
    """The image that the store has under a canonical name, if that is up to date."""
    try:
        folders = Folders()
        if not folders.is_private():
            return None
        if record := read_name(record_path(folders.names, name)):
            return hold(folders, record.id, record.digest) if record.stamp == stamp_of(name) else None
        old = read_name(record_path(folders.old_names, name))
        if old is None or old.stamp != stamp_of(name):
            return None
    except (OSError, PolicyError):  # a pull repairs the fault, or reports it properly
        return None
    from .migration import migrate

    return migrate(folders, old)


def _open_by_digest(digest: str) -> Image | None:
    """Any image that is still in the store, whether it has a name or is only held open."""
    try:
        folders = Folders()
        if not (digest.startswith(("sha256:", "sha512:")) and folders.is_private()):
            return None
        if record := read_name(record_path(folders.digests, digest)):
            return hold(folders, record.id, record.digest)
        old = [record for record in all_names(folders.old_names).values() if record.digest == digest]
    except (OSError, PolicyError):
        return None
    from .migration import migrate

    return migrate(folders, old[0]) if old and not _is_replaced(folders, old[0]) else None


def _is_replaced(folders: Folders, old: Name) -> bool:
    return read_name(record_path(folders.names, old.name)) is not None
