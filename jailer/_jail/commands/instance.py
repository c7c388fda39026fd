"""A running jail: its init, its cgroups and its workers."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Sequence
from typing import ClassVar

from ..._base.errors import SandboxClosedError
from ..._host.cgroups.command import CommandGroup
from ..._host.cgroups.names import sweep
from ..._host.cgroups.parent import forget_parent
from ..._policy.policy import Policy
from ..setup import cgroup_steps
from ..setup.layout import Avoid, Extras
from ..setup.plan import ParentNamespace, Plan
from ..wire import channel
from ..wire.failures import StepError, failure
from ..wire.init_process import InitProcess
from ..wire.steps import Step, Steps, encode
from . import background
from .worker import Confinement, Worker, listener_probe, pipe

_REMOVAL_PAUSES = (0.001, 0.01, 0.1, 0.5)
_WORKERS_KEPT_AHEAD = 8

_recently_idle: dict[str, weakref.ref[Jail]] = {}  # each use is one operation, which needs no lock


def start_jail(policy: Policy, extras: Extras, *, lasting: bool, nest: ParentNamespace | None = None) -> Jail:
    """Where the host refuses an overlay, an id map or a systemd scope, plan again without it."""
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
            if layer not in ("overlay", "idmap", "scope") or (layer, subject) in avoid:
                raise error.public() from None
            avoid |= {(layer, subject)}


class Jail:
    _listeners_work: ClassVar[bool | None] = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.init = InitProcess()
        self.reused = plan.lasting  # off: its next command is its last, as in a pool
        self.usual_command: tuple[list[Step], bytes] | None = None  # worked out once, by whoever runs them
        self._lock = _thread.RLock()
        self._closing = _thread.allocate_lock()
        self._numbers = itertools.count(1)
        self._standby: Worker | None = None
        self._vacated: list[Worker] = []
        self._occupied_leaves: list[CommandGroup] = []
        self._is_empty = False
        self._occupied = 0
        self._worker_program: tuple[list[Step], bytes] | None = None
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
        try:
            self.confinement = Confinement(plan, reporting=self._probe_listeners())
            if not plan.nest:
                self._standby = self._new_worker()
        except (SandboxClosedError, OSError):
            # If init failed, and systemd took the cgroup away after it, its last record says why.
            self.init.wait_until_ready()
            raise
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

    # Workers. A process of the workload could kill or stop a waiting worker, and would find it counted in
    # `pids`. So one is prepared ahead only while the jail is empty.

    def take_worker(self) -> Worker:
        if self.init.ended or self.init.inherited:
            self.init.tell(b"")  # raises, with the reason
        with self._lock:
            worker, self._standby, self._is_empty = self._standby, None, False
            try:
                worker = worker or self._new_worker()
            except FileNotFoundError:
                if self.init.is_alive():
                    raise
                raise SandboxClosedError("the sandbox has ended, and its cgroup with it") from None
            self._occupied += 1
            return worker

    def vacate(self, worker: Worker, *, jail_is_empty: bool) -> None:
        with self._lock:
            self._occupied -= worker.executes
            self._is_empty = jail_is_empty and not self._occupied
            if self.plan.lasting:  # closed with the next chores, or with the jail
                self._vacated.append(worker)
            else:
                worker.close()
            if self.init.ended:
                self._close_workers()
        if self.reused:
            background.later(self._between_commands)

    def _between_commands(self) -> None:
        with contextlib.suppress(OSError, SandboxClosedError):  # the next command will meet it too
            with self._lock:
                if self.reused and self._is_empty and not self._standby and not self.paused:
                    self._standby = self._new_worker()
                    self.ready_the_worker()
                vacated, self._vacated = self._vacated, []
                for worker in vacated:
                    worker.close()
            self.count_as_idle()
            # The cgroups that servers still occupy take turns, so that this stays short.
            due = [worker.leaf for worker in vacated if worker.leaf] + self._occupied_leaves[:2]
            self._occupied_leaves = self._occupied_leaves[2:] + [leaf for leaf in due if not leaf.remove()]

    def ready_the_worker(self) -> None:
        """Wait for the worker that is ahead, so that its command has nothing left to wait for."""
        with self._lock:
            if self._standby and not self._standby.wait_until_ready():
                self._dismiss_standby()

    def count_as_idle(self) -> None:
        """A waiting worker costs descriptors and memory, so only the latest few sandboxes keep one."""
        _recently_idle.pop(self.plan.id, None)
        _recently_idle[self.plan.id] = weakref.ref(self)
        for name in list(_recently_idle)[:-_WORKERS_KEPT_AHEAD]:
            if (reference := _recently_idle.pop(name, None)) and (jail := reference()):
                jail._dismiss_standby()

    def _dismiss_standby(self) -> None:
        if self.init.inherited:
            return
        with self._lock:
            worker, self._standby, self._is_empty = self._standby, None, False
            if worker:
                worker.close()  # at which its process exits
                self._occupied_leaves += [worker.leaf] if worker.leaf and self.plan.lasting else []

    def _close_workers(self) -> None:
        self._dismiss_standby()
        while self._vacated:
            self._vacated.pop().close()

    def new_leaf(self) -> CommandGroup | None:
        if self.plan.group is None:
            return None
        leaf = CommandGroup(self.plan.group, next(self._numbers))
        leaf.create(self.plan.identity, self.plan.limits.memory)
        return leaf

    def _new_worker(self) -> Worker:
        leaf = self.new_leaf()
        ours, theirs = channel.socket_pair()
        worker, fds = Worker(ours, leaf, ()), [theirs]
        try:
            for path, flags in leaf.join_files() if leaf else ():
                fds.append(os.open(path, flags))
            if self._worker_program is None:
                steps = self.confinement.taking_a_worker(len(fds) - 1)
                self._worker_program = steps, encode(steps)
            for _ in range(2):
                reading, writing = pipe(self.plan.identity)
                worker.pipes.append(reading)
                fds.append(writing)
                os.set_blocking(reading, False)
            worker.steps, program = self._worker_program
            self.init.tell(program, fds)
        except BaseException:
            worker.close()
            raise
        finally:
            channel.close_all(fds)
        return worker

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
            self._close_workers()
            _recently_idle.pop(self.plan.id, None)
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
            group = self.plan.group
            # On v1 init is not in the cgroups, so they can go while the kernel takes the rest apart.
            removed = group is None or (group.version == 1 and group.remove())
            self.init.reap()
            for pause in _REMOVAL_PAUSES:
                if removed or (group and group.remove()):
                    break
                time.sleep(pause)
