"""Listing, removing and pruning images."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._base.descriptors import own
from .._base.errors import PolicyError, SetupError
from .._base.interrupts import to_the_end
from .._base.wording import show
from .._host.trees import tree_size
from .._policy.image_reference import check_reference
from .blobs import blob_folder, describe
from .names import Name, all_names, canonical
from .staging import set_aside
from .store_layout import Folders, entries, lock_alone
from .sweeping import ids_in, layers_of, sweep


class Listed(NamedTuple):
    """One row of `jailer image list`."""

    name: str | None  # None for an image that is in use and has no name
    digest: str | None
    size: int  # of the files in all its layers, shared or not


class Removal(NamedTuple):
    """The names that `remove_image` forgot."""

    names: list[str]
    in_use: bool  # the files stay for now, for a running jail


def list_images() -> list[Listed]:
    """Without those that only the cache of build steps keeps."""
    with _existing_store() as folders:
        if folders is None:
            return []
        sweep(folders)
        listed = [
            Listed(record.name, record.digest, _size(folders, path))
            for record, path in _current_names(folders)
            if os.path.isdir(path)
        ]
        for images, kept in (
            (folders.images, ids_in(folders.names, folders.steps)),
            (folders.old_images, ids_in(folders.old_names)),
        ):
            unnamed = [path for path in entries(images) if os.path.basename(path) not in kept]
            listed += [Listed(None, None, _size(folders, path)) for path in unnamed]
        return sorted(listed, key=lambda image: (image.name is None, image.name or ""))


def disk_usage() -> int:
    """The bytes that the whole store takes: blobs, views and caches. It reads every folder."""
    with _existing_store() as folders:
        if folders is None:
            return 0
        with own(os.open, folders.top, os.O_RDONLY | os.O_DIRECTORY) as top:
            try:
                return tree_size(top, skip=("lost+found",))
            except RecursionError as error:  # only a cache mount can be so deep
                raise SetupError(f"the image store cannot be measured, as {error}: prune it") from None


def remove_image(image: str) -> Removal:
    """Forget a name, or every name with a digest that starts so, and delete the files if they are free."""
    with _existing_store() as folders:
        chosen = _choose(all_names(folders.old_names) | all_names(folders.names), image) if folders else {}
        if folders is None or not chosen:
            raise PolicyError(f"no stored image is called {show(image)}: `jailer image list` shows them")
        to_the_end(_forget, folders, [*_old_twins(folders, chosen), *chosen])
        unnamed = {r.id for r in chosen.values()} - ids_in(folders.names, folders.steps, folders.old_names)
        places = [f"{at}/{image_id}" for at in (folders.images, folders.old_images) for image_id in unnamed]
        return Removal(sorted({record.name for record in chosen.values()}), any(map(os.path.exists, places)))


def prune() -> None:
    """Delete the caches of builds, and version 1's copies of the images that this version has too."""
    with _existing_store() as folders:
        if folders is None:
            return
        for path in entries(folders.caches):
            with lock_alone(path) as locked:
                if locked:
                    set_aside(path, folders.work)
        to_the_end(_forget, folders, entries(folders.steps) + _old_twins(folders, all_names(folders.names)))


def _old_twins(folders: Folders, records: Iterable[str]) -> list[str]:
    """The records of version 1 for the same names, which would otherwise count again once these are gone."""
    return [f"{folders.old_names}/{os.path.basename(path)}" for path in records]


def _current_names(folders: Folders) -> list[tuple[Name, str]]:
    """Each record that counts, with the folder of its image."""
    versions = (folders.old_names, folders.old_images), (folders.names, folders.images)
    found = {
        os.path.basename(path): (record, f"{images}/{record.id}")
        for names, images in versions
        for path, record in all_names(names).items()
    }
    return list(found.values())


def _size(folders: Folders, image_folder: str) -> int:
    """0 for what is damaged, which is listed so that it can be removed."""
    if (diff_ids := layers_of(image_folder)) is not None:
        layers = [describe(blob_folder(folders.blobs, diff_id)) for diff_id in diff_ids]
        return sum(layer.files for layer in layers if layer)
    try:
        with open(f"{image_folder}/image.json", "rb") as file:
            return int(json.load(file)["size"])  # version 1
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return 0


def _forget(folders: Folders, records: list[str]) -> None:
    for path in records:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    sweep(folders)


def _choose(records: dict[str, Name], image: str) -> dict[str, Name]:
    if match := re.fullmatch(r"(?:sha(?:256|512):)?([0-9a-f]{8,})", image):
        chosen = {path: r for path, r in records.items() if r.digest.partition(":")[2].startswith(match[1])}
        if len({record.digest for record in chosen.values()}) > 1:
            raise PolicyError(f"several digests start with {match[1]}: give more of it")
        if chosen:
            return chosen
    name = canonical(check_reference(image))
    return {path: record for path, record in records.items() if record.name == name}


@contextlib.contextmanager
def _existing_store() -> Iterator[Folders | None]:
    folders = Folders()
    try:
        if os.path.exists(folders.top):
            folders.prepare()
            yield folders
        else:
            yield None
    except OSError as error:
        raise SetupError(f"the image store {folders.top} cannot be used: {error}") from error
