"""Which paths of a workspace the `hide` patterns cover."""

from __future__ import annotations

import os

from .._policy.errors import PolicyError
from .cursor import Cursor, parents, split
from .tree import walk


class Hiding:
    """`paths` maps the topmost paths that matched at the start to whether each is a folder."""

    def __init__(self, folder: str, patterns: tuple[str, ...]) -> None:
        self.paths: dict[str, bool] = {}
        self._spec = None
        if patterns:
            import pathspec

            try:
                self._spec = pathspec.GitIgnoreSpec.from_lines(patterns)
            except ValueError as error:
                raise PolicyError(f"hide: {error}") from None
            self._search(folder)
        self.parents = {parent for path in self.paths for parent in parents(path)}

    def was_hidden(self, path: str) -> bool:
        """Whether the jail started without the host's version of this path."""
        return bool(self.paths) and (path in self.paths or any(p in self.paths for p in parents(path)))

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether the path was hidden, or would have been had it existed."""
        if self._spec is None:
            return False
        return (
            self.was_hidden(path)
            or self._matches(path, is_folder)
            or any(self._matches(parent, True) for parent in parents(path))
        )

    def _matches(self, path: str, is_folder: bool) -> bool:
        assert self._spec is not None
        # pathspec's wildcards stop at a newline, and git's do not.
        return self._spec.match_file(path.replace("\n", "\x01") + ("/" if is_folder else ""))

    def _search(self, folder: str) -> None:
        def hide(path: str, is_folder: bool) -> bool:
            # A folder that cannot be searched may hold a match, so all of it is hidden.
            if self._matches(path, is_folder) or (is_folder and not can_search(path)):
                self.paths[path] = is_folder
            return path in self.paths

        def can_search(path: str) -> bool:
            parent, name = split(path)
            return os.access(name, os.R_OK | os.X_OK, dir_fd=cursor.folder(parent), effective_ids=True)

        with Cursor.at(folder) as cursor:
            for _ in walk(cursor, skip=hide):
                pass
