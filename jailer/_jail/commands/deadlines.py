"""Notices when a command has run out of time, CPU time or memory."""

from __future__ import annotations

import contextlib
import math
import os

from ..._base.outcomes import Status
from ..._host.cgroups.command import CommandGroup, Reading
from ..._host.system import cpu_count
from .events import READABLE, Events

_OOM_ALARM_AFTER = 0.025  # most commands have ended by then, and need none
_OOM_CHECKS, _OOM_CHECK_EVERY = 100, 0.01  # the alarm comes before the kill, and for any command of the jail
_SHORTEST_CPU_CHECK = 0.005


class Deadlines:
    """Measures what a command uses, and sets its timer for the next moment at which a limit can be hit."""

    def __init__(self, events: Events, cgroup: CommandGroup | None) -> None:
        self._events, self._cgroup = events, cgroup
        self._started_at, self._before = events.clock.now(), Reading()
        self._deadline = self._cpu_check = self._oom_check = math.inf
        self._cpu_time = 0.0
        self._alarm: int | None = None
        self._oom_checks_left = 0
        self._stopped = False

    def restart(self) -> None:
        """Count from now. An interpreter that is given work is not charged for what it has used so far."""
        self._started_at = self._events.clock.now()
        self._before = self._cgroup.read() if self._cgroup else Reading()

    def elapsed(self) -> float:
        return max(0.0, self._events.clock.now() - self._started_at)

    def used(self) -> Reading:
        return self._cgroup.read().since(self._before) if self._cgroup else Reading()

    def set(self, timeout: float | None, cpu_time: float | None) -> None:
        self._deadline = math.inf if timeout is None else self._started_at + timeout
        self._cpu_time, self._cpu_check = cpu_time or 0, math.inf if cpu_time is None else self._started_at
        if self._cgroup and self._cgroup.version == 1 and self._alarm is None:
            self._oom_check = self._started_at + _OOM_ALARM_AFTER
        self._schedule()

    def lift_timeout(self) -> None:
        self._deadline = math.inf

    def check(self) -> Status | None:
        """The limit that was hit, if any."""
        now = self._events.clock.now()
        if now >= self._deadline:
            return Status.TIMEOUT
        if now >= self._oom_check:
            self._watch_memory(now)
        used = self.used()
        if used.oom_kills:
            return Status.OOM
        if used.cpu_seconds is None:
            self._cpu_check = math.inf  # an rlimit does it
        elif self._cpu_check < math.inf:
            if used.cpu_seconds >= self._cpu_time:
                return Status.CPU_TIME
            # It can run out no sooner than it would with every CPU busy.
            soonest = (self._cpu_time - used.cpu_seconds) / cpu_count()
            self._cpu_check = now + max(soonest, _SHORTEST_CPU_CHECK)
        self._schedule()
        return None

    def stop(self) -> None:
        """Leave the timer alone from now on."""
        self._stopped = True
        alarm, self._alarm = self._alarm, None
        if alarm is not None:
            self._events.unwatch(alarm)
            os.close(alarm)

    def _watch_memory(self, now: float) -> None:
        if self._alarm is None and self._cgroup:
            self._alarm = self._cgroup.oom_alarm()
            if self._alarm is not None:
                self._events.watch(self._alarm, READABLE, self._on_alarm)
        self._oom_checks_left -= 1
        self._oom_check = now + _OOM_CHECK_EVERY if self._oom_checks_left > 0 else math.inf

    def _on_alarm(self, events: int) -> None:
        assert self._alarm is not None
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._alarm)
            self._oom_checks_left, self._oom_check = _OOM_CHECKS, self._events.clock.now()
            self._schedule()

    def _schedule(self) -> None:
        if not self._stopped:
            self._events.set_timer(min(self._deadline, self._cpu_check, self._oom_check))
