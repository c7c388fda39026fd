"""Which cgroups systemd keeps for itself, and which it has delegated, by the rules of its
CGROUP_DELEGATION.md. It resets the controllers of its own whenever it reloads."""

from __future__ import annotations

import contextlib
import itertools
import os

from ..._base.paths import is_within
from .. import pseudo

_UNITS = (".service", ".scope", ".socket", ".mount", ".swap")


def _is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def keeps(folder: str) -> bool:
    """True for a slice, for the top of a manager's tree, and for a unit without Delegate=."""
    if not _is_running():
        return False
    if folder.endswith(".slice") or os.path.isdir(f"{folder}/init.scope"):
        return True
    return folder.endswith(_UNITS) and not is_delegated(folder)


def is_delegated(folder: str) -> bool:
    """Whether this cgroup is the top of a subtree that was handed over to the processes in it."""
    uid = os.geteuid()
    if uid and os.stat(folder).st_uid == uid != os.stat(os.path.dirname(folder)).st_uid:
        return True
    if not _is_running():  # in a container, the mark below is meant for the container's manager
        return False
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, mark) == b"1"
    # A user's older manager sets no mark, but it writes down the units that systemd-run asks for.
    unit = pseudo.read_or(f"/run/user/{uid}/systemd/transient/{os.path.basename(folder)}")
    return f"/user@{uid}.service/" in folder and "Delegate=yes" in unit.splitlines()


def _shares_pids() -> bool:
    """systemd-run names its process by pid, which means nothing to a systemd in another PID namespace."""
    is_own_proc = pseudo.read_or("/proc/self/stat").startswith(f"{os.getpid()} ")
    return is_own_proc and pseudo.read_or("/proc/1/comm") in ("systemd\n", "")  # hidepid= may hide it


def place_for_scopes(mount: str, own: str) -> tuple[str, str, str] | None:
    """(systemd-run, the cgroup of this user's manager, the slice), if that manager can be asked for a scope.
    The slice is the caller's own where possible, so that its limits cover the jails."""
    uid = os.geteuid()
    manager, usual, socket = (
        (f"{mount}/user.slice/user-{uid}.slice/user@{uid}.service", "app.slice", f"/run/user/{uid}")
        if uid
        else (mount, "system.slice", "/run")
    )
    programs = [path for path in ("/usr/bin/systemd-run", "/bin/systemd-run") if os.path.exists(path)]
    if not programs or not os.path.exists(f"{socket}/systemd/private") or not _shares_pids():
        return None
    below = own.removeprefix(manager).split("/")[1:] if is_within(own, manager) else []
    slices = "/".join(itertools.takewhile(lambda name: name.endswith(".slice"), below))
    return programs[0], manager, f"{manager}/{slices or usual}"
