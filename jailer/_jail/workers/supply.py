"""Makes a jail's workers, and tidies up after them."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import weakref
from collections.abc import Callable

from ..._base.errors import SandboxClosedError
from ..._host.cgroups.command import CommandGroup
from ..clock import Clock
from ..setup.command_steps import CommandSteps
from ..setup.plan import Plan
from ..wire import channel
from ..wire.init_process import InitProcess
from . import background
from .worker import Worker

_JAILS_WITH_STANDBY = 8

_recently_idle: dict[str, weakref.ref[Workers]] = {}  # each use is one operation, which needs no lock


class Workers:
    """The workers of one jail. One may be made ahead, as the standby, but only while the jail is empty:
    a process of the workload could kill or stop it, and would find it counted in `pids`."""

    def __init__(self, plan: Plan, steps: CommandSteps, init: InitProcess, clock: Clock) -> None:
        self._plan, self._steps, self._init, self._clock = plan, steps, init, clock
        self._lock = _thread.RLock()
        self._numbers = itertools.count(1)
        self._standby: Worker | None = None
        self._busy, self._is_empty = 0, False
        self._released: list[Worker] = []
        self._cgroups_to_remove: list[CommandGroup] = []

    def prepare(self) -> None:
        self._standby = self._new_worker()

    def wait_for_standby(self) -> None:
        with self._lock:
            if self._standby and not self._standby.wait_until_ready():
                self.dismiss_standby()

    def take(self, make: Callable[[], Worker] | None = None) -> Worker:
        """The standby, or a new worker. `make` stands in for both."""
        if self._init.ended or self._init.inherited:
            self._init.tell(b"")  # raises, with the reason
        with self._lock:
            if make:
                self.dismiss_standby()
            worker, self._standby, self._is_empty = self._standby, None, False
            try:
                worker = worker or (make or self._new_worker)()
            except FileNotFoundError:
                if self._init.is_alive():
                    raise
                raise SandboxClosedError("the sandbox has ended, and its cgroup with it") from None
            self._busy += 1
            return worker

    def release(self, worker: Worker, *, jail_is_empty: bool, more_to_come: bool) -> None:
        with self._lock:
            self._busy -= 1
            self._is_empty = jail_is_empty and not self._busy
            self._released.append(worker)  # closed in the background, or with the jail
            if self._init.ended or not self._plan.lasting:
                self.close()
        if more_to_come:
            background.later(self._between_commands)

    def count_as_idle(self) -> None:
        """A standby costs descriptors and memory, so only the latest few jails keep one."""
        _recently_idle.pop(self._plan.id, None)
        _recently_idle[self._plan.id] = weakref.ref(self)
        for name in list(_recently_idle)[:-_JAILS_WITH_STANDBY]:
            if (reference := _recently_idle.pop(name, None)) and (workers := reference()):
                workers.dismiss_standby()

    def dismiss_standby(self) -> None:
        if self._init.inherited:
            return
        with self._lock:
            worker, self._standby, self._is_empty = self._standby, None, False
            if worker:
                worker.close()
                self._cgroups_to_remove += [worker.cgroup] if worker.cgroup else []

    def close(self) -> None:
        with self._lock:
            _recently_idle.pop(self._plan.id, None)
            self.dismiss_standby()
            while self._released:
                self._released.pop().close()

    def new_cgroup(self) -> CommandGroup | None:
        if self._plan.group is None:
            return None
        cgroup = CommandGroup(self._plan.group, next(self._numbers))
        cgroup.create(self._plan.identity, self._plan.limits.memory)
        return cgroup

    def _new_worker(self) -> Worker:
        cgroup = self.new_cgroup()
        join_files = cgroup.join_files() if cgroup else []
        steps, program = self._steps.new_worker(len(join_files))
        ours, theirs = channel.socket_pair()
        worker, fds = Worker(ours, cgroup, steps), [theirs]
        try:
            for path, flags in join_files:
                fds.append(os.open(path, flags))
            for _ in ("stdout", "stderr"):
                fds.append(worker.add_pipe(self._plan.identity))
            self._init.tell(program, fds)
        except BaseException:
            worker.close()
            raise
        finally:
            channel.close_all(fds)
        return worker

    def _between_commands(self) -> None:
        with contextlib.suppress(OSError, SandboxClosedError):  # the next command will meet the same error
            with self._lock:
                if self._is_empty and not self._standby and not self._clock.paused:
                    self.prepare()
                    self.wait_for_standby()
                released, self._released = self._released, []
                for worker in released:
                    worker.close()
                # A cgroup stays while a server lives in it. Only two such are tried, to keep this short.
                due = [worker.cgroup for worker in released if worker.cgroup] + self._cgroups_to_remove[:2]
                del self._cgroups_to_remove[:2]
            self.count_as_idle()
            self._cgroups_to_remove.extend([cgroup for cgroup in due if not cgroup.remove()])
