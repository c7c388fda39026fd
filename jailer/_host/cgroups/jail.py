"""The cgroups of one jail: their layout and limits, on either version.

    v2   jail/init            init, outside the limits
         jail/work            the limits
         jail/work/cmd-N      one command
    v1   jail                 the limits, once in each hierarchy; init stays where the caller is
         jail/cmd-N           one command

A jail that serves a single call has no cmd-N: its command sits where the limits are.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..._policy.limits import Limits
from .. import pseudo
from .names import group_name, remove
from .parent import LIMITING, Parent

_PERIOD_US = 100_000
_FREEZE_PATIENCE = 10.0


class Setting(NamedTuple):
    """A value to write to a cgroup's file."""

    folder: str
    name: str
    value: str
    optional: bool = False  # the file is missing on a kernel without swap accounting


def memory_settings(version: int, folder: str, memory: int) -> list[Setting]:
    if version == 2:
        return [Setting(folder, "memory.max", str(memory)), Setting(folder, "memory.swap.max", "0", True)]
    return [
        Setting(folder, "memory.limit_in_bytes", str(memory)),
        Setting(folder, "memory.memsw.limit_in_bytes", str(memory), True),
    ]


class JailGroup:
    """The paths and settings of one jail's cgroups."""

    def __init__(self, parent: Parent, jail_id: str, limits: Limits, *, lasting: bool) -> None:
        self.parent, self.version, self.lasting = parent, parent.version, lasting
        self.name = group_name(jail_id) + (".scope" if parent.systemd_run else "")
        self._limits = limits
        # A cpu cgroup changes how the scheduler shares out time, so there is none without a quota.
        idle = {"cpu": limits.cpus is None, "freezer": not lasting}
        tops = {name: f"{path}/{self.name}" for name, path in parent.folders.items() if not idle.get(name)}
        self.tops = list(dict.fromkeys(tops.values()))
        self.work = {name: f"{top}/work" for name, top in tops.items()} if self.version == 2 else tops

    def handed_down(self) -> str:
        """What cgroup.subtree_control of the jail's top folder must say, on v2."""
        return " ".join(f"+{name}" for name in LIMITING if name in self.work)

    def settings(self) -> Iterator[Setting]:
        memory, pids, cpu = (self.work.get(name) for name in LIMITING)
        limits = self._limits
        if memory and limits.memory is not None:
            yield from memory_settings(self.version, memory, limits.memory)
        if memory and self.version == 1:
            yield Setting(memory, "memory.swappiness", "0")
            yield Setting(memory, "memory.oom_control", "0")  # a disabled OOM killer is inherited
        elif memory and not self.lasting:
            yield Setting(memory, "memory.oom.group", "1")
        if pids and limits.pids is not None:
            yield Setting(pids, "pids.max", str(limits.pids))
        if cpu and limits.cpus is not None:
            quota = round(limits.cpus * _PERIOD_US)
            if self.version == 2:
                yield Setting(cpu, "cpu.max", f"{quota} {_PERIOD_US}")
            else:
                yield Setting(cpu, "cpu.cfs_quota_us", str(quota))
        counted = [f"+{name}" for name in ("memory", "pids") if name in self.work]
        if self.version == 2 and self.lasting and counted:
            yield Setting(self.work["cpuacct"], "cgroup.subtree_control", " ".join(counted))

    @property
    def can_freeze(self) -> bool:
        return "freezer" in self.work

    def freeze(self) -> bool:
        """True once every process stands still."""
        folder = self.work["freezer"]
        switch, on, state, frozen = (
            ("cgroup.freeze", "1", "cgroup.events", "frozen 1")
            if self.version == 2
            else ("freezer.state", "FROZEN", "freezer.state", "FROZEN")
        )
        deadline = time.monotonic() + _FREEZE_PATIENCE
        while time.monotonic() < deadline:
            pseudo.write(f"{folder}/{switch}", on)  # v1 gives up on a busy process unless asked again
            if frozen in pseudo.read(f"{folder}/{state}"):
                return True
            time.sleep(0.001)
        return False

    def thaw(self) -> None:
        switch, off = ("cgroup.freeze", "0") if self.version == 2 else ("freezer.state", "THAWED")
        if os.path.exists(path := f"{self.work['freezer']}/{switch}"):
            pseudo.write(path, off)

    def remove(self) -> bool:
        return remove(self.tops)
