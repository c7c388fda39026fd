"""Which paths `ignore_changes` and `gitignore` leave out of a jail's changes."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from .._policy.patterns import Patterns, as_bytes, lines_of
from .cursor import Cursor, join, split
from .git.config_scopes import expand, repository_settings, xdg_file
from .git.index import TooLargeError, tracked_paths
from .git.pointers import read_small

# A jail writes the ignore files. Past any of these bounds, git's rules leave nothing more out.
MAX_FILE = 128 << 10
MAX_RULES = 2 << 20  # bytes in all; a file that is repeated counts once
MAX_SECONDS = 10.0  # of this thread's CPU time, in compiling and matching

MAX_INDEX, MAX_INDEXES = 256 << 20, 16
_BATCH = 1 << 26  # bytes of rules times bytes of paths, between two looks at the clock
_CACHED_FILE = 16 << 10


class _Rules(NamedTuple):
    """An ignore file, whose patterns see a path without its first `start` bytes."""

    patterns: Patterns
    start: int
    size: int


class _Index:
    """What a repository tracks. It is sorted into folders only once a rule has matched something."""

    def __init__(self, top: str, paths: Collection[str]) -> None:
        self._start, self._paths = len(join(top, "")), paths

    @functools.cached_property
    def _names(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for path in self._paths:
            at = path.rfind("/") + 1
            names.setdefault(path[:at], set()).add(path[at:])
        return names

    @functools.cached_property
    def _prefixes(self) -> list[str]:
        return sorted(self._names)

    def names_in(self, folder: str) -> Collection[str]:
        return self._names.get(join(folder, "")[self._start :], ())

    def has(self, path: str, is_folder: bool) -> bool:
        """Whether the path is tracked, or is a folder that holds a tracked path."""
        path = path[self._start :]
        if path in self._paths or not is_folder:
            return path in self._paths
        at = bisect.bisect_left(self._prefixes, f"{path}/")
        return at < len(self._prefixes) and self._prefixes[at].startswith(f"{path}/")

    def is_sparse(self, folder: str) -> bool:
        return f"{folder[self._start :]}/" in self._paths


class _Folder(NamedTuple):
    """What holds for the entries of one folder."""

    skipped: bool = False
    in_git_dir: bool = False
    tracked: _Index | None = None  # None where git's rules do not apply
    rules: tuple[_Rules, ...] = ()  # the first that matches decides
    excluded: bool = False  # git ignores the folder, so that only what is tracked in it is kept


class Ignoring:
    """Decides for one look at a workspace.

    `read` gives a workspace file as the jail sees it, or None. `tracked` gives the paths that are tracked by
    the repository whose working tree starts at a folder, or None if none starts there. It may raise
    TooLargeError.
    """

    def __init__(
        self,
        root: str,
        patterns: tuple[str, ...],
        gitignore: bool,
        read: Callable[[str], bytes | None],
        tracked: Callable[[str], Collection[str] | None],
    ) -> None:
        self._root, self._gitignore, self._read, self._list_tracked = root, gitignore, read, tracked
        self._own = _compile_own(tuple(patterns)) if patterns else None
        self._folders: dict[str, _Folder] = {}
        self._excluded_folders: dict[str, bool] = {}  # each is asked about three times
        self._compiled: dict[bytes, Patterns] = {}
        self._bytes_left, self._seconds_left = MAX_RULES, MAX_SECONDS
        self._above = ""  # from the top of a repository that the workspace lies in; it ends with "/"

    def skips(self, path: str, is_folder: bool) -> bool:
        if not path or not (self._own or self._gitignore):
            return False
        return self._skips(self._folder(split(path)[0]), path, is_folder)

    def skips_any_in(self, cursor: Cursor, folder: str) -> bool:
        folders, files = cursor.folders_and_files(folder)
        kinds = dict.fromkeys(files, False) | dict.fromkeys(folders, True)
        return any(self.skips(join(folder, name), is_folder) for name, is_folder in kinds.items())

    def kept(self, folder: str, files: list[str]) -> list[str]:
        """Those of a folder's `files` that are not skipped, in the same order."""
        if not files or not (self._own or self._gitignore):
            return files
        state = self._folder(folder)
        if state.skipped or state.in_git_dir:
            return [] if state.skipped else files
        if not "".join(files).isascii():
            return [name for name in files if not self._skips(state, join(folder, name), False)]
        prefix = as_bytes(join(folder, ""))
        if self._own:
            included, unmatched = self._own.sift(prefix, files)
            files = _among(files, {*included, *unmatched}) if included else unmatched
        if state.tracked is None:
            return files
        passed = [] if state.excluded and self._seconds_left > 0 else self._sift(state.rules, prefix, files)
        if len(passed) == len(files):
            return files
        return _among(files, {*passed, *state.tracked.names_in(folder), ".git"})

    def _skips(self, parent: _Folder, path: str, is_folder: bool) -> bool:
        if parent.skipped or parent.in_git_dir:
            return parent.skipped
        if self._own and self._own.match(as_bytes(path), is_folder):
            return True
        if parent.tracked is None or split(path)[1] == ".git":
            return False
        return self._excludes(parent, path, is_folder) and not parent.tracked.has(path, is_folder)

    def _excludes(self, parent: _Folder, path: str, is_folder: bool) -> bool:
        if self._seconds_left <= 0:
            return False
        if parent.excluded or not parent.rules:
            return parent.excluded
        if not is_folder:
            return self._match(parent.rules, self._above + as_bytes(path), False)
        if path not in self._excluded_folders:
            self._excluded_folders[path] = self._match(parent.rules, self._above + as_bytes(path), True)
        return self._excluded_folders[path]

    def _match(self, chain: tuple[_Rules, ...], path: str, is_folder: bool) -> bool:
        began, verdict = time.thread_time(), None
        for rules in chain:
            if (verdict := rules.patterns.match(path[rules.start :], is_folder)) is not None:
                break
        self._seconds_left -= time.thread_time() - began
        return bool(verdict)

    def _sift(self, chain: tuple[_Rules, ...], prefix: str, files: list[str]) -> list[str]:
        """The files that git's rules do not exclude, in any order."""
        prefix = self._above + prefix
        passed: list[str] = []
        step = _BATCH // (1 + sum(rules.size for rules in chain) * (len(prefix) + 255)) + 1
        for at in range(0, len(files), step):
            if self._seconds_left <= 0:
                return passed + files[at:]
            began, names = time.thread_time(), files[at : at + step]
            for rules in chain:
                included, names = rules.patterns.sift(prefix[rules.start :], names)
                passed += included
            passed += names
            self._seconds_left -= time.thread_time() - began
        return passed

    def _folder(self, folder: str) -> _Folder:
        if not self._folders:
            self._folders[""] = self._top() if self._gitignore else _Folder()
        unknown = []
        while folder not in self._folders:
            unknown.append(folder)
            folder = split(folder)[0]
        state = self._folders[folder]
        for folder in reversed(unknown):
            state = self._folders[folder] = self._enter(state, folder)
        return state

    def _enter(self, parent: _Folder, folder: str) -> _Folder:
        if self._skips(parent, folder, True):
            return _Folder(skipped=True)
        if parent.in_git_dir or split(folder)[1] == ".git":
            return _Folder(in_git_dir=True)
        if parent.tracked is None or parent.tracked.is_sparse(folder) or self._seconds_left <= 0:
            return _Folder()  # a sparse index does not say which files in the folder are tracked
        if (paths := self._tracked(folder)) is not None:
            return self._repository(folder, paths)
        if self._excludes(parent, folder, True):
            return parent._replace(excluded=True)
        own = self._rules(self._read(f"{folder}/.gitignore"), folder)
        return parent._replace(rules=own + parent.rules) if own else parent

    def _tracked(self, folder: str) -> Collection[str] | None:
        try:
            return self._list_tracked(folder)
        except TooLargeError:
            self._seconds_left = 0  # any path might be tracked
            return ()

    def _top(self) -> _Folder:
        paths = self._tracked("")
        return (self._in_outer_repository() if paths is None else None) or self._repository("", paths or ())

    def _repository(self, top: str, paths: Collection[str]) -> _Folder:
        git_dir = join(top, ".git")
        files = (
            self._read(join(top, ".gitignore")),
            self._read(f"{git_dir}/common/info/exclude") or self._read(f"{git_dir}/info/exclude"),
            _users_rules(os.path.join(os.path.realpath(self._root), top)),
        )
        rules = tuple(rules for data in files for rules in self._rules(data, top))
        return _Folder(tracked=_Index(top, paths), rules=rules)

    def _in_outer_repository(self) -> _Folder | None:
        """The top folder, if the workspace lies inside a repository that does not ignore it."""
        root = os.path.realpath(self._root)
        top = enclosing_repository(root)
        if top is None or (tracked := _tracked_on_host(f"{top}/.git")) is None:
            return None
        below, above = os.path.relpath(root, top), ""
        chain = self._placed(read_small(f"{top}/.git/info/exclude", MAX_FILE + 1), 0)
        chain += self._placed(_users_rules(top), 0)
        for name in below.split("/"):
            data = read_small(f"{top}/{above}.gitignore", MAX_FILE + 1)
            chain = self._placed(data, len(as_bytes(above))) + chain
            if self._seconds_left <= 0 or self._match(chain, as_bytes(above + name), True):
                return None
            above += f"{name}/"
        self._above = as_bytes(above)
        paths = {path.removeprefix(above) for path in tracked if path.startswith(above)}
        return _Folder(tracked=_Index("", paths), rules=self._rules(self._read(".gitignore"), "") + chain)

    def _rules(self, data: bytes | None, folder: str) -> tuple[_Rules, ...]:
        return self._placed(data, len(self._above) + len(as_bytes(join(folder, ""))))

    def _placed(self, data: bytes | None, start: int) -> tuple[_Rules, ...]:
        if not data or self._seconds_left <= 0:
            return ()
        if data not in self._compiled:
            self._bytes_left -= len(data)
            if len(data) > MAX_FILE or self._bytes_left < 0:
                self._seconds_left = 0  # the file might have included what another excludes
                return ()
            began = time.thread_time()
            self._compiled[data] = (_compile_cached if len(data) <= _CACHED_FILE else _compile)(data)
            self._seconds_left -= time.thread_time() - began
        return (_Rules(self._compiled[data], start, len(data)),)


