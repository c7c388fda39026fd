"""The steps that create a jail's cgroups, and show them to it."""

from __future__ import annotations

import os
from errno import ENOENT

from ..._host.cgroups.jail import JailGroup
from ..._host.cgroups.parent import LIMITING, Parent
from ..._host.identity import Identity
from ..wire import linux, slots
from ..wire.steps import CWD, Step, Steps, cached_steps

_READ_ONLY = linux.MOUNT_ATTR_RDONLY | linux.MS_NOSUID | linux.MS_NODEV
_USUAL_PLACE = "sys/fs/cgroup"


def wrapper(parent: Parent | None, unit: str | None = None) -> tuple[list[str], list[str]] | None:
    """The command line and environment that start the launcher in a delegated scope, if it needs one."""
    if parent is None or parent.systemd_run is None:
        return None
    # systemd puts "_" before the name of a cgroup that could be taken for one of the kernel's files.
    slice_name = os.path.basename(parent.folders["cpuacct"]).removeprefix("_")
    scope = [
        "--user" if os.geteuid() else "--system",
        "--scope",
        "--quiet",
        "--collect",
        f"--slice={slice_name}",
    ]
    if unit:
        scope.append(f"--unit={unit}")
    command = [parent.systemd_run, *scope, "--property=Delegate=yes", "/usr/bin/env", "-i"]
    return command, [f"XDG_RUNTIME_DIR=/run/user/{os.geteuid()}"]


def divide_scope(parent: Parent, unit: str) -> tuple[Parent, Steps]:
    """A lasting launcher moves to a cgroup inside its scope, so that the scope can hold jails beside it."""
    scope = f"{parent.folders['cpuacct']}/{unit}"
    steps = Steps().about("make room for jails in the launcher's scope", "scope")
    steps.do("MKDIR", CWD, f"{scope}/launcher", 0o755).write_setting(f"{scope}/launcher/cgroup.procs", "0")
    controllers = " ".join(f"+{name}" for name in LIMITING if name in parent.folders)
    steps.write_setting(f"{scope}/cgroup.subtree_control", controllers)
    return Parent(2, dict.fromkeys(parent.folders, scope)), steps


def create(group: JailGroup, identity: Identity) -> Steps:
    """Leaves the folder that holds the limits, of each hierarchy, in a slot."""
    steps = Steps().about(f"create the jail's cgroup (v{group.version})", "cgroup")
    handle = os.O_PATH | os.O_CLOEXEC
    for top in group.tops if not group.parent.systemd_run else ():
        steps.do("MKDIR", CWD, top, 0o755)
    if group.version == 2:
        top = group.tops[0]
        steps.do("MKDIR", CWD, f"{top}/init", 0o755).do("MKDIR", CWD, f"{top}/work", 0o755)
        steps.do("OPEN", CWD, f"{top}/init", handle, 0, keep=slots.INIT_CGROUP)
        if group.parent.systemd_run:  # the launcher is in the scope, which must be empty to hand down
            steps.write_setting(f"{top}/init/cgroup.procs", "0")
        if controllers := group.handed_down():
            steps.write_setting(f"{top}/cgroup.subtree_control", controllers)
        for folder in (top, f"{top}/work") if identity.changed else ():  # init starts commands there
            steps.do("CHOWN", CWD, f"{folder}/cgroup.procs", identity.uid, identity.gid, 0)
    for folder, slot in _slots(group).items():
        steps.do("OPEN", CWD, folder, handle, 0, keep=slot)
    for kept, slot in zip(
        slots.JOIN_FILES, _slots(group).values() if not group.lasting else (), strict=False
    ):
        name, flags = ("tasks", os.O_WRONLY | os.O_CLOEXEC) if group.version == 1 else (".", handle)
        steps.do("OPEN", slot, name, flags, 0, keep=kept)
    if group.version == 1 and group.can_freeze:  # a frozen v1 process does not die until it is thawed
        steps.about("arrange to thaw the jail if the caller dies", "cgroup")
        state = f"{group.work['freezer']}/freezer.state"
        steps.do("OPEN", CWD, state, os.O_WRONLY | os.O_CLOEXEC, 0, keep=slots.FREEZER)
        steps.do("AT_EXIT", slots.FREEZER, "THAWED")
    return steps


def _slots(group: JailGroup) -> dict[str, int]:
    return {
        folder: slot for slot, folder in enumerate(dict.fromkeys(group.work.values()), slots.FIRST_CGROUP)
    }


def set_limits(group: JailGroup) -> tuple[Step, ...]:
    places = _slots(group)
    return _settings(tuple([(places[setting.folder], *setting[1:]) for setting in group.settings()]))


@cached_steps
def _settings(settings: tuple[tuple[int, str, str, bool], ...]) -> Steps:
    steps = Steps()
    for slot, name, value, optional in settings:
        steps.about(f"set {name} to {value}", "cgroup")
        steps.do("PUT", slot, name, 0, 0, value, tolerate=[ENOENT] if optional else [])
    return steps


@cached_steps
def new_namespace(hierarchies: int, *, has_join_files: bool) -> Steps:
    """A cgroup namespace is rooted where its creator is, so on v1 init steps in for a moment.
    On v2 init must stay able to name the commands' cgroups, and each command gets a namespace instead."""
    steps = Steps().about("create a cgroup namespace", "namespaces")
    places = range(slots.FIRST_CGROUP, slots.FIRST_CGROUP + hierarchies)
    for slot in slots.JOIN_FILES[:hierarchies] if has_join_files else ():
        steps.do("WRITE", slot, "0")
    for slot in () if has_join_files else places:
        steps.do("PUT", slot, "tasks", 0, 0, "0")
    steps.do("UNSHARE", linux.CLONE_NEWCGROUP)
    for slot in places:
        steps.do("PUT", slot, "../tasks", 0, 0, "0")
    return steps


def shown(group: JailGroup | None) -> dict[str, str]:
    """Place in the new root -> the cgroup that is bound there, read-only."""
    if group is None:
        return {}
    if group.version == 2:
        return {_USUAL_PLACE: f"{group.tops[0]}/work"}
    places = {
        f"{_USUAL_PLACE}/{name}": group.work[name] for name in (*LIMITING, "cpuacct") if name in group.work
    }
    # Java ignores its limits unless these hierarchies are mounted too. /proc then covers them.
    return places | {
        f"proc/{name}": folder for name, folder in group.parent.seen_only if name not in group.work
    }


def holding(group: JailGroup | None) -> tuple[str, ...]:
    """The folders in which all that `shown` names can be found, for this jail and the next."""
    if group is None:
        return ()
    return tuple(sorted({*group.parent.folders.values(), *(folder for _, folder in group.parent.seen_only)}))


def show(places: dict[str, str]) -> Steps:
    steps = Steps().about("show the jail its own cgroup, read-only", "cgroup")
    for place, folder in places.items():
        steps.do("MOUNT", folder, place, None, linux.MS_BIND, None)
    steps += _read_only(tuple(places))
    return steps


@cached_steps
def _read_only(places: tuple[str, ...]) -> Steps:
    steps = Steps().about("show the jail its own cgroup, read-only", "cgroup")
    for place in places:
        steps.do(
            "MOUNT_ATTR",
            CWD,
            place,
            0,
            linux.MOUNT_ATTR_RDONLY | linux.MS_NOSUID | linux.MS_NODEV,
            0,
            slots.NONE,
        )
    return steps
