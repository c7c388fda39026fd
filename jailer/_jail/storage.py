"""A jail's folder on disk, and the thread that holds it to `disk`."""

from __future__ import annotations

import _thread
import contextlib
import math
import os
import stat
import time
from collections.abc import Callable, Iterator

from .._base.descriptors import own
from .._base.errors import JailerError, SandboxClosedError
from .._base.monkey_patching import require_real_threads
from .._base.units import GIB, KIB, MIB
from .._host.storage import StorageFolder, storage_top
from .._host.trees import room_taken, tree_size
from .instance import Instance
from .spec import JailSpec

_FASTEST_WRITES = 4 * GIB  # in a second
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_MEASURE_EVERY, _REST_PER_SECOND = 5.0, 50
_MOST_FAILURES = 10  # in a row, since the caller may be short of descriptors for a moment
_SLACK = MIB  # lets a jail that is over its limit delete files, which takes a little room
_OWN_FOLDERS = 64 * KIB  # the overlays' own

# Called once the limit is passed, and with True if the jail must end. False says that it did nothing.
OnFull = Callable[[bool], bool]


class Storage:
    """Holds nothing until `make_for`, and `close` may be begun again from any point."""

    def __init__(self) -> None:
        self.folder: StorageFolder | None = None
        self._closed = _thread.allocate_lock()
        self._closed.acquire()

    def prepare(self, spec: JailSpec) -> JailSpec:
        require_real_threads('storage="disk"')
        return spec._replace(storage=storage_top())

    def make_for(self, jail: Instance) -> None:
        """Call this before each attempt to start the jail."""
        if self.folder:
            self.folder.remove()
        self.folder = folder = StorageFolder(jail.plan.storage)
        folder.create()
        if (identity := jail.plan.identity).changed:
            os.fchown(folder.handle.number, identity.uid, identity.gid)

    def watch(self, jail: Instance, on_full: OnFull) -> None:
        if limit := jail.plan.layout.disk[0]:
            _thread.start_new_thread(_Watch(jail, limit + _OWN_FOLDERS, on_full).run, (self._closed,))

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._closed.release()
        if self.folder:
            self.folder.remove()


class _Watch:
    """Reads the filesystem's free room often, which is cheap, and the tree when it may be too large."""

    def __init__(self, jail: Instance, limit: int, on_full: OnFull) -> None:
        self._jail, self._path, self._on_full = jail, jail.plan.storage, on_full
        self._limit = self._allowed = limit
        self._at_most: float = math.inf  # what it can take by now; at first, it may have been filled
        self._free = self._free_room()
        self._measured_at, self._took = -math.inf, 0.0

    def run(self, closed: _thread.LockType) -> None:
        self._remove_marks()
        pause, failures = _SHORTEST_PAUSE, 0
        while not closed.acquire(timeout=pause) and not self._jail.init.ended:
            try:
                self._check()
                failures = 0
            except SandboxClosedError:
                return
            except (OSError, JailerError, RecursionError):  # what cannot be measured may be of any size
                self._at_most, failures = math.inf, failures + 1
                if failures == _MOST_FAILURES:
                    self._on_full(True)
                    return
            pause = min(
                max((self._allowed - self._at_most) / _FASTEST_WRITES, _SHORTEST_PAUSE), _LONGEST_PAUSE
            )

    def _remove_marks(self) -> None:
        """An overlay that is never synced leaves these. Removed while the jail runs, they delay no call."""
        with contextlib.suppress(OSError):
            for work in (name for name in os.listdir(self._path) if name.endswith(".work")):
                os.unlink(f"{self._path}/{work}/work/incompat/volatile/dirty")
                os.rmdir(f"{self._path}/{work}/work/incompat/volatile")
                os.rmdir(f"{self._path}/{work}/work/incompat")

    def _check(self) -> None:
        before, self._free = self._free, self._free_room()
        self._at_most += sum(max(0, old - new) for old, new in zip(before, self._free, strict=True))
        if self._allowed > self._limit and before != self._free:  # it may be back within its limit
            self._at_most = math.inf
        # Others may have freed as much as the jail took, so it is measured now and then in any case.
        rest = max(_MEASURE_EVERY, self._took * _REST_PER_SECOND)
        if time.monotonic() - self._measured_at < (self._took if self._at_most > self._allowed else rest):
            return
        size = self._measure()
        if size <= self._limit:
            self._allowed = self._limit
        elif size > self._allowed:
            must_end = self._allowed > self._limit or size > self._limit + max(self._limit, GIB)
            if self._on_full(must_end) and (size := self._measure()) > self._limit:
                self._allowed = size + _SLACK

    def _measure(self) -> int:
        began = time.monotonic()
        with own(os.open, self._path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            self._at_most = size = tree_size(folder, (".work",)) + self._deleted_size()
        self._measured_at = time.monotonic()
        self._took = self._measured_at - began
        return size

    def _free_room(self) -> tuple[int, int]:
        status = os.statvfs(self._path)
        return status.f_bfree * status.f_frsize, status.f_ffree * KIB

    def _deleted_size(self) -> int:
        """A file with no name takes room for as long as a process has it open."""
        blocks, sizes = os.statvfs(self._path).f_blocks, {}
        for path in self._open_files():
            with contextlib.suppress(OSError):
                status = os.stat(path)
                is_deleted = stat.S_ISREG(status.st_mode) and not status.st_nlink
                if is_deleted and os.statvfs(path).f_blocks == blocks:  # an overlay reports its upper layer's
                    sizes[status.st_dev, status.st_ino] = room_taken(status)
        return sum(sizes.values())

    def _open_files(self) -> Iterator[str]:
        with self._jail.open_folder("/proc") as proc:
            for pid in filter(str.isdigit, os.listdir(proc)):
                folder = f"/proc/self/fd/{proc}/{pid}/fd"
                with contextlib.suppress(OSError):
                    yield from (f"{folder}/{number}" for number in os.listdir(folder))
