"""Looks up paths in a stack of layers as overlayfs would, without mounting it and following no link."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Sequence

from .._base.descriptors import own

OPAQUE = "user.overlay.opaque"  # "y" on a folder that hides the folders of the same name beneath it
_MAX_LINKS, _MAX_PATH = 40, 4095


def find(layers: Sequence[str], path: str) -> tuple[str, os.stat_result] | None:
    """The host's path and status of the topmost entry. `layers` are folders, the topmost first."""
    folders, found = list(layers), None
    for name in path.strip("/").split("/"):
        if name in ("", ".", ".."):
            return None
        candidates, folders, found = folders, [], None
        for inner in (f"{folder}/{name}" for folder in candidates):
            try:
                status = os.lstat(inner)
            except FileNotFoundError:
                continue
            except OSError:
                break
            if not (found or is_whiteout(status)):
                found = inner, status
            if not stat.S_ISDIR(status.st_mode):
                break
            folders.append(inner)
            if len(candidates) > 1 and is_opaque(inner):
                break
    return found


def resolve(layers: Sequence[str], path: str) -> str | None:
    """Where a path leads through the layers' own links. Its last names may be missing.

    None if there is a loop, or a file in the way.
    """
    real, pending, links = "", path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name in ("", ".", ".."):
            real = real.rpartition("/")[0] if name == ".." else real
            continue
        found = find(layers, f"{real}/{name}")
        if found and stat.S_ISLNK(found[1].st_mode):
            links, target = links + 1, os.readlink(found[0])
            pending += target.split("/")[::-1]
            real = "" if target.startswith("/") else real
        elif found and pending and not stat.S_ISDIR(found[1].st_mode):
            return None
        else:
            real = f"{real}/{name}"
        if links > _MAX_LINKS or len(real) > _MAX_PATH:
            return None
    return real or "/"


def read(layers: Sequence[str], path: str, limit: int) -> bytes | None:
    """The start of a regular file."""
    if (found := find(layers, path)) and stat.S_ISREG(found[1].st_mode):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(OSError), own(os.open, found[0], flags) as file:
            return os.read(file, min(limit, found[1].st_size))
    return None


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def is_opaque(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return os.getxattr(folder, OPAQUE, follow_symlinks=False) == b"y"
    return False
