"""Finds where this caller may create cgroups."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from ..._base.errors import UnsupportedError
from ..._base.paths import is_within
from .. import kernel, pseudo
from ..mounts import MountTable

LIMITING = ("memory", "pids", "cpu")
V1_CONTROLLERS = ("pids", "memory", "cpuacct", "cpu", "freezer")
_V2_BUILT_IN = ("cpuacct", "freezer")  # every v2 cgroup does their work


class Parent(NamedTuple):
    """The cgroups beneath which this caller can make its own."""

    version: int
    folders: dict[str, str]  # controller -> where the jail's cgroup goes
    systemd_run: str | None = None  # set if systemd has to create that cgroup, as a scope
    seen_only: tuple[tuple[str, str], ...] = ()  # v1: (controller, the caller's own cgroup)


def find_parent() -> Parent | None:
    return _find(pseudo.read_or("/proc/self/cgroup"), os.environ.get("JAILER_CGROUP"), os.geteuid())


def forget_parent() -> None:
    """Look afresh next time: the host did not behave as it had before."""
    _find.cache_clear()


@functools.lru_cache(maxsize=1)
def _find(membership: str, named: str | None, uid: int) -> Parent | None:
    own = _own_folders(membership)
    if "" in own and not kernel.can_kill_cgroups(own[""][0]):
        del own[""]
    if named:
        return _named(named, own.get(""))
    has_v2 = "" in own and _offered(own[""][0])
    return (_in_v2_tree(*own[""]) if has_v2 else None) or _on_v1(own)


def _in_v2_tree(mount: str, own: str) -> Parent | None:
    from . import systemd

    if _offered(own) and _writable(own, f"{own}/cgroup.procs") and systemd.is_delegated(own):
        from . import callers

        callers.move_down(own)
    kept = []
    for folder in _ancestors(own, mount):
        if systemd.keeps(folder):
            kept.append(folder)
        elif parent := _usable(folder):
            if folder.endswith(".service"):
                from . import callers

                callers.release_at_exit(folder, LIMITING)
            return parent
    if place := systemd.place_for_scopes(mount, own):
        program, manager, folder = place
        if _writable(manager):
            return _on_v2(folder, pseudo.read_or(f"{manager}/cgroup.controllers"), program)
    # systemd cannot be asked. One of its own cgroups is better than no limits.
    return next(filter(None, map(_usable, kept)), None)


def _own_folders(membership: str) -> dict[str, tuple[str, str]]:
    """Controller, or "" for v2 -> (where its hierarchy is mounted, the caller's folder in it)."""
    mounts = [mount for mount in MountTable() if mount.kind in ("cgroup", "cgroup2")]
    own = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            for mount in mounts:
                serves = controller in mount.options if controller else mount.kind == "cgroup2"
                if serves and is_within(path, mount.root) and "/.." not in path:
                    folder = os.path.normpath(f"{mount.point}/{path.removeprefix(mount.root)}")
                    if os.path.exists(f"{folder}/cgroup.procs"):  # another mount may cover this one
                        own[controller] = (mount.point, folder)
                        break
    return own


def _ancestors(folder: str, top: str) -> Iterator[str]:
    yield folder
    while folder != top:
        folder = os.path.dirname(folder)
        yield folder


def _writable(*paths: str) -> bool:
    return all(os.access(path, os.W_OK, effective_ids=True) for path in paths)


def _offered(folder: str) -> list[str]:
    return [name for name in LIMITING if name in pseudo.read_or(f"{folder}/cgroup.controllers").split()]


def _usable(folder: str) -> Parent | None:
    """A v2 cgroup can hand controllers down only if it holds no process, or is the very root."""
    offered = _offered(folder)
    if not offered or not _writable(folder, f"{folder}/cgroup.procs"):
        return None
    if os.path.exists(f"{folder}/cgroup.type") and pseudo.read_or(f"{folder}/cgroup.procs"):
        return None
    control = f"{folder}/cgroup.subtree_control"
    for name in set(offered) - set(pseudo.read_or(control).split()):
        with contextlib.suppress(OSError):
            pseudo.write(control, f"+{name}")
    return _on_v2(folder, pseudo.read_or(control))


def _on_v2(folder: str, available: str, systemd_run: str | None = None) -> Parent | None:
    controllers = [name for name in LIMITING if name in available.split()]
    if not controllers:
        return None
    return Parent(2, dict.fromkeys([*controllers, *_V2_BUILT_IN], folder), systemd_run)


def _named(name: str, own: tuple[str, str] | None) -> Parent:
    if own is not None:
        mount, own_folder = own
        folder = os.path.normpath(name if is_within(name, mount) else f"{mount}/{name}")
        shared = os.path.commonpath([folder, own_folder])
        if _writable(f"{shared}/cgroup.procs") and (parent := _usable(folder)):
            return parent
    raise UnsupportedError(
        f"JAILER_CGROUP={name} cannot hold jails. It must be a cgroup v2 folder with no process in it and "
        "the memory, pids or cpu controller. This user must be able to write to it, and to cgroup.procs of "
        "the nearest cgroup that holds both it and this process"
    )


def _on_v1(own: dict[str, tuple[str, str]]) -> Parent | None:
    folders = {name: own[name][1] for name in V1_CONTROLLERS if name in own}
    folders = {name: folder for name, folder in folders.items() if _writable(folder, f"{folder}/tasks")}
    if "memory" not in folders and "pids" not in folders:
        return None
    return Parent(1, folders, None, tuple((name, own[name][1]) for name in ("cpu", "cpuset") if name in own))
