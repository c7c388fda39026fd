"""What a jail did to one git directory, as refs that move and entries that are staged.

The files that the jail wrote there are only read. Whatever cannot be expressed in these terms, or fails a
check, is held back.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..._base.cached import cached
from ..content import Spool
from ..cursor import join
from ..entries import WIDEST
from ..state import ABSENT, Change, State, file_state, hex_digest, key
from . import names
from .command import Format, GitError, Scratch
from .config import portable_settings
from .config_scopes import Settings
from .config_syntax import parse
from .directories import GitDir
from .files import own_settings, read_state_files
from .objects import Objects, shallow_ids, types
from .position import STASH, SYMBOLIC, Entries, Position, resolve

_FOLDERS = re.compile(
    r"|(objects|refs|logs|reftable|lfs|modules|worktrees)(/.*)?|info|branches|hooks|rr-cache"
)
_OPERATION_FOLDERS = ("rebase-merge", "rebase-apply", "sequencer")
# `git init` writes these, and so does the host's when it makes the repository.
_OF_A_NEW_REPOSITORY = re.compile(r"description|commondir|gitdir|hooks/[\w-]+\.sample")
_SET_BY_INIT = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|worktree|symlinks|ignorecase)"
    r"|extensions\.(objectformat|refstorage)|lfs\.repositoryformatversion"
)
_MODES = ("100644", "100755", "120000", "160000")
_MAX_SETTINGS = 1 << 20
_ROOM_FOR_HOST = 32  # times the size of its files, which are listed again as the jail found and left them
_MAX_STASH = _MAX_LFS_HOOK = 1000


class Move(NamedTuple):
    """A ref that changes. `source` is the file of the jail's that says so. None stands for no ref."""

    name: str
    old: str | None
    new: str | None
    source: str
    stale: bool = False  # the host changed it before `old` was noted


class Staged(NamedTuple):
    """A path whose entries in the index change."""

    path: str
    old: Entries
    new: Entries
    stale: bool = False


