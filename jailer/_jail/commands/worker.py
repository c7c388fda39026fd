"""A worker: a process in the jail that is confined already, and waits to be told what to run."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence

from ..._host import pseudo
from ..._host.cgroups.command import CommandGroup
from ..._host.identity import Identity
from ..._policy.limits import Limits
from ..._policy.profiles import BUILT_IN
from ..setup import confinement
from ..setup.plan import Plan
from ..wire import channel, linux
from ..wire.channel import Record
from ..wire.steps import CWD, NO_SLOT, Step, Steps

# (the audit architecture, sendmsg's number)
_SENDMSG = {"x86_64": (0xC000_003E, 46), "aarch64": (0xC000_00B7, 211)}
_FEWEST_FILES_FOR_A_LISTENER = 16


class Worker:
    def __init__(
        self, socket: int, leaf: CommandGroup | None, steps: Sequence[Step], *, executes: bool = True
    ) -> None:
        self.socket, self.leaf = socket, leaf
        self.steps = steps  # so far, for naming the one that failed
        self.executes = executes  # False: it is a forked interpreter, which goes on without an exec
        self.pipes: list[int] = []  # from its stdout and stderr, until a command takes them over
        self.listener = -1
        self.pid = self.parent = 0  # as the jail numbers them, once it waits

    def hear(self, record: Record) -> None:
        if record.kind == channel.WAITING:
            self.pid, self.parent = record.pid, record.parent
        elif record.kind == channel.SENT:
            (self.listener,) = record.fds

    def wait_until_ready(self) -> bool:
        """False if it has ended."""
        while not self.pid:
            record = channel.wait_for_record(self.socket)
            if record.kind not in (channel.WAITING, channel.SENT):
                return False
            self.hear(record)
        if self.leaf:
            self.leaf.open_meters()
        return True

    def close(self) -> None:
        fds, self.socket, self.listener, self.pipes = [self.socket, self.listener, *self.pipes], -1, -1, []
        channel.close_all(fd for fd in fds if fd >= 0)
        if self.leaf:
            self.leaf.close_meters()


def pipe(owner: Identity) -> tuple[int, int]:
    reading, writing = os.pipe2(os.O_CLOEXEC)
    if owner.changed:  # or the program could not open /dev/stdout
        with contextlib.suppress(PermissionError):  # a root without CAP_CHOWN
            os.fchown(reading, owner.uid, owner.gid)
    return reading, writing


class Confinement:
    """The steps that each command of a jail goes through."""

    def __init__(self, plan: Plan, *, reporting: bool) -> None:
        self._plan, group = plan, plan.group
        self._early = self._late = Steps()
        name = plan.policy.seccomp
        if name in BUILT_IN:  # known to allow what a worker does while it waits
            self._early = confinement.load_filter(plan.filter, name, reporting=reporting)
        else:
            reporting &= confinement.always_allows(plan.filter, *_SENDMSG[os.uname().machine])
            reporting &= (plan.limits.open_files or 1 << 20) >= _FEWEST_FILES_FOR_A_LISTENER
            self._late = confinement.load_filter(plan.filter, name, reporting=reporting)
        self.has_subreaper = plan.lasting and group is None
        self._version = group.version if group else 0

    def taking_a_worker(self, join_files: int) -> list[Step]:
        """For init. The join_files to the cgroup come in the slots from 1 on, and then two pipes."""
        fork = _fork(self._version, join_files, self.has_subreaper)
        return [*fork, *_usual_streams(join_files + 1), *self.sitting_down()]

    def sitting_down(self) -> list[Step]:
        return [*_new_session(), *self._early, *_await_command()]

    def last_steps(self, limits: Limits, weak: frozenset[str]) -> list[Step]:
        """Between the descriptors and the exec."""
        rlimits = confinement.rlimits(limits, weak, 1 + self.has_subreaper, self._plan.ceilings)
        return [*rlimits, *self._late]


@functools.cache
def _fork(version: int, join_files: int, subreaper: bool) -> Steps:
    steps = Steps().about("start the command's process" + " in its cgroup" * bool(version))
    if version == 2:
        steps.do("FORK", linux.CLONE_NEWCGROUP, 1)
        steps += confinement.set_capabilities(0)
        return steps
    steps.do("FORK", 0, NO_SLOT)
    if subreaper:
        steps.do("KEEP_TREE")
    for slot in range(1, join_files + 1):
        steps.do("WRITE", slot, "0")
    return steps


@functools.cache
def _usual_streams(slot: int) -> Steps:
    steps = Steps().about("connect the standard streams").do("DUP", slot, 1, 0).do("DUP", slot + 1, 2, 0)
    # The jail's own /dev/null, which /dev/stdin can open again.
    return steps.do("OPEN", CWD, "/dev/null", os.O_RDONLY | os.O_CLOEXEC, 0, keep=slot).do("DUP", slot, 0, 0)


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
