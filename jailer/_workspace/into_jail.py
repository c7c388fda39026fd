"""Writing files into the workspace of a jail that may be running, so that each is replaced in one step."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from .cursor import Cursor, folders_above, split
from .entries import PERMISSIONS, Entry, walk
from .state import State, is_folder


class JailFiles(Protocol):
    """A jail's workspace, as its commands see it."""

    def open(self) -> AbstractContextManager[int]: ...
    def put(self, entries: Iterable[Entry]) -> None: ...
    def writing(self, paths: Iterable[str]) -> AbstractContextManager[None]: ...


def write_into(jail: JailFiles, states: Mapping[str, State | None]) -> None:
    """Gives each path its state, and makes the folders above it. Whatever is in the way goes."""
    if states:
        with jail.writing(states):
            _write_into(jail, states)


def _write_into(jail: JailFiles, states: Mapping[str, State | None]) -> None:
    staging = f".jailer-{os.urandom(8).hex()}.tmp"
    files = {path: state for path, state in states.items() if state and state.kind != "folder"}
    staged = {path: f"{staging}/{number}" for number, path in enumerate(files)}
    try:
        jail.put(
            [Entry(staging, "folder", 0o700), *(files[path].entry(name) for path, name in staged.items())]
        )
        with jail.open() as fd, Cursor(fd, unlock=True) as view:
            entries = list(_making_way(view, states))
        jail.put([*entries, *(Entry(path, "moved", target=name) for path, name in staged.items())])
    except BaseException:
        with suppress(Exception):
            jail.put(Entry(name, "removed") for name in (*staged.values(), staging))
        raise
    jail.put([Entry(staging, "removed")])


def _making_way(view: Cursor, states: Mapping[str, State | None]) -> Iterator[Entry]:
    folders: dict[str, State | None] = dict.fromkeys(folders_above(path for path in states if states[path]))
    folders |= {path: state for path, state in states.items() if is_folder(state)}
    paths = {*states, *folders, *(split(path)[0] for path in states)} - {""}
    present = {path: view.stat(path) for path in paths}

    # A read-only folder is made writable first, and gets its mode back at the end.
    for path, status in sorted(present.items()):
        if status and stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            yield Entry(path, "folder", status.st_mode & PERMISSIONS, status.st_mtime_ns)
    for path in sorted(states.keys() | folders.keys(), reverse=True):
        status = present[path]
        is_removed = path in states and states[path] is None and path not in folders
        if status is None or (stat.S_ISDIR(status.st_mode) == (path in folders) and not is_removed):
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from (Entry(inner, "removed") for inner, _ in reversed(list(walk(view, path))))
        yield Entry(path, "removed")
    for path, state in sorted(folders.items()):
        status = present[path]
        if state or not (status and stat.S_ISDIR(status.st_mode)):
            yield state.entry(path) if state else Entry(path, "folder", 0o755)
