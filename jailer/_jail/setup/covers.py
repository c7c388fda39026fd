"""Mounts that cover what a shared folder holds and the jail must not read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._base.paths import is_below, is_within, upwards
from ..._policy.values import Withheld
from .places import Place, Source


class _View(NamedTuple):
    """A mount through which the jail sees a folder of the host."""

    source: str
    dst: str
    named: bool  # the policy names it

    def shows_at(self, path: str) -> str:
        return self.dst + path.removeprefix(self.source.rstrip("/"))


def _views(places: list[Place], rootfs: Source | None) -> list[_View]:
    views = [
        _View(place.source.path, place.dst, place.source.insist)
        for place in places
        if place.source and place.kind != "overlay"
    ]
    system = (place.dst for place in places if place[1:3] == ("system", True))
    views += [_View(os.path.realpath(dst), dst, False) for dst in system]
    return views + ([_View(rootfs.path, "", True)] if rootfs else [])


def _innermost(path: str, mounts: set[str]) -> str:
    return next((folder for folder in upwards(path) if folder in mounts), "")


def hidden_covers(
    places: list[Place], rootfs: Source | None, top: str, hidden: tuple[tuple[str, bool], ...]
) -> tuple[list[Place], set[str]]:
    """A cover wherever a mount would show a hidden path, and the other mounts that cover one already."""
    mounts, covers, in_the_way = {place.dst for place in places}, [], set()
    for view in _views(places, rootfs):
        if is_within(top, view.source) or is_within(view.source, top):
            for path, is_folder in hidden:
                if is_below(f"{top}/{path}", view.source):
                    shown = view.shows_at(f"{top}/{path}")
                    if (innermost := _innermost(shown, mounts)) == view.dst:
                        covers.append(Place(shown, "hidden", is_folder))
                    else:
                        in_the_way.add(innermost)
    return covers, in_the_way


def blanks(
    places: list[Place],
    rootfs: Source | None,
    masked: Sequence[str],
    withheld: Withheld,
    needed: Sequence[str],
) -> list[Place]:
    """An empty file or folder wherever a toolchain's masked path or a withheld path would show.

    The jail's other mounts stay in sight, and so do the host's paths that are `needed`.
    """
    wanted: list[tuple[_View, str]] = []
    unless_named = (*withheld.related, *map(os.path.realpath, masked))
    for view in _views(places, rootfs):
        paths = withheld.installed if view.named else (*withheld.installed, *unless_named)
        inside = view.source.rstrip("/") + "/"
        wanted += [(view, path) for path in paths if path.startswith(inside)]
    mounts = {place.dst for place in places}
    holding = {folder for dst in mounts for folder in upwards(dst)}
    holding_needed = {folder for path in needed for folder in upwards(path)}

    def cover(view: _View, path: str) -> Iterator[Place]:
        shown = view.shows_at(path)
        if path in needed or _innermost(shown, mounts) != view.dst or os.path.islink(path):
            return
        if shown in holding or path in holding_needed:
            with contextlib.suppress(NotADirectoryError):
                for name in sorted(os.listdir(path)):
                    yield from cover(view, f"{path}/{name}")
        elif os.path.exists(path):
            mounts.add(shown)
            yield Place(shown, "blank", os.path.isdir(path))

    # Sorted, a folder comes before what it holds.
    return [place for view, path in sorted(wanted) for place in cover(view, path)]
