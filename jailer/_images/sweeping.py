"""Deleting what nothing needs any more."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

from .._base.errors import JailerError
from .._host.trees import remove_tree
from .blobs import MERGED, blob_folder, chain_names
from .names import all_names
from .staging import set_aside
from .store_layout import Folders, entries, lock_alone


def sweep(folders: Folders) -> None:
    """Delete what dead processes left, the images that have neither a name nor a user, and unused layers."""
    _clear_work(folders)
    folders.while_locked(_set_unused_aside, folders)
    _clear_work(folders)


def _clear_work(folders: Folders) -> None:
    """What cannot be deleted now is left to a later sweep. No sweep needs room on the disk."""
    for path in entries(folders.work) + entries(folders.old_work):
        with contextlib.suppress(OSError, JailerError), lock_alone(path) as locked:
            if locked:
                remove_tree(path)


def layers_of(image_folder: str) -> list[str] | None:
    """The digests of an image's layers. None if that record is missing or damaged."""
    try:
        with open(f"{image_folder}/image.json", "rb") as file:
            return [str(diff_id) for diff_id in json.load(file)["layers"]]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def ids_in(*record_folders: str) -> set[str]:
    return {record.id for folder in record_folders for record in all_names(folder).values()}


def _set_unused_aside(folders: Folders) -> None:
    work = folders.work
    _set_images_aside(folders.images, (folders.names, folders.steps), work)
    _set_images_aside(folders.old_images, (folders.old_names,), work)
    for path, record in all_names(folders.digests).items():
        if not os.path.isdir(f"{folders.images}/{record.id}"):
            os.unlink(path)
    stored = [layers_of(path) for path in entries(folders.images) if os.path.isdir(path)]
    if None in stored:  # any layer may be that image's
        return
    staged = [layers_of(f"{path}/image") for path in entries(folders.work)]
    needed = {name for diff_ids in stored + staged if diff_ids for name in _folder_names(diff_ids)}
    for folder in (*entries(folders.views), folders.blobs):
        for path in entries(folder):
            if os.path.basename(path) not in needed and os.path.isdir(path):
                set_aside(path, work)


def _set_images_aside(images: str, record_folders: tuple[str, ...], work: str) -> None:
    named = ids_in(*record_folders)
    unnamed = [path for path in entries(images) if os.path.basename(path) not in named]
    for path in unnamed:
        with contextlib.suppress(NotADirectoryError), lock_alone(path) as locked:
            # Whoever names an image holds it meanwhile, so under its lock this answer is final.
            if locked and os.path.basename(path) not in ids_in(*record_folders):
                set_aside(path, work)


def _folder_names(diff_ids: list[str]) -> Iterator[str]:
    chains = chain_names(diff_ids)
    yield from (*chains, chains[-1] + MERGED)
    yield from (os.path.basename(blob_folder("", diff_id)) for diff_id in diff_ids)
