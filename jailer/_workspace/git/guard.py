"""Which changes to ordinary files the host's git would run, or read as settings.

Nothing here is trusted to be true. A setting or a pointer, however forged, can only hold more paths back.
"""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Literal

from ..._base.paths import is_within
from ..cursor import folders_above
from ..state import Change, is_folder
from .config_scopes import environment_pairs, expand, included_file, user_files, xdg_file
from .config_syntax import Pair, parse
from .names import fold
from .pointers import MAX_FILE, pointer, read_small
from .programs import HOOK_NAMES, PROGRAM_VARIABLES, command_in, files_in
from .resolution import resolve

# What a setting names, and the path as the setting spells it.
_Named = tuple[Literal["hooks", "template", "program", "worktree", "include"], str]

_MAX_SEARCHED_FOLDERS = 3000
_MAX_SEARCHED_ENTRIES = 100_000
# Work is counted in steps of about one system call. Settings that need more than this hold everything.
_MAX_STEPS = 2_000_000
_STEPS_FOR_EACH_CHANGE = 100
_BYTES_IN_A_STEP = 64
_MAX_DEPTHS = 64


class _TooInvolvedError(Exception):
    """The settings could not be read to their end."""


def held_for_settings(root: str, changes: Sequence[Change], new_trees: Iterable[str]) -> set[str]:
    """The paths of the changes to hold back. `new_trees` are about to become working trees."""
    if not changes or not os.path.isdir(root):
        return set()
    marks = _Marks(root, _MAX_STEPS + _STEPS_FOR_EACH_CHANGE * len(changes))
    try:
        search = _Search(marks)
        search.look_above(root)
        # Where there is no repository yet, the user's next step may well be `git init`.
        tops = [*new_trees] if search.has_repository() else ["", *new_trees]
        for folder in folders_above(change.path for change in changes):
            search.look_in(os.path.join(root, folder))
        for folder in _nearest_folders(root):
            search.look_in(folder)
        search.finish(os.path.join(root, top) for top in tops)
    except _TooInvolvedError:
        return {change.path for change in changes}
    held = {change.path for change in changes if marks.holds(change)}
    staying = folders_above(held)
    return held | {c.path for c in changes if c.path in staying and not is_folder(c.new)}


class _Marks:
    """The places in the workspace that git's settings lead to, by their folded names."""

    def __init__(self, root: str, steps: int) -> None:
        self.root = root
        self._prefix = fold(os.path.join(root, ""))
        self._steps = steps
        self._ways: set[str] = set()  # none may become a link
        self._files: set[str] = set()  # none may change, unless it is a folder
        self._trees: set[str] = set()  # nothing may change in one
        self._tree_depths: set[int] = set()

    def spend(self, size: int = 0) -> None:
        self._steps -= 1 + size // _BYTES_IN_A_STEP
        if self._steps < 0:
            raise _TooInvolvedError

    def way(self, path: str, start: str = "/") -> str:
        """Marks all that leads to a path, and returns its real path."""
        self.spend(len(path))
        return resolve(path, self._visit, start)

    def file(self, path: str, start: str = "/") -> None:
        if name := self._inside(self.way(path, start)):
            self._files.add(name)

    def tree(self, path: str, start: str = "/") -> str:
        self._add_tree(self._inside(real := self.way(path, start)))
        return real

    def holds(self, change: Change) -> bool:
        path = fold(change.path)
        kinds = {state.kind for state in (change.old, change.new) if state is not None}
        if ("link" in kinds and path in self._ways) or (kinds != {"folder"} and path in self._files):
            return True
        names = path.split("/")
        return any("/".join(names[:depth]) in self._trees for depth in self._tree_depths)

    def _visit(self, path: str, is_link: bool) -> None:
        self.spend(len(path))
        if is_link:  # a folder that took its place would be heeded instead
            self._add_tree(self._inside(path))
        elif name := self._inside(path):
            self._ways.add(name)

    def _add_tree(self, name: str) -> None:
        if name:
            self._trees.add(name)
            self._tree_depths.add(name.count("/") + 1)
            if len(self._tree_depths) > _MAX_DEPTHS:  # each costs a look-up for every change
                raise _TooInvolvedError

    def _inside(self, path: str) -> str:
        path = fold(path)
        return path.removeprefix(self._prefix) if path.startswith(self._prefix) else ""


