"""Git's files as a jail found them. A ref may move only from the value that it had then."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from ..._base.descriptors import Descriptor, own
from ..content import Spool
from ..cursor import Cursor, TreeError, join, parents, split
from ..state import State, read_file
from .files import state_paths
from .names import STATE

_NESTED = re.compile(r"common|modules/.+|worktrees/[^/]+", re.DOTALL)
_READ_AT_ONCE = 64 * 1024


class GitStart:
    """The noted git directories of one workspace, with their files. Paths are relative to the workspace."""

    def __init__(self) -> None:
        self.git_dirs: set[str] = set()
        self.generated: set[str] = set()  # at and beneath these, the jail has nothing of the host's folder
        self.spool = Spool()
        self._files: dict[str, State] = {}
        # Git replaces a file and never rewrites it, so a descriptor keeps a large one until it is needed.
        self._unread: dict[str, Descriptor] = {}

    def fork(self) -> GitStart:
        fork = GitStart()
        fork.git_dirs, fork.generated, fork._files = set(self.git_dirs), set(self.generated), dict(self.files)
        return fork

    def close(self) -> None:
        self._unread.clear()

    @property
    def files(self) -> dict[str, State]:
        for path, file in list(self._unread.items()):
            self._files[path] = read_file(file.number, os.fstat(file.number), self.spool)
            self._unread.pop(path, None)
        return self._files

    def note(self, cursor: Cursor, git_dir: str, is_hidden: Callable[[str], bool]) -> None:
        """One that cannot be read stays unnoted, and is then judged by the keys of its changes alone."""
        self.forget(git_dir)
        try:
            for name, _ in state_paths(cursor, git_dir):
                path = join(git_dir, name)
                with cursor.file(path) as opened:
                    if opened is None or is_hidden(path):
                        continue
                    if opened[1].st_size > _READ_AT_ONCE:
                        self._unread[path] = own(os.dup, opened[0])
                    else:
                        self._files[path] = read_file(*opened, self.spool)
        except (PermissionError, TreeError):
            self.git_dirs.add(git_dir)
            self.forget(git_dir)
        else:
            if join(git_dir, "HEAD") in self._files:
                self.git_dirs.add(git_dir)

    def of(self, git_dir: str) -> dict[str, State]:
        """One directory's state files, by their names within it."""
        prefix = join(git_dir, "")
        names = ((p.removeprefix(prefix), state) for p, state in self.files.items() if p.startswith(prefix))
        return {name: state for name, state in names if state.kind == "file" and STATE.fullmatch(name)}

    def replace(self, git_dir: str, files: Mapping[str, State]) -> None:
        self.forget(git_dir)
        self.git_dirs.add(git_dir)
        self.files.update((join(git_dir, name), state) for name, state in files.items())

    def add(self, files: Mapping[str, State]) -> None:
        self.files.update(files)

    def drop(self, path: str) -> State | None:
        return self.files.pop(path, None)

    def generate(self, git_dirs: Iterable[str], paths: Iterable[str]) -> None:
        """Notes git directories that jailer wrote into the jail, at and beneath `paths`."""
        self.git_dirs.update(git_dirs)
        self.generated.update(paths)

    def forget(self, git_dir: str) -> None:
        with suppress(KeyError):
            self.git_dirs.remove(git_dir)
            for name in self.of(git_dir):
                del self._files[join(git_dir, name)]

    def is_generated(self, path: str) -> bool:
        return bool(self.generated) and not self.generated.isdisjoint([path, *parents(path)])

    def judges(self, path: str, new: State | None) -> bool:
        """Whether a path is compared with what was noted here, and never with the host."""
        if path in self._files or path in self._unread or self.is_generated(path):
            return True
        return new is not None and new.kind == "file" and is_state(path, self.git_dirs)


def is_state(path: str, git_dirs: Collection[str]) -> bool:
    """Whether a path is that of a state file in one of `git_dirs`."""
    git_dir = _innermost(path, git_dirs) if git_dirs else None
    return git_dir is not None and bool(STATE.fullmatch(path[len(join(git_dir, "")) :]))


def files_by_directory(files: Mapping[str, State]) -> dict[str, dict[str, State]]:
    """Sorts noted files by their git directories, each of which is known by its HEAD."""
    found: dict[str, dict[str, State]] = {}
    for head in sorted((path for path in files if split(path)[1] == "HEAD"), key=len):
        folder = split(head)[0]
        above = _innermost(head, found)
        if above is None or _NESTED.fullmatch(folder[len(join(above, "")) :]):
            found[folder] = {}
    for path, state in files.items():
        if (git_dir := _innermost(path, found)) is not None:
            found[git_dir][path[len(join(git_dir, "")) :]] = state
    return found


def _innermost(path: str, git_dirs: Collection[str]) -> str | None:
    return next((folder for folder in (*parents(path), "") if folder in git_dirs), None)
