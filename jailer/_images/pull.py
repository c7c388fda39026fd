"""Bringing an image into the store: find it, unpack it in work/, then publish it by one rename."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeAlias

from .._base.errors import PolicyError, SetupError, UnsupportedError
from .._policy.image_reference import DIGEST, parse_reference
from .bounds import Budget
from .folders import Folders, Image, hold, lock_alone, lock_folder
from .local import LocalSource
from .manifests import Blob, Recipe, Source
from .names import Name, canonical, stamp_of, write_name
from .streams import CHUNK, Checked, Damaged, decompressed, missing_extra
from .tar import TarReader
from .unpack import Tree
from .upkeep import discard, sweep

_Advance: TypeAlias = Callable[[int], object]
# Called with a layer's label and size. The function that it yields gets the count of each read.
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[_Advance]]


def no_progress(label: str, size: int) -> AbstractContextManager[_Advance]:
    return contextlib.nullcontext(lambda count: None)


def pull_image(image: str, progress: Progress = no_progress) -> Image:
    """Look up what the name stands for now, and unpack that unless it is stored already."""
    name = canonical(image)
    try:
        return _pull(name, progress)
    except OSError as error:
        raise SetupError(f"image {name}: {error}") from error
    except (PolicyError, UnsupportedError, SetupError) as error:
        kind = SetupError if isinstance(error, SetupError) else type(error)
        raise kind(f"image {name}: {error}") from error.__cause__


def _pull(name: str, progress: Progress) -> Image:
    stamp = stamp_of(name)  # taken first, so that a change during the pull shows as a change next time
    folders = Folders()
    folders.prepare()
    sweep(folders)
    image = None
    try:
        with contextlib.closing(_source(name, folders)) as source:
            recipe = source.recipe()
            with _work_folder(folders, recipe.id) as work:
                image = hold(folders, recipe.id, recipe.digest)
                if image is None:
                    _unpack(source, recipe, f"{work}/image", progress)
                    image = _publish(folders, recipe, f"{work}/image")
                write_name(folders, Name(name, stamp, recipe.digest, recipe.id), work)
        sweep(folders)  # the name may have stood for another image until now
        return image
    except BaseException:
        if image:
            image.close()
        with contextlib.suppress(OSError):
            sweep(folders)
        raise


def keep_image(image: Image) -> None:
    """Give an open image its digest as a name, so that it stays when its other names move or go."""
    folders = Folders()
    try:
        with _work_folder(folders, image.id) as work:
            write_name(folders, Name(image.digest, "", image.digest, image.id), work)
    except OSError as error:
        raise SetupError(f"keep the image {image.digest} in {folders.top}: {error}") from error


def _source(name: str, folders: Folders) -> Source:
    if name.startswith("/"):
        return LocalSource(name, folders.work)
    if re.fullmatch(DIGEST, name):
        raise PolicyError(
            "a digest alone names an image that the store keeps for a snapshot, and it has none"
        )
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


@contextlib.contextmanager
def _work_folder(folders: Folders, image_id: str) -> Iterator[str]:
    """A folder that one process has at a time, so that concurrent pulls of an image unpack it once."""
    path = f"{folders.work}/{image_id}"
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        with lock_alone(path, wait=True) as locked:
            if not locked:
                continue
            try:
                if os.path.exists(f"{path}/image"):  # the process that we waited for was killed
                    shutil.rmtree(f"{path}/image")
                yield path
            finally:
                shutil.rmtree(path, ignore_errors=True)
            return


def _unpack(source: Source, recipe: Recipe, folder: str, progress: Progress) -> None:
    budget = Budget()
    budget.check_size(sum(max(blob.size, 0) for blob, _ in recipe.layers))
    os.mkdir(folder)
    with contextlib.closing(Tree(f"{folder}/rootfs", budget)) as tree:
        for number, (blob, content_digest) in enumerate(recipe.layers, 1):
            label = f"layer {number} of {len(recipe.layers)}"
            try:
                with progress(label, blob.size) as advance:
                    _apply(source, blob, content_digest, tree, budget, advance)
            except SetupError as error:
                raise SetupError(f"{label}: {error}") from error.__cause__
        if recipe.working_dir:  # Docker makes it as a container starts, but a jail's root is read-only
            tree.ensure_folder(recipe.working_dir)
    with open(f"{folder}/image.json", "w") as file:
        json.dump({"env": recipe.env, "working_dir": recipe.working_dir, "size": tree.size}, file)
        file.flush()
        # Without this, a power cut soon after the rename could leave a published image with empty files.
        if ctypes.CDLL(None, use_errno=True).syncfs(file.fileno()):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)


def _apply(
    source: Source, blob: Blob, content_digest: str, tree: Tree, budget: Budget, advance: _Advance
) -> None:
    """Unpack while reading. The digests are known only at the end, which is before anything is published."""
    received = 0

    def count(size: int) -> None:
        nonlocal received
        received += size
        if received > blob.size:
            raise SetupError(f"it is longer than the {blob.size} bytes that the manifest states")
        advance(size)

    with source.open_blob(blob) as stream:
        packed = Checked(stream, blob.digest, count)
        try:
            buffered = io.BufferedReader(packed, CHUNK)
            content = Checked(decompressed(buffered, budget.effort), content_digest, budget.add_bytes)
            layer = TarReader(io.BufferedReader(content, CHUNK), budget.effort)
            tree.apply(layer)
            content.verify()
        except Damaged:
            packed.verify()  # a wrong digest is the better explanation
            raise
        packed.verify()


def _publish(folders: Folders, recipe: Recipe, built: str) -> Image:
    path = f"{folders.images}/{recipe.id}"
    if os.path.exists(path):  # `hold` found it damaged
        with lock_alone(path) as locked:
            if not locked:
                raise SetupError(
                    "its stored copy is damaged and in use: pull it again when those jails have ended"
                )
            discard(folders, path)
    # Locked before it appears, since a sweep deletes an image that has neither a name nor a user.
    lock = lock_folder(built, fcntl.LOCK_SH)
    try:
        assert lock is not None
        os.rename(built, path)
        return Image(path, recipe.digest, lock)
    except BaseException:
        if lock:
            lock.close()
        raise
