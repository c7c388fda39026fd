"""The kinds of places in a jail's file tree, and the places that every jail has."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

from ..._base.names import HOME, PRIVATE, VENV
from ..._host.system import host_system
from .etc import generated_files

Kind = Literal[
    "file",  # generated
    "link",
    "folder",  # a plain one, inside one of the jail's own
    "system",  # the host's, bound read-only
    "ro_bind",  # a shared path, bound read-only
    "ro_overlay",  # a shared folder behind a read-only overlay
    "writable",  # a shared path, bound
    "overlay",  # the workspace, with changes kept in memory
    "copy",  # the workspace, copied to memory
    "tmp",  # a folder of the tmpfs that tmp_size limits
    "scratch",  # a folder of the tmpfs that disk limits
    "blank",  # covered by an empty file or folder
    "hidden",  # covered by something that cannot be read
]


class Source(NamedTuple):
    """A path of the host that is shared with the jail."""

    path: str  # with no link in it
    mode: int
    owner: tuple[int, int] | None  # these ids are mapped to the jail's user
    noexec: bool = False
    insist: bool = True  # False: go on without the mapping where the filesystem has none


class Place(NamedTuple):
    """One path in the jail, and what is there."""

    dst: str
    kind: Kind
    is_folder: bool = True
    source: Source | None = None
    content: str | bytes = ""  # of a file or link
    original: Source | None = None  # of a copy


@functools.lru_cache(maxsize=16)
def standing_places(on_host: bool, venv: bool, extra_files: tuple[tuple[str, bytes], ...]) -> list[Place]:
    """What every jail has, whatever its policy shares."""
    files = generated_files() | dict(extra_files)
    places = [Place(path, "file", False, None, content) for path, content in files.items()]
    places.append(Place("/etc/mtab", "link", False, None, "/proc/mounts"))
    if on_host:
        system = host_system()
        places += [Place(path, "system") for path in system.folders]
        places += [Place(path, "system", False) for path in system.files]
        places += [Place(path, "link", False, None, target) for path, target in system.links]
        places += [Place(path, "blank", False) for path in system.masked]
    places += [Place(path, "tmp") for path in ("/tmp", "/var/tmp", "/dev/shm", PRIVATE)]
    return places + [Place(path, "scratch") for path in ((HOME, VENV) if venv else (HOME,))]
