"""The steps that clone the host's paths which a jail is to see."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from errno import EINVAL, EPERM

from ..._host.identity import Identity
from ..wire import linux, slots
from ..wire.steps import CWD, Steps, cached_steps
from .places import Source

TAME = linux.MS_NOSUID | linux.MS_NODEV


def open_sources(sources: Iterable[tuple[Source, int]], jail: Identity) -> Steps:
    """Clones each host path while the caller's rights last, refusing a link that has appeared in it."""
    steps, mapped = Steps(), None
    for source, slot in sources:
        if source.owner and (source.owner, source.span) != mapped:
            mapped = source.owner, source.span
            inside = jail.ids.outside(0, 0) if jail.ids and source.span > 1 else (jail.uid, jail.gid)
            maps = (f"{old} {new} {source.span}" for old, new in zip(source.owner, inside, strict=True))
            steps.about("prepare an id map for shared folders", "userns")
            steps.do("NEW_USERNS", *maps, False, keep=slots.ID_MAP)
        steps += _cached_clone(source, slot)
    return steps


def clone(source: Source, slot: int) -> Steps:
    whole = linux.AT_EMPTY_PATH | linux.AT_RECURSIVE
    steps = Steps().about(f"open {source.path}", "path")
    open_without_links(steps, CWD, source.path, slots.SPARE)
    steps.do("OPEN_TREE", slots.SPARE, "", whole | linux.OPEN_TREE_CLONE | os.O_CLOEXEC, keep=slot)
    steps.do("MOUNT_ATTR", slot, "", whole, TAME, linux.MS_PRIVATE, slots.NONE)
    if source.owner:
        steps.about(f"map the owner of {source.path} to the jail's user", "idmap", source.path)
        tolerate = () if source.insist else (EINVAL, EPERM)
        steps.do("MOUNT_ATTR", slot, "", whole, linux.MOUNT_ATTR_IDMAP, 0, slots.ID_MAP, tolerate=tolerate)
    return steps


_cached_clone = cached_steps(clone)


def open_without_links(steps: Steps, folder: int, path: str, slot: int) -> None:
    how = struct.pack("<QQQ", os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, 0, linux.RESOLVE_NO_SYMLINKS)
    steps.do("OPEN2", folder, path, how, len(how), keep=slot)
