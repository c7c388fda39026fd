"""Which paths of a workspace the `hide` patterns cover."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .cursor import Cursor, folders_above, split
from .entries import walk

if TYPE_CHECKING:
    from .._policy.patterns import HidePatterns

_FOLDERS_REMEMBERED = 4096


class Hiding:
    """`paths` maps the topmost paths that matched at the start to whether each is a folder."""

    def __init__(self, folder: str, patterns: tuple[str, ...]) -> None:
        self.paths: dict[str, bool] = {}
        self._patterns: HidePatterns | None = None
        self._covered: dict[str, bool] = {}  # recent folders, so that their files cost one match each
        if patterns:
            from .._policy.patterns import hide_patterns

            self._patterns = hide_patterns(tuple(patterns))
            self._search(folder, self._patterns)
        self.parents = folders_above(self.paths)

    def with_paths(self, paths: Mapping[str, bool]) -> Hiding:
        more = copy.copy(self)
        more.paths = {**self.paths, **paths}
        more.parents, more._covered = folders_above(more.paths), {}
        return more

    def was_hidden(self, path: str) -> bool:
        """Whether the jail started without the host's version of this path."""
        end = path.find("/")
        while end >= 0 and path[:end] in self.parents:
            end = path.find("/", end + 1)
        return (path if end < 0 else path[:end]) in self.paths

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether the path was hidden, or would have been had it existed."""
        if self._patterns is None:
            return False
        if self.was_hidden(path) or self._patterns.match(path, is_folder):
            return True
        if len(self._covered) > _FOLDERS_REMEMBERED:
            self._covered = {}
        known, unknown, folder = self._covered, [], split(path)[0]
        while folder and folder not in known:
            unknown.append(folder)
            folder = split(folder)[0]
        covered = known.get(folder, False)
        for folder in reversed(unknown):
            covered = known[folder] = covered or self._patterns.match(folder, True)
        return covered

    def _search(self, folder: str, patterns: HidePatterns) -> None:
        def hide(path: str, is_folder: bool) -> bool:
            # A folder that cannot be searched may hold a match, so all of it is hidden.
            if patterns.match(path, is_folder) or (is_folder and not can_search(path)):
                self.paths[path] = is_folder
            return path in self.paths

        def can_search(path: str) -> bool:
            parent, name = split(path)
            return os.access(name, os.R_OK | os.X_OK, dir_fd=cursor.folder(parent), effective_ids=True)

        with Cursor.at(folder) as cursor:
            for _ in walk(cursor, skip=hide):
                pass
