"""Which git directory each changed path lies in, and what the host has in that place."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ..._base.paths import is_within
from ..cursor import Cursor, join, parents, split
from ..state import ABSENT, Change, State, is_folder
from .files import is_git_dir, kind_at, working_tree_of
from .names import passes_for_git
from .outer import COMMON, Outer, find_outer
from .pointers import MAX_POINTER, named_in, pointer_in

_WORKTREE = re.compile(r"worktrees/[^/]+")
_MAX_POINTER_DEPTH = 32
_MAX_POINTERS = 1000


class GitDir(NamedTuple):
    """One git directory. All paths but `host` are relative to the workspace, as the jail has them."""

    path: str
    host: str
    common: str  # the directory that has the refs and objects: its own path, but for a linked worktree
    tree: str | None  # its working tree, if that is in the workspace
    exists: bool  # on the host
    problem: str = ""  # why nothing of it can cross

    def name_of(self, path: str) -> str:
        return path[len(join(self.path, "")) :]

    @property
    def is_linked(self) -> bool:
        return self.common != self.path


class GitDirs:
    """Finds git directories among the host's files and a jail's changes. `host` is None if it is gone."""

    def __init__(
        self, root: str, host: Cursor | None, changes: Sequence[Change], start: Mapping[str, State]
    ) -> None:
        self._root, self._host, self._start = root, host, start
        self._changes = {change.path: change for change in changes}
        self._found: dict[str, GitDir | None] = {}
        self._outer: Outer | None = None
        if ".git/HEAD" in start and ".git" not in self._changes and kind_at(host, ".git") == stat.S_IFREG:
            self._outer = find_outer(root)
        # The `.git` files that the jail made, by the folder that each is in.
        pointers = (
            (split(path)[0], target)
            for path, base, _, new in changes
            if split(path)[1] == ".git" and base == ABSENT and new and new.kind == "file"
            if new.size < MAX_POINTER and (target := pointer_in(new.data()))
        )
        self.pointers = dict(islice(pointers, _MAX_POINTERS))  # the rest are held back
        self._pointing: dict[str, str] = {}  # a git directory -> the folder whose new `.git` file names it
        for tree, target in self.pointers.items():
            # An absolute path begins with the workspace's as the jail knew it, which may not be the host's.
            names = target.split("/")[-_MAX_POINTER_DEPTH:]
            ends = ("/".join(names[at:]) for at in range(len(names)))
            for path in ends if target.startswith("/") else [os.path.normpath(join(tree, target))]:
                if tree and not passes_for_git(tree) and join(path, "HEAD") in self._changes:
                    self._pointing.setdefault(path, tree)
                    break

    def around(self, change: Change) -> GitDir | None:
        """The innermost git directory that a changed path is in, or is."""
        whole = is_folder(change.new) or is_folder(change.old)
        return self.at(change.path if whole else split(change.path)[0])

    def at(self, folder: str) -> GitDir | None:
        if folder not in self._found:
            above = self.at(split(folder)[0]) if folder else None
            self._found[folder] = (self._nested(folder, above) if above else self._outermost(folder)) or above
        return self._found[folder]

    def _outermost(self, folder: str) -> GitDir | None:
        parent, name = split(folder)
        host = os.path.join(self._root, folder).rstrip("/")
        if folder == ".git" and self._outer:
            linked = self._outer.common != self._outer.git_dir
            return GitDir(folder, self._outer.git_dir, COMMON if linked else folder, "", True)
        exists = is_git_dir(self._host, folder)
        if name == ".git":
            return self._judged(GitDir(folder, host, folder, parent, exists))
        if exists and not kind_at(self._host, join(folder, ".git")):
            separate = named_in(self._root, ".git") == host  # as `git init --separate-git-dir` leaves it
            return self._judged(GitDir(folder, host, folder, "" if separate else None, True))
        made = [self._changes.get(join(folder, part)) for part in ("HEAD", "objects", "refs")]
        if folder and all(change and change.new for change in made) and _is_vacant(host):
            return self._judged(GitDir(folder, host, folder, None, False))
        return None

    def _nested(self, folder: str, above: GitDir) -> GitDir | None:
        name = above.name_of(folder)
        host = f"{above.host}/{name}"
        if self._outer and folder == above.common:
            return GitDir(folder, self._outer.common, folder, None, True)
        linked = bool(_WORKTREE.fullmatch(name)) and not above.is_linked
        if above.problem or not (linked or name.startswith("modules/")):
            return None
        common, head = above.path if linked else folder, self._changes.get(f"{folder}/HEAD")
        exists = os.path.lexists(f"{host}/HEAD")
        if not (exists or (head and head.new)):
            return None
        if os.path.realpath(host) != host:
            return GitDir(folder, host, common, None, False, "the way to it on the host has a link")
        if exists:
            return self._judged(GitDir(folder, host, common, self._tree_of(folder, host), True), above.host)
        if os.path.lexists(host):
            return None
        tree = self._pointing.get(folder)
        if linked and tree is None:
            return GitDir(folder, host, common, None, False, "its working tree is not in the workspace")
        return self._judged(GitDir(folder, host, common, tree, False))

    def _tree_of(self, folder: str, host: str) -> str | None:
        """The working tree that it names, if that is in the workspace and names it too."""
        top = working_tree_of(host)
        if top is None or not is_within(top, self._root):
            return None
        tree = top[len(self._root) + 1 :]
        if join(tree, ".git") in self._changes:
            return tree if self._pointing.get(folder) == tree else None
        return tree if named_in(top, ".git") == host else None

    def _judged(self, found: GitDir, above: str = "") -> GitDir:
        """With its problem, if it has one."""
        essential = (self._changes.get(join(found.path, name)) for name in ("HEAD", "objects", "refs"))
        head = self._changes.get(join(found.path, "HEAD"))
        if any(change and (change.new is None or change.new.kind == "link") for change in essential):
            problem = "the jail removed the repository"
        elif passes_for_git(split(found.path)[0] if found.path.endswith(".git") else found.path) and not any(
            self._found.get(parent) for parent in parents(found.path)
        ):
            problem = "its name could pass for another repository's"
        elif found.exists:
            is_sound = named_in(found.host, "commondir") == (above if found.is_linked else None)
            problem = "" if is_sound else "on the host it points at another repository"
        elif self._host is None or not (head and head.base == ABSENT and _is_vacant(found.host)):
            problem = "the host has no repository there, and none can be made"
        else:
            problem = ""
        return found._replace(problem=problem)


def _is_vacant(path: str) -> bool:
    """Whether the host has nothing there but, at most, an empty folder."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode) and not os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False
