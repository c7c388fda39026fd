"""Walking a workspace without its ignored paths, and finding what differs from a copy's baseline."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from .baseline import Baseline, Stamps
from .cursor import Cursor, join, split
from .entries import Skip, walk

if TYPE_CHECKING:
    from .ignoring import Ignoring

_FEW = 32


class Scan:
    """One look at the jail's files or the host's."""

    def __init__(self, baseline: Baseline, cursor: Cursor, ignoring: Ignoring | None) -> None:
        self._baseline, self._cursor, self._ignoring = baseline, cursor, ignoring
        self.with_ignored: set[str] = set()  # folders that hold an ignored path
        self._listed: dict[str, Collection[str]] = {}  # folder -> its known names that are missing
        self._untouched: set[str] = set()
        self._unfiltered: set[str] = set()  # folders whose ignored names were not left out beforehand

    def is_ignored(self, path: str, is_folder: bool) -> bool:
        return self._ignoring is not None and self._ignoring.skips(path, is_folder)

    def walk(self, skip: Skip | None = None) -> Iterator[tuple[str, os.stat_result]]:
        return walk(self._cursor, skip=skip, listing=self._names)

    def _names(self, folder: str) -> list[str]:
        known = self._baseline.names.get(folder, ())
        if folder in self._untouched and f"/{folder[:-3]}".endswith("/.git/objects"):
            return []  # git adds and removes loose objects, and never rewrites one
        if folder in self._untouched and len(known) <= _FEW:
            # It has the names that it had, and to look at a few costs less than to read its ignore rules.
            self._unfiltered.add(folder)
            return sorted(known)
        if self._ignoring is None:
            everything = kept = self._cursor.names(folder)
        else:
            folders, files = self._cursor.folders_and_files(folder)
            everything = folders + files
            kept = [name for name in folders if not self._ignoring.skips(join(folder, name), True)]
            kept = sorted({*kept, *self._ignoring.kept(folder, files)})
            if len(kept) < len(everything):
                self.with_ignored.add(folder)
        if self._baseline.is_copy:
            self._listed[folder] = set(known).difference(everything) if known else ()
        return kept

    def differences(
        self, stamps: Stamps, stamp: Callable[[os.stat_result], tuple[int, ...]], skip: Skip | None = None
    ) -> Iterator[tuple[str, os.stat_result | None]]:
        """The paths whose stamps are not as noted, and then, with None, the known paths that are gone."""
        baseline, gone = self._baseline, []
        elsewhere = {*baseline.resumed, *baseline.git.files}  # these need not be among its names

        def is_passed_over(path: str, is_folder: bool) -> bool:
            if is_folder and split(path)[0] in self._unfiltered and self.is_ignored(path, True):
                return True
            return skip is not None and skip(path, is_folder)

        for path, status in self.walk(is_passed_over):
            is_folder = stat.S_ISDIR(status.st_mode)
            if stamps.get(path) == stamp(status) and path not in elsewhere:
                self._untouched.add(path)
            elif split(path)[0] not in self._unfiltered or not self.is_ignored(path, is_folder):
                elsewhere.discard(path)
                yield path, status
                if not is_folder:
                    gone += [join(path, name) for name in baseline.names.get(path, ())]
        gone += [join(folder, name) for folder, names in self._listed.items() for name in names]
        for path in gone:  # it grows as folders are met
            if not self._is_passed_over(path, skip):
                gone += [join(path, name) for name in baseline.names.get(path, ())]
                yield path, None
        for path in sorted(elsewhere.difference(gone)):
            if not self._is_passed_over(path, skip):
                with suppress(PermissionError):
                    if self._cursor.stat(path) is None:
                        yield path, None

    def _is_passed_over(self, path: str, skip: Skip | None) -> bool:
        is_folder = (self._baseline.known(path) or "").startswith("folder")
        return (skip is not None and skip(path, is_folder)) or self.is_ignored(path, is_folder)
