"""A jail's cgroup is named after its caller, so that a later run can tell what dead callers left."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable

from .. import pseudo
from ..mounts import MountTable
from .parent import V1_CONTROLLERS, Parent

_START_TIME = 19
_SECONDS_BETWEEN_FULL_SWEEPS = 1.0

_next_full_sweep = 0.0
_located: dict[str, list[str]] = {}  # the name of a dead caller's cgroups -> all that have it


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
    global _located, _next_full_sweep
    folders = list(dict.fromkeys(parent.folders.values()))
    # On v1, a dead caller may have shared any one of these with this caller. Most share all.
    if is_full := (now := time.monotonic()) >= _next_full_sweep:
        _next_full_sweep = now + _SECONDS_BETWEEN_FULL_SWEEPS
    dead, known = _of_dead_callers(folders if is_full else folders[:1]), _located
    # Elsewhere on v1 they may lie anywhere. The search is slow, so it is not repeated for those that stay.
    new = dead.keys() - known.keys()
    found = known | (_search_v1(new) if new and parent.version == 1 else {})
    left = {
        name: found.get(name, []) for name, path in dead.items() if not remove([path, *found.get(name, ())])
    }
    _located = left if is_full else known | left


def _of_dead_callers(folders: list[str]) -> dict[str, str]:
    """Name -> the first cgroup in these folders that has it."""
    own = _own_prefix(os.getpid())
    in_reach = own[: own.index("-", len("jailer-")) + 1]
    alive, dead = {own: True}, dict[str, str]()
    for folder in folders:
        try:
            names = [name for name in os.listdir(folder) if name.startswith(in_reach)]
        except OSError:
            continue
        for name in names:
            owner = name[: name.rindex("-") + 1]
            if owner not in alive:
                pid, _, start = owner[len(in_reach) : -1].partition("-")
                alive[owner] = not (pid.isdigit() and start.isdigit()) or _start_time(pid) == start
            if not alive[owner]:
                dead.setdefault(name, f"{folder}/{name}")
    return dead


def _search_v1(names: set[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for mount in MountTable():
            if mount.kind == "cgroup" and not set(mount.options).isdisjoint(V1_CONTROLLERS):
                for folder, children, _ in os.walk(mount.point):
                    for name in names.intersection(children):
                        found.setdefault(name, []).append(f"{folder}/{name}")
                        children.remove(name)
    return found


def remove(folders: Iterable[str]) -> bool:
    """Remove cgroups with all below them; False if one is still in use. The first stays until the
    others have gone, so that a later sweep finds it."""
    return all(map(_remove_tree, reversed(dict.fromkeys(folders))))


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
