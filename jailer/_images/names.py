"""The records that lead from a path or a reference to a stored image."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from typing import NamedTuple

from .._base.errors import PolicyError
from .._policy.image_reference import parse_reference
from .store_layout import entries

MAX_DOCUMENT = 4 * 1024 * 1024  # the size of manifest that every registry is expected to take


class Name(NamedTuple):
    """The record of which stored image a path or a reference stands for."""

    name: str
    stamp: str  # changes when the archive or layout does; empty for a reference
    digest: str
    id: str


def canonical(image: str) -> str:
    return image if image.startswith("/") else str(parse_reference(image))


def split_path(name: str) -> tuple[str, str | None]:
    """PATH, or PATH:TAG for one image of several. Either part may hold colons, so the disk decides."""
    path = name
    while not os.path.exists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            raise PolicyError("there is no such file or folder, or it is out of this user's reach")
    return path, name[len(path) + 1 :] or None


def stamp_of(name: str) -> str:
    if not name.startswith("/"):
        return ""
    path, _ = split_path(name)
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        # Unlike the modification time, the change time cannot be set back.
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    # All else in a layout is addressed by digest from its index.
    if not os.path.isfile(f"{path}/index.json"):
        raise PolicyError(
            "the folder has no index.json, so it is no OCI layout: for a root folder, use rootfs"
        )
    with open(f"{path}/index.json", "rb") as index:
        size = min(os.fstat(index.fileno()).st_size, MAX_DOCUMENT)
        return hashlib.sha256(index.read(size)).hexdigest()


def record_path(folder: str, name: str) -> str:
    # Machines of two architectures may share one home folder.
    key = os.fsencode(f"{os.uname().machine} {name}")
    return f"{folder}/{hashlib.sha256(key).hexdigest()}"


def read_name(path: str) -> Name | None:
    """None for a record that is missing or damaged: the next pull writes it again."""
    try:
        with open(path, "rb", buffering=0) as file:
            record = Name(**json.loads(file.read()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    sound = all(isinstance(field, str) for field in record) and re.fullmatch("[0-9a-f]{64}", record.id)
    return record if sound else None


def all_names(folder: str) -> dict[str, Name]:
    """Every record, by the path of its file."""
    return {path: record for path in entries(folder) if (record := read_name(path))}


def write_name(folder: str, record: Name, work: str, *, durable: bool = True) -> None:
    with open(f"{work}/name", "w") as file:
        json.dump(record._asdict(), file)
        file.flush()
        if durable:  # an image that was built here cannot be pulled again
            os.fsync(file)
    os.rename(f"{work}/name", record_path(folder, record.name))
