"""The private folder for the latest changes that `jailer run --apply` or `jailer mcp` did not apply."""

from __future__ import annotations

import contextlib
import os
import shlex
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from .._base.errors import JailerError
from .._policy.policy import Policy
from .changes import Changes

KEPT = 10
_SUFFIX = ".changes"


def save(changes: Changes, policy: Policy, *, replacing: str | None = None) -> str:
    """Save to the first folder that will do, and return the file. `replacing` is an earlier such file."""
    random = os.urandom(4).hex()
    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{random}{_SUFFIX}"
    # Another user can take a name in a temporary folder, but cannot guess these last ones.
    folders = [*_folders(), *(Path(top, f"jailer-changes-{random}") for top in _temporary_folders())]
    failures = []
    for folder in folders:
        try:
            folder = _prepare(folder, policy)
            path = folder / (os.path.basename(replacing) if replacing else name)
            changes.save(path)
        except (JailerError, OSError) as error:
            failures.append(f"{folder}: {getattr(error, 'strerror', None) or error}")
            continue
        for old in [file for file in _oldest_first([folder]) if file != path][: 1 - KEPT]:
            with contextlib.suppress(OSError):  # another process may be removing it too
                old.unlink()
        return str(path)
    raise JailerError(f"the changes could not be saved ({failures[0]}); XDG_STATE_HOME says where they go")


def saved_files() -> list[Path]:
    """The caller's saved changes, oldest first."""
    return _oldest_first([folder for folder in _folders() if _is_private(folder)])


def directions(path: str, policy: Policy) -> list[str]:
    """Lines that name a saved file, with the whole commands that use it."""
    arguments = shlex.join([path, os.path.realpath(policy.workspace or ".")])
    return [
        f"all of the changes are kept in {path}",
        f"to see them: jailer changes show {arguments}",
        f"to apply them: jailer changes apply {arguments}",
    ]


def _folders() -> Iterator[Path]:
    states = (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state"))
    yield from (Path(state, "jailer/changes") for state in dict.fromkeys(states) if os.path.isabs(state))
    yield from (Path(top, f"jailer-changes-{os.geteuid()}") for top in _temporary_folders())


def _temporary_folders() -> list[str]:
    folders = [os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp"]  # /var/tmp outlasts a reboot
    return [folder for folder in dict.fromkeys(folders) if os.path.isabs(folder) and os.path.isdir(folder)]


def _prepare(folder: Path, policy: Policy) -> Path:
    """Make the folder if it is missing, and return its real path. Raises if it is not safe to use."""
    named, folder = folder, Path(os.path.realpath(folder.parent), folder.name)
    # A jail can change what lies in these, links on the way included. A bind mount gives one several paths.
    shared = [policy.workspace, *(mount.src for mount in policy.writable)]
    inodes = [os.stat(path) for path in shared if path and os.path.exists(path)]
    for step in filter(os.path.exists, [*named.parents, *folder.parents, folder]):
        if any(os.path.samestat(step.stat(), inode) for inode in inodes):
            raise JailerError("it lies in a folder that the jail works on")
    for step in reversed(folder.parents):
        if not step.exists():
            step.mkdir(0o700, exist_ok=True)
        status = step.stat()
        is_open = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
        if is_open or status.st_uid not in (0, os.geteuid(), os.stat("/").st_uid):
            raise JailerError(f"another user could replace what is in {step}")
    folder.mkdir(0o700, exist_ok=True)
    if not _is_private(folder):
        raise JailerError("it is not a folder of the caller's with mode 0700")
    return folder


def _is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _oldest_first(folders: list[Path]) -> list[Path]:
    found = []
    for folder in folders:
        for path in folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                found.append((path.lstat().st_mtime_ns, path))
    return [path for _, path in sorted(found)]
