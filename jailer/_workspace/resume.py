"""Laying saved changes over a workspace as the host has it now."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator

from .baseline import Baseline
from .cursor import Cursor, parents
from .state import ABSENT, UNKNOWN
from .tree import Entry, walk


def replay(baseline: Baseline, saved: Iterable[Entry]) -> Iterator[Entry]:
    """Entries that turn the jail's fresh view of the host into one that has `saved`, parents first, in it."""
    with Cursor.at(baseline.root) as host:
        view = _View(baseline, host)
        for entry in saved:
            if entry.kind != "removed":
                for parent in reversed(list(parents(entry.path))):
                    if not view.is_folder(parent):  # the host took it away since
                        baseline.resumed[parent] = UNKNOWN
                        yield from view.put(Entry(parent, "folder", 0o755, entry.mtime_ns))
            yield from view.put(entry)


class _View:
    """What the jail has at each path while the entries are replayed."""

    def __init__(self, baseline: Baseline, host: Cursor) -> None:
        self._baseline = baseline
        self._host = host
        self._cleared: set[str] = set()  # nothing of the host's is left at or beneath these
        self._folders: set[str] = set()

    def is_folder(self, path: str) -> bool:
        if path not in self._folders and (status := self._from_host(path)) and stat.S_ISDIR(status.st_mode):
            self._folders.add(path)
        return path in self._folders

    def put(self, entry: Entry) -> Iterator[Entry]:
        path = entry.path
        if not (entry.kind == "folder" and self.is_folder(path)):
            if status := self._from_host(path):
                if stat.S_ISDIR(status.st_mode):
                    inside = walk(self._host, path, lambda child, _: self._baseline.hiding.was_hidden(child))
                    for child in reversed([child for child, status in inside if self._arrived(status)]):
                        # If the first jail did not delete it, it is new on the host, and not ours to delete.
                        self._baseline.resumed.setdefault(child, ABSENT)
                        yield Entry(child, "removed")
                yield Entry(path, "removed")
            self._cleared.add(path)
        if entry.kind == "folder":
            self._folders.add(path)
        if entry.kind != "removed":
            yield entry

    def _from_host(self, path: str) -> os.stat_result | None:
        if self._baseline.hiding.was_hidden(path) or not self._cleared.isdisjoint([path, *parents(path)]):
            return None
        status = self._host.stat(path)
        return status if status is not None and self._arrived(status) else None

    def _arrived(self, status: os.stat_result) -> bool:
        ordinary = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        return ordinary or not self._baseline.is_copy
