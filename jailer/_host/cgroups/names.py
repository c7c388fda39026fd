"""A jail's cgroup is named after its caller, so that a later run can tell what dead callers left."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable

from .. import pseudo
from .parent import Parent

_START_TIME = 19


def group_name(jail_id: str) -> str:
    """jailer-PIDNS-PID-START-ID"""
    return _own_prefix(os.getpid()) + jail_id


@functools.lru_cache(maxsize=1)
def _own_prefix(pid: int) -> str:
    return f"jailer-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-{_start_time('self')}-"


def _start_time(pid: str) -> str | None:
    fields = pseudo.stat_fields(pseudo.read_or(f"/proc/{pid}/stat"))
    return fields[_START_TIME] if fields and fields[0] != "Z" else None


def sweep(parent: Parent) -> None:
    """Remove the cgroups of callers that are dead. A pid in another PID namespace cannot be judged."""
    folders = list(dict.fromkeys(parent.folders.values()))
    own = _own_prefix(os.getpid())
    in_reach = own[: own.index("-", len("jailer-")) + 1]
    try:
        names = [name for name in os.listdir(folders[0]) if name.startswith(in_reach)]
    except OSError:
        return
    alive = {own: True}
    for name in names:
        owner = name[: name.rindex("-") + 1]
        if owner not in alive:
            pid, _, start = owner[len(in_reach) : -1].partition("-")
            alive[owner] = not (pid.isdigit() and start.isdigit()) or _start_time(pid) == start
        if not alive[owner]:
            remove(f"{folder}/{name}" for folder in folders)


def remove(folders: Iterable[str]) -> bool:
    """Remove cgroups with all below them; False if one is still in use. The first goes last, because
    the sweep looks only there."""
    return all(map(_remove_tree, [*folders][::-1]))


def _remove_tree(folder: str) -> bool:
    for last_try in (False, True):
        try:
            os.rmdir(folder)
            return True
        except FileNotFoundError:
            return True
        except OSError:
            if not last_try:
                with contextlib.suppress(OSError), os.scandir(folder) as entries:
                    for child in [entry.path for entry in entries if entry.is_dir()]:
                        _remove_tree(child)
    return False
