"""Which parts of a jail's history the host still lacks, and which clash with what it did meanwhile."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from ..cursor import nested
from ..state import key
from . import names
from .history import History, Move, Staged
from .position import STASH, SYMBOLIC

_REBASED_BRANCH = ("rebase-merge/head-name", "rebase-apply/head-name")


@dataclass
class Outstanding:
    """What is left to write of one History. A second apply() finds less here, and so finishes the first."""

    history: History
    moves: list[Move] = field(default_factory=list)
    stashed: list[str] = field(default_factory=list)
    unstashed: list[str] = field(default_factory=list)
    stash_lags: bool = False
    staged: list[Staged] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    lfs: list[str] = field(default_factory=list)
    conflicts: set[str] = field(default_factory=set)  # paths in the workspace

    def __bool__(self) -> bool:
        return any(
            (self.moves, self.stashed, self.unstashed, self.stash_lags, self.staged, self.ended, self.lfs)
        )

    def clash(self, *files: str) -> None:
        self.conflicts.update(map(self.history.path_of, files))

    def drop_head(self) -> None:
        self.moves = [move for move in self.moves if move.name != "HEAD"]

    def find(self, chosen: Callable[[str], bool]) -> Self:
        """Compares with the host those parts of the history whose files are `chosen`."""
        history = self.history
        self.lfs = list(filter(chosen, history.lfs))
        for move in history.moves:
            if chosen(move.source) or chosen(move.name):
                present = history.host.head if move.name == "HEAD" else history.host.refs.get(move.name)
                if present != move.new:
                    self.moves.append(move)
                if present != move.new and (present != move.old or move.stale):
                    self.clash(move.name, move.source)
        if (history.stashed or history.unstashed) and chosen(history.stash_source):
            present_ids = set(history.host.stash)
            self.stashed = [id for id in history.stashed if id not in present_ids]
            self.unstashed = [id for id in history.unstashed if id in present_ids]
            # Git writes the reflog first, so a kill can leave the ref behind it.
            self.stash_lags = bool(present_ids) and history.host.stash[0] != history.host.refs[STASH]
        if history.staged and chosen("index"):
            index = history.host.index
            self.staged = [entry for entry in history.staged if index.get(entry.path, ()) != entry.new]
            # No entry at all is what a kill leaves between the two steps of an intent to add.
            whole = (entry for entry in self.staged if not _half_added(entry, index))
            has_changed = any(entry.stale or index.get(entry.path, ()) != entry.old for entry in whole)
            if has_changed or any(_in_the_way(index, {entry.path: bool(entry.new) for entry in self.staged})):
                self.clash("index")
        if any(map(chosen, history.ended)):
            self.ended = [name for name in history.host_files if names.OPERATION.fullmatch(name)]
            if different := [name for name in self.ended if not _is_as_the_jail_found(history, name)]:
                self.ended = []
                if history.host.unfinished:
                    self.clash(*different)
        if self.moves:
            sources = {move.name: move.source for move in self.moves}
            for name in _in_the_way(history.host.refs, {move.name: bool(move.new) for move in self.moves}):
                self.clash(name, sources[name])
        return self


def check_checkout(checkout: History, own: Outstanding | None, main: Outstanding) -> None:
    """A branch may not move beneath a working tree that the jail did not have, or that is in mid-merge."""
    host = checkout.host
    busy = host.unfinished and not (own is not None and own.ended)
    if own is not None and busy:
        for move in own.moves:
            if move.name == "HEAD":
                own.clash(move.name, move.source)
    moving = {move.name: move for move in main.moves if move.name.startswith("refs/heads/")}
    git_dir = checkout.git_dir
    if not moving or not git_dir.exists:
        return
    if not git_dir.is_linked and git_dir.tree is None and checkout.own_settings.flag("core.bare"):
        return
    rebased = [os.fsdecode(host.files[name].data()).strip() for name in _REBASED_BRANCH if name in host.files]
    for branch in moving.keys() & {(host.head or "").removeprefix(SYMBOLIC), *rebased}:
        was_ours = checkout.git_dir.tree is not None and (
            branch in rebased or host.head in (checkout.start.head, checkout.jail.head)
        )
        if busy or not was_ours:
            main.clash(branch, moving[branch].source)


def _is_as_the_jail_found(history: History, name: str) -> bool:
    change = history.changes.get(name)
    found = change.base if change else key(history.start_files.get(name))
    return key(history.host_files[name]) == found


def _half_added(entry: Staged, index: Collection[str]) -> bool:
    return bool(entry.new) and entry.new[0].intent_to_add and entry.path not in index


def _in_the_way(present: Iterable[str], changing: dict[str, bool]) -> Iterator[str]:
    """Of the names that come (True) and go, those that would be a folder and a file at once."""
    after = {name for name in (*present, *changing) if changing.get(name, True)}
    return nested({name for name, comes in changing.items() if comes}, after)
