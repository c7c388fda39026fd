"""Sorts a jail's changes into files to write, history for the host's git to take, and what is held back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Self

from ..cursor import Cursor, join, parents
from ..state import Change, State, hold_dependents, is_folder
from .command import GitError, Scratch
from .directories import GitDir, GitDirs
from .guard import held_for_settings
from .history import History
from .lookalikes import lookalikes
from .position import STASH, resolve
from .start import files_by_directory
from .target import refuse_links

MAX_REPOSITORIES = 500


class Review:
    """It is worked out from the changes and the host as it is now, and trusts neither."""

    def __init__(
        self,
        root: str,
        changes: Sequence[Change],
        held: Iterable[str],
        git_start: Mapping[str, State],
        locks: Iterable[int] = (),
    ) -> None:
        """`held` are paths that are held back in any case. Git inherits the descriptors `locks`."""
        self.root, self.changes, self.held = root, changes, set(held)
        self.files: list[Change] = []  # outside any git directory, held back or not
        self.histories: list[History] = []  # each after its main repository's
        self.pointers: dict[str, History] = {}  # the `.git` files for jailer to write
        self._start = files_by_directory(git_start)
        self._inside: dict[GitDir, dict[str, Change]] = {}
        self._histories: dict[GitDir, History] = {}
        self.scratch = Scratch(root, locks)
        self._host: Cursor | None = None
        try:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # changes outlive it
                self._host = Cursor.at(root)
            self.git_dirs = GitDirs(root, self._host, changes, git_start)
            self._sort(changes, self._host)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.scratch:
            if self._host:
                self._host.__exit__()

    def hold(self, paths: frozenset[str]) -> None:
        """Holds back those of `paths` that would be written."""
        self.held |= paths.intersection(change.path for change in self.to_write())

    def _sort(self, changes: Sequence[Change], host: Cursor | None) -> None:
        for change in changes:
            if git_dir := self.git_dirs.around(change):
                self._inside.setdefault(git_dir, {})[git_dir.name_of(change.path)] = change
            else:
                self.files.append(change)
        given = set(self.held)
        self.held.update(lookalikes(self.files, host))
        new_trees = {d.tree for d in self._inside if d.tree is not None and not d.exists}
        self.held |= held_for_settings(self.root, self.files, new_trees.union(self.git_dirs.pointers))
        heads = (join(git_dir.path, "HEAD") for git_dir in self._inside if git_dir.exists)
        hold_dependents(changes, self.held, always_staying=heads)  # a git directory is never removed
        folders_held = {change.path for change in self.files if is_folder(change.new)} & self.held
        for git_dir in sorted(self._inside, key=lambda git_dir: (git_dir.is_linked, git_dir.path)):
            self._read(self.history_of(git_dir), given, folders_held)
        for tree in self.git_dirs.pointers:
            self._allow_pointer(tree, given, folders_held)
        hold_dependents(changes, self.held)

    def _read(self, history: History, given: set[str], folders_held: set[str]) -> None:
        git_dir = history.git_dir
        try:
            if len(self.histories) >= MAX_REPOSITORIES:
                raise GitError(f"more than {MAX_REPOSITORIES} repositories changed")
            history.read({name for name, change in history.changes.items() if change.path in given})
            around = [*parents(git_dir.path)]
            if git_dir.tree:
                around += [git_dir.tree, *parents(git_dir.tree)]
            if not git_dir.exists and not folders_held.isdisjoint(around):
                raise GitError("its folder is held back")
            if not git_dir.exists and any(h.is_refused for h in self.histories if h.git_dir.path in around):
                raise GitError("the repository around it is held back")
            for host in {d.host for d in (git_dir, history.main.git_dir) if d.exists and not d.problem}:
                refuse_links(host)
        except GitError as error:
            history.hold_all(str(error))
        self.held -= {change.path for change in history.changes.values()} - given
        self.held.update(map(history.path_of, history.held.keys() - {""}))
        if "" in history.held:
            self.held.add(git_dir.path)
        self.histories.append(history)

    def _allow_pointer(self, tree: str, given: set[str], folders_held: set[str]) -> None:
        path = join(tree, ".git")
        is_held = path in given or not folders_held.isdisjoint(parents(path))
        if is_held or os.path.isdir(f"{self.root}/{path}"):
            return
        for history in self.histories:
            if history.git_dir.tree == tree and not history.git_dir.problem and not history.is_refused:
                self.pointers[path] = history
                self.held.discard(path)

    def history_of(self, git_dir: GitDir) -> History:
        """It has nothing in it if the jail left that directory alone."""
        if git_dir not in self._histories:
            common = self.git_dirs.at(git_dir.common) if git_dir.is_linked else None
            main = common and self.history_of(common)
            changes, start = self._inside.get(git_dir, {}), self._start.get(git_dir.path)
            self._histories[git_dir] = History(self.scratch, git_dir, changes, start, main)
        return self._histories[git_dir]

    def checkouts_of(self, main: History) -> Iterator[History]:
        """A repository's own git directory, and those of its linked worktrees on the host."""
        yield main
        top = self.git_dirs.at(".git")
        is_outer = top is not None and top.is_linked and top.common == main.git_dir.path
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(f"{main.git_dir.host}/worktrees"):
                found = self.git_dirs.at(join(main.git_dir.path, f"worktrees/{name}"))
                if found and found.is_linked and found.exists:
                    yield self.history_of(top if top and is_outer and top.host == found.host else found)

    def to_write(self, chosen: Callable[[str], bool] = bool) -> list[Change]:
        skipped = self.held | self.pointers.keys()
        return [change for change in self.files if change.path not in skipped and chosen(change.path)]

    def refs(self) -> dict[str, tuple[str | None, str | None]]:
        """Of the workspace's own repository."""
        refs: dict[str, tuple[str | None, str | None]] = {}
        own = [h for h in self.histories if h.git_dir.tree == "" or h.git_dir.path == ""]
        top = self.git_dirs.at(".git")
        mains = {history.main.git_dir.path for history in own} | ({top.common} if top else set())
        for history in self.histories:
            for move in history.moves:
                if history in own if move.name == "HEAD" else history.git_dir.path in mains:
                    main = history.main
                    refs[move.name] = resolve(move.old, main.start.refs), resolve(move.new, main.jail.refs)
            if (history.stashed or history.unstashed) and history.git_dir.path in mains:
                refs[STASH] = history.start.refs.get(STASH), history.jail.refs.get(STASH)
        return refs

    def reasons(self) -> dict[str, str]:
        """Why history is held back, by path."""
        return {h.path_of(name): why for h in self.histories for name, why in h.held.items() if why}
