"""Follows a path that a jail could not find, as far as the jail may learn where it leads on the host.

Links are followed here, one at a time, and each step must be a system path or a visible path of the
workspace. So a private path is never touched, and one that is closed gives the same answer as a missing one.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import os
import re
import stat
from typing import TYPE_CHECKING, NamedTuple

from ..._base.descriptors import own
from ..._base.paths import is_within
from ..facts import Context
from . import system_paths as system
from .workspace_paths import in_workspace, look

if TYPE_CHECKING:
    from ..._workspace.cursor import Cursor

_MAX_LINKS, _MAX_DEPTH = 12, 24
_MAX_LOOKS = 128  # for one explanation
_MAX_LISTED = 256  # likewise: the entries of folders that are checked for secrets
_HEAD = 256  # as much of a #! line as the kernel reads
PLAIN = re.compile(r"[\w./+@ -]{1,255}", re.ASCII)


class Where(enum.Enum):
    """Where a path leads."""

    UNKNOWN = enum.auto()  # it is missing or private
    SHARED = enum.auto()  # the jail sees it
    UNSHARED = enum.auto()  # to a system path that the jail does not see
    OUTSIDE = enum.auto()  # by a link that the jail sees, to something missing or private


class Found(NamedTuple):
    """The end of a path."""

    where: Where
    real: str = ""  # of a path that was followed to its end
    unseen: str = ""  # the first spelling on the way that the jail does not see
    by_system: bool = False  # a system path's link led there, which the jail cannot have made


class _Step(NamedTuple):
    """One name on the way."""

    mode: int
    target: str | None


class HostPaths:
    """The looks of one explanation, which are few however many paths the jail names."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._steps: dict[str, _Step | None] = {}
        self._listed = 0

    @functools.cached_property
    def _private(self) -> list[str]:
        return system.private_places(self._context.workspace)

    def is_shared(self, path: str) -> bool:
        return any(is_within(path, place) for place in self._context.shared)

    def follow(self, path: str, *, named_by: str = "") -> Found:
        """`named_by` is the script, which the jail sees, whose #! line holds the path."""
        unseen, failed = "", Found(Where.UNKNOWN)
        if not self._context.shared:  # a Result of an older release
            return failed
        for _ in range(_MAX_LINKS):
            path = "/" + os.path.normpath(os.path.join(self._context.cwd, path)).lstrip("/")
            inner = in_workspace(self._context, path)
            if inner is not None:
                path = f"{self._context.workspace}/{inner}"
            prefixes = self._prefixes(path, inner)
            if prefixes is None and not unseen and self.is_shared(path):
                return Found(Where.SHARED)
            end, step = self._first_link(prefixes or [])
            if not (unseen or self.is_shared(end if step else path)):
                unseen = path
                if named_by:
                    failed = Found(Where.OUTSIDE, "", unseen, in_workspace(self._context, named_by) is None)
            if step is None:
                return failed
            if step.target is None:
                return Found(Where.UNSHARED if unseen else Where.SHARED, path, unseen)
            path, named_by = os.path.join(os.path.dirname(end), step.target) + path[len(end) :], end
        return failed

    def _prefixes(self, path: str, inner: str | None) -> list[str] | None:
        """Each path on the way, or None if the path may not be looked at."""
        if not PLAIN.fullmatch(inner or path) or path.count("/") > _MAX_DEPTH:
            return None
        if inner is None and (self._context.own_root or not system.may_be_named(path, self._private)):
            return None
        top = "" if inner is None else self._context.workspace
        names = path[len(top) + 1 :].split("/")
        return [*itertools.accumulate(names, lambda folder, name: f"{folder}/{name}", initial=top)][1:]

    def _first_link(self, prefixes: list[str]) -> tuple[str, _Step | None]:
        """The first that is a link or is not found, or else the last."""
        prefix, step = "", None
        for prefix in prefixes:
            if prefix not in self._steps and len(self._steps) < _MAX_LOOKS:
                self._steps[prefix] = self._look(prefix)
            step = self._steps.get(prefix)
            if step is None or step.target is not None:
                break
        return prefix, step

    def _look(self, path: str) -> _Step | None:
        if inner := in_workspace(self._context, path):
            return look(self._context, inner, lambda host: _step_in_workspace(host, inner))
        try:
            status = os.lstat(path)
            if not system.is_public(path, status):
                return None
            return _Step(status.st_mode, os.readlink(path) if stat.S_ISLNK(status.st_mode) else None)
        except OSError:
            return None

    def head(self, found: Found) -> bytes:
        """The start of a file that the jail sees."""
        step = self._steps.get(found.real)
        if found.where is not Where.SHARED or step is None or not stat.S_ISREG(step.mode):
            return b""
        if inner := in_workspace(self._context, found.real):
            folder, _, name = inner.rpartition("/")
            return look(self._context, inner, lambda host: _head(name, host.folder(folder))) or b""
        return _head(found.real, None)

    def to_share(self, found: Found) -> str | None:
        """What read_only should name for an unshared path: its package, itself, or nothing that is safe."""
        for path in dict.fromkeys((system.package_of(found.unseen), found.unseen)):
            # A share of a folder would cover what the jail has there already.
            if path and not any(is_within(place, path) for place in self._context.shared):
                real = self.follow(path).real
                if real and self._holds_no_secret(real):
                    return path
        return None

    def _holds_no_secret(self, top: str) -> bool:
        """A jail that root starts can read all that is shared, whatever its mode. Of a large folder of
        programs only the upper levels are checked; a large folder of data fails."""
        step, among_programs = self._steps.get(top), system.holds_programs(top)
        folders = collections.deque([top] if step and stat.S_ISDIR(step.mode) else [])
        if folders and self._listed >= _MAX_LISTED:
            return False
        try:
            while folders:
                with os.scandir(folders.popleft()) as entries:
                    for entry in entries:
                        self._listed += 1
                        if self._listed > _MAX_LISTED:
                            return among_programs
                        status = entry.stat(follow_symlinks=False)
                        is_secret = system.sounds_secret(entry.name, among_programs=among_programs)
                        if is_secret or not system.is_public(entry.path, status):
                            return False
                        if stat.S_ISDIR(status.st_mode):
                            folders.append(entry.path)
        except OSError:
            return False
        return True


def _step_in_workspace(host: Cursor, path: str) -> _Step | None:
    status = host.stat(path)
    return status and _Step(status.st_mode, host.target(path) if stat.S_ISLNK(status.st_mode) else None)


def _head(path: str, folder: int | None) -> bytes:
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        with own(os.open, path, flags, dir_fd=folder) as fd:
            return os.pread(fd, _HEAD, 0)
    except OSError:
        return b""
