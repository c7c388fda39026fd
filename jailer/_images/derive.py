"""Images that are made here: deriving and naming them, and the caches of builds."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from .._base.descriptors import own
from .._base.errors import PolicyError, SetupError
from .._base.wording import show
from .._host.as_owner import as_owner
from .._host.ids import IdMap
from .._policy.image_reference import DIGEST, check_reference, parse_reference
from .._policy.values import Origin
from .blobs import Layer, blob_folder, charge, describe, read_layer, stored_layer, write_description
from .bounds import MAX_LAYERS, Budget
from .folders import Image, hold
from .manifests import Blob, architecture_here, make_recipe
from .names import MAX_DOCUMENT, Name, canonical, read_name, record_path, write_name
from .publishing import publish_image, stage_image
from .saving import manifest_of
from .staging import errors_about, sync_files, work_folder
from .store_layout import Folders, lock_folder
from .streams import digest_of
from .sweeping import sweep


def derive(
    base: Image | None, config: dict[str, Any], write_layer: Callable[[int], None] | None, created_by: str
) -> Image:
    """Store a new image, which is held open and has no name.

    `config` is its whole OCI configuration, in which "rootfs", "history" and "created" are replaced.
    `write_layer` writes a tar to the descriptor that it gets. Its errors pass through unchanged.
    """
    folders = base.folders if base else Folders()
    with contextlib.ExitStack() as stack:
        with errors_about("store the image"):
            folders.prepare()
            layers = [stored_layer(folders, diff_id) for diff_id in base.diff_ids] if base else []
            if write_layer and len(layers) >= MAX_LAYERS:
                raise SetupError(f"it would have more than the limit of {MAX_LAYERS} layers")
            history = _history(base, len(layers))
            work = stack.enter_context(work_folder(folders))
            os.mkdir(f"{work}/new")
        if write_layer:
            with own(os.open, f"{work}/new/data", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) as data:
                write_layer(data)
        with errors_about("store the image"):
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            step = {"created": now, "created_by": created_by} | ({} if write_layer else {"empty_layer": True})
            layers += [stage_layer(work, layers)] if write_layer else []
            return store_image(folders, config | {"created": now, "history": [*history, step]}, layers, work)


def stage_layer(work: str, lowers: list[Layer]) -> Layer:
    """Check the tar in WORK/new/data, and make a blob of it."""
    budget = Budget()
    for lower in lowers:
        charge(budget, lower)
    with open(f"{work}/new/data", "rb", buffering=0) as data:
        layer = read_layer(data, None, None, budget, None)
    write_description(f"{work}/new", layer)
    sync_files(f"{work}/new")
    os.rename(f"{work}/new", blob_folder(work, layer.diff_id))
    return layer


def store_image(folders: Folders, config: dict[str, Any], layers: list[Layer], work: str) -> Image:
    rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]}
    whole = {"architecture": architecture_here(), "os": "linux", "config": {}} | config | {"rootfs": rootfs}
    data = json.dumps(whole, separators=(",", ":")).encode()
    if len(data) > MAX_DOCUMENT:
        raise SetupError("its configuration is larger than the limit of 4M")
    blobs = [Blob(layer.digest, layer.digest, layer.size) for layer in layers]
    recipe = make_recipe(data, blobs, None)
    stage_image(folders, recipe, work)
    # The store may have a layer already, and compressed. The digest is of the saved manifest.
    kept = [describe(blob_folder(folders.blobs, layer.diff_id)) or layer for layer in layers]
    recipe = recipe._replace(digest=digest_of(manifest_of(data, kept)))
    return folders.while_locked(publish_image, folders, recipe, work)


def _history(base: Image | None, layer_count: int) -> list[Any]:
    """The base's, if it has one step for each layer. Other tools refuse an image in which it has not."""
    history = base.config.get("history") if base else None
    is_sound = isinstance(history, list) and all(isinstance(step, dict) for step in history)
    if history and is_sound and sum(not step.get("empty_layer") for step in history) == layer_count:
        return list(history)
    return [{} for _ in range(layer_count)]


def check_name(name: str) -> str:
    """The canonical form of a name for an image that is made here."""
    is_name = isinstance(name, str) and not check_reference(name, Origin("the name")).startswith("/")
    if not is_name or parse_reference(name).pinned or re.fullmatch(DIGEST, name):
        raise PolicyError(
            f"an image's name must be such as app or app:1, not a path or a digest: {show(name)}"
        )
    return canonical(name)


def name_image(image: Image, name: str) -> str:
    """Give an open image a name, which opens it with no network. Returns the image's digest."""
    record = Name(check_name(name), "", image.digest, image.id)
    with errors_about(f"name the image {record.name}"):
        former = read_name(record_path(image.folders.names, record.name))
        if former != record:
            with work_folder(image.folders) as work:
                write_name(image.folders.names, record, work)
            sweep(image.folders)
    return image.digest


def cached_step(key: str) -> Image | None:
    """The image that `remember_step` was given for this key, held open."""
    with contextlib.suppress(OSError):
        folders = Folders()
        if folders.is_private() and (record := read_name(record_path(folders.steps, _hashed(key)))):
            return hold(folders, record.id, record.digest)
    return None


def remember_step(key: str, image: Image) -> None:
    """The store keeps the image until `jailer image prune`."""
    with errors_about("remember a step of the build"), work_folder(image.folders) as work:
        write_name(image.folders.steps, Name(_hashed(key), "", image.digest, image.id), work, durable=False)


@contextlib.contextmanager
def cache_folder(
    key: str, ids: IdMap, *, owner: tuple[int, int] = (0, 0), mode: int = 0o755, exclusive: bool = False
) -> Iterator[str]:
    """The folder of a cache mount, safe from a prune during the block. `exclusive` waits for others."""
    folders = Folders()
    path = f"{folders.caches}/{_hashed(f'{ids.name} {owner} {mode} {key}')}"
    with errors_about("make the folder of a cache mount"):
        folders.prepare()
        while not (lock := lock_folder(path, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)):
            with work_folder(folders, os.path.basename(path)) as work:
                if not os.path.isdir(path):
                    os.makedirs(f"{work}/cache/files")
                    os.chmod(f"{work}/cache", 0o755)
                    if ids.is_single:
                        _hand_over(f"{work}/cache/files", ids.outside(*owner), mode | 0o700)
                    else:
                        as_owner(_hand_over, f"{work}/cache/files", ids.outside(*owner), mode)
                    os.rename(f"{work}/cache", path)
    with lock as held:
        try:
            yield f"{path}/files"
        finally:
            fcntl.flock(held, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def _hand_over(path: str, owner: tuple[int, int], mode: int) -> None:
    os.chown(path, *owner)
    os.chmod(path, mode)


def _hashed(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()
