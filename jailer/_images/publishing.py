"""Puts a new image into the store with its blobs, and holds it open."""

from __future__ import annotations

import json
import os

from .._base.errors import SetupError
from .blobs import blob_folder, describe
from .folders import Image, hold
from .manifests import Recipe
from .names import Name, write_name
from .staging import set_aside, sync_files
from .store_layout import Folders, lock_alone


def stage_image(folders: Folders, recipe: Recipe, work: str) -> None:
    """Write the image's own folder. From now on no sweep takes the layers that it lists."""
    os.mkdir(f"{work}/image")
    with open(f"{work}/image/config.json", "wb") as config:
        config.write(recipe.config)
    layers = [diff_id for _, diff_id in recipe.layers]
    with open(f"{work}/image.json", "w") as file:
        json.dump({"env": recipe.env, "working_dir": recipe.working_dir, "layers": layers}, file)
    folders.while_locked(os.rename, f"{work}/image.json", f"{work}/image/image.json")
    sync_files(f"{work}/image")


def publish_image(folders: Folders, recipe: Recipe, work: str) -> Image:
    """Call it with the store locked, since a sweep deletes an image that has neither a name nor a user."""
    for _, diff_id in recipe.layers:
        staged, final = blob_folder(work, diff_id), blob_folder(folders.blobs, diff_id)
        if os.path.isdir(staged) and not describe(final):
            if os.path.lexists(final):
                set_aside(final, work)
            os.rename(staged, final)
    write_name(folders.digests, Name(recipe.digest, "", recipe.digest, recipe.id), work, durable=False)
    path = f"{folders.images}/{recipe.id}"
    if image := hold(folders, recipe.id, recipe.digest):
        try:
            os.rename(f"{work}/image/config.json", f"{path}/config.json")  # the same, unless that was damaged
        except BaseException:
            image.close()
            raise
        return image
    if os.path.exists(path):
        with lock_alone(path) as locked:
            if not locked:
                raise SetupError(
                    "its stored copy is damaged and in use: try again when those jails have ended"
                )
            set_aside(path, work)
    os.rename(f"{work}/image", path)
    if image := hold(folders, recipe.id, recipe.digest):
        return image
    raise SetupError(f"{path} was changed while it was written")
