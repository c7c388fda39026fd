"""Resolving a host path one name at a time, to learn every folder and link that it depends on."""

from __future__ import annotations

import os
from collections.abc import Callable

_MAX_LINKS = 40  # the kernel's limit
_MAX_PATH = 4096


def resolve(path: str, visit: Callable[[str, bool], object], start: str = "/") -> str:
    """The real path of `path`, seen from the real folder `start`; nothing if the kernel would give up.

    `visit` gets each path on the way, and whether it is a link. A missing name counts as a folder."""
    if len(path) > _MAX_PATH:
        return ""
    current = "" if path.startswith("/") else start.rstrip("/")
    names = path.split("/")[::-1]
    links = 0
    while names:
        name = names.pop()
        if name == "..":
            current = current.rpartition("/")[0]
        elif name not in ("", "."):
            step = f"{current}/{name}"
            try:
                target = os.readlink(step)
            except (OSError, ValueError):
                target = ""
            visit(step, bool(target))
            if not target:
                current = step
            elif (links := links + 1) > _MAX_LINKS:
                return ""
            else:
                current = "" if target.startswith("/") else current
                names += target.split("/")[::-1]
    return current or "/"
