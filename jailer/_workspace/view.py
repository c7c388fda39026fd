"""The ignore rules and the tracked paths of a workspace, read as the jail sees them."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from .._base.units import MIB
from .._host.layers import OPAQUE
from .baseline import Baseline
from .cursor import Cursor, join, parents
from .entries import read_chunks
from .git.files import kind_at
from .git.index import TooLargeError, tracked_paths
from .git.names import INDEX
from .git.pointers import pointer_in, read_small
from .ignoring import MAX_FILE, MAX_INDEX, MAX_INDEXES

MAX_TRACKED = 192 * MIB  # in one look: the indexes that the jail wrote, and their paths in memory

_MAX_NAMES = 64 * MIB  # in one of them


class View:
    """`jail` is the copy, or the overlay's upper layer."""

    def __init__(self, baseline: Baseline, jail: Cursor, host: Cursor) -> None:
        self._baseline, self._jail, self._host = baseline, jail, host
        self._room = MAX_TRACKED
        self._tracked: dict[str, set[str]] = {}  # by git directory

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
        """What either side tracks, so that no edit is lost because one of them took a path out.

        Raises TooLargeError once the jail's indexes have taken their room.
        """
        git_dir, root = join(folder, ".git"), self._baseline.root
        if self._side(git_dir) is None:
            return None
        if target := pointer_in(self.read(git_dir) or b""):
            git_dir = os.path.relpath(os.path.realpath(os.path.join(root, folder, target)), root)
        if git_dir in self._tracked:  # any number of `.git` files can name it
            self._fill(_size_of(self._tracked[git_dir]))
        else:
            self._tracked[git_dir] = self._in_indexes(git_dir)
        return self._tracked[git_dir]

    def _in_indexes(self, git_dir: str) -> set[str]:
        names = {"index"}
        is_inside = not git_dir.startswith("..")
        for side in (self._jail, self._host) if is_inside else ():
            with suppress(PermissionError):
                names.update(filter(INDEX.fullmatch, side.names(git_dir)))
        found = []
        for name in sorted(names)[:MAX_INDEXES]:
            path = f"{git_dir}/{name}"
            first = self._baseline.git.files.get(path)
            on_host = first.data() if first else read_small(f"{self._baseline.root}/{path}", MAX_INDEX)
            if on_host:
                with suppress(TooLargeError):
                    found.append(_paths_in(on_host))
            if is_inside and (data := self._index_of_jail(path, len(on_host))) and data != on_host:
                self._fill(len(data))
                found.append(_paths_in(data, _MAX_NAMES))
                self._fill(_size_of(found[-1]))
        return found[0] if len(found) == 1 else set().union(*found)

    def _index_of_jail(self, path: str, size_on_host: int) -> bytes | None:
        limit = max(self._room, size_on_host)
        if (status := self._jail.stat(path)) and status.st_size > limit:
            raise TooLargeError
        return self.read(path, limit + 1)

    def _fill(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLargeError


def _size_of(paths: set[str]) -> int:
    return sum(map(sys.getsizeof, paths))


@lru_cache(maxsize=2)
def _paths_in(index: bytes, room: int | None = None) -> set[str]:
    """An index does not say how long its ids are, but it can be read with only one of the two lengths."""
    for id_size in (20, 32):
        try:
            return tracked_paths(index, id_size, room)
        except TooLargeError:
            raise
        except ValueError:
            continue
    return set()
