"""Finding what a jail changed, from its overlay's upper layer or from its copy."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from .._base.units import MIB
from .._host.layer_copy import ORIGIN
from .._host.layers import OPAQUE
from .baseline import Baseline, stamp
from .content import Spool
from .cursor import Cursor, parents, split, tree_order
from .diff import MAX_TEXT
from .entries import ORDINARY, Allowance, walk
from .git.files import kind_at
from .git.names import in_dot_git
from .scan import Scan
from .state import ABSENT, CLASH, UNKNOWN, Change, State, is_folder, key, read_file, read_host, read_state

if TYPE_CHECKING:
    from .ignoring import Ignoring

# The host's side of a change is kept only to show it in a diff.
MAX_OLD_TEXT = 256 * MIB

_Seen = Iterator[tuple[str, State | None]]


def compare(
    baseline: Baseline, jail: Cursor, host: Cursor, ignoring: Ignoring | None
) -> tuple[list[Change], set[str]]:
    """The changes, parents first, and those among them that are hidden or special on the host."""
    comparison = _Comparison(baseline, jail, host, ignoring)
    changes = comparison.changes()
    return changes, comparison.held(changes)


class OldSides:
    """Reads what the host has at changed paths, and keeps as much of the content as a diff can show."""

    def __init__(self, host: Cursor, spool: Spool) -> None:
        self._host, self._spool, self._room = host, spool, MAX_OLD_TEXT

    def read(self, path: str, new: State | None, *, in_git: bool) -> State | None:
        old = read_host(self._host, path, self._spool, -1 if in_git else min(MAX_TEXT, self._room))
        if old is not None and old.content is not None and key(old) != key(new):
            self._room -= old.size
        return old


class _Comparison:
    """One walk over the jail's tree and the host's, side by side."""

    def __init__(self, baseline: Baseline, jail: Cursor, host: Cursor, ignoring: Ignoring | None) -> None:
        self._baseline = baseline
        self._hiding = baseline.hiding
        self._jail = jail
        self._host = host
        self._scan = Scan(baseline, jail, ignoring)
        self._ignoring = ignoring
        self._allowance = Allowance()
        self._spool = Spool()
        self._linked: dict[tuple[int, ...], State] = {}
        self._old_sides = OldSides(host, self._spool)
        self._moved: dict[str, bool] = {"": False}
        self._listings: dict[str, set[str]] = {}
        self._first_seen: list[str] = []
        self._with_ignored_on_host: set[str] = set()

    def changes(self) -> list[Change]:
        seen = self._copy() if self._baseline.is_copy else self._upper_layer()
        found = {path: change for path, new in seen if (change := self._judge(path, new))}
        self._mark_deleted_by_host(found)
        changes = sorted(found.values(), key=lambda change: tree_order(change.path))
        return self._without_folders_of_ignored(changes) if self._ignoring else changes

    def held(self, changes: list[Change]) -> set[str]:
        held = {
            path
            for path, _, old, new in changes
            if self._hiding.covers(path, is_folder(new or old)) or (old is not None and old.kind == "other")
        }
        return held | self._with_ignored_on_host.intersection(change.path for change in changes)

    def _upper_layer(self) -> _Seen:
        present = set()
        masked: dict[str, bool] = {}  # folder -> whether the host's content is out of sight in it
        tops = set()  # where the host's content goes out of sight
        for path, status in self._scan.walk():
            new = self._read(path, status)
            if new is None and self._jail.stat(path) is None:
                continue  # taken out of the upper layer just now; a deletion would have left a whiteout
            if new is None and self._ignoring and self._is_ignored_folder(path):
                continue
            present.add(path)
            within_masked = masked.get(split(path)[0], False)
            masks = within_masked or not is_folder(new) or self._jail.attribute(path, OPAQUE) == b"y"
            if is_folder(new):
                masked[path] = masks
            if masks and not within_masked:
                tops.add(path)
            if not (is_folder(new) and path in self._hiding.parents):  # made to hold the whiteouts
                yield path, new
        for folder in filter(self._is_host_folder, tops):
            with suppress(PermissionError):  # the jail cannot have emptied it either
                for path, _ in walk(self._host, folder, self._is_out_of_sight):
                    if path not in present:
                        yield path, None
        git = self._baseline.git
        if not present.isdisjoint(git.git_dirs):  # the host may no longer have what the jail removed
            for path in git.files.keys() - present:
                if not tops.isdisjoint(parents(path)):
                    yield path, None

    def _is_ignored_folder(self, path: str) -> bool:
        """For a whiteout, which looks like a file whatever it hides."""
        return self._is_host_folder(path) and self._scan.is_ignored(path, True)

    def _is_out_of_sight(self, path: str, is_folder: bool) -> bool:
        return self._hiding.was_hidden(path) or self._scan.is_ignored(path, is_folder)

    def _copy(self) -> _Seen:
        for path, status in self._scan.differences(self._baseline.stamps, stamp):
            yield path, self._read(path, status)

    def _without_folders_of_ignored(self, changes: list[Change]) -> list[Change]:
        """As in git, a folder neither comes nor goes for the sake of the ignored paths in it."""
        kept, filled, not_coming, not_going = [], set(), set(self._scan.with_ignored), set()
        for change in reversed(changes):
            path, _, old, new = change
            if old is None and is_folder(new) and path in not_coming and path not in filled:
                not_coming.add(split(path)[0])
                continue
            if is_folder(old) and not is_folder(new) and (path in not_going or self._has_ignored(path)):
                not_going.add(split(path)[0])
                if new is None:
                    continue
                self._with_ignored_on_host.add(path)
            filled.add(split(path)[0])
            kept.append(change)
        return kept[::-1]

    def _has_ignored(self, folder: str) -> bool:
        with suppress(PermissionError):
            return self._ignoring is not None and self._ignoring.skips_any_in(self._host, folder)
        return False

    def _read(self, path: str, status: os.stat_result | None) -> State | None:
        """The jail's state of a path. A whiteout is nothing, and neither is a FIFO or a socket."""
        for _ in range(10):
            if status is None or stat.S_IFMT(status.st_mode) not in ORDINARY:
                break
            if stat.S_ISREG(status.st_mode):
                state = self._read_file(path)
            else:
                state = read_state(self._jail, path, status, self._spool)
            if state is not None:
                return state
            status = self._jail.stat(path)  # the jail has just replaced it, which is no deletion
        return None

    def _read_file(self, path: str) -> State | None:
        with self._jail.file(path) as opened:
            if opened is None:
                return None
            fd, status = opened
            self._allowance.charge(path, status)
            if status.st_nlink == 1:
                return read_file(fd, status, self._spool)
            inode = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
            if inode not in self._linked:
                self._linked[inode] = read_file(fd, status, self._spool)
            return self._linked[inode]

    def _judge(self, path: str, new: State | None) -> Change | None:
        if self._hiding.was_hidden(path):  # the host's version is not even read
            return Change(path, ABSENT, None, new) if new else None
        if self._baseline.git.judges(path, new):
            old = self._baseline.git.files.get(path)
            return Change(path, key(old), old, new) if key(old) != key(new) else None
        base = self._baseline.known(path)
        if base is None and self._baseline.is_copy:
            base = ABSENT
        if base == key(new):
            return None
        old = self._old_sides.read(path, new, in_git=in_dot_git(path))
        if key(old) == key(new):
            if base == ABSENT and self._is_respelt(path):
                return Change(path, CLASH, None, new)
            self._baseline.rebase(path, key(new))
            return None
        if base is None:  # asked after the reading, so that a change during it counts
            base = UNKNOWN if self._host_changed(path) else key(old)
            if base == ABSENT:  # noted once it is certain, in case this look is cut short
                self._first_seen.append(path)
            else:
                self._baseline.note(path, base)
        return Change(path, base, old, new)

    def _is_respelt(self, path: str) -> bool:
        """Whether a host that ignores case answers to this name only because it has another spelling."""
        folder, name = split(path)
        if folder not in self._listings:
            self._listings[folder] = set(self._host.names(folder))
        return name not in self._listings[folder]

    def _host_status(self, path: str) -> os.stat_result | None:
        with suppress(PermissionError):
            return self._host.stat(path)
        return None

    def _is_host_folder(self, path: str) -> bool:
        return kind_at(self._host, path) == stat.S_IFDIR and not self._hiding.was_hidden(path)

    def _host_changed(self, path: str) -> bool:
        status = self._host_status(path)
        if status is None:
            return False
        return self._baseline.start.passed_by(status.st_ctime_ns) or self._was_moved(split(path)[0])

    def _was_moved(self, folder: str) -> bool:
        """Whether the host may have put another folder here, whose files kept their old times.

        A rename sets a folder's ctime and changes its parent, whereas a new entry sets ctime and mtime alike.
        """
        if folder not in self._moved:
            parent = split(folder)[0]
            own, above = self._host_status(folder), self._host_status(parent)
            since = self._baseline.start.passed_by
            self._moved[folder] = self._was_moved(parent) or (
                own is not None
                and above is not None
                and own.st_ctime_ns != own.st_mtime_ns
                and since(own.st_ctime_ns)
                and since(above.st_ctime_ns)
            )
        return self._moved[folder]

    def _mark_deleted_by_host(self, found: dict[str, Change]) -> None:
        """What was copied up, and is not on the host, was deleted there, unless the jail renamed it."""
        displaced = {change.old.digest for change in found.values() if change.old and change.old.digest}
        for path in self._first_seen:
            new = found[path].new
            folder = self._host_status(split(path)[0])
            if (
                new is not None
                and new.digest not in displaced
                and folder is not None
                and self._baseline.start.passed_by(folder.st_ctime_ns)
                and self._jail.attribute(path, ORIGIN) is not None
            ):
                found[path] = found[path]._replace(base=UNKNOWN)
            self._baseline.note(path, found[path].base)
