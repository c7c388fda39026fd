"""Changes outside any git directory that could yet make git see one, or mislead it."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator, Sequence
from functools import cache

from ..cursor import Cursor, join, split
from ..state import Change, is_folder
from .files import kind_at
from .names import fold, passes_for_git

# Git takes any folder for a repository that has a HEAD, and either `commondir` or both of the others.
_MAKING = ("head", "objects", "refs", "commondir")
# What git would then obey. A rebase's list of steps can hold commands.
_OBEYED = re.compile(r"config(\.worktree)?|commondir|gitdir|hooks|rebase-merge|rebase-apply|sequencer")


def lookalikes(changes: Sequence[Change], host: Cursor | None) -> Iterator[str]:
    """The paths to hold back."""
    coming = set()  # (folder, folded name)
    for path, _, _, new in changes:
        folder, name = split(path)
        if new is not None and not (fold(name) == "head" and is_folder(new)):
            coming.add((folder, fold(name)))

    def on_host(folder: str, name: str) -> bool:
        return kind_at(host, join(folder, name)) is not None

    @cache
    def has(folder: str, name: str) -> bool:
        if (folder, name) in coming:
            return True
        if name == "head":
            return kind_at(host, join(folder, "HEAD")) not in (None, stat.S_IFDIR)
        return on_host(folder, name)

    @cache
    def is_held(path: str) -> bool:
        folder, name = split(path)
        if folder and is_held(folder):
            return True
        name = fold(name)
        if (name not in _MAKING and not _OBEYED.fullmatch(name)) or not has(folder, "head"):
            return False
        is_new_head = name == "head" and not on_host(folder, "HEAD")
        if is_new_head and any(on_host(folder, other) for other in ("config", "commondir", "hooks")):
            return True
        whole = has(folder, "commondir") or (has(folder, "objects") and has(folder, "refs"))
        return whole or name not in _MAKING

    for path, _, _, new in changes:
        is_linked_modules = new and new.kind == "link" and fold(split(path)[1]) == ".gitmodules"
        if passes_for_git(path) or is_held(path) or is_linked_modules:
            yield path
