"""The folder of the records, which no jail that writes to it may reach."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator

from .._base.errors import PolicyError, SetupError
from .._base.paths import is_within
from .._host.interpreter import calling_interpreter
from .._host.system import host_system
from .._policy.policy import Policy
from .._policy.risks import Share, hidden_part, shares_of
from .._workspace.git.resolution import resolve
from .record import SUFFIX


def prepare_folder(policy: Policy, audit: str) -> str:
    """As check_folder, and makes the folder if it is missing."""
    real = check_folder(policy, audit)
    if not os.path.isdir(real):
        try:
            os.makedirs(real, 0o700, exist_ok=True)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise SetupError(f"create the audit folder {audit}: {cause}") from error
    return real


def check_folder(policy: Policy, audit: str) -> str:
    """The folder's real path. Raises PolicyError if the jail could reach it."""
    real, link_folders = _resolve(audit)
    if shares := shares_of(policy):
        _check_shares(policy, shares, real, link_folders)
    for folder in _tools(policy):
        if is_within(real, folder):
            raise _reachable(audit, f"it lies in {folder}, which the jail sees in order to run programs")
    return real


def _check_shares(policy: Policy, shares: list[Share], real: str, link_folders: list[str]) -> None:
    # Folders are told apart by inode, since a link or a bind mount gives one folder several paths.
    above = _ancestors(real)
    above_links = {inode for folder in link_folders for inode in _ancestors(folder)}
    for share in shares:
        inode = _inode(share.path)
        if inode in above_links and share.writable:
            raise _reachable(real, f"the way to it has a link in {share.path}, which the jail could change")
        if inode in above and share.field == "workspace":
            _check_hidden(policy, real, os.path.relpath(real, above[inode]), share)
        elif inode in above:
            raise _reachable(real, f"{share.field} shares {share.path}")
        elif share.real.endswith(SUFFIX) and os.path.dirname(share.real) == real:
            raise _reachable(real, f"{share.field} shares the record {share.path}")


def _check_hidden(policy: Policy, real: str, inside: str, workspace: Share) -> None:
    if inside == ".":
        raise _reachable(real, "it is the workspace")
    hidden = hidden_part(policy, inside, is_folder=True)
    top = inside.partition("/")[0]
    if hidden is None:
        pattern = top if workspace.writable else inside
        raise _reachable(real, "it lies in the workspace", f', or add "/{pattern}" to hide')
    if workspace.writable and hidden != top:
        raise _reachable(real, f"the jail could rename {top}, which holds it", f', or add "/{top}" to hide')


def _reachable(audit: str, why: str, otherwise: str = "") -> PolicyError:
    return PolicyError(
        f"the jail could reach the audit folder {audit}, because {why}: "
        f"choose a folder that is not shared{otherwise}"
    )


def _tools(policy: Policy) -> Iterator[str]:
    if policy.rootfs is None and policy.image is None:
        yield from _system_folders()
        yield from calling_interpreter().shared
    if policy.toolchains:
        from .._host.toolchains import find_toolchains

        yield from map(os.path.realpath, find_toolchains(policy.toolchains, home_in_jail="/").shared)


@functools.cache
def _system_folders() -> tuple[str, ...]:
    return tuple(map(os.path.realpath, host_system().folders))


def _resolve(path: str) -> tuple[str, list[str]]:
    """The real path, and the folder of each link on the way to it."""
    steps: dict[str, bool] = {}
    if not (real := resolve(path, steps.__setitem__)):
        raise PolicyError(f"audit: the links in {path} form a loop, or the path is too long")
    return real, [os.path.dirname(step) for step, is_link in steps.items() if is_link]


def _ancestors(real: str) -> dict[tuple[int, int], str]:
    """The path and the folders above it, as far as they exist."""
    paths = itertools.accumulate(real.split("/")[1:], os.path.join, initial="/")
    return {inode: path for path in paths if (inode := _inode(path))}


def _inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
