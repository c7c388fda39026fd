"""What a jail started from, or what it and the host last agreed on."""

from __future__ import annotations

import copy
import os
import stat
from _thread import RLock
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from .cursor import split
from .git.names import OBJECT, STATE
from .git.start import GitStart
from .hiding import Hiding
from .state import Change, key
from .timestamps import Timestamp

if TYPE_CHECKING:
    from .git.history import History

Stamps: TypeAlias = dict[str, tuple[int, ...]]


class Baseline:
    """A copy notes every path. An overlay notes only the moment, and learns a path when it first changes."""

    def __init__(self, root: str, hide: tuple[str, ...]) -> None:
        self.root = root
        self.lock = RLock()
        self.start = Timestamp()
        self.hiding = Hiding(root, hide)
        self.git = GitStart()
        self.keys: dict[str, str] = {}  # path -> key of the host's state
        self.names: dict[str, set[str]] = {}  # folder -> its names among `keys`
        self.resumed: dict[str, str] = {}  # keys from a snapshot; these win
        self.stamps: Stamps = {}  # of a copy's files as they were put in place
        self.host_stamps: Stamps = {}  # of the host's files just before they were copied
        self.left_out: set[str] = set()  # special files, which a copy lacks
        self.is_copy = False

    def fork(self, stamps: Stamps) -> Baseline:
        """For a jail that starts with this one's files. `stamps` are those of the files that it is given."""
        with self.lock:
            fork = copy.copy(self)
            fork.lock, fork.git = RLock(), self.git.fork()
            fork.keys, fork.resumed, fork.left_out = dict(self.keys), dict(self.resumed), set(self.left_out)
            fork.names = {folder: set(names) for folder, names in self.names.items()}
            fork.stamps = {path: found for path, found in stamps.items() if path in self.stamps}
            fork.host_stamps = dict(self.host_stamps)
            return fork

    def known(self, path: str) -> str | None:
        return self.resumed.get(path, self.keys.get(path))

    def note(self, path: str, key: str) -> None:
        folder, name = split(path)
        self.names.setdefault(folder, set()).add(name)
        self.keys[path] = key

    def rebase(self, path: str, key: str) -> None:
        """The host and the jail agree on this path now."""
        self.stamps.pop(path, None)
        self.host_stamps.pop(path, None)
        self.note(path, key)
        self.resumed.pop(path, None)  # last, so that the next look does all this again after an interrupt

    def resume(self, keys: Mapping[str, str]) -> None:
        self.resumed.update(keys)

    def leave_out(self, paths: Iterable[str]) -> None:
        self.left_out.update(paths)

    def begin_copy(self) -> None:
        self.is_copy = True

    def stamp_copy(self, statuses: Iterable[tuple[str, os.stat_result]]) -> None:
        self.stamps = exact_stamps((path, status) for path, status in statuses if path in self.keys)

    def stamp_host(self, path: str, status: os.stat_result) -> None:
        self.host_stamps[path] = host_stamp(status)

    def synced(self, changes: Iterable[Change], host_stamps: Stamps) -> None:
        """Notes that the jail has been given these changes of the host's."""
        for change in changes:
            self.rebase(change.path, key(change.new))
            self.git.drop(change.path)
        self.host_stamps.update(host_stamps)

    def rebase_history(self, history: History, applied: Iterable[Change]) -> None:
        """The host has taken what these changes of a git directory say, though its own files differ."""
        git, git_dir = self.git, history.git_dir
        if git_dir.path not in git.git_dirs:
            git.replace(git_dir.path, history.start_files)
        for path, _, _, new in applied:
            self.rebase(path, key(new))
            name, noted = git_dir.name_of(path), git.drop(path)
            # Objects are kept too: one that no ref needed this time may be needed the next.
            if new and (noted or git.is_generated(path) or STATE.fullmatch(name) or OBJECT.fullmatch(name)):
                content = new.content and git.spool.keep(new.chunks(), new.size)
                git.add({path: new._replace(content=content)})


def stamp(status: os.stat_result) -> tuple[int, ...]:
    # On tmpfs a write through mmap can leave mtime and ctime alone, but the mapping itself sets atime.
    accessed = 0 if stat.S_ISDIR(status.st_mode) else status.st_atime_ns
    return status.st_ino, status.st_size, status.st_ctime_ns, accessed


def exact_stamps(statuses: Iterable[tuple[str, os.stat_result]]) -> Stamps:
    """A filesystem that keeps whole seconds would show no change within one, so its files get no stamp."""
    return {path: stamp(status) for path, status in statuses if status.st_ctime_ns % 10**9}


def host_stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
