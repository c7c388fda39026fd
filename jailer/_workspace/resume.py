"""Laying saved changes over a workspace as the host has it now."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence

from .baseline import Baseline
from .cursor import Cursor, parents
from .entries import ORDINARY, PERMISSIONS, Entry, walk
from .state import ABSENT, UNKNOWN, key, state_of


def replay(baseline: Baseline, saved: Sequence[Entry]) -> Iterator[Entry]:
    """Entries that turn the jail's fresh view of the host into one that has `saved`, parents first, in it.

    All removals come first, since the first jail may have needed the room that they made.
    """
    additions: list[Entry] = []
    with Cursor.at(baseline.root) as host:
        view = _View(baseline, host)
        for entry in saved:
            for parent in reversed(list(parents(entry.path))):
                if view.is_folder(parent):
                    yield from view.open(parent)
                elif entry.kind != "removed":  # the host took it away since
                    baseline.resume({parent: UNKNOWN})
                    additions.append(Entry(parent, "folder", 0o755, entry.mtime_ns))
                    yield from view.make_room(additions[-1])
            yield from view.make_room(entry)
            if entry.kind != "removed":
                additions.append(entry)
        for entry in additions:
            if entry.kind == "file" and entry.target and view.has_same_file(entry.target, entry):
                entry = entry._replace(kind="hardlink")
            yield entry


class _View:
    """What the jail has at each path while the entries are replayed."""

    def __init__(self, baseline: Baseline, host: Cursor) -> None:
        self._baseline = baseline
        self._host = host
        self._cleared: set[str] = set()  # nothing of the host's is left at or beneath these
        self._folders: set[str] = set()
        self._opened: set[str] = set()

    def is_folder(self, path: str) -> bool:
        if path not in self._folders and (status := self._from_host(path)) and stat.S_ISDIR(status.st_mode):
            self._folders.add(path)
        return path in self._folders

    def has_same_file(self, path: str, entry: Entry) -> bool:
        """Whether the jail's copy of the host has the entry's content and mode at `path`."""
        if not self._baseline.is_copy or self._from_host(path) is None:
            return False
        state = state_of(entry.chunks(), entry.size, None)._replace(mode=entry.mode)
        return self._baseline.keys.get(path) == key(state)

    def open(self, folder: str) -> Iterator[Entry]:
        """An entry for a read-only folder of the host's, which keeps it writable until the replay ends."""
        if folder not in self._opened:
            self._opened.add(folder)
            if (status := self._from_host(folder)) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                yield Entry(folder, "folder", status.st_mode & PERMISSIONS, status.st_mtime_ns)

    def make_room(self, entry: Entry) -> Iterator[Entry]:
        """Remove whatever of the host's is in the entry's way."""
        path = entry.path
        if not (entry.kind == "folder" and self.is_folder(path)):
            if status := self._from_host(path):
                if stat.S_ISDIR(status.st_mode):
                    yield from self._empty(path)
                yield Entry(path, "removed")
            self._cleared.add(path)
        if entry.kind == "folder":
            self._folders.add(path)

    def _empty(self, folder: str) -> Iterator[Entry]:
        yield from self.open(folder)
        inside = []
        for path, status in walk(self._host, folder, lambda path, _: self._baseline.hiding.was_hidden(path)):
            if stat.S_ISDIR(status.st_mode):
                yield from self.open(path)
            if self._arrived(status):
                inside.append(path)
        for path in reversed(inside):
            # If the first jail did not delete it, it is new on the host, and not ours to delete.
            self._baseline.resume({path: self._baseline.resumed.get(path, ABSENT)})
            yield Entry(path, "removed")

    def _from_host(self, path: str) -> os.stat_result | None:
        if self._baseline.hiding.was_hidden(path) or not self._cleared.isdisjoint([path, *parents(path)]):
            return None
        status = self._host.stat(path)
        return status if status is not None and self._arrived(status) else None

    def _arrived(self, status: os.stat_result) -> bool:
        return stat.S_IFMT(status.st_mode) in ORDINARY or not self._baseline.is_copy
