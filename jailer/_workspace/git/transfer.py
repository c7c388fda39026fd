"""The history's share of one apply(): what is left to write in each git directory, and in which order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial

from ..state import Change
from . import names
from .conflicts import Outstanding, check_checkout
from .history import History
from .review import Review
from .target import Target


class Transfer:
    """Making one writes nothing. `chosen` says whether the caller asked for a path."""

    def __init__(self, review: Review, chosen: Callable[[str], bool]) -> None:
        self._root = review.root
        self._pointers = {path: history for path, history in review.pointers.items() if chosen(path)}
        self._chosen = chosen
        review.scratch.restart_clock()
        self._left: dict[History, Outstanding] = {}
        self.unfinished: list[str] = []
        for history in review.histories:
            is_chosen = partial(self._is_chosen, history)
            self.unfinished += map(history.path_of, filter(is_chosen, history.unfinished))
            if history.is_refused:
                continue
            around = (h for h in review.histories if history.git_dir.path.startswith(f"{h.git_dir.path}/"))
            has_a_place = (other.git_dir.exists or other in self._left for other in around)
            if any(map(is_chosen, history.changes)) and all(has_a_place):
                self._left[history] = Outstanding(history).find(is_chosen)
        for history, left in self._left.items():
            main = self._left.get(history.main, Outstanding(history.main))
            if left.moves:
                for checkout in [history] if history.git_dir.is_linked else review.checkouts_of(history):
                    check_checkout(checkout, self._left.get(checkout), main)
        self.conflicts = {path for left in self._left.values() for path in left.conflicts}
        self._targets = {
            history: Target(self._root, left)
            for history, left in self._left.items()
            if left or not history.git_dir.exists or history in self._pointers.values()
        }

    def _is_chosen(self, history: History, name: str) -> bool:
        """A submodule's history comes with its `.git` file."""
        return self._chosen(history.path_of(name)) or history in self._pointers.values()

    def check(self) -> None:
        for left in self._left.values():
            Target(self._root, left).remove_abandoned_locks()
        for target in self._targets.values():
            target.check()

    def before_files(self) -> None:
        for history, target in self._targets.items():
            if history.git_dir.exists:
                target.add_objects()

    def after_files(self) -> None:
        for history, target in self._targets.items():
            if not history.git_dir.exists and os.path.isdir(self._place_of(history)):
                target.create()
                target.add_objects()
            if os.path.isdir(history.git_dir.host):
                target.move()
        for path, history in self._pointers.items():
            if history in self._targets and not os.path.lexists(os.path.join(self._root, path)):
                self._targets[history].link_working_tree()

    def _place_of(self, history: History) -> str:
        """The folder that a new repository cannot do without."""
        is_own = os.path.basename(history.git_dir.path) == ".git"
        return os.path.dirname(history.git_dir.host) if is_own else self._root

    def applied(self) -> Iterator[tuple[History, list[Change]]]:
        """Afterwards: for each git directory, the jail's changes that are no news to the host any more."""
        for history in self._left:
            done = {name for name in history.changes.keys() - history.held if self._is_chosen(history, name)}
            # While the file of packed refs is pending, a loose ref that is gone may just have been packed.
            if {"packed-refs", "reftable/tables.list"} & history.changes.keys() - done:
                kept = (name for name in done if not names.REFS.fullmatch(name) or name.startswith("refs/"))
                done = {name for name in kept if history.changes[name].new or not name.startswith("refs/")}
            yield history, [history.changes[name] for name in done]
