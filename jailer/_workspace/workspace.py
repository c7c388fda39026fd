"""A host folder that one jail works on."""

from __future__ import annotations

import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from .._policy.errors import PolicyError
from . import locks
from .baseline import Baseline, stamp
from .changes import Changes
from .cursor import Cursor
from .moment import Moment
from .state import State, hasher, key, link_state, read_host
from .tree import Entry, read_tree, walk

_PAGE = os.sysconf("SC_PAGE_SIZE")
_SHORT_LINK = 127  # tmpfs keeps a longer target in a page


class Workspace:
    """Made just before its jail starts: a host file that changes from then on is a conflict."""

    def __init__(self, path: str, hide: tuple[str, ...] = ()) -> None:
        self.path, self.hide = os.path.realpath(path), hide
        self.ignore_changes: tuple[str, ...] = ()
        self.gitignore = False
        if not os.path.isdir(self.path):
            raise PolicyError(f"the workspace {path} is not a folder")
        with self._reading():
            self.baseline = Baseline(self.path, hide)
        self._shares: list[locks.Share] = []

    def hidden(self) -> list[tuple[str, bool]]:
        """The topmost (path, is_folder) that matched `hide` at the start."""
        return list(self.baseline.hiding.paths.items())

    def measure(self) -> tuple[int, int]:
        """The bytes and the inodes that a copy takes on tmpfs, its top folder aside."""
        pages = inodes = 0
        with self._reading(), Cursor.at(self.path) as host:
            for _, status in walk(host, skip=self._is_hidden):
                kind = stat.S_IFMT(status.st_mode)
                inodes += kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                if kind == stat.S_IFREG or (kind == stat.S_IFLNK and status.st_size > _SHORT_LINK):
                    pages += -(-status.st_size // _PAGE)
        return pages * _PAGE, inodes

    def copy(self) -> Iterator[Entry]:
        """The tree without its hidden paths. What passes through here is the baseline."""
        baseline = self.baseline
        baseline.is_copy = True
        listed = set()

        def skip(path: str, is_folder: bool) -> bool:
            listed.add(path)
            return self._is_hidden(path, is_folder)

        with self._reading(), Cursor.at(self.path) as host:
            # The host's own files are the caller's choice, and the jail's disk limit bounds them.
            for entry in read_tree(host.folder(""), skip=skip, max_bytes=2**62):
                listed.discard(entry.path)
                if entry.kind == "file":
                    yield from self._copy_file(entry, host)
                    continue
                state = link_state(entry.target, 0) if entry.kind == "link" else State("folder", entry.mode)
                baseline.keys[entry.path] = key(state)
                yield entry
            baseline.left_out = {path for path in listed if host.stat(path) is not None}

    def copied(self, fd: int) -> None:
        """Note the copy as it is, so that `changes()` need not read the files that nothing touched."""
        if not os.fstatvfs(fd).f_flag & os.ST_NOATIME:  # see stamp()
            with Cursor(fd, unlock=True) as jail:
                keys = self.baseline.keys
                self.baseline.stamps = {path: stamp(status) for path, status in walk(jail) if path in keys}
        Moment().settle()

    def mounted(self) -> None:
        """An overlay on the folder begins: call this before any command runs in it."""
        with self._reading():
            self._shares.append(locks.share(self.path))
        self.baseline.start.settle()

    def released(self) -> None:
        """The overlay is gone. Harmless if there was none."""
        while self._shares:
            locks.release(self._shares.pop())

    def changes(self, fd: int, *, overlay: bool) -> Changes:
        """`fd` is the overlay's upper layer, or the copy. The jail may still be running."""
        from .compare import compare

        items, held = compare(self.baseline, fd, overlay=overlay)
        return Changes(self.path, items, held, weakref.ref(self.baseline))

    def _is_hidden(self, path: str, is_folder: bool) -> bool:
        return path in self.baseline.hiding.paths

    def _copy_file(self, entry: Entry, host: Cursor) -> Iterator[Entry]:
        state: State | None = None

        def chunks() -> Iterator[bytes]:
            nonlocal state
            digest = hasher(entry.size)
            for chunk in entry.chunks():
                digest.update(chunk)
                yield chunk
            state = State("file", entry.mode, digest.hexdigest())

        yield entry._replace(chunks=chunks)
        # The reader may have had no need to draw the content to its end, as for an empty file.
        self.baseline.keys[entry.path] = key(state or read_host(host, entry.path))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise PolicyError(
                f"cannot read {error.filename!r} in the workspace {self.path}: "
                "make it readable, or name it in hide"
            ) from None
