"""Has the host's git add checked objects, move refs and write the index."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from ..cursor import nested
from .command import Git, GitError, terminated
from .conflicts import Outstanding
from .history import Move, Staged, blobs_of
from .position import STASH, SYMBOLIC, resolve

_REASON = "jailer: apply"
_LONGEST_SUBJECT = 1000
LOCK_TIMEOUT = 2.0


def tips_of(left: Outstanding) -> list[str]:
    """The objects that have to be there first."""
    moved = (resolve(move.new, {}) for move in left.moves)
    return [*filter(None, moved), *left.stashed, *blobs_of(left.staged)]


def write_refs(git: Git, left: Outstanding) -> None:
    """New refs come before HEAD names them, and old ones go last, unless they are in a new one's way."""
    refs = [move for move in left.moves if move.name != "HEAD"]
    coming = {move.name for move in refs if move.new}
    going = [move for move in refs if not move.new]
    in_the_way = set(nested({move.name for move in going}, coming))
    _move(git, [move for move in going if move.name in in_the_way])
    _move(git, [move for move in refs if move.new])
    for move in left.moves:
        if move.name == "HEAD":  # `git checkout -` reads this from the reflog
            old, new = (
                (value or "").removeprefix(f"{SYMBOLIC}refs/heads/") for value in (move.old, move.new)
            )
            _move(git, [move], f"checkout: moving from {old} to {new}" if old else _REASON)
    _move(git, [move for move in going if move.name not in in_the_way])
    _write_stash(git, left)


def _move(git: Git, moves: list[Move], reason: str = _REASON) -> None:
    """Git itself checks each old id, under its lock."""
    lines = []
    for name, old, new, _, _ in moves:
        if new and new.startswith(SYMBOLIC):
            continue
        expected = "" if old and old.startswith(SYMBOLIC) else f" {old}" if old else " "
        lines.append(f"update {name} {new}{expected}" if new else f"delete {name}{expected}")
    if lines:
        git.lines("update-ref", "-m", reason, "--no-deref", "--stdin", input=lines)
    for name, _, new, _, _ in moves:
        if new and new.startswith(SYMBOLIC):
            git("symbolic-ref", "-m", reason, name, new.removeprefix(SYMBOLIC))


def _write_stash(git: Git, left: Outstanding) -> None:
    if left.stash_lags:  # the ref moves up, and the line that this adds to the reflog goes again
        git("update-ref", "--no-deref", STASH, left.history.host.stash[0])
        git("reflog", "delete", "--rewrite", f"{STASH}@{{0}}")
    for id in left.stashed:
        subject = _subject(git, id).replace(b"\0", b"").strip()
        git("update-ref", "--create-reflog", "--no-deref", "-m", os.fsdecode(subject) or _REASON, STASH, id)
    for id in left.unstashed:
        entries = git.lines("rev-list", "--walk-reflogs", STASH, "--") or [id]
        if entries == [id]:
            git("update-ref", "--no-deref", "-d", STASH, id)
        elif id in entries:
            git("reflog", "delete", "--updateref", "--rewrite", f"{STASH}@{{{entries.index(id)}}}")


def _subject(git: Git, id: str) -> bytes:
    try:
        return git("log", "-1", "--format=%s", id, "--", limit=_LONGEST_SUBJECT)[:_LONGEST_SUBJECT]
    except GitError as error:
        if len(error.output) < _LONGEST_SUBJECT:
            raise
        return error.output


def write_index(git: Git, left: Outstanding) -> None:
    """`git` runs in the working tree. The jail's flags stay behind, since they can hide edits from git."""
    history = left.history
    if not left.staged:
        return
    entries = index_info(left.staged, history.format.null_id)
    _patiently(git, "update-index", "-z", "--index-info", input=entries)
    intended = [entry.path for entry in left.staged if entry.new and entry.new[0].intent_to_add]
    if present := [path for path in intended if _is_plain(os.path.join(git.folder, path))]:
        options = ("--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul")
        _patiently(git, "add", *options, input=terminated(present, "\0"))
    skipped = history.host.skip_worktree
    if any(each.own_settings.flag("core.sparsecheckout") for each in (history.main, history)):
        skipped = skipped | history.jail.skip_worktree
    merged = (entry.path for entry in left.staged if entry.new and entry.new[0].stage == "0")
    if outside := skipped.intersection(merged).difference(intended):
        skip_worktree(git, outside)
    with suppress(GitError):  # this only spares the next git command some reading
        git("update-index", "-q", "--unmerged", "--ignore-submodules", "--ignore-missing", "--refresh")


def index_info(staged: list[Staged], null_id: str) -> bytes:
    """For `update-index --index-info`. Each path is removed first, which clears all of its stages."""
    removals = (f"0 {null_id}\t{change.path}" for change in staged)
    entries = (
        f"{entry.mode} {entry.id} {entry.stage}\t{change.path}"
        for change in staged
        for entry in change.new
        if not entry.intent_to_add
    )
    return terminated([*removals, *entries], "\0")


def skip_worktree(git: Git, paths: Iterable[str]) -> None:
    _patiently(git, "update-index", "-z", "--skip-worktree", "--stdin", input=terminated(paths, "\0"))


def _patiently(git: Git, *arguments: str, input: bytes) -> None:
    """An editor's `git status` may hold the index's lock for a moment, and git does not wait for that one."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    while True:
        try:
            git(*arguments, input=input)
            return
        except GitError as error:
            if "index.lock" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _is_plain(path: str) -> bool:
    folder = os.path.dirname(path)
    return os.path.realpath(folder) == folder and (os.path.islink(path) or os.path.isfile(path))
