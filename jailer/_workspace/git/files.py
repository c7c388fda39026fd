"""Reading a git directory's own files, without running git and without following a link."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator

from ..content import Spool
from ..cursor import Cursor, join
from ..entries import walk
from ..state import State, read_state
from .config_scopes import Settings
from .config_syntax import parse
from .names import STATE
from .pointers import named_in, read_small

_STATE_FOLDER = re.compile(r"(refs|rebase-merge|rebase-apply)(/.*)?|reftable|sequencer|logs|logs/refs")
_MAX_NESTED = 1000


def own_settings(git_dir: str) -> Settings:
    """What the directory's own files say, with no include followed."""
    files = (read_small(f"{git_dir}/{name}") for name in ("config", "config.worktree"))
    return Settings([pair for data in files for pair in parse(data)])


def working_tree_of(git_dir: str) -> str | None:
    """The working tree that a linked worktree's or a submodule's git directory points back at."""
    if pointer := named_in(git_dir, "gitdir"):
        return os.path.dirname(pointer) if os.path.basename(pointer) == ".git" else None
    tree = own_settings(git_dir).get("core.worktree")
    return os.path.realpath(os.path.join(git_dir, tree)) if tree and "\0" not in tree else None


def kind_at(cursor: Cursor | None, path: str) -> int | None:
    """The type bits of a path's mode. None if it is missing or out of reach, or if its tree is gone."""
    try:
        status = cursor.stat(path) if cursor else None
    except PermissionError:
        return None
    return status and stat.S_IFMT(status.st_mode)


def is_git_dir(cursor: Cursor | None, folder: str) -> bool:
    """By git's own test, but for the content of HEAD."""
    if kind_at(cursor, join(folder, "HEAD")) in (None, stat.S_IFDIR):
        return False
    objects, refs, linked = (kind_at(cursor, join(folder, name)) for name in ("objects", "refs", "commondir"))
    return bool(linked or (objects and refs))


def nested_git_dirs(cursor: Cursor, git_dir: str, kinds: tuple[str, ...]) -> Iterator[str]:
    """The git directories in the folders `kinds` of one ("modules", "worktrees"), and in theirs."""
    pending = [join(git_dir, kind) for kind in kinds]
    for _ in range(_MAX_NESTED):
        if not pending:
            return
        folder = pending.pop()
        if is_git_dir(cursor, folder):
            yield folder
            pending += [join(folder, kind) for kind in kinds]
        elif kind_at(cursor, folder) == stat.S_IFDIR:  # a submodule's name may have slashes in it
            pending += [join(folder, name) for name in cursor.names(folder)]


def state_paths(cursor: Cursor, git_dir: str) -> Iterator[tuple[str, os.stat_result]]:
    """The files that say where the repository stands, by their names within the git directory."""
    start = len(join(git_dir, ""))

    def skip(path: str, is_folder: bool) -> bool:
        return not (_STATE_FOLDER if is_folder else STATE).fullmatch(path[start:])

    for path, status in walk(cursor, git_dir, skip):
        if stat.S_ISREG(status.st_mode):
            yield path[start:], status


def read_state_files(git_dir: str, spool: Spool) -> dict[str, State]:
    """Those files of a git directory on the host. A missing directory has none."""
    if not os.path.isdir(git_dir):
        return {}
    with Cursor.at(git_dir) as cursor:
        states = ((name, read_state(cursor, name, status, spool)) for name, status in state_paths(cursor, ""))
        return {name: state for name, state in states if state}
