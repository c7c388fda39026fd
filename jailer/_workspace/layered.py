"""Reads a jail's files where a plain Cursor cannot: in a fork's layers, or behind other users' modes."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from .._base.descriptors import own
from .._host.layer_copy import ORIGIN, copy_layers
from .._host.layers import OPAQUE, is_whiteout
from .._host.storage import StorageFolder, storage_top
from .cursor import Cursor, join, split
from .entries import walk


class LayeredCursor(Cursor):
    """Shows several layers, the topmost first, as the one layer that would have the same effect.

    `complete` says that nothing lies beneath them, so that a deleted path is missing and not a whiteout.
    """

    def __init__(self, layers: Sequence[int], *, complete: bool) -> None:
        self._layers = [Cursor(fd, unlock=True) for fd in layers]
        self._complete = complete
        # For each folder: the layers in which it shows, and whether it hides what is beneath those.
        self._merged: dict[str, tuple[list[Cursor], bool]] = {"": (self._layers, False)}

    def __exit__(self, *exception: object) -> None:
        for layer in self._layers:
            layer.__exit__()

    def stat(self, path: str) -> os.stat_result | None:
        return next((status for _, status in self._holders(path)), None)

    def may_have(self, path: str) -> bool:
        return any(layer.may_have(path) for layer in self._layers)

    def target(self, path: str) -> str | None:
        return next((layer.target(path) for layer, _ in self._holders(path)), None)

    def file(self, path: str) -> AbstractContextManager[tuple[int, os.stat_result] | None]:
        return next((layer.file(path) for layer, _ in self._holders(path)), nullcontext())

    def names(self, path: str) -> list[str]:
        layers = self._folder(path)[0]
        names = sorted({name for layer in layers for name in layer.names(path)})
        if self._complete and any(layer is not self._layers[-1] for layer in layers):
            return [name for name in names if self.stat(join(path, name))]
        return names

    def folders_and_files(self, path: str) -> tuple[list[str], list[str]]:
        kinds: dict[str, bool] = {}
        for layer in reversed(self._folder(path)[0]):
            folders, files = layer.folders_and_files(path)
            kinds |= dict.fromkeys(files, False) | dict.fromkeys(folders, True)
        names = self.names(path) if self._complete else kinds
        return [name for name in names if kinds.get(name)], [name for name in names if not kinds.get(name)]

    def attribute(self, path: str, attribute: str) -> bytes | None:
        if attribute == OPAQUE:
            return b"y" if self._folder(path)[1] else None
        holders = [layer for layer, _ in self._holders(path)]
        # A file that was copied up from another of these layers has no origin beneath them all.
        return holders[-1 if attribute == ORIGIN else 0].attribute(path, attribute) if holders else None

    def _holders(self, path: str) -> Iterator[tuple[Cursor, os.stat_result]]:
        for layer in self._folder(split(path)[0])[0]:
            if status := layer.stat(path):
                if self._complete and is_whiteout(status):
                    return
                yield layer, status

    def _folder(self, path: str) -> tuple[list[Cursor], bool]:
        if path not in self._merged:
            layers, opaque = [], False
            for layer, status in self._holders(path):
                if stat.S_ISDIR(status.st_mode):
                    layers.append(layer)
                is_lowest = self._complete and layer is self._layers[-1]
                if not stat.S_ISDIR(status.st_mode) or (
                    not is_lowest and layer.attribute(path, OPAQUE) == b"y"
                ):
                    opaque = bool(layers)
                    break
            self._merged[path] = layers, opaque
        return self._merged[path]


@contextmanager
def readable(layers: Sequence[int], *, complete: bool) -> Iterator[Sequence[int]]:
    """The layers, or a copy of them for the caller if another user of the jail has shut the caller out."""
    if all(map(_is_readable, layers)):
        yield layers
    else:
        with copy_for_caller(layers, complete=complete) as copy:
            yield [copy]


@contextmanager
def copy_for_caller(layers: Sequence[int], *, complete: bool) -> Iterator[int]:
    with ExitStack() as stack:
        folder = StorageFolder(f"{storage_top()}/copy-{os.urandom(8).hex()}")
        stack.callback(folder.remove)
        folder.create()
        copy_layers(layers, folder.handle.number, "copy", complete=complete, ids=None)
        yield stack.enter_context(own(os.open, "copy", os.O_PATH, dir_fd=folder.handle.number))


def _is_readable(top: int) -> bool:
    caller = os.geteuid()

    def is_open(path: str, status: os.stat_result) -> bool:
        if status.st_uid == caller or not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            return True
        folder, name = split(path)
        needed = os.R_OK | (os.X_OK if stat.S_ISDIR(status.st_mode) else 0)
        return os.access(name or ".", needed, dir_fd=cursor.folder(folder), effective_ids=True)

    try:
        with Cursor(top, unlock=True) as cursor:
            return is_open("", os.fstat(top)) and all(is_open(*found) for found in walk(cursor))
    except PermissionError:
        return False
