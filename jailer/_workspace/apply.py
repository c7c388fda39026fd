"""Writing changes to the host's folder."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .._base.errors import ConflictError
from .cursor import Cursor, by_descriptor, parents, split
from .entries import PERMISSIONS, Allowance
from .git.transfer import Transfer
from .replace import new_file, new_link, temporary_name, where_allowed, write_chunks
from .state import ABSENT, CLASH, Change, State, in_order, is_folder, key, read_host
from .timestamps import Timestamp

_ACCESS_LIST = "system.posix_acl_access"
_UNFINISHED = (
    "nothing was applied, because the jail left a merge, rebase or the like unfinished, and that cannot move "
    "to the host. Finish or abort it in the jail, or choose files and branches with paths. Its files are"
)


def apply(root: str, fd: int, changes: list[Change], history: Transfer) -> None:
    """Check all of `changes`, which come parents first, and of `history`, and then write them."""
    if history.unfinished:
        raise ConflictError(sorted(history.unfinished), _UNFINISHED)
    with Cursor(fd) as host:
        work, conflicts = outstanding(host, changes)
        if conflicts or history.conflicts:
            raise ConflictError(sorted(history.conflicts.union(conflicts)))
        locked = _locked_folders(host, root, work)
        history.check()
        history.before_files()
        with _opened(host, locked):
            for change, step in _steps(work):
                try:
                    step(host, change)
                except OSError as error:
                    error.filename, error.filename2 = os.path.join(root, change.path), None
                    raise
            Timestamp().settle()  # so that the host's next write is later than these
            history.after_files()
        # Last, and children first: a folder's own mode may forbid filling it.
        for path, _, _, new in reversed(work):
            if new is not None and new.kind == "folder":
                _set_permissions(host.folder(path), new.mode)


def outstanding(
    host: Cursor, changes: list[Change], allowance: Allowance | None = None
) -> tuple[list[Change], list[str]]:
    """What is left to do, each with `old` as the host has it now, and the paths that are in conflict.

    Whatever an interrupted apply() can leave behind is accepted, so that a second one finishes its work.
    `allowance` is for a `host` that is a jail's copy.
    """
    paths = {change.path for change in changes}
    folders = {change.path for change in changes if is_folder(change.new)}
    work, conflicts = [], []
    for path, base, old, new in changes:
        present = read_host(host, path, allowance=allowance)
        parent = split(path)[0]
        if base == CLASH:
            sound = False
        elif key(present) == key(new):
            continue
        elif present is not None and new is not None and is_folder(present) and is_folder(new):
            sound = key(present) == base or present.mode in (new.mode | stat.S_IRWXU, _opened_mode(old, base))
            if not sound and base == ABSENT:
                continue  # both sides made the folder, and the host's mode stands
        elif present is None and new and ":" in base and base.startswith("folder") != is_folder(new):
            sound = True  # between the two steps of a change of kind
        elif present is not None and is_folder(present):
            sound = key(present) == base or present.mode == _opened_mode(old, base)
            conflicts += [child for name in host.names(path) if (child := f"{path}/{name}") not in paths]
        else:
            sound = key(present) == base
        if sound and present is None and parent not in folders:
            status = host.stat(parent)
            sound = status is not None and stat.S_ISDIR(status.st_mode)
        if sound:
            work.append(Change(path, base, present, new))
        else:
            conflicts.append(path)
    return work, conflicts


def _opened_mode(old: State | None, base: str) -> int | None:
    """The mode that `_opened` gives a folder that is as the jail found it."""
    return old.mode | stat.S_IRWXU if old is not None and is_folder(old) and key(old) == base else None


def _locked_folders(host: Cursor, root: str, work: list[Change]) -> dict[str, int]:
    """The caller's own read-only folders that have to be written in, with their modes."""
    locked = {}
    for folder in sorted({split(c.path)[0] for c in work if not (is_folder(c.old) and is_folder(c.new))}):
        status = host.stat(folder)
        if status is None or not stat.S_ISDIR(status.st_mode):
            continue
        fd = host.folder(folder)
        path = os.path.join(root, folder)
        if os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, "nothing was applied: read-only filesystem", path)
        if not os.access(by_descriptor(fd), os.W_OK | os.X_OK, effective_ids=True):
            if status.st_uid != os.geteuid():
                raise OSError(errno.EACCES, "nothing was applied: cannot write in", path)
            locked[folder] = stat.S_IMODE(status.st_mode)
    return locked


