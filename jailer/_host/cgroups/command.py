"""The cgroup of one command: what it used, what happened to it, and how to end it."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from .. import pseudo
from ..identity import Identity
from ..processes import kill_listed
from .jail import JailGroup, Setting, memory_settings
from .names import remove

_COUNTING = ("pids", "memory", "cpuacct")
_METERS = {
    1: (
        ("cpuacct", "cpuacct.usage"),
        ("memory", "memory.max_usage_in_bytes"),
        ("memory", "memory.oom_control"),
        ("pids", "pids.events"),
    ),
    2: (
        ("cpuacct", "cpu.stat"),
        ("memory", "memory.peak"),
        ("memory", "memory.events"),
        ("pids", "pids.events"),
    ),
}


class Reading(NamedTuple):
    """What a cgroup's counters say at one moment."""

    cpu_seconds: float | None = None
    peak_memory: int | None = None
    oom_kills: int = 0
    refused_forks: int = 0

    def since(self, before: Reading) -> Reading:
        """The peak cannot be counted from a later moment, so it stays."""
        cpu, peak, kills, forks = self
        cpu = cpu and max(0.0, cpu - (before.cpu_seconds or 0))
        return Reading(cpu, peak, kills - before.oom_kills, forks - before.refused_forks)


class CommandGroup:
    """One command's cgroup. In a jail for one use, that is the jail's own."""

    def __init__(self, group: JailGroup, number: int) -> None:
        self.version = group.version
        self._work, self.limits_memory = group.work, "memory" in group.work
        counted = {group.work[name] for name in _COUNTING if name in group.work and group.lasting}
        self._folders = {
            name: f"{folder}/cmd-{number}" if folder in counted else folder
            for name, folder in group.work.items()
        }
        self._own = list(dict.fromkeys(f for name, f in self._folders.items() if f != group.work[name]))
        self._meters: list[int | None] = []
        self._refused_before = 0

    def create(self, identity: Identity, memory: int | None) -> None:
        for folder in self._own:
            os.mkdir(folder, 0o755)
        if self._own and self.version == 2:
            if identity.changed:
                os.chown(f"{self._own[0]}/cgroup.procs", identity.uid, identity.gid)
            if "memory" in self._folders:
                pseudo.write(f"{self._own[0]}/memory.oom.group", "1")
        elif self._own and memory is not None and "memory" in self._folders:
            # Node looks for its limit in its own cgroup only.
            _apply(memory_settings(1, self._folders["memory"], memory)[:1])

    def lower_memory(self, memory: int) -> None:
        _apply(memory_settings(self.version, self._folders["memory"], memory))

    def join_files(self, *, for_running_process: bool = False) -> list[tuple[str, int]]:
        """(path, open flags) of what a process needs to get in."""
        folders = dict.fromkeys(self._folders.values())
        if self.version == 2 and for_running_process:
            return [(f"{folder}/cgroup.procs", os.O_WRONLY) for folder in folders]
        if self.version == 2:
            return [(folder, os.O_PATH) for folder in folders]
        # Unlike cgroup.procs, `tasks` moves one thread, which takes no system-wide lock.
        return [(f"{folder}/tasks", os.O_WRONLY) for folder in folders]

    def open_meters(self) -> None:
        """Done while the command runs, so that reading them at its end is quick."""
        if self._meters:
            return
        for controller, name in _METERS[self.version]:
            self._meters.append(None)
            if controller in self._folders:
                with contextlib.suppress(FileNotFoundError):  # memory.peak came with Linux 5.19
                    self._meters[-1] = os.open(f"{self._folders[controller]}/{name}", os.O_RDONLY)

    def begin(self) -> None:
        self.open_meters()
        self._refused_before = self._refused_above()

    def read(self) -> Reading:
        self.open_meters()
        try:
            cpu, peak, memory, pids = (
                "" if fd is None else os.pread(fd, 1024, 0).decode() for fd in self._meters
            )
        except OSError:  # the cgroup went with its jail
            return Reading()
        seconds = pseudo.field(cpu, "usage_usec") / 1e6 if self.version == 2 else int(cpu or 0) / 1e9
        return Reading(
            seconds if cpu else None,
            int(peak) if peak else None,
            pseudo.field(memory, "oom_kill"),
            pseudo.field(pids, "max") or self._refused_above() - self._refused_before,
        )

    def _refused_above(self) -> int:
        """Since Linux 6.11, v2 counts a refused fork where the limit is, not where the fork was."""
        if self.version == 1 or not self._own or "pids" not in self._work:
            return 0
        return pseudo.field(pseudo.read_or(f"{self._work['pids']}/pids.events"), "max")

    def oom_alarm(self) -> int | None:
        """An eventfd that tells of memory running out. Only v1 needs one: it kills a single process."""
        control = self._meters[2] if self._meters and self.version == 1 else None
        if control is None:
            return None
        alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            pseudo.write(f"{self._folders['memory']}/cgroup.event_control", f"{alarm} {control}")
        except OSError:  # PREEMPT_RT has no such file
            os.close(alarm)
            return None
        return alarm

    def kill(self) -> bool:
        """Signal every process. True if none was left."""
        folder = self._own[0]
        try:
            if self.version == 2:
                pseudo.write(f"{folder}/cgroup.kill", "1")
                return "populated 0" in pseudo.read(f"{folder}/cgroup.events")
            if "pids" in self._folders:  # forbid forks first, or they could outrun the signals
                pseudo.write(f"{self._folders['pids']}/pids.max", "0")
            return not kill_listed(f"{folder}/cgroup.procs")
        except FileNotFoundError:
            return True

    def close_meters(self) -> None:
        meters, self._meters = self._meters, []
        for fd in meters:
            if fd is not None:
                os.close(fd)

    def remove(self) -> bool:
        return remove(self._own)


def _apply(settings: list[Setting]) -> None:
    for folder, name, value, optional in settings:
        try:
            pseudo.write(f"{folder}/{name}", value)
        except FileNotFoundError:
            if not optional:
                raise
