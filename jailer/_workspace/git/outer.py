"""The git directory of a workspace that is a linked worktree or a submodule, which lies outside it.

The jail gets a folder of its own in place of the `.git` file. That folder holds a copy of the refs and the
index, and generated settings. It borrows the host's objects, which are shared read-only.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ..content import Spool
from ..cursor import Cursor
from ..state import State, file_state
from .config import shared_settings
from .config_syntax import render
from .files import is_git_dir, nested_git_dirs, own_settings, read_state_files, working_tree_of
from .pointers import named_in, read_small

COMMON = ".git/common"  # in the jail, for a linked worktree
_MAX_SUBMODULES = 64  # each takes up to two of the paths that a jail can share
_RULES = ("info/exclude", "info/attributes", "info/sparse-checkout")


class Outer(NamedTuple):
    """Real paths on the host. They differ only for a linked worktree."""

    git_dir: str
    common: str

    def on_host(self, path: str) -> str:
        """Where the host has what the jail has at a path beneath `.git`."""
        if self.common != self.git_dir and f"{path}/".startswith(f"{COMMON}/"):
            return self.common + path.removeprefix(COMMON)
        return self.git_dir + path.removeprefix(".git")


def find_outer(root: str) -> Outer | None:
    """Anyone can write a `.git` file, so it counts only if the directory that it names points back."""
    git_dir = _target_of(root)
    if git_dir is None or _overlap(git_dir, root) or working_tree_of(git_dir) != root:
        return None
    common = named_in(git_dir, "commondir")
    if common:
        in_place, back = os.path.dirname(git_dir) == f"{common}/worktrees", "gitdir"
    else:
        above = [git_dir[:at] for at in range(len(git_dir)) if git_dir.startswith("/modules/", at)]
        in_place, back = any(map(_is_git_dir, above)), "config"
    common = common or git_dir
    if not in_place or _overlap(common, root) or not _is_git_dir(common):
        return None
    try:
        owners = {os.lstat(path).st_uid for path in (common, git_dir, f"{git_dir}/{back}")}
    except OSError:
        return None
    return Outer(git_dir, common) if owners == {os.geteuid()} else None


class StandIn:
    """What the jail gets in place of an outer git directory."""

    def __init__(self, root: str, outer: Outer, spool: Spool) -> None:
        self.files: dict[str, State] = {}  # by their paths in the workspace
        self.folders: list[str] = []  # those that git needs even when they are empty
        self.git_dirs: list[str] = []
        self.shared: list[str] = []  # host folders, read-only at their own paths
        self._spool = spool
        if outer.common == outer.git_dir:
            self._add(".git", outer.git_dir)
        else:
            self._add(COMMON, outer.common)
            self._add(".git", outer.git_dir, linked=True)
        for path, tree in list(_submodules(root, outer))[:_MAX_SUBMODULES]:
            self._add(path, outer.on_host(path), tree=tree)
            self._write(f"{tree}/.git", os.fsencode(f"gitdir: {os.path.relpath(f'/{path}', f'/{tree}')}\n"))

    def _add(self, path: str, host: str, *, linked: bool = False, tree: str | None = None) -> None:
        self.git_dirs.append(path)
        self.files |= {f"{path}/{name}": state for name, state in read_state_files(host, self._spool).items()}
        for name in _RULES:
            if _has_no_link(f"{host}/{name}"):
                self._write(f"{path}/{name}", read_small(f"{host}/{name}"))
        if linked:
            self._write(f"{path}/commondir", b"common\n")
            return
        settings = shared_settings(own_settings(host))
        if os.path.isdir(f"{host}/lfs"):
            settings.append(("lfs.repositoryformatversion", "0"))
        if tree is not None:
            settings.append(("core.worktree", os.path.relpath(f"/{tree}", f"/{path}")))
        self._write(f"{path}/config", render(settings))
        self.folders.append(f"{path}/refs")
        # git-lfs looks for content beside each alternate.
        self.shared += filter(_has_no_link, (f"{host}/objects", f"{host}/lfs/objects"))
        self._write(f"{path}/objects/info/alternates", os.fsencode(f"{host}/objects\n"))

    def _write(self, path: str, data: bytes) -> None:
        self.files[path] = file_state(data)


def _submodules(root: str, outer: Outer) -> Iterator[tuple[str, str]]:
    """(git directory, working tree) of each submodule that is checked out, as the jail has them."""
    with Cursor.at(outer.git_dir) as cursor:
        for name in nested_git_dirs(cursor, "", ("modules",)):
            host = f"{outer.git_dir}/{name}"
            tree = working_tree_of(host)
            if tree and tree.startswith(f"{root}/") and _target_of(tree) == host:
                yield f".git/{name}", tree.removeprefix(f"{root}/")


def _target_of(tree: str) -> str | None:
    return None if os.path.islink(f"{tree}/.git") else named_in(tree, ".git")


def _is_git_dir(folder: str) -> bool:
    if not os.path.isdir(folder):
        return False
    with Cursor.at(folder) as cursor:
        return is_git_dir(cursor, "")


def _has_no_link(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _overlap(one: str, other: str) -> bool:
    return os.path.commonpath([one, other]) in (one, other)