class _Search:
    """Finds the repositories that bear on the workspace, and marks what their settings name."""

    def __init__(self, marks: _Marks) -> None:
        self._marks = marks
        self._looked_in: set[str] = set()
        self._waiting: list[tuple[str, str]] = []  # a git directory, and its working tree if that is known
        self._repositories: dict[str, set[_Named]] = {}
        self._marked: set[tuple[str, str]] = set()
        self._hook_folders: set[str] = set()
        self._files: dict[str, set[_Named]] = {}
        self._search_path = [
            folder
            for folder in dict.fromkeys(os.get_exec_path())
            if not os.path.isabs(folder) or is_within(os.path.realpath(folder), marks.root)
        ]
        pairs = environment_pairs() + [("core.editor", os.environ.get(name)) for name in PROGRAM_VARIABLES]
        pairs.append(("init.templatedir", os.environ.get("GIT_TEMPLATE_DIR")))
        self._user = set(self._named_by(pairs))
        self._user |= self._read([*_all_user_files(), *_paths(self._user, "include")])
        if git_dir := os.environ.get("GIT_DIR"):
            top = os.environ.get("GIT_WORK_TREE", "")
            self._waiting.append((os.path.abspath(git_dir), top and os.path.abspath(top)))

    def has_repository(self) -> bool:
        return bool(self._waiting)

    def look_above(self, folder: str) -> None:
        while folder and folder not in self._looked_in:
            self._marks.spend(len(folder))
            self.look_in(folder)
            folder = os.path.dirname(folder)

    def look_in(self, folder: str) -> None:
        if folder in self._looked_in:
            return
        self._looked_in.add(folder)
        dot_git = os.path.join(folder, ".git")
        if os.path.lexists(dot_git):
            self._waiting.append((pointer(folder, ".git") or dot_git, folder))
        if _is_git_directory(folder):
            self._waiting.append((folder, ""))

    def finish(self, new_tops: Iterable[str]) -> None:
        self._mark(self._user, "/")  # absolute paths count wherever the repositories are
        while self._waiting:
            git_dir, top = self._waiting.pop()
            if git_dir := self._marks.way(git_dir):
                if git_dir not in self._repositories:
                    self._open(git_dir)
                self._mark_working_tree(git_dir, top)
        # A new tree may be a linked worktree of any of them.
        everything = self._user.union(*self._repositories.values())
        for top in new_tops:
            self._mark(everything, self._marks.way(top))

    def _open(self, git_dir: str) -> None:
        """Reads a repository's settings, and queues its working trees and the repositories tied to it."""
        self._marks.tree("commondir", git_dir)
        common = self._marks.way(pointer(git_dir, "commondir") or git_dir) or git_dir
        named = self._read([f"{common}/config", f"{git_dir}/config.worktree"])
        self._repositories[git_dir] = named
        self._mark_hooks("hooks", common)
        # A push runs hooks in the git directory, and in a bare repository all programs run there.
        self._mark({n for n in named | self._user if n[0] != "program" or "/" in n[1]}, git_dir)

        tops = [os.path.join(git_dir, path) for path in _paths(named, "worktree")]
        tops += [os.path.dirname(p) for p in (git_dir, pointer(git_dir, "gitdir")) if p.endswith("/.git")]
        self._waiting += [(git_dir, top) for top in tops]
        self._waiting.append((common, ""))
        folders = [f"{git_dir}/worktrees", f"{git_dir}/modules"]
        while folders:  # a submodule's name may have slashes in it
            for entry in self._entries(folders.pop()):
                if os.path.lexists(f"{entry.path}/HEAD"):
                    self._waiting.append((entry.path, ""))
                elif entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
        self.look_above(os.path.dirname(git_dir))

    def _mark_working_tree(self, git_dir: str, top: str) -> None:
        top = top and self._marks.way(top)
        if not top or (git_dir, top) in self._marked:
            return
        self._marked.add((git_dir, top))
        self._mark(self._repositories[git_dir] | self._user, top)
        for key, path in self._parse(f"{top}/.gitmodules"):
            if path and key.endswith(".path"):
                self._marks.spend(len(path))
                self.look_in(os.path.normpath(os.path.join(top, path)))

    def _mark(self, named: set[_Named], start: str) -> None:
        for kind, path in named:
            if kind == "program":
                self._marks.file(path, start)
            elif kind == "hooks":
                self._mark_hooks(path, start)
            elif kind == "template" and (template := self._marks.tree(path, start)):
                self._marks.tree("config", template)
                self._mark_hooks("hooks", template)

    def _mark_hooks(self, path: str, start: str) -> None:
        folder = self._marks.way(path, start)
        if not folder or folder in self._hook_folders:
            return
        if is_within(start, folder) or is_within(self._marks.root, folder):  # the rest is the project itself
            for name in HOOK_NAMES:
                self._marks.file(name, folder)
            return
        self._hook_folders.add(self._marks.tree(folder))
        # A hook is often a link to a script that is checked in, also from a folder such as pre-commit.d.
        for entry in self._entries(folder):
            for inner in self._entries(entry.path) if entry.is_dir(follow_symlinks=False) else [entry]:
                if inner.is_symlink():
                    self._marks.tree(inner.path)

    def _read(self, files: list[str]) -> set[_Named]:
        """What config files name, with all that they include: the jail can make any condition true."""
        named: set[_Named] = set()
        seen = set()
        while files:
            folder, name = os.path.split(files.pop())
            folder = self._marks.way(folder)  # includes start here, even if the file is a link
            real = self._marks.tree(name, folder)
            if (folder, real) in seen:
                continue
            seen.add((folder, real))
            if real not in self._files:
                self._files[real] = set(self._named_by(self._parse(real)))
            self._marks.spend(len(self._files[real]))
            named |= self._files[real]
            files += [os.path.join(folder, path) for path in _paths(self._files[real], "include")]
        return named

    def _parse(self, file: str) -> list[Pair]:
        data = read_small(file, MAX_FILE + 1)
        if len(data) > MAX_FILE:
            raise _TooInvolvedError
        pairs = parse(data)
        self._marks.spend(len(data) + sum(_BYTES_IN_A_STEP + 2 * len(key) for key, _ in pairs))
        return pairs

    def _named_by(self, pairs: list[Pair]) -> Iterator[_Named]:
        for key, given in pairs:
            # Before version 2.45, git read a tab between words as a space.
            for value in {given, given.replace("\t", " ").replace("\r", " ")} if given else ():
                if key == "core.hookspath":
                    yield "hooks", expand(value)
                elif key == "init.templatedir":
                    yield "template", expand(value)
                elif key == "core.worktree":
                    yield "worktree", value
                elif file := included_file("", key, value):
                    yield "include", file
                elif command := command_in(key, value):
                    for file in files_in(command, self._search_path):
                        self._marks.spend(len(file))
                        yield "program", file

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            for entry in entries:
                self._marks.spend()
                yield entry


def _paths(named: set[_Named], wanted: str) -> list[str]:
    return [path for kind, path in named if kind == wanted]


def _all_user_files() -> list[str]:
    """Also the usual files where a variable names others: the user's next git may run without it."""
    files = [*user_files(), "/etc/gitconfig", xdg_file("config"), expand("~/.gitconfig")]
    if git := shutil.which("git"):
        files += [f"{os.path.dirname(path)}/../etc/gitconfig" for path in (git, os.path.realpath(git))]
    return files


def _is_git_directory(folder: str) -> bool:
    return os.path.lexists(f"{folder}/HEAD") and any(
        os.path.lexists(f"{folder}/{name}") for name in ("objects", "commondir")
    )


def _nearest_folders(root: str) -> Iterator[str]:
    """Folders of the workspace, breadth first, for repositories whose settings reach outside themselves."""
    waiting = deque([root])
    folders, entries_left = _MAX_SEARCHED_FOLDERS, _MAX_SEARCHED_ENTRIES
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in islice(entries, entries_left):
                entries_left -= 1
                if entry.name != ".git" and entry.is_dir(follow_symlinks=False):
                    yield entry.path
                    waiting.append(entry.path)
                    if not (folders := folders - 1):
                        return
