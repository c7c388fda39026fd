"""Many lookups in a stack of unpacked layers, as overlayfs would answer them. No link is followed."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from .._host.ids import IdMap
from .._host.layers import is_opaque, is_whiteout
from .bounds import Effort

_REMEMBERED = 1024  # folders


class Stack:
    """Layers that do not change, the topmost first. A path is "." or starts with "./"."""

    def __init__(self, layers: Sequence[str], ids: IdMap | None, effort: Effort | None = None) -> None:
        self.ids = ids
        self._layers = tuple(layers)
        self._effort = effort
        self._merged: dict[str, tuple[str, ...]] = {}

    def look(self, path: str) -> tuple[int | None, str]:
        """The kind of file at a path, if there is one, and its place on the host."""
        for layer in self._having(path.rpartition("/")[0]) if self._layers else ():
            if status := self._status(layer + path[1:]):
                return None if is_whiteout(status) else stat.S_IFMT(status.st_mode), layer + path[1:]
        return None, ""

    def listing(self, folder: str) -> list[str]:
        shown: dict[str, bool] = {}
        for layer in self._having(folder):
            with os.scandir(layer + folder[1:]) as children:
                for child in children:
                    self._count()
                    if child.name not in shown:
                        is_plain = child.is_symlink() or child.is_file() or child.is_dir()
                        shown[child.name] = is_plain or not is_whiteout(child.stat())
        return sorted(name for name in shown if shown[name])

    def _having(self, folder: str) -> tuple[str, ...]:
        """The layers whose folders of this name are merged."""
        if folder in ("", "."):
            return self._layers
        if folder not in self._merged:
            found = []
            for layer in self._having(folder.rpartition("/")[0]):
                if status := self._status(layer + folder[1:]):
                    if not stat.S_ISDIR(status.st_mode):
                        break
                    found.append(layer)
                    if is_opaque(layer + folder[1:]):
                        break
            if len(self._merged) >= _REMEMBERED:
                self._merged.clear()
            self._merged[folder] = tuple(found)
        return self._merged[folder]

    def _status(self, place: str) -> os.stat_result | None:
        self._count()
        try:
            return os.lstat(place)
        except FileNotFoundError:
            return None

    def _count(self) -> None:
        if self._effort:
            self._effort.spend(0.25, "lookups in lower layers")
