"""Keeps git's files in a jail in step: at its start, when a snapshot is resumed, and at each sync()."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from .baseline import Baseline
from .cursor import Cursor, join, parents, split
from .entries import PAGE
from .git.files import is_git_dir, nested_git_dirs, read_state_files
from .git.outer import StandIn, find_outer
from .git.start import files_by_directory
from .into_jail import JailFiles, write_into
from .state import Change, State, key

_FOLDER = State("folder", 0o755)


class GitInJail:
    """`covered` are the paths at which the jail has other mounts, so that nothing can be written there."""

    def __init__(self, baseline: Baseline, covered: Collection[str]) -> None:
        self._baseline, self._start, self._covered = baseline, baseline.git, covered
        self._stand_in: StandIn | None = None
        self._seen: dict[str, dict[str, str]] = {}  # git directory -> digests of the host's files

    def fork(self, baseline: Baseline) -> GitInJail:
        fork = GitInJail(baseline, self._covered)
        fork._stand_in, fork._seen = self._stand_in, dict(self._seen)
        return fork

    def is_covered(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{mount}/") for mount in self._covered)

    def look(self, host: Cursor) -> None:
        """Before the jail starts. An overlay is not searched, so other nested repositories stay unnoted."""
        baseline = self._baseline
        if baseline.hiding.was_hidden(".git") or self.is_covered(".git"):
            return
        if os.path.isfile(f"{baseline.root}/.git") and (outer := find_outer(baseline.root)):
            self._stand_in = StandIn(baseline.root, outer, self._start.spool)
        tops = [join(folder, ".git") for folder in ("", *baseline.hiding.parents)]
        for git_dir in (top for top in tops if is_git_dir(host, top)):
            for path in (git_dir, *nested_git_dirs(host, git_dir, ("modules", "worktrees"))):
                self._start.note(host, path, baseline.hiding.was_hidden)

    def look_at_copy(self, copy: Cursor) -> None:
        """Notes every repository, as the copy has it."""
        heads = (path for path in self._baseline.keys if split(path)[1] == "HEAD")
        for git_dir in files_by_directory({p: _FOLDER for p in heads if is_git_dir(copy, split(p)[0])}):
            self._start.note(copy, git_dir, self._baseline.hiding.was_hidden)

    @property
    def shared(self) -> list[str]:
        return self._stand_in.shared if self._stand_in else []

    def room(self) -> tuple[int, int]:
        """The bytes and inodes that `generate` may take."""
        states = list(self._stand_in.files.values()) if self._stand_in else []
        if self._baseline.hiding.paths:
            states += [state for path, state in self._start.files.items() if split(path)[1] == "index"]
        return sum(state.size + state.size // 16 + PAGE for state in states), 4 * len(states)

    def generate(self, jail: JailFiles) -> None:
        """Before any command: the stand-in for an outer git directory, and indexes that skip hidden files."""
        start, hiding = self._start, self._baseline.hiding
        if stand_in := self._stand_in:
            states = {**stand_in.files, **dict.fromkeys(stand_in.folders, _FOLDER)}
            states = {p: s for p, s in states.items() if not (hiding.was_hidden(p) or self.is_covered(p))}
            write_into(jail, states)
            start.generate(stand_in.git_dirs, (p for p in (".git", *states) if not p.startswith(".git/")))
            self._note(states)
        if hiding.paths and start.git_dirs:
            with suppress(PermissionError):  # then the jail cannot write the index either
                noted = {path: start.of(path) for path in start.git_dirs if not self.is_covered(path)}
                self.install(jail, {path: (files, files, files) for path, files in noted.items()})

    def resume(self, jail: JailFiles, start: Mapping[str, State], changes: Sequence[Change]) -> None:
        """Gives the jail git's files as a snapshot's jail had them, and notes them as that one found them."""
        states: dict[str, State | None] = {}
        for git_dir, files in files_by_directory(start).items():
            states |= {join(git_dir, name): None for name in self._start.of(git_dir)}
            self._start.replace(git_dir, {})
            self._seen.pop(git_dir, None)
            states |= {join(git_dir, name): state for name, state in files.items()}
        self._note({path: state for path, state in states.items() if state})
        write_into(jail, states | {change.path: change.new for change in changes})

    def hiding_changed(self) -> None:
        """Every index has to be looked at again."""
        self._seen = {git_dir: {} for git_dir in self._start.git_dirs}

    def changed_on_host(self, git_dirs: Iterable[str]) -> dict[str, dict[str, State]]:
        """The host's files of those git directories in which any differ from what was last seen."""
        from .git.directories import GitDirs

        baseline, changed = self._baseline, {}
        with Cursor.at(baseline.root) as host:
            found = GitDirs(baseline.root, host, (), self._start.files)
            for path in git_dirs:
                git_dir = found.at(path)
                if git_dir and git_dir.path == path and git_dir.exists and not self.is_covered(path):
                    files = read_state_files(git_dir.host, self._start.spool)
                    files = {n: s for n, s in files.items() if not baseline.hiding.was_hidden(join(path, n))}
                    if _keys(files) != self._seen.get(path, _keys(self._start.of(path))):
                        changed[path] = files
        return changed

    def saw(self, git_dir: str, files: Mapping[str, State]) -> None:
        self._seen[git_dir] = _keys(files)

    def install(self, jail: JailFiles, updates: Mapping[str, tuple[Mapping[str, State], ...]]) -> None:
        """For each git directory: the jail's files now, the host's, and those that the jail is to get."""
        from .git.directories import GitDirs
        from .git.hidden import with_hidden_skipped

        baseline, start = self._baseline, self._start
        with Cursor.at(baseline.root) as host:
            found = GitDirs(baseline.root, host, (), start.files)
            git_dirs = {path: found.at(path) for path in updates}
        for path, (present, on_host, wanted) in updates.items():
            noted = on_host
            if git_dir := git_dirs[path]:
                noted = with_hidden_skipped(baseline.root, git_dir, on_host, baseline.hiding, start.spool)
                if wanted is on_host:
                    wanted = noted
                else:
                    wanted = with_hidden_skipped(baseline.root, git_dir, wanted, baseline.hiding, start.spool)
            names = (name for name in {*present, *wanted} if key(present.get(name)) != key(wanted.get(name)))
            write_into(jail, {join(path, name): wanted.get(name) for name in sorted(names)})
            for name in start.of(path).keys() - noted.keys():
                baseline.rebase(join(path, name), key(None))
            start.replace(path, {})
            self._note({join(path, name): state for name, state in noted.items()})
            self.saw(path, on_host)

    def _note(self, states: Mapping[str, State]) -> None:
        start = self._start
        start.add(states)
        for path, state in states.items():
            if start.is_generated(path):
                above = filter(start.is_generated, parents(path))
                start.add({folder: _FOLDER for folder in above if folder not in start.files})
            elif self._baseline.is_copy:
                self._baseline.rebase(path, key(state))


def _keys(files: Mapping[str, State]) -> dict[str, str]:
    return {name: state.digest for name, state in files.items()}
