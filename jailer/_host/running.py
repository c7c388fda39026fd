"""The jails that are running on this host, found in /proc. No file lists them, so none can be stale.

A workload can take any process name, but it cannot become PID 1 of a namespace. So only such a process
counts as a jail's init. Another user can make such a process, with any name and command line, so whose it
is follows from what the kernel says. Only then is the command line believed: it ends with the caller's pid.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import re
import select
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

from .._base import syscalls
from . import pseudo
from .cgroups.parent import _own_folders
from .identity import spare_ids

# Positions in pseudo.stat_fields.
_STATE, _PARENT, _TIMES, _THREADS, _START, _RESIDENT = 0, 1, slice(11, 15), 17, 19, 21
_LONGEST_COMMAND = 4096
_KILL_TIMEOUT = 10.0
_NS_GET_PARENT, _NS_GET_OWNER_UID = 0xB702, 0xB704


class RunningJail(NamedTuple):
    """Identifies a jail that was found in /proc."""

    id: str
    init: int
    caller: int
    started: int  # in clock ticks since boot; with `init`, it identifies the process even if pids are reused


class Activity(NamedTuple):
    """What a running jail is doing and using, as `jailer ps` shows it."""

    seconds: float
    paused: bool
    cpu_seconds: float
    memory: int
    pids: int
    command: list[str]  # of its oldest process, which may have written anything there


def find_jails(name_prefix: str) -> list[RunningJail]:
    """This user's jails, oldest first. `name_prefix` and the id make up the process name of an init."""
    pattern = re.compile(re.escape(name_prefix) + "([0-9a-f]{10})\n")
    depth = len(_status("self", "NSpid"))
    jails = []
    for pid in _pids():
        if not (name := pattern.fullmatch(pseudo.read_or(f"/proc/{pid}/comm"))):
            continue
        fields, numbers = _stat(pid), _status(pid, "NSpid")
        if not (fields and numbers[depth:] == ["1"] and _is_own(pid)):
            continue
        caller = "".join(_command_line(pid)[-1:])
        if re.fullmatch("[0-9]{1,10}", caller) and _status(caller, "Uid")[1:2] == [str(os.geteuid())]:
            jails.append(RunningJail(name[1], pid, int(caller), int(fields[_START])))
    return sorted(jails, key=lambda jail: jail.started)


def _is_own(init: int) -> bool:
    """Root's jails have ids of their own, in a user namespace that root made. Anyone else's have its ids."""
    uid, spare = int("".join(_status(init, "Uid")[1:2]) or -1), None if os.geteuid() else spare_ids()
    if spare is None:
        return uid == os.geteuid()
    if uid not in spare:
        return False
    try:
        return _maker_of_namespace(init) == 0  # a directory service may give a user one of those ids
    except PermissionError:  # without CAP_SYS_PTRACE, as in a container, the id must do
        return True
    except OSError:
        return False


def _maker_of_namespace(pid: int) -> int | None:
    """Who made the outermost user namespace that holds this process and not ours."""
    own, maker = os.stat("/proc/self/ns/user"), None
    with contextlib.ExitStack() as stack:
        namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
        stack.callback(os.close, namespace)
        while not os.path.samestat(os.fstat(namespace), own):
            maker = int.from_bytes(fcntl.ioctl(namespace, _NS_GET_OWNER_UID, bytes(4)), "little")
            namespace = fcntl.ioctl(namespace, _NS_GET_PARENT)
            stack.callback(os.close, namespace)
    return maker


def measure(jails: Iterable[RunningJail]) -> dict[RunningJail, Activity]:
    """What each jail is doing. One that has ended meanwhile is left out."""
    table = {pid: fields for pid in _pids() if (fields := _stat(pid))}
    children: dict[int, list[int]] = {}
    for pid, fields in table.items():
        children.setdefault(int(fields[_PARENT]), []).append(pid)
    activities = {}
    for jail in jails:
        if jail.init in table:
            tree = [jail.init]
            for pid in tree:
                tree += children.pop(pid, [])
            activities[jail] = _activity(jail, {pid: table[pid] for pid in tree})
    return activities


def kill(jails: Iterable[RunningJail]) -> list[RunningJail]:
    """Kill the jails, and return those that are still there after a long wait. As an init dies, the kernel
    refuses its namespace any new process and kills the rest."""
    jails = list(jails)
    for jail in jails:
        if (pidfd := _open_pidfd(jail)) is None:
            continue
        try:
            version, folders = _cgroups(jail)
            with contextlib.suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
        finally:
            os.close(pidfd)
        if version == 1 and "freezer" in folders:  # a frozen v1 process does not die until it is thawed
            # Wait for init to signal the other processes, or they would run briefly when thawed.
            if _is_frozen(version, folders):
                _wait(jail, time.monotonic() + 0.05)
            with contextlib.suppress(OSError):
                pseudo.write(f"{folders['freezer']}/freezer.state", "THAWED")
    deadline = time.monotonic() + _KILL_TIMEOUT
    return [jail for jail in jails if not _wait(jail, deadline)]


