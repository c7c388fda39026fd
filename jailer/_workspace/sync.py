"""Brings what the host changed into a jail's copy of the workspace."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from .._base.errors import ConflictError
from .._base.interrupts import uninterrupted
from .apply import outstanding
from .baseline import Baseline, Stamps, host_stamp
from .changes import Changes
from .content import Spool
from .cursor import Cursor, folders_above, parents, split, tree_order
from .entries import Allowance
from .git.files import is_git_dir
from .git.merging import merge
from .git.names import STATE
from .git.start import is_state
from .git_in_jail import GitInJail
from .ignoring import Ignoring
from .into_jail import JailFiles, write_into
from .scan import Scan
from .state import ABSENT, Change, State, in_order, is_folder, key, read_host
from .timestamps import Timestamp

_BOTH = "nothing was synced, because the host and the jail both changed these paths"

_Updates = dict[str, tuple[Mapping[str, State], ...]]


def sync_files(
    baseline: Baseline,
    git: GitInJail,
    cursors: tuple[Cursor, Cursor],
    ignoring: Ignoring | None,
    pending: Callable[[], Changes],
    jail_files: JailFiles,
) -> None:
    """`cursors` are the copy's and the host's, and `pending` gives what the jail has changed."""
    jail, host = cursors
    changes, stamps = _host_changes(baseline, git, host, ignoring)
    new_dirs = {
        split(c.path)[0] for c in changes if c.new and split(c.path)[1] == "HEAD" and c.base == ABSENT
    }
    candidates = baseline.git.git_dirs | new_dirs
    git_dirs = {path for path in candidates if baseline.git.is_generated(path) or is_git_dir(host, path)}
    updates, conflicts = merge_history(baseline, git, pending, git_dirs)
    changes = [c for c in changes if is_folder(c.new or c.old) or not is_state(c.path, git_dirs)]

    # Beside the refs and the index, the host's files in a git directory win, and the jail's objects stay.
    gits_own = {change.path: change for change in changes if not git_dirs.isdisjoint(parents(change.path))}
    changes = _without_occupied_folders([c for c in changes if c.path not in gits_own], jail, ignoring)
    work, clashes = outstanding(jail, changes, Allowance())
    if conflicts or clashes:
        raise ConflictError(sorted(conflicts.union(clashes)), _BOTH)

    arriving = [change for change in gits_own.values() if change.new]
    states: dict[str, State | None] = {change.path: None for change in work}

    def write() -> None:
        write_into(jail_files, states | {change.path: change.new for change in in_order([*work, *arriving])})
        baseline.synced([*changes, *arriving], stamps)
        for path in baseline.git.git_dirs - git_dirs:
            baseline.git.forget(path)
        git.install(jail_files, updates)
        Timestamp().settle()

    uninterrupted(write)


def merge_history(
    baseline: Baseline, git: GitInJail, pending: Callable[[], Changes], git_dirs: Collection[str]
) -> tuple[_Updates, set[str]]:
    """What `GitInJail.install` is to write, and the paths in conflict."""
    updates: _Updates = {}
    conflicts: set[str] = set()
    if not (changed := git.changed_on_host(git_dirs)):
        return updates, conflicts
    with pending()._review() as review:
        histories = {history.git_dir.path: history for history in review.histories}
        for path, on_host in changed.items():
            history = histories.get(path)
            if history is None or not any(map(STATE.fullmatch, history.changes)):
                updates[path] = baseline.git.of(path), on_host, on_host
                continue
            merged, clashes = merge(history, baseline.git.spool)
            conflicts |= clashes
            if merged is not None:
                present = {name: state for name, state in history.jail_files.items() if STATE.fullmatch(name)}
                updates[path] = present, history.host_files, merged
            elif not clashes:
                git.saw(path, on_host)
    return updates, conflicts


def _host_changes(
    baseline: Baseline, git: GitInJail, host: Cursor, ignoring: Ignoring | None
) -> tuple[list[Change], Stamps]:
    def skip(path: str, _: bool) -> bool:
        return baseline.hiding.was_hidden(path) or baseline.git.is_generated(path) or git.is_covered(path)

    found = dict(Scan(baseline, host, ignoring).differences(baseline.host_stamps, host_stamp, skip))
    Timestamp().settle()  # from here on, a change gives a file another stamp
    changes, spool = [], Spool()
    for path in sorted(found, key=tree_order):
        base, new = baseline.known(path) or ABSENT, read_host(host, path, spool)
        if new is not None and new.kind == "other":
            baseline.leave_out([path])
        elif key(new) != base:
            changes.append(Change(path, base, State("folder") if base.startswith("folder") else None, new))
    return changes, {path: host_stamp(status) for path, status in found.items() if status}


def _without_occupied_folders(changes: list[Change], jail: Cursor, ignoring: Ignoring | None) -> list[Change]:
    """A folder that the host removed stays in the jail while the jail has ignored paths in it."""
    removed = (change.path for change in changes if is_folder(change.old) and change.new is None)
    occupied = {path for path in removed if ignoring and ignoring.skips_any_in(jail, path)}
    staying = occupied | folders_above(occupied)
    return [change for change in changes if change.new or change.path not in staying]
