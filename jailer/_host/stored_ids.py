"""Chooses the ids that an image's files have on this host's disk."""

from __future__ import annotations

import os

from .as_owner import owners_namespace
from .identity import roots_ids
from .ids import ID_COUNT, Extents, IdMap
from .subids import listed_ids


def stored_ids(*, several: bool, user: tuple[int, int] = (0, 0)) -> IdMap:
    """A range if `several` are wanted and the caller has one, or else a single id.

    An ordinary caller's own ids stand for `user`, who can then write to the folders that the caller shares.
    """
    if spare := roots_ids():
        has_room = several and len(spare) > 4 * ID_COUNT
        return IdMap.starting_at(spare[0]) if has_room else IdMap.single(spare[0], spare[0])
    own = os.geteuid(), os.getegid()
    if several and owners_namespace() and (firsts := listed_ids(own[0])):
        return IdMap(*map(_around, user, own, firsts))
    return IdMap.single(*own)


def _around(inside: int, own: int, first: int) -> Extents:
    rows = ((0, first, inside), (inside, own, 1), (inside + 1, first + inside, ID_COUNT - 1 - inside))
    return tuple(row for row in rows if row[2])
