"""Where the time of a run goes.

A real `jailer.run` is given one more step wherever its plan moves on to a new phase. That step writes a
datagram, and the kernel stamps it, so no figure includes the time that this process takes to wake up.
"""

from __future__ import annotations

import collections
import itertools
import os
import re
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jailer
from jailer._base.descriptors import own
from jailer._jail.wire.init_process import InitProcess
from jailer._jail.wire.steps import Program, Step, Steps
from jailer._sandbox.session import Session

from ..baselines import COLD, cold
from ..harness import TRUE, Bench, expect, interleave, succeeded, timed
from ..tables import Table

_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("qq")
_SLOT, _FD = 243, 63  # a kept slot and a descriptor that the default plan does not use
_WHOLE = "the whole run, with its marks"
_FORK, _ASIDE = "PID namespace, fork init", "meanwhile, in the launcher: "

# The first pattern that a step's words match names its phase.
_PHASES = {
    r"^reset what|root's groups": "reset what is inherited",
    r"prepared": "check and clone the prepared root",
    r"jail's cgroup": "create cgroups",
    r"^set \w+\.": "set limits",
    r"id map|^map the owner|^open /": "open and id-map shared folders",
    r"user namespace": "user namespace",
    r"cgroup namespace": "cgroup namespace",
    r"PID namespace": _FORK,
    r"^hand the|that the launcher made": "hand the network namespace over",
    r"network namespace|loopback": "network namespace",
    r"mount namespace|namespaces|propagating|^name the host": "mount, IPC and UTS namespaces",
    r"^become|tracing|securebits|capabilit|no_new_privs": "change ids, drop privileges",
    r"Landlock": "Landlock",
    r"/proc": "mount and mask /proc",
    r"^create|^lay out|^fill /dev|^mount a private|root read-only": "root, /etc, /dev and private folders",
    r"^bind|^blank|^show": "bind host folders",
    r"^pivot": "pivot_root, detach the old root",
}


def measure(bench: Bench) -> Iterator[Table]:
    runs: list[dict[str, float]] = []

    def marked() -> float:
        runs.append(time_phases())
        return sum(spent for name, spent in runs[-1].items() if not name.startswith(_ASIDE))

    totals = interleave({_WHOLE: marked, COLD: timed(cold())}, bench.size(300, 30))
    counted = runs[-len(totals[_WHOLE]) :]
    samples = {name: [run.get(name, 0) for run in counted] for name in counted[0]} | totals
    notes = [
        "The caller prepares the command while init builds the jail, so that work shows in no row.",
        "The command's row has its cgroup, its seccomp filter, exec, exit and the Result.",
    ]
    table = Table("phases", "The phases of a repeated run", "ms", samples, notes)
    yield table.compare_all(_WHOLE)


def time_phases() -> dict[str, float]:
    """Milliseconds for each phase of one run, in order."""
    for _ in range(2):  # so that the lasting launcher does not start during the marked run
        succeeded(jailer.run(TRUE))
    marks: list[tuple[int, str]] = []  # when a phase began, on the clock of the kernel's stamps
    launch, close = InitProcess.launch, Session.close
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    reader.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    reader.setblocking(False)

    def marked_launch(init: InitProcess, plan: Program, fds: Sequence[int] = (), *more: Any) -> None:
        marks.append((time.time_ns(), ""))  # adding the marks is no phase
        program = Program.of(_with_marks(_steps_of(plan), slot=1 + len(fds)))
        marks.append((time.time_ns(), "start the launcher"))
        launch(init, program, [*fds, own(os.dup, writer.fileno())], *more)

    def marked_close(session: Session, *arguments: Any) -> None:
        marks.append((time.time_ns(), "teardown"))
        close(session, *arguments)

    with (
        reader,
        writer,
        mock.patch.object(InitProcess, "launch", marked_launch),
        mock.patch.object(Session, "close", marked_close),
    ):
        marks.append((time.time_ns(), "plan, in Python"))
        result = jailer.run(TRUE)
        marks.append((time.time_ns(), ""))
        marks += _stamped(reader)
    succeeded(result)
    phases: dict[str, float] = collections.defaultdict(float)
    for aside in (False, True):
        track = sorted(mark for mark in marks if mark[1].startswith(_ASIDE) == aside)
        for (began, name), (ended, _) in itertools.pairwise(track):
            if name:
                phases[name] += (ended - began) / 1e6
    expect({"the command", "teardown"} <= set(phases), "the run did not pass the places that are marked")
    return phases


def _steps_of(program: Program) -> list[Step]:
    """A repeated plan has the steps of the first jail, and bytes of the same lengths for its own."""
    starts = itertools.accumulate((len(step.data) for step in program.steps), initial=8)
    spans = zip(program.steps, itertools.pairwise(starts), strict=True)
    return [step._replace(data=program.data[start:end]) for step, (start, end) in spans]


def _with_marks(plan: Sequence[Step], slot: int) -> Steps:
    """The step that forks init ends with the number of steps that the launcher goes on to run beside it."""
    fork = next(at for at, step in enumerate(plan) if _phase_of(step) == _FORK)
    rejoin = fork + 1 + int.from_bytes(plan[fork].data[-8:], "little")
    aside = Steps(_marked(plan[fork + 1 : rejoin], _ASIDE)).do("WRITE", _SLOT, _ASIDE)
    forking = plan[fork]._replace(data=plan[fork].data[:-8] + len(aside).to_bytes(8, "little"))
    steps = Steps().about("mark a phase").do("DUP", slot, _FD, os.O_CLOEXEC, keep=_SLOT)
    steps += [*_marked([*plan[:fork], forking]), *aside, *_marked(plan[rejoin:-1])]
    steps.do("WRITE", _SLOT, "the command").append(plan[-1])
    return steps


def _marked(plan: Sequence[Step], prefix: str = "") -> Steps:
    steps = Steps().about("mark a phase")
    for phase, group in itertools.groupby(plan, _phase_of):
        steps.do("WRITE", _SLOT, prefix + phase).extend(group)
    return steps


def _phase_of(step: Step) -> str:
    return next((phase for words, phase in _PHASES.items() if re.search(words, step.says)), "other steps")


def _stamped(reader: socket.socket) -> Iterator[tuple[int, str]]:
    while True:
        try:
            name, [(_, _, stamp)], _, _ = reader.recvmsg(256, socket.CMSG_SPACE(_TIMESPEC.size))
        except BlockingIOError:
            return
        seconds, nanoseconds = _TIMESPEC.unpack(stamp)
        yield seconds * 10**9 + nanoseconds, name.decode()