def _open_pidfd(jail: RunningJail) -> int | None:
    """A pidfd of its init, or None if it has ended and the pid may be another's."""
    try:
        pidfd = syscalls.pidfd_open(jail.init)
    except ProcessLookupError:
        return None
    if (fields := _stat(jail.init)) and int(fields[_START]) == jail.started:
        return pidfd
    os.close(pidfd)
    return None


def _wait(jail: RunningJail, deadline: float) -> bool:
    if (pidfd := _open_pidfd(jail)) is None:
        return True
    try:
        return bool(select.select([pidfd], [], [], max(0, deadline - time.monotonic()))[0])
    finally:
        os.close(pidfd)


def _activity(jail: RunningJail, tree: dict[int, list[str]]) -> Activity:
    ticks, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    work = {pid: fields for pid, fields in tree.items() if pid != jail.init}
    version, folders = _cgroups(jail)

    def read_cgroup(controller: str, name: str) -> str:
        return pseudo.read_or(f"{folders[controller]}/{name}") if controller in folders else ""

    # The times of a process include those of the children that it has reaped.
    cpu = sum(int(time) for fields in tree.values() for time in fields[_TIMES]) / ticks
    if text := read_cgroup("cpuacct", "cpuacct.usage" if version == 1 else "cpu.stat"):
        cpu = int(text) / 1e9 if version == 1 else pseudo.field(text, "usage_usec") / 1e6
    memory = read_cgroup("memory", "memory.usage_in_bytes" if version == 1 else "memory.current")
    all_stopped = {fields[_STATE] for fields in work.values()} == {"T"}
    by_age = sorted(work, key=lambda pid: (int(work[pid][_START]), pid))
    # Until it executes a program, a child of init has init's name.
    own_name = pseudo.read_or(f"/proc/{jail.init}/comm")
    programs = (pid for pid in by_age if pseudo.read_or(f"/proc/{pid}/comm") != own_name)
    return Activity(
        seconds=max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - jail.started / ticks),
        paused=_is_frozen(version, folders) if "freezer" in folders else all_stopped,
        cpu_seconds=cpu,
        memory=int(memory or sum(int(fields[_RESIDENT]) for fields in work.values()) * page),
        pids=int(
            read_cgroup("pids", "pids.current") or sum(int(fields[_THREADS]) for fields in work.values())
        ),
        command=next(filter(None, map(_command_line, programs)), []),
    )


def _cgroups(jail: RunningJail) -> tuple[int, dict[str, str]]:
    """The version, and for each controller the folder that holds the jail's limits."""
    inits = {
        controller: folder
        for controller, (_, folder) in _own_folders(pseudo.read_or(f"/proc/{jail.init}/cgroup")).items()
    }
    top = os.path.dirname(inits.pop("", ""))
    if top.removesuffix(".scope").endswith(f"-{jail.id}"):
        return 2, dict.fromkeys(("cpuacct", "memory", "pids", "freezer"), f"{top}/work")
    return 1, {
        controller: found
        for controller, folder in inits.items()
        for found in glob.glob(f"{glob.escape(folder)}/jailer-*-{jail.id}")
    }


def _is_frozen(version: int, folders: dict[str, str]) -> bool:
    name = "freezer.state" if version == 1 else "cgroup.freeze"
    return pseudo.read_or(f"{folders['freezer']}/{name}").strip() in ("FROZEN", "FREEZING", "1")


def _command_line(pid: int) -> list[str]:
    try:
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
            text = file.read(_LONGEST_COMMAND).decode("utf-8", "replace")
    except OSError:
        return []
    return text.removesuffix("\0").split("\0") if text else []


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _stat(pid: int) -> list[str]:
    """Empty for a process that has ended, even if it is not reaped yet."""
    fields = pseudo.stat_fields(pseudo.read_or(f"/proc/{pid}/stat"))
    return fields if fields and fields[_STATE] not in "ZX" else []


def _status(pid: int | str, key: str) -> list[str]:
    """A field of /proc/PID/status. Keys must start a line, as a process's name could imitate one."""
    lines = pseudo.read_or(f"/proc/{pid}/status").split("\n")
    return next((line.split()[1:] for line in lines if line.startswith(f"{key}:")), [])
