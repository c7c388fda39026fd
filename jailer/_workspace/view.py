"""The ignore rules and the tracked paths of a workspace, read as the jail sees them."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from .baseline import Baseline
from .compare import OPAQUE
from .cursor import Cursor, join, parents
from .entries import read_chunks
from .git.files import kind_at
from .git.index import tracked_paths
from .git.names import INDEX
from .git.pointers import pointer_in, read_small
from .ignoring import MAX_FILE, MAX_INDEX, MAX_INDEXES


class View:
    """`jail` is the copy, or the overlay's upper layer."""

    def __init__(self, baseline: Baseline, jail: Cursor, host: Cursor) -> None:
        self._baseline, self._jail, self._host = baseline, jail, host

    def _side(self, path: str) -> Cursor | None:
        """Whose file the jail sees at a path."""
        if self._jail.may_have(path) and self._jail.stat(path) is not None:
            return self._jail
        if self._baseline.is_copy or not self._host.may_have(path):
            return None
        if kind_at(self._host, path) is None or self._baseline.hiding.was_hidden(path):
            return None
        for folder in parents(path):
            kind = kind_at(self._jail, folder)
            if kind is not None and (kind != stat.S_IFDIR or self._jail.attribute(folder, OPAQUE) == b"y"):
                return None
        return self._host

    def read(self, path: str, limit: int = MAX_FILE + 1) -> bytes | None:
        side = self._side(path)
        if side is None or kind_at(side, path) != stat.S_IFREG:
            return None
        with suppress(PermissionError), side.file(path) as opened:
            return b"".join(read_chunks(opened[0], limit)) if opened else None
        return None

    def tracked(self, folder: str) -> Collection[str] | None:
        """What either side tracks, so that no edit is lost because one of them took a path out."""
        git_dir, root = join(folder, ".git"), self._baseline.root
        if self._side(git_dir) is None:
            return None
        if target := pointer_in(self.read(git_dir) or b""):
            git_dir = os.path.relpath(os.path.realpath(os.path.join(root, folder, target)), root)
        names = {"index"}
        is_inside = not git_dir.startswith("..")
        for side in (self._jail, self._host) if is_inside else ():
            with suppress(PermissionError):
                names.update(filter(INDEX.fullmatch, side.names(git_dir)))
        indexes = set()
        for name in sorted(names)[:MAX_INDEXES]:
            path = f"{git_dir}/{name}"
            first = self._baseline.git.files.get(path)
            indexes.add(first.data() if first else read_small(f"{root}/{path}", MAX_INDEX))
            indexes.add((is_inside and self.read(path, MAX_INDEX)) or b"")
        found = [_paths_in(data) for data in indexes if data]
        return found[0] if len(found) == 1 else set().union(*found)


@lru_cache(maxsize=2)
def _paths_in(index: bytes) -> set[str]:
    """An index does not say how long its ids are, but it can be read with only one of the two lengths."""
    for id_size in (20, 32):
        with suppress(ValueError):
            return tracked_paths(index, id_size)
    return set()
