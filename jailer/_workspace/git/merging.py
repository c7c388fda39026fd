"""Lays a jail's history over the host's newer one, in a private copy, for the jail to go on from."""

from __future__ import annotations

from collections.abc import Mapping

from ..content import Spool
from ..state import State
from . import names, writing
from .command import GitError
from .conflicts import Outstanding, check_checkout
from .files import read_state_files
from .history import History


def merge(history: History, spool: Spool) -> tuple[Mapping[str, State] | None, set[str]]:
    """The jail's new state files, or None if the host's news are none to git, and the paths in conflict."""
    host, start = history.host, history.start
    kept = {name for name in history.held if name.startswith(("refs/", "shallow")) or not history.held[name]}
    lost = {name for name in history.held.keys() - kept if names.STATE.fullmatch(name)}
    try:
        if _operation(host.files) == _operation(start.files) and all(
            getattr(host, part) == getattr(start, part) for part in ("head", "refs", "stash", "index")
        ):
            return None, set()
        if history.is_refused:
            raise GitError("its history is held back")
        left = Outstanding(history).find(lambda name: True)
        check_checkout(history, left, left if history.main is history else Outstanding(history.main))
        if lost or left.conflicts:
            return None, left.conflicts.union(map(history.path_of, lost))
        writing.write_refs(host.git, left)
        writing.write_index(host.git.in_tree(history.scratch.folder()), left)
    except GitError:
        return None, {change.path for name, change in history.changes.items() if names.STATE.fullmatch(name)}
    files = read_state_files(host.git.folder, spool)
    files |= {name: host.files[name] for name in _operation(host.files) if name not in left.ended}
    for name in filter(names.STATE.fullmatch, kept & history.jail_files.keys()):
        files[name] = history.jail_files[name]
    if "shallow" not in kept:
        files |= history.objects.shallow_file()
    return files, set()


def _operation(files: Mapping[str, State]) -> dict[str, str]:
    return {name: state.digest for name, state in files.items() if names.OPERATION.fullmatch(name)}