@contextmanager
def _opened(host: Cursor, locked: dict[str, int]) -> Iterator[None]:
    try:
        for folder, mode in locked.items():
            os.chmod(by_descriptor(host.folder(folder)), mode | stat.S_IRWXU)
        yield
    finally:
        for folder, mode in reversed(locked.items()):
            with suppress(FileNotFoundError, NotADirectoryError):
                os.chmod(by_descriptor(host.folder(folder)), mode)


def _steps(work: list[Change]) -> Iterator[tuple[Change, Callable[[Cursor, Change], None]]]:
    """Files come oldest first, and removals last, unless they are in the way."""
    in_the_way = {c.path for c in work if c.old and c.new and is_folder(c.old) != is_folder(c.new)}
    early = {c.path for c in work if in_the_way and not in_the_way.isdisjoint([c.path, *parents(c.path)])}
    yield from ((c, _remove) for c in reversed(work) if c.old and c.path in early)
    yield from ((c, _make_folder) for c in work if is_folder(c.new) and not is_folder(c.old))
    yield from ((c, _write) for c in in_order(c for c in work if c.new and not is_folder(c.new)))
    yield from ((c, _remove) for c in reversed(work) if c.new is None and c.path not in early)


def _remove(host: Cursor, change: Change) -> None:
    host.remove(change.path, is_folder=is_folder(change.old))


def _make_folder(host: Cursor, change: Change) -> None:
    assert change.new is not None
    folder, name = split(change.path)
    parent = host.folder(folder)
    owner = _owner(os.fstat(parent), replacing=False)
    os.mkdir(name, change.new.mode | stat.S_IRWXU, dir_fd=parent)
    made = host.folder(change.path)
    if owner is not None:
        with where_allowed():
            os.chown(by_descriptor(made), *owner)
    _set_permissions(made, change.new.mode | stat.S_IRWXU)  # whatever the umask


def _set_permissions(folder: int, mode: int) -> None:
    """Keeps the folder's setgid bit, which is the host's own."""
    os.chmod(by_descriptor(folder), stat.S_IMODE(os.fstat(folder).st_mode) & ~PERMISSIONS | mode)


def _write(host: Cursor, change: Change) -> None:
    path, _, old, new = change
    assert new is not None
    folder, name = split(path)
    replaced = host.stat(path)
    parent = host.folder(folder)
    owner = _owner(replaced or os.fstat(parent), replacing=replaced is not None)
    if new.kind == "link":
        new_link(parent, name, new.target(), owner, temporary_name(name))
        os.utime(name, ns=(new.mtime_ns, new.mtime_ns), dir_fd=parent, follow_symlinks=False)
        return
    with new_file(parent, name, temporary_name(name)) as fd:
        write_chunks(fd, new.chunks())
        if old is not None and old.kind == "file":
            _keep_attributes(f"{by_descriptor(parent)}/{name}", fd)
        os.fchmod(fd, new.mode & PERMISSIONS)
        os.utime(fd, ns=(new.mtime_ns, new.mtime_ns))
        if owner is not None:
            with where_allowed():
                os.fchown(fd, *owner)
        if replaced is not None:
            os.fsync(fd)  # or a power cut could leave neither version


def _owner(model: os.stat_result, *, replacing: bool) -> tuple[int, int] | None:
    if os.geteuid() == 0:
        return model.st_uid, model.st_gid
    return (-1, model.st_gid) if replacing else None


def _keep_attributes(old: str, fd: int) -> None:
    """Not file capabilities, which like a setuid bit were granted to the old content."""
    with where_allowed():
        for name in os.listxattr(old, follow_symlinks=False):
            if name == _ACCESS_LIST or name.startswith("user."):
                os.setxattr(fd, name, os.getxattr(old, name, follow_symlinks=False))
