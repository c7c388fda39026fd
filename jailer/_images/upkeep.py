"""Listing and removing images, and deleting what nothing needs any more."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from .._base.errors import PolicyError, SetupError
from .._base.interrupts import to_the_end
from .._base.wording import show
from .._policy.image_reference import check_reference
from .folders import Folders, lock_alone
from .names import Name, all_names, canonical


class Listed(NamedTuple):
    """One row of `jailer image list`."""

    name: str | None  # None for an image that was removed or replaced while in use
    digest: str | None
    size: int


class Removal(NamedTuple):
    """The names that `remove_image` forgot."""

    names: list[str]
    in_use: bool  # the files stay for now, for a running jail


def list_images() -> list[Listed]:
    with _existing_store() as folders:
        if folders is None:
            return []
        sweep(folders)
        records = all_names(folders).values()
        listed = []
        for image_id in os.listdir(folders.images):
            try:
                with open(f"{folders.images}/{image_id}/image.json", "rb") as file:
                    size = json.load(file)["size"]
            except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
                size = 0  # damaged, and listed so that it can be removed
            named = [Listed(record.name, record.digest, size) for record in records if record.id == image_id]
            listed += named or [Listed(None, None, size)]
        return sorted(listed, key=lambda image: (image.name is None, image.name))


def remove_image(image: str) -> Removal:
    """Forget a name, or every name with a digest that starts so, and delete the files if they are free."""
    with _existing_store() as folders:
        chosen = _choose(all_names(folders), image) if folders else {}
        if folders is None or not chosen:
            raise PolicyError(f"no stored image is called {show(image)}: `jailer image list` shows them")
        to_the_end(_forget, folders, list(chosen))
        unnamed = {record.id for record in chosen.values()} - _named_ids(folders)
        in_use = any(os.path.exists(f"{folders.images}/{image_id}") for image_id in unnamed)
        return Removal(sorted(record.name for record in chosen.values()), in_use)


def _forget(folders: Folders, records: list[str]) -> None:
    for path in records:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    sweep(folders)


def sweep(folders: Folders) -> None:
    """Delete what dead processes left in work/, and the images that have neither a name nor a user."""
    for path in [f"{folders.work}/{entry}" for entry in os.listdir(folders.work)]:
        with contextlib.suppress(NotADirectoryError), lock_alone(path) as locked:
            if locked:
                shutil.rmtree(path)
    for image_id in set(os.listdir(folders.images)) - _named_ids(folders):
        path = f"{folders.images}/{image_id}"
        with contextlib.suppress(NotADirectoryError), lock_alone(path) as locked:
            # A pull holds the image while it names it, so under the lock this answer is final.
            if locked and image_id not in _named_ids(folders):
                discard(folders, path)


def discard(folders: Folders, path: str) -> None:
    """Delete an image whose exclusive lock the caller holds. No one ever finds a part of it in images/."""
    removed = f"{folders.work}/removed-{os.urandom(8).hex()}"
    os.rename(path, removed)
    shutil.rmtree(removed)


def _named_ids(folders: Folders) -> set[str]:
    return {record.id for record in all_names(folders).values()}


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
