"""A running jail: its init, its cgroups and its seats."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import time
from collections.abc import Sequence
from typing import ClassVar

from .._host.cgroup_leaf import Leaf
from .._host.cgroup_names import sweep
from .._host.cgroup_parent import forget_parent
from .._policy.errors import SandboxClosedError
from .._policy.policy import Policy
from . import cgroup_steps, channel
from .failures import StepError, failure
from .init_process import InitProcess
from .layout import Avoid, Extras
from .plan import Nest, Plan
from .seat import Confinement, Seat, listener_probe
from .steps import Step, Steps, encode

_REMOVAL_PAUSES = (0.001, 0.01, 0.1, 0.5)


def start_jail(policy: Policy, extras: Extras, *, lasting: bool, nest: Nest | None = None) -> Jail:
    """Where the kernel refuses an overlay or an id map, plan again without it."""
    avoid: Avoid = frozenset()
    while True:
        jail = None
        try:
            jail = Jail(Plan(policy, extras, lasting=lasting, nest=nest, avoid=avoid))
            jail.start()
            return jail
        except BaseException as error:
            if jail is not None:
                jail.close()
            if isinstance(error, OSError):
                raise failure("start the jail", error.errno) from error
            if not isinstance(error, StepError):
                raise
            _, _, layer, subject = error.step
            if layer == "cgroup":
                forget_parent()
            if layer not in ("overlay", "idmap") or (layer, subject) in avoid:
                raise error.public() from None
            avoid |= {(layer, subject)}


class Jail:
    _listeners_work: ClassVar[bool | None] = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.init = InitProcess()
        self.reused = plan.lasting  # off: its next command is its last, as in a pool
        self._lock = _thread.RLock()
        self._closing = _thread.allocate_lock()
        self._numbers = itertools.count(1)
        self._standby: Seat | None = None
        self._spare: Leaf | None = None
        self._used: list[Leaf] = []
        self._occupied = 0
        self._seat_program: tuple[list[Step], bytes] | None = None
        self._paused_at: float | None = None
        self._time_paused = 0.0

    def start(self) -> None:
        plan = self.plan
        self.init.launch(
            plan.steps(), [plan.nest.userns] if plan.nest else (), cgroup_steps.wrapper(plan.group)
        )
        # Init is mounting now. What follows is done meanwhile, and its programs wait their turn.
        if plan.parent:
            sweep(plan.parent)
        with contextlib.suppress(SandboxClosedError):  # init failed; its last record says why
            self.confinement = Confinement(plan, reporting=self._probe_listeners())
            if not plan.nest:
                self._standby = self._new_seat()
        self.init.wait_until_ready()

    def _probe_listeners(self) -> bool:
        if Jail._listeners_work is None:
            try:
                if probe := listener_probe():
                    self.init.ask(probe)
                Jail._listeners_work = True
            except StepError:
                Jail._listeners_work = False
        return Jail._listeners_work

    def ask(self, steps: Steps) -> Sequence[int]:
        try:
            return self.init.ask(steps)
        except StepError as error:
            raise error.public() from None
        except OSError as error:
            raise failure(steps[0].says, error.errno) from error

    def tell(self, steps: Steps, fds: Sequence[int] = ()) -> None:
        """For steps that no longer matter if the jail has ended."""
        with contextlib.suppress(SandboxClosedError):
            self.init.tell(encode(steps), fds)

    # Seats. A process of the workload could kill or stop a waiting seat, and would find it counted in
    # `pids`. So one is prepared ahead only while the jail is empty.

    def take_seat(self) -> Seat:
        with self._lock:
            if self.init.ended or self.init.inherited:
                self.init.tell(b"")  # raises, with the reason
            seat, self._standby = self._standby, None
            seat = seat or self._new_seat()
            self._occupied += 1
            return seat

    def vacate(self, seat: Seat, *, jail_is_empty: bool) -> None:
        seat.close()
        with self._lock:
            self._occupied -= seat.executes
            if seat.leaf and self.plan.lasting:
                self._used.append(seat.leaf)
            if jail_is_empty and self.reused and not self._occupied and self._paused_at is None:
                with contextlib.suppress(OSError, SandboxClosedError):  # the next command will meet it too
                    self._standby = self._standby or self._new_seat()

    def use_idle_time(self) -> None:
        """Called while a command runs: the chores that would otherwise delay this one or the next."""
        if not self.reused or not self.plan.group:
            return
        with self._lock, contextlib.suppress(OSError):
            if not self.init.ended:
                # Those that servers still occupy take turns, so that this stays short.
                due, self._used = self._used[:4], self._used[4:]
                self._used += [leaf for leaf in due if not leaf.remove()]
                self._spare = self._spare or self.new_leaf()

    def new_leaf(self) -> Leaf | None:
        if self.plan.group is None:
            return None
        leaf = Leaf(self.plan.group, next(self._numbers))
        leaf.create(self.plan.identity, self.plan.limits.memory)
        return leaf

    def _new_seat(self) -> Seat:
        leaf, self._spare = self._spare or self.new_leaf(), None
        ours, theirs = channel.socket_pair()
        fds = [theirs]
        try:
            for path, flags in leaf.entrances() if leaf else ():
                fds.append(os.open(path, flags))
            if self._seat_program is None:
                steps = self.confinement.taking_a_seat(len(fds) - 1)
                self._seat_program = steps, encode(steps)
            self.init.tell(self._seat_program[1], fds)
        except BaseException:
            os.close(ours)
            raise
        finally:
            channel.close_all(fds)
        return Seat(ours, leaf, self._seat_program[0])

    # Time. Deadlines are kept on a clock that stands still while the jail is paused.

    def clock(self) -> float:
        return (self._paused_at or time.monotonic()) - self._time_paused

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    def mark_paused(self, paused: bool) -> None:
        with self._lock:
            if paused and self._paused_at is None:
                self._paused_at = time.monotonic()
            elif not paused and self._paused_at is not None:
                self._time_paused += time.monotonic() - self._paused_at
                self._paused_at = None

    # The end.

    def kill(self) -> None:
        """Returns at once; `close` waits for the kernel and removes what is left."""
        self.init.kill()
        if self.init.inherited:
            return
        with self._lock:
            if self._standby:
                self._standby.close()
                self._standby = None
            group = self.plan.group
            if group and group.can_freeze and self.paused:
                with contextlib.suppress(OSError):
                    group.thaw()
            self.mark_paused(False)

    def close(self) -> None:
        self.kill()
        if self.init.inherited:
            return
        with self._closing:
            self.init.reap()
            for pause in _REMOVAL_PAUSES if self.plan.group else ():
                if self.plan.group and self.plan.group.remove():
                    break
                time.sleep(pause)