def enclosing_repository(folder: str) -> str | None:
    """The nearest folder above with a `.git`, if that is the caller's or has the same owner as `folder`."""
    top = folder
    while top != (top := os.path.dirname(top)):
        with contextlib.suppress(OSError):
            return top if os.lstat(f"{top}/.git").st_uid in (os.geteuid(), os.stat(folder).st_uid) else None
    return None


def _tracked_on_host(git_dir: str) -> set[str] | None:
    """None unless it is certain, since a tracked file that is taken for untracked would lose its edits."""
    sha256 = repository_settings(git_dir, git_dir).get("extensions.objectformat") == "sha256"
    try:
        names = [name for name in os.listdir(git_dir) if name == "index" or name.startswith("sharedindex.")]
        paths: set[str] = set()
        for name in names[:MAX_INDEXES]:
            paths |= tracked_paths(read_small(f"{git_dir}/{name}", MAX_INDEX), 32 if sha256 else 20)
    except (OSError, ValueError):
        return None
    return None if len(names) > MAX_INDEXES else paths


def _users_rules(top: str) -> bytes:
    """The file that core.excludesFile names, for the working tree at a host path."""
    git_dir = os.path.join(top, ".git")
    if os.path.realpath(git_dir) != git_dir:  # a link leads there, so only the user's own settings count
        git_dir = os.devnull
    path = repository_settings(git_dir, git_dir).get("core.excludesfile", xdg_file("ignore"))
    return read_small(os.path.join(top, expand(path)), MAX_FILE + 1)


def _among(files: list[str], wanted: set[str]) -> list[str]:
    return [*filter(wanted.__contains__, files)]


def _compile(data: bytes) -> Patterns:
    return Patterns(lines_of(data))


_compile_cached = functools.lru_cache(maxsize=128)(_compile)


@functools.lru_cache(maxsize=16)
def _compile_own(patterns: tuple[str, ...]) -> Patterns:
    return Patterns(map(as_bytes, patterns))
