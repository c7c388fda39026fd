"""Bringing an image into the store: find it, fetch and unpack its new layers in work/, then publish it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO, TypeAlias

from .._base.errors import JailerError, PolicyError, SetupError
from .._policy.image_reference import DIGEST, parse_reference
from .blobs import Consumer, blob_folder, charge, describe, open_data, read_layer, write_description
from .bounds import Budget
from .folders import Image
from .local import LocalSource
from .manifests import Blob, Recipe, Source
from .names import Name, canonical, read_name, record_path, stamp_of, write_name
from .publishing import publish_image, stage_image
from .staging import errors_about, sync_filesystem, work_folder
from .store_layout import Folders
from .streams import Readable, missing_extra
from .sweeping import sweep
from .views import Unpacking

_Advance: TypeAlias = Callable[[int], object]
# Called with a layer's label and size. The function that it yields gets the count of each read.
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[_Advance]]


def no_progress(label: str, size: int) -> AbstractContextManager[_Advance]:
    return contextlib.nullcontext(lambda count: None)


def pull_image(image: str, progress: Progress = no_progress, *, flat: bool = True) -> Image:
    """Look up what the name stands for now, and store that. With `flat`, that view is unpacked on the way."""
    name = canonical(image)
    with errors_about(f"image {name}"):
        return _pull(name, progress, flat)


def _pull(name: str, progress: Progress, flat: bool) -> Image:
    stamp = stamp_of(name)  # taken first, so that a change during the pull shows as a change next time
    folders = Folders()
    folders.prepare()
    image = None
    try:
        sweep(folders)
        with contextlib.closing(_source(name, folders)) as source:
            recipe = source.recipe()
            with work_folder(folders, recipe.id) as work:
                stage_image(folders, recipe, work)
                diff_ids = [diff_id for _, diff_id in recipe.layers]
                view = Unpacking(folders, diff_ids, None, work) if flat else None
                _bring_layers(folders, source, recipe, work, view, progress)
                image = folders.while_locked(publish_image, folders, recipe, work)
                if view:
                    folders.while_locked(view.publish, image.folder)
                write_name(folders.names, Name(name, stamp, recipe.digest, recipe.id), work)
                # What version 1 kept under this digest has no owners, and now the true image is here.
                if any(
                    read_name(record_path(at, recipe.digest)) for at in (folders.names, folders.old_names)
                ):
                    write_name(folders.names, Name(recipe.digest, "", recipe.digest, recipe.id), work)
        sweep(folders)  # the name may have stood for another image until now
        return image
    except BaseException:
        if image:
            image.close()
        with contextlib.suppress(OSError, JailerError):
            sweep(folders)
        raise


def keep_image(image: Image) -> None:
    """Give an open image its digest as a name, so that it stays when its other names move or go."""
    folders, record = image.folders, Name(image.digest, "", image.digest, image.id)
    with errors_about(f"keep the image {image.digest} in {folders.top}"):
        kept = read_name(record_path(folders.names, image.digest))
        if not (kept and os.path.isdir(f"{folders.images}/{kept.id}")):
            with work_folder(folders) as work:
                write_name(folders.names, record, work)


def _source(name: str, folders: Folders) -> Source:
    if name.startswith("/"):
        return LocalSource(name, folders.work)
    if re.fullmatch(DIGEST, name):
        raise PolicyError("a digest alone names an image in the store, and it has none with this digest")
    reference = parse_reference(name)
    if reference.registry is None and os.path.isfile(f"{reference.repository}/oci-layout"):
        # The caller probably meant the layout, and must not get a stranger's image of the same name.
        raise PolicyError(
            f"this names an image in a registry, yet there is a layout at ./{reference.repository}: "
            "start a path with ./, or a reference with its registry"
        )
    try:
        from .registry import RegistrySource
    except ImportError as error:
        raise missing_extra("pulling from a registry", error) from error
    return RegistrySource(reference)


def _bring_layers(
    folders: Folders, source: Source, recipe: Recipe, work: str, view: Unpacking | None, progress: Progress
) -> None:
    budget = Budget()
    budget.check_size(sum(max(blob.size, 0) for blob, _ in recipe.layers))
    has_written = bool(view and view.missing)
    for number, (blob, diff_id) in enumerate(recipe.layers):
        label = f"layer {number + 1} of {len(recipe.layers)}"
        unpack = functools.partial(view.apply, number, budget) if view and number in view.missing else None
        staged = blob_folder(work, diff_id)
        folder = staged if os.path.isdir(staged) else blob_folder(folders.blobs, diff_id)
        with errors_about(label):
            if (layer := describe(folder)) is None:
                with progress(label, blob.size) as advance:
                    _fetch(source, blob, diff_id, staged, budget, unpack, advance)
                has_written = True
            elif unpack:
                with open_data(folder, layer) as data:
                    read_layer(data, layer.digest, diff_id, budget, unpack)
            else:
                charge(budget, layer)
    if has_written:
        sync_filesystem(work)


def _fetch(
    source: Source,
    blob: Blob,
    diff_id: str,
    folder: str,
    budget: Budget,
    unpack: Consumer | None,
    advance: _Advance,
) -> None:
    os.mkdir(folder)
    with source.open_blob(blob) as stream, open(f"{folder}/data", "wb") as copy:
        layer = read_layer(_Copying(stream, copy, blob.size, advance), blob.digest, diff_id, budget, unpack)
    write_description(folder, layer)


class _Copying:
    """Writes a blob to a file while it is read."""

    def __init__(self, stream: Readable, copy: BinaryIO, size: int, advance: _Advance) -> None:
        self._stream, self._copy, self._size, self._advance = stream, copy, size, advance

    def read(self, size: int, /) -> bytes:
        data = self._stream.read(size)
        if self._copy.tell() + len(data) > self._size:
            raise SetupError(f"it is longer than the {self._size} bytes that the manifest states")
        self._copy.write(data)
        self._advance(len(data))
        return data
