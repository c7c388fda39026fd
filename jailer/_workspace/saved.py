"""Saving a jail's changes to a file, and reading such a file without trusting it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Literal, cast

from .._base.errors import PolicyError
from .compare import OldSides
from .container import CHANGES, Container, rows_of, write
from .container_index import CHANGE_RULES, FILE_RULES, GIT_START, Rules, Tree
from .content import Spool
from .cursor import Cursor, tree_order
from .git.names import passes_for_git
from .state import CLASH, Change, State, key

_HELD = "held"  # a tree of bare paths, whose base is the key of what the host had


def _layout(heading: dict[str, Any]) -> dict[Tree, Rules]:
    return {None: CHANGE_RULES, GIT_START: FILE_RULES, _HELD: Rules(("removed",))}


def write_changes(
    path: str | os.PathLike[str], items: Iterable[Change], held: Iterable[str], git_start: Mapping[str, State]
) -> None:
    """Write a changes file. Whatever happens, `path` is afterwards as it was or the whole new file."""
    changes = {change.path: change for change in items}
    rows = chain(
        rows_of(None, ((change.path, change.base, change.new) for change in changes.values())),
        rows_of(GIT_START, ((name, "", state) for name, state in git_start.items())),
        rows_of(_HELD, ((name, key(changes[name].old) if name in changes else "", None) for name in held)),
    )
    write(path, CHANGES, _layout, {}, rows)


def read_changes(path: str | os.PathLike[str], root: str) -> tuple[list[Change], set[str], dict[str, State]]:
    """The changes, parents first, the paths that are held back, and git's files as the jail found them.

    The old side of a change comes from the folder `root`. Were it taken from the file, a forged one could
    make diff() hide what apply() writes.
    """
    spool = Spool()
    with Container(path, CHANGES, _layout) as file:
        saved = list(file.states_of(file.records(None), spool))
        git_start = file.files(GIT_START, spool)
        held_keys = {item.record.path: item.record.base for item in file.records(_HELD)}
    try:
        host = Cursor.at(root)
    except OSError as error:
        raise PolicyError(f"cannot load {os.fspath(path)} for the folder {root}: {error.strerror}") from None
    items, held, old_sides = [], set(held_keys), OldSides(host, spool)
    with host:
        for record, new in sorted(saved, key=lambda pair: tree_order(pair[0].path)):
            name, in_git = record.path, passes_for_git(record.path)
            old: State | None
            if in_git and name in git_start:
                old = git_start[name]
            elif name in held_keys:
                old = _outline(held_keys[name])
            elif record.base == CLASH:  # what the host has there belongs to another spelling
                old = None
            else:
                old = old_sides.read(name, new, in_git=in_git)
                if key(old) == key(new) and not in_git:
                    continue  # the host has caught up
                if old is not None and old.kind == "other":
                    held.add(name)
            items.append(Change(name, record.base, old, new))
    return items, held, git_start


def _outline(state_key: str) -> State | None:
    """A state with no content, which is enough to list a held path as added, modified or deleted."""
    if ":" not in state_key:
        return None
    kind, mode, digest = state_key.split(":")
    return State(cast(Literal["file", "folder", "link", "other"], kind), int(mode, 8), digest)