class History:
    """Files are named relative to the git directory. `main` is given for a linked worktree."""

    def __init__(
        self,
        scratch: Scratch,
        git_dir: GitDir,
        changes: Mapping[str, Change],
        start: Mapping[str, State] | None,
        main: History | None,
    ) -> None:
        """`start` has the files as the jail found them, or is None where they were not noted."""
        self.scratch, self.git_dir, self.changes, self._noted = scratch, git_dir, changes, start
        self.main = main or self
        self.moves: list[Move] = []
        self.stashed: list[str] = []  # oldest first
        self.unstashed: list[str] = []
        self.stash_source = ""
        self.staged: list[Staged] = []
        self.ended: list[str] = []  # the host's files of an operation that the jail finished
        self.unfinished: list[str] = []  # the jail's files of one that it did not
        self.lfs: list[str] = []
        self.is_refused = False  # nothing of it crosses
        self.held: dict[str, str] = {}  # file -> why; "" for one that is no history at all

    def path_of(self, name: str) -> str:
        return join(self.git_dir.path, name)

    @property
    def is_new(self) -> bool:
        """Whether the jail made it. The host may have it by now, from an apply() that was cut short."""
        head = self.changes.get("HEAD")
        return head is not None and head.base == ABSENT

    @cached
    def own_settings(self) -> Settings:
        """The jail's for a repository that it made, and otherwise the host's."""
        if self.is_new and not self.git_dir.exists:
            return self.jail_settings
        return own_settings(self.git_dir.host)

    @cached
    def jail_settings(self) -> Settings:
        change = self.changes.get("config")
        state = change and change.new
        data = state.data() if state and state.kind == "file" and state.size < _MAX_SETTINGS else b""
        self.scratch.fill(len(data))
        pairs = parse(data)
        self.scratch.fill(WIDEST * sum(len(key) for key, _ in pairs), len(pairs))
        return Settings(pairs)

    @cached
    def format(self) -> Format:
        return Format.of(self.main.own_settings)

    @cached
    def objects(self) -> Objects:
        if self.main is not self:
            return self.main.objects
        folder = self.git_dir.host if self.git_dir.exists else None
        return Objects(self.scratch, self.format, folder, self.jail_files, self.host)

    @cached
    def host_files(self) -> dict[str, State]:
        files = read_state_files(self.git_dir.host, Spool()) if self.git_dir.exists else {}
        self.scratch.add_room(_ROOM_FOR_HOST * sum(state.size for state in files.values()))
        return files

    @cached
    def start_files(self) -> Mapping[str, State]:
        if self._noted is not None or self.is_new:
            return self._noted or {}
        made = {name for name, change in self.changes.items() if change.base == ABSENT}
        return {name: state for name, state in self.host_files.items() if name not in made}

    @cached
    def jail_files(self) -> dict[str, State]:
        files = dict(self.start_files)
        for name, (_, _, _, new) in self.changes.items():
            if new is not None and new.kind == "file":
                files[name] = new
            elif new is None or new.kind == "folder":
                files.pop(name, None)
        return files

    @cached
    def host(self) -> Position:
        return Position(self.scratch, self.format, self.host_files, lambda: self.objects.checked)

    @cached
    def start(self) -> Position:
        return Position(
            self.scratch, self.format, self.start_files, lambda: self.objects.unchecked, trusted=False
        )

    @cached
    def jail(self) -> Position:
        return Position(
            self.scratch, self.format, self.jail_files, lambda: self.objects.unchecked, trusted=False
        )

    # Reading.

    def read(self, hidden: set[str]) -> None:
        """Works out what crosses. `hidden` names files that may not."""
        self.held = {name: "" for name, change in self.changes.items() if not self._is_history(name, change)}
        try:
            if problem := self.git_dir.problem or self.main.git_dir.problem:
                raise GitError(problem)
            if self.is_new and "HEAD" in hidden:
                raise GitError("hide covers it")
            if self.main.is_new and self.main.is_refused:
                raise GitError("its repository is held back")
            if self._touched(names.REFS) or self._touched(names.INDEX):
                has_settings = self.jail_settings.pairs and not self.git_dir.is_linked
                if has_settings and Format.of(self.jail_settings) != self.format:
                    raise GitError("it has another format than the host's repository")
                self._read_refs()
                self._read_index()
                self._check(hidden)
            if "shallow" in self.changes:
                self._check_shallow()
            self._read_operation()
            self.lfs = [name for name in self._touched(names.LFS_OBJECT) if self._is_sound_lfs(name)]
        except GitError as error:
            self.hold_all(str(error))

    def hold_all(self, why: str) -> None:
        self.moves, self.stashed, self.unstashed, self.staged = [], [], [], []
        self.ended, self.unfinished, self.lfs = [], [], []
        self.held, self.is_refused = dict.fromkeys(self.changes, why), True

    def _is_history(self, name: str, change: Change) -> bool:
        kinds = {state.kind for state in (change.old, change.new) if state}
        if not kinds <= {"file", "folder"}:
            return False
        if "folder" in kinds and (
            _FOLDERS.fullmatch(name) or (name in _OPERATION_FOLDERS and not change.new)
        ):
            return change.new is None or change.new.kind == "folder" or name.startswith("refs/")
        if self.is_new and name == "config":
            kept = {pair[0] for pair in portable_settings(self.jail_settings)}
            return all(name in kept or _SET_BY_INIT.fullmatch(name) for name, _ in self.jail_settings.pairs)
        if self.is_new and name == "info/exclude" and change.new and change.new.size < _MAX_SETTINGS:
            return all(line.startswith(b"#") for line in change.new.data().splitlines())
        hook = names.LFS_HOOK.fullmatch(name)
        if hook and not change.old and change.new and change.new.size < _MAX_LFS_HOOK:
            # git-lfs installs these whenever it runs, on the host as well.
            return change.new.data().endswith(f'git lfs {hook[1]} "$@"\n'.encode())
        if self.is_new and _OF_A_NEW_REPOSITORY.fullmatch(name):
            return True
        if names.OPERATION.fullmatch(name) and not names.BOOKKEEPING.fullmatch(name):
            return change.new is None
        own = (names.REFS, names.INDEX, names.OBJECT, names.LFS_OBJECT, names.BOOKKEEPING)
        return name == "shallow" or any(pattern.fullmatch(name) for pattern in own)

    def _touched(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self.changes if pattern.fullmatch(name) and name not in self.held]

    def _read_refs(self) -> None:
        if not (touched := self._touched(names.REFS)):
            return
        start, jail = {"HEAD": self.start.head, **self.start.refs}, {"HEAD": self.jail.head, **self.jail.refs}
        for name in touched if self.format.refs == "files" else ():
            if name.startswith("refs/") and name in self.jail_files and name not in jail:
                self.held[name] = "it is not a valid ref"
        for name in sorted(start.keys() | jail.keys()):
            move = Move(name, start.get(name), jail.get(name), self._source_of(name))
            if move.old == move.new or name == STASH or name in self.held:
                continue
            if self._may_cross(move):
                self.moves.append(move._replace(stale=self._is_stale(move)))
            else:
                self.held[move.source] = "only branches, tags, notes, remote-tracking refs and HEAD cross"
        if STASH in self.held or (self.git_dir.is_linked and STASH in jail):
            self.held[self._source_of(STASH)] = "it is not a valid stash"
        elif not self.git_dir.is_linked:
            before, after = set(self.start.stash), set(self.jail.stash)
            if len(before ^ after) > _MAX_STASH:
                raise GitError(f"more than {_MAX_STASH:,} entries of its stash come or go")
            self.stashed = [id for id in reversed(dict.fromkeys(self.jail.stash)) if id not in before]
            only_reflog = STASH not in self.changes and f"logs/{STASH}" in touched
            self.stash_source = f"logs/{STASH}" if only_reflog else self._source_of(STASH)
            # Where the start is a guess, an entry that the jail lacks may be one that the host has added.
            if self._is_as_found(f"logs/{STASH}") and self._is_as_found(self.stash_source):
                self.unstashed = [id for id in self.start.stash if id not in after]

    def _source_of(self, name: str) -> str:
        if self.format.refs == "reftable":
            return "reftable/tables.list"
        change = self.changes.get(name)
        is_loose = name == "HEAD" or (change and (change.new or name not in self.jail.refs))
        return "packed-refs" if "packed-refs" in self.changes and not is_loose else name

    def _may_cross(self, move: Move) -> bool:
        target = move.new.removeprefix(SYMBOLIC) if move.new and move.new.startswith(SYMBOLIC) else None
        if move.name == "HEAD":
            is_ours = self.git_dir.tree is not None or self.is_new or self.own_settings.flag("core.bare")
            return is_ours and (target is None or _is_ref_in("refs/heads/", target))
        if self.git_dir.is_linked or not names.CROSSING_REF.fullmatch(move.name):
            return False
        is_remote = move.name.startswith("refs/remotes/")
        return target is None or (is_remote and _is_ref_in("refs/remotes/", target))

    def _is_as_found(self, name: str) -> bool:
        """Whether `start_files` has the file as the jail found it, and not a later state of the host's."""
        change = self.changes.get(name)
        return self._noted is not None or change is None or change.base == key(self.start_files.get(name))

    def _is_stale(self, move: Move) -> bool:
        change = self.changes.get(move.name)
        if self._noted is not None or self.is_new:
            return False
        if change and change.base != ABSENT and self.format.refs == "files":
            # The host may have packed the ref since, which leaves its value as it was.
            return change.base.rpartition(":")[2] != file_state(os.fsencode(f"{move.old}\n")).digest
        reflog = self.jail_files.get(f"logs/{move.name}")
        unheard_of = move.old and reflog and not any(move.old.encode() in part for part in reflog.chunks())
        return bool(unheard_of) or not self._is_as_found("packed-refs") or not self._is_as_found(move.source)

    def _read_index(self) -> None:
        if "index" not in self._touched(names.INDEX):
            return
        try:
            start, jail = self.start.index, self.jail.index
            both = (Staged(path, start.get(path, ()), jail.get(path, ())) for path in start | jail)
            staged = sorted(entry for entry in both if entry.old != entry.new)
            if staged and not self._is_as_found("index"):
                staged = list(self._without_the_host_s(staged))
            if staged and self.git_dir.tree is None:
                raise GitError("its working tree is not in the workspace")
            if bad := next((entry.path for entry in staged if not _is_sound(entry)), None):
                raise GitError(f"git would not accept {bad!r} in an index")
            self.staged = staged
        except GitError as error:
            self.held["index"] = str(error)

    def _without_the_host_s(self, staged: list[Staged]) -> Iterator[Staged]:
        """The first index is lost, so take it that nothing was staged in it."""
        commit = resolve(self.start.head, self.main.start.refs)
        first = self.start.entries_of(commit) if commit else {}
        for entry in staged:
            if entry.new != first.get(entry.path, ()):
                yield entry._replace(stale=entry.old != first.get(entry.path, ()))

    def _read_operation(self) -> None:
        changed = [name for name in self.changes if names.OPERATION.fullmatch(name)]
        if not changed:
            return
        if self.jail.unfinished:
            unimportant = ("MERGE_MSG", "MERGE_RR", "AUTO_MERGE")
            self.unfinished = [name for name in changed if name not in unimportant]
            why = "the jail left a merge, rebase or the like unfinished"
            self.held |= dict.fromkeys(self.unfinished, why)
        elif any(
            self.held.get(name) or self.main.held.get(name) for name in ("HEAD", "index", self.branch_source)
        ):
            self.held |= dict.fromkeys(changed, "the commit that ends this operation is held back")
        else:
            at_start = [name for name in self.start_files if names.OPERATION.fullmatch(name)]
            self.ended = [name for name in at_start if self.start.unfinished or name not in self.jail_files]
            self.held = {name: why for name, why in self.held.items() if name not in self.ended}

    @property
    def branch_source(self) -> str:
        """The file that has the ref which the jail's HEAD names."""
        if not (self.main.moves or any(self.main.held.values())):
            return ""
        return self.main._source_of((self.jail.head or "").removeprefix(SYMBOLIC))

    def _is_sound_lfs(self, name: str) -> bool:
        state = self.changes[name].new
        if state is None:
            return False  # what the jail pruned stays on the host
        if self.git_dir.is_linked or hex_digest(hashlib.sha256(), state.chunks()) != name.rpartition("/")[2]:
            self.held[name] = "its content does not match its name"
        return name not in self.held

    # Checking.

    def _check(self, hidden: set[str]) -> None:
        """Holds back each part whose objects are refused, or are not of the type that git expects there."""
        commits = [*self.stashed, *(id for move in self.moves if (id := resolve(move.new, {})))]
        blobs = blobs_of(self.staged)
        refused = self.objects.admit([*commits, *blobs]) if commits or blobs else {}
        asked = [id for id in (*commits, *blobs) if id not in refused]
        found = types(self.objects.git, asked) if asked else {}

        def objection(source: str, ids: list[str], wanted: str | None) -> str:
            unfit = (id for id in ids if id not in found or wanted not in (None, found[id]))
            wrong = (refused.get(id) or f"{id} is not a {wanted}" for id in unfit)
            if why := "hide covers it" if source in hidden else next(wrong, ""):
                self.held[source] = why
            return why

        def passes(move: Move) -> bool:
            id, is_tag = resolve(move.new, {}), move.name.startswith("refs/tags/")
            return not objection(move.source, [id] if id else [], None if is_tag else "commit")

        self.moves = list(filter(passes, self.moves))
        if (self.stashed or self.unstashed) and objection(self.stash_source, self.stashed, "commit"):
            self.stashed, self.unstashed = [], []
        if self.staged and objection("index", blobs, "blob"):
            self.staged = []
        if any(move.name == "HEAD" for move in self.moves) and self._head_would_dangle():
            self.moves = [move for move in self.moves if move.name != "HEAD"]
            self.held[self._source_of("HEAD")] = "its branch is held back"
        if self.is_new and self._source_of("HEAD") in self.held and not self.moves:
            raise GitError(next(why for why in self.held.values() if why))

    def _check_shallow(self) -> None:
        state = self.jail_files.get("shallow")
        ids = shallow_ids(state)
        is_exact = state is None or state.size == sum(len(id) + 1 for id in ids)
        if not is_exact or ids != self.objects.host_shallow | self.objects.new_shallow:
            self.held["shallow"] = "a jail can neither deepen the host's history nor cut it short"

    def _head_would_dangle(self) -> bool:
        branch = (self.jail.head or "").removeprefix(SYMBOLIC)
        main = self.main
        arrives = branch in main.host.refs or any(move.name == branch for move in main.moves)
        return not arrives and (branch in main.jail.refs or branch in main.held)


def blobs_of(staged: list[Staged]) -> list[str]:
    """The objects that these entries need. A submodule's commit lies in its own repository."""
    entries = (entry for change in staged for entry in change.new)
    return [entry.id for entry in entries if entry.mode != "160000" and not entry.intent_to_add]


def _is_ref_in(folder: str, name: str) -> bool:
    return name.startswith(folder) and bool(names.CROSSING_REF.fullmatch(name))


def _is_sound(staged: Staged) -> bool:
    if not staged.new:
        return True
    stages = [entry.stage for entry in staged.new]
    is_link = any(entry.mode == "120000" for entry in staged.new)
    return (
        {"", ".", ".."}.isdisjoint(staged.path.split("/"))
        and not names.passes_for_git(staged.path)
        and not (is_link and names.fold(staged.path).rpartition("/")[2] == ".gitmodules")
        and all(entry.mode in _MODES and entry.id.strip("0") for entry in staged.new)
        and (stages == ["0"] or ("0" not in stages and len(set(stages)) == len(stages)))
    )
