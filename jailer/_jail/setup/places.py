"""The kinds of places in a jail's file tree, and the places that every jail has."""

from __future__ import annotations

import functools
import os
from typing import Literal, NamedTuple

from ..._base.errors import PolicyError
from ..._base.names import HOME, PRIVATE, VENV
from ..._base.paths import is_within
from ..._host.system import CPUS, host_system
from .etc import generated_files

# In the jail's private folder, since a link to it costs no mount.
MACHINE_ID, RUN = f"{PRIVATE}/machine-id", f"{PRIVATE}/run"
_RUN_LINKS = {
    "/var/run": "/run",
    "/var/lock": "/run/lock",
    **dict.fromkeys(("/run/lock", "/run/postgresql", "/run/mysqld"), RUN),
}
_PHP_SESSIONS = "/var/lib/php/sessions"
_AS_IN_DOCKER = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
TMP_FOLDERS, ROOTS_HOME = ("/tmp", "/var/tmp"), "/root"

Kind = Literal[
    "file",  # generated
    "link",
    "folder",  # a plain one, in the root or inside one of the jail's own
    "system",  # the host's, bound read-only
    "ro_bind",  # a shared path, bound read-only
    "ro_overlay",  # a shared folder behind a read-only overlay
    "writable",  # a shared path, bound
    "cache",  # a build's folder in the store, bound
    "overlay",  # the workspace, with changes kept apart
    "copy",  # the workspace, copied
    "tmp",  # a folder of the tmpfs that tmp_size limits
    "scratch",  # a folder of the tmpfs or the storage that disk limits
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
    span: int = 1  # above 1, so many ids from the owner's on are mapped to all the jail's


class Attributes(NamedTuple):
    """The mode of a folder that jailer makes, and its owner as the jail sees it."""

    mode: int = 0o755
    uid: int = 0
    gid: int = 0


class Standing(NamedTuple):
    """What decides the places that a jail has whatever it shares."""

    on_host: bool = True
    venv: bool = False
    files: tuple[tuple[str, bytes], ...] = ()
    has_root: bool = False
    writable_root: bool = False
    own_tmp: bool = True  # /tmp and /var/tmp are mounts
    bare: bool = False


class Place(NamedTuple):
    """One path in the jail, and what is there."""

    dst: str
    kind: Kind
    is_folder: bool = True
    source: Source | None = None
    content: str | bytes = ""  # of a file or link
    original: Source | None = None  # of a copy
    optional: bool = False  # it gives way to a shared path above or beneath it

    @property
    def folder_name(self) -> str:
        """For one of the jail's own: the name of the folder that it is bound from."""
        return self.dst[1:].replace("/", "-")


@functools.lru_cache(maxsize=16)
def standing_places(jail: Standing) -> list[Place]:
    files = generated_files()
    if jail.has_root and not jail.on_host:  # its users are the image's, and it may add more
        kept = _AS_IN_DOCKER if jail.bare else (*_AS_IN_DOCKER, "/etc/gitconfig")
        files = {path: files[path] for path in kept}
    places = [
        Place(path, "file", False, None, content) for path, content in (files | dict(jail.files)).items()
    ]
    if not jail.bare:
        places.append(Place("/etc/mtab", "link", False, None, "/proc/mounts"))
        places.append(Place("/etc/machine-id", "link", False, None, MACHINE_ID, optional=True))
    if os.path.isdir(CPUS):
        places.append(Place(CPUS, "system", optional=True))
    if jail.on_host:
        places += _host_places()
    places += [Place(path, "tmp") for path in (*(TMP_FOLDERS if jail.own_tmp else ()), "/dev/shm", PRIVATE)]
    wanted = {HOME: True, VENV: jail.venv, ROOTS_HOME: jail.has_root and jail.on_host}
    return places + [Place(path, "scratch") for path in wanted if wanted[path] and not jail.writable_root]


def _host_places() -> list[Place]:
    system = host_system()
    bound = [Place(path, "system") for path in system.folders]
    bound += [Place(path, "system", False) for path in system.files]
    bound += [Place(path, "link", False, None, target) for path, target in system.links]
    places = [place._replace(optional=True) if place.dst in system.optional else place for place in bound]
    places += [Place(path, "blank", False) for path in system.masked]
    places += [Place(path, "file", False, None, content, optional=True) for path, content in system.copies]
    links = _RUN_LINKS | ({_PHP_SESSIONS: RUN} if os.path.isdir(_PHP_SESSIONS) else {})
    return places + [Place(path, "link", False, None, to, optional=True) for path, to in links.items()]


def without_displaced(places: tuple[Place, ...]) -> list[Place]:
    """Leaves out each optional place that is in the way of a shared path, or that one would cover."""
    shared = [place.dst for place in places if place.source or place.original]
    return [
        place
        for place in places
        if not (
            place.optional and any(is_within(place.dst, dst) or is_within(dst, place.dst) for dst in shared)
        )
    ]


def is_tool(place: Place) -> bool:
    """The interpreter or a toolchain, unless it must be mapped to each jail's own user."""
    return (
        place.kind == "ro_bind"
        and place.source is not None
        and not (place.source.insist or place.source.owner)
    )


def refuse_below_link(place: Place, links: list[Place]) -> None:
    """Until the pivot, a link in the new root leads to the host's tree."""
    for link in links:
        if link is not place and is_within(place.dst, link.dst):
            target = os.path.join(os.path.dirname(link.dst), str(link.content))
            raise PolicyError(
                f"{place.dst} cannot be a mount point, because {link.dst} is a link in the jail: "
                f"use {target}{place.dst.removeprefix(link.dst)}"
            )
