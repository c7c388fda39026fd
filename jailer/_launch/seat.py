"""A seat: a process in the jail that is confined already, and waits to be told what to run."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from .._host import pseudo
from .._host.cgroup_leaf import Leaf
from .._policy.limits import Limits
from .._policy.profiles import BUILT_IN
from . import confinement, linux
from .plan import Plan
from .steps import NO_SLOT, Step, Steps

# (the audit architecture, sendmsg's number)
_SENDMSG = {"x86_64": (0xC000_003E, 46), "aarch64": (0xC000_00B7, 211)}
_FEWEST_FILES_FOR_A_LISTENER = 16


class Seat:
    def __init__(self, socket: int, leaf: Leaf | None, steps: Sequence[Step]) -> None:
        self.socket, self.leaf = socket, leaf
        self.steps = steps  # so far, for naming the one that failed
        self.executes = True  # False: it is a forked interpreter, which goes on without an exec

    def close(self) -> None:
        socket, self.socket = self.socket, -1
        if socket >= 0:
            os.close(socket)
        if self.leaf:
            self.leaf.close_meters()


class Confinement:
    """The steps that each command of a jail goes through."""

    def __init__(self, plan: Plan, *, reporting: bool) -> None:
        self._plan, group = plan, plan.group
        self._early = self._late = Steps()
        name = plan.policy.seccomp
        if name in BUILT_IN:  # known to allow what a seat does while it waits
            self._early = confinement.load_filter(plan.filter, name, reporting=reporting)
        else:
            reporting &= confinement.always_allows(plan.filter, *_SENDMSG[os.uname().machine])
            reporting &= (plan.limits.open_files or 1 << 20) >= _FEWEST_FILES_FOR_A_LISTENER
            self._late = confinement.load_filter(plan.filter, name, reporting=reporting)
        self.has_keeper = plan.lasting and group is None
        self._version = group.version if group else 0

    def taking_a_seat(self, entrances: int) -> list[Step]:
        """For init. The entrances to the cgroup come in the slots from 1 on."""
        return [*_fork(self._version, entrances, self.has_keeper), *self.sitting_down()]

    def sitting_down(self) -> list[Step]:
        return [*_new_session(), *self._early, *_await_command()]

    def last_steps(self, limits: Limits, weak: frozenset[str]) -> list[Step]:
        """Between the descriptors and the exec."""
        rlimits = confinement.rlimits(limits, weak, 1 + self.has_keeper, self._plan.ceilings)
        return [*rlimits, *self._late]


@functools.cache
def _fork(version: int, entrances: int, keeper: bool) -> Steps:
    steps = Steps().about("start the command's process" + " in its cgroup" * bool(version))
    if version == 2:
        steps.do("FORK", linux.CLONE_NEWCGROUP, 1)
        steps += confinement.set_capabilities(0)
        return steps
    steps.do("FORK", 0, NO_SLOT)
    if keeper:
        steps.do("KEEP_TREE")
    for slot in range(1, entrances + 1):
        steps.do("WRITE", slot, "0")
    return steps


@functools.cache
def _new_session() -> Steps:
    return Steps().about("start a session with no terminal").do("SETSID")


@functools.cache
def _await_command() -> Steps:
    return Steps().about("close every descriptor, and receive the command").do("AWAIT")


def listener_probe() -> Steps | None:
    """Steps that fail if seccomp listeners cannot be had: only one filter of a process may have one."""
    if not pseudo.field(pseudo.read_or("/proc/self/status"), "Seccomp:"):
        return None
    allow_all = b"\x06\0\0\0\0\0\xff\x7f"
    steps = Steps().about("try a seccomp listener").do("FORK", 0, NO_SLOT)
    return steps.do("SECCOMP", allow_all, linux.SECCOMP_FILTER_FLAG_NEW_LISTENER).do("SEND", 0, 0)
