"""Brings an image from version 1 of the store into this one, when it is first used.

    STORE/v1/names/HASH               as in this version
    STORE/v1/images/ID/image.json     its variables, working directory and size
    STORE/v1/images/ID/rootfs/        all its layers in one tree, with no owners

The tree becomes one layer of root's files. It also stays where it is, for an older jailer that shares the
store, until the image is removed or the store pruned.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
import tarfile
from typing import Any

from .._base.descriptors import own
from .._host.layers import find
from .bounds import Budget
from .derive import stage_layer, store_image
from .folders import Image, hold
from .metadata import Metadata
from .names import Name, all_names, read_name, record_path, write_name
from .pack import pack
from .staging import errors_about, work_folder
from .store_layout import CONVERTED, Folders, lock_folder
from .tar_writer import TarWriter

_SHARED = ("tmp", "var/tmp")  # version 1 gave these mode 755 too, and no system works so


def migrate(folders: Folders, old: Name) -> Image | None:
    """The image, under its old name and digest. None if the old copy is missing or damaged."""
    with errors_about(f"image {old.name}: convert it from version 1 of the store"):
        folders.prepare()
        with work_folder(folders, f"v1-{old.id}") as work:
            if record := read_name(record_path(folders.names, old.name)):  # done while we waited
                return hold(folders, record.id, record.digest)
            if not (converted := _convert(folders, f"{folders.old_images}/{old.id}", work)):
                return None
            with converted:
                open(f"{converted.folder}/{CONVERTED}", "w").close()
                for record in all_names(folders.old_names).values():
                    if record.id == old.id:
                        _carry_over(folders, record._replace(id=converted.id), work)
                return hold(folders, converted.id, old.digest)


def _convert(folders: Folders, path: str, work: str) -> Image | None:
    if not (lock := lock_folder(path, fcntl.LOCK_SH)):
        return None
    with lock:
        if not (os.path.isdir(f"{path}/rootfs") and (config := _config(path))):
            return None
        os.mkdir(f"{work}/new")
        with (
            own(os.open, f"{path}/rootfs", os.O_RDONLY | os.O_DIRECTORY) as root,
            own(os.open, f"{work}/new/data", os.O_WRONLY | os.O_CREAT, 0o600) as data,
        ):
            pack(root, data, ids=None)
        layers = [stage_layer(work, [])]
        if shared := [(name, found[1]) for name in _SHARED if (found := find([f"{path}/rootfs"], name))]:
            _write_shared_folders(f"{work}/new", shared)
            layers.append(stage_layer(work, layers))
    return store_image(folders, config, layers, work)


def _write_shared_folders(folder: str, found: list[tuple[str, os.stat_result]]) -> None:
    os.mkdir(folder)
    with open(f"{folder}/data", "wb") as data:
        tar = TarWriter(data, Budget())
        for name, status in found:
            if stat.S_ISDIR(status.st_mode):
                tar.add(name, tarfile.DIRTYPE, Metadata(0, 0, 0o1777, {}), status.st_mtime_ns)
        tar.finish()


def _config(path: str) -> dict[str, Any] | None:
    try:
        with open(f"{path}/image.json", "rb") as file:
            old = json.load(file)
        settings = {"Env": [f"{name}={value}" for name, value in old["env"].items()]}
        return {"config": settings | ({"WorkingDir": old["working_dir"]} if old["working_dir"] else {})}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _carry_over(folders: Folders, record: Name, work: str) -> None:
    """What this version has stored since then is newer, and stays."""
    # A home folder that two architectures share has the other's records too.
    if os.path.exists(record_path(folders.old_names, record.name)):
        by_digest = Name(record.digest, "", record.digest, record.id)
        for folder, new in ((folders.names, record), (folders.digests, by_digest)):
            if not read_name(record_path(folder, new.name)):
                write_name(folder, new, work)
