"""One command, from its worker to its end, as a state machine that never blocks.

The calling thread drives it, or else the reactor does. Either waits on the descriptors that it watches,
calls `handle` for each that is ready, and calls `tick` when `due` has come.
"""

from __future__ import annotations

import _thread
import math
import os
import select
from collections.abc import Callable, Sequence
from typing import Protocol

from ..._host.cgroups.command import Reading
from ..._host.system import cpu_count
from ..._sandbox.result import MAX_DENIALS, Denial, Status
from ..wire import channel
from ..wire.channel import ENDED, SENT, WAITING, Record
from ..wire.steps import Step, Steps, encode
from .instance import Jail
from .kill import kill_tree
from .seccomp_notify import refuse
from .stdio import Output, Stdio
from .worker import Worker

_READABLE, _WRITABLE = 1, 4  # for poll and for epoll
_SIGKILL = 9
_KILL_ROUND = 0.002
_GRACE = 10.0  # for a killed tree to go; then the whole jail is killed
_OOM_ALARM_AFTER = 0.025  # most commands have ended by then, and need none
_OOM_CHECKS = 100  # the alarm comes before the kill, and for any command of the jail
_SHORTEST_CPU_CHECK = 0.005
_REFUSALS_ANSWERED = 1000  # then init takes over, and a flood costs the caller nothing
_FINAL_READS = 64  # more than a pipe holds, so only a process that is still writing exceeds it


class Poller(Protocol):
    def register(self, fd: int, events: int, /) -> None: ...
    def unregister(self, fd: int, /) -> None: ...


class Observer(Protocol):
    counts_denials: bool

    def output(self, command: Command, stream: str, data: bytes) -> None: ...
    def denied(self, command: Command, denial: Denial) -> None: ...
    def finished(self, command: Command) -> None: ...


class Command:
    def __init__(self, jail: Jail, worker: Worker, stdio: Stdio, observer: Observer | None = None) -> None:
        """Takes over the worker and the streams. With no observer it is a helper, which sends descriptors."""
        self.jail, self.worker, self.stdio, self._observer = jail, worker, stdio, observer
        self.lock = _thread.RLock()
        self.steps: Sequence[Step] = worker.steps
        self.fds: list[int] = []
        self.denials: dict[tuple[str, str], Denial] = {}
        self.kill_on_max_output = False
        self.is_last = False  # the jail ends with it, and whoever closes the jail waits for that

        self.done = self.never_started = self.found_cwd = False
        self.exit: Record | None = None
        self.verdict: Status | None = None
        self.reading = Reading()
        self.started_at = self.ended_at = jail.clock()
        self.due = self._deadline = self._cpu_check = self._oom_check = math.inf
        self._cpu_limit = self.cpu_before = self._give_up = 0.0
        self._tree_gone = self._worker_gone = False

        self.driver = 0  # the thread's identifier
        self.wake_driver: Callable[[], None] = lambda: None
        self.waiters: list[Callable[[], None]] = []  # each is called once, when anything has happened
        self._poller: Poller | None = None
        self._watched: dict[int, tuple[int, Callable[[int, int], None]]] = {}
        self._unsent = memoryview(b"")
        self._alarm = -1
        self._refusals = self._oom_checks_left = 0

    @property
    def pid(self) -> int:
        return self.worker.pid

    def start(self, steps: Sequence[Step]) -> None:
        self.steps = [*self.worker.steps, *steps]
        self._unsent = memoryview(encode(steps))
        self.started_at = self.jail.clock()
        self._send(self.stdio.given)
        self.stdio.close_given()
        for output in self.stdio.outputs:
            self._watch(output.fd, _READABLE, self._on_output)
        if self.worker.listener >= 0:
            self._watch(self.worker.listener, _READABLE, self._on_refusal)
        if self.worker.leaf:
            self.worker.leaf.open_meters()
            self.worker.leaf.begin()

    def restart_clocks(self, cpu_before: float) -> None:
        """For an interpreter that is given work: what it has used so far is not charged."""
        self.started_at, self.cpu_before = self.jail.clock(), cpu_before

    def set_limits(self, timeout: float | None, cpu_time: float | None) -> None:
        with self.lock:
            now = self.started_at
            self._deadline = math.inf if timeout is None else now + timeout
            self._cpu_limit = self.cpu_before + (cpu_time or 0)
            self._cpu_check = math.inf if cpu_time is None else now
            if self.worker.leaf and self.worker.leaf.version == 1 and self._alarm < 0:
                self._oom_check = now + _OOM_ALARM_AFTER
            self._schedule()

    # What any thread may do.

    def write(self, data: bytes, *, last: bool = False) -> None:
        with self.lock:
            feed = self.stdio.feed
            if feed is None or feed.ending or feed.broken or self.done:
                raise BrokenPipeError("the process has ended, or its input is closed")
            if data:
                feed.queue.append(memoryview(data))
            feed.ending = last
            self._on_feed(feed.fd, _WRITABLE)

    def resume_reading(self, output: Output) -> None:
        with self.lock:
            if output.fd >= 0 and not output.is_full and output.fd not in self._watched:
                self._watch(output.fd, _READABLE, self._on_output)

    def hang_up(self, output: Output) -> None:
        """Stop reading a stream. The program's next write to it breaks the pipe."""
        with self.lock:
            if output.fd >= 0:
                self._unwatch(output.fd)
                fd, output.fd = output.fd, -1
                os.close(fd)
                self._notify()

    def drain(self) -> None:
        """Take in all that has been written so far."""
        with self.lock:
            for output in self.stdio.outputs:
                for _ in range(_FINAL_READS):
                    if output.fd < 0 or not self._take(output):
                        break

    def send_signal(self, number: int) -> None:
        """To its process group, unless it has ended."""
        with self.lock:
            if self.pid and not self.done:
                self.jail.tell(Steps().about("send a signal").do("KILL", -self.pid, int(number)))

    def add_denial(self, denial: Denial) -> bool:
        """True if it is new. Needs no lock, so the broker's thread never waits."""
        key = (denial.kind, denial.target)
        return len(self.denials) < MAX_DENIALS and self.denials.setdefault(key, denial) is denial

    def end(self, verdict: Status) -> None:
        """Begin to kill the command's whole tree. The first verdict stands."""
        if self.jail.init.inherited:
            return
        with self.lock:
            if self.verdict is None and not self.done:
                self.verdict, self._give_up = verdict, self.jail.clock() + _GRACE
                self._kill_round()
                self.wake_driver()

    # What the driver does.

    def attach(self, poller: Poller) -> None:
        with self.lock:
            self._poller = poller
            for fd, (events, _) in self._watched.items():
                poller.register(fd, events)

    def drive(self, until: Callable[[], object] = bool) -> None:
        """Run in this thread: to the end, or until a condition holds."""
        poller = select.poll()
        self.driver = _thread.get_ident()
        self.attach(poller)
        while not self.done and not until():
            for fd, events in poller.poll(None if self.due == math.inf else self.time_left() * 1000):
                self.handle(fd, events)
            self.tick()
        self.driver, self._poller = 0, None

    def time_left(self) -> float:
        return min(max(self.due - self.jail.clock(), 0.05 if self.jail.paused else 0), 86_400)

    def handle(self, fd: int, events: int) -> None:
        with self.lock:
            if watched := self._watched.get(fd):
                watched[1](fd, events)
                self._notify()

    def tick(self) -> None:
        if self.due > (now := self.jail.clock()) and not (self.verdict and self.jail.paused):
            return
        with self.lock:
            if self.done:
                return
            if self.verdict:
                self._kill_round()
            elif now >= self._deadline:
                self.end(Status.TIMEOUT)
            else:
                self._check_usage(now)

    def abandon(self) -> None:
        """Let go of everything, for a command that no driver will see to its end."""
        with self.lock:
            self.verdict = self.verdict or Status.KILLED
            self._finish()

    # The machine.

    def _watch(self, fd: int, events: int, handler: Callable[[int, int], None]) -> None:
        if self._watched.get(fd, (0,))[0] != events:
            self._watched[fd] = (events, handler)
            if self._poller:
                self._poller.register(fd, events)

    def _unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) and self._poller:
            self._poller.unregister(fd)

    def _notify(self) -> None:
        while self.waiters:
            self.waiters.pop()()

    def _schedule(self) -> None:
        if not self.verdict:
            self.due = min(self._deadline, self._cpu_check, self._oom_check)
            self.wake_driver()

    def _send(self, fds: Sequence[int] = ()) -> None:
        try:
            self._unsent = self._unsent[channel.send(self.worker.socket, self._unsent, fds, wait=False) :]
        except (BrokenPipeError, ConnectionResetError):  # its records, or their absence, say why
            self._unsent, self.never_started = memoryview(b""), True
        self._watch(self.worker.socket, _READABLE | (_WRITABLE if self._unsent else 0), self._on_socket)

    def _on_socket(self, socket: int, events: int) -> None:
        if events & _WRITABLE and self._unsent:
            self._send()
        while socket in self._watched and (record := channel.receive(socket)):
            if record.kind not in (SENT, WAITING):
                self._on_end(record)
            elif record.kind == SENT and self.pid and self._observer is None:
                self.fds += record.fds
            elif record.kind == SENT and not record.fds:
                self.found_cwd = True
            else:
                self.worker.hear(record)
                if record.kind == SENT:
                    self._watch(self.worker.listener, _READABLE, self._on_refusal)

    def _on_end(self, record: Record) -> None:
        self._unwatch(self.worker.socket)
        self._worker_gone, self.ended_at = True, self.jail.clock()
        if self.worker.leaf:
            self.reading = self.worker.leaf.read()
        if self.is_last and record.kind != ENDED:
            self.jail.init.kill()  # the kernel takes the jail apart while the Result is put together
        if record.kind == ENDED:  # the kernel is killing the whole jail
            self.verdict, self._tree_gone = self.verdict or Status.KILLED, True
        else:
            self.exit = record
            self._tree_gone |= record.alone
            if self.reading.oom_kills and self._observer:
                self.end(Status.OOM)
            if self.kill_on_max_output:  # what is still in the pipes counts
                self.drain()
            if self.jail.confinement.has_subreaper and self.pid and record.pid == self.worker.parent:
                # The workload killed the subreaper, so no deadline could find this tree any more.
                self.send_signal(_SIGKILL)
        if self.verdict is None or self._tree_gone:
            self._finish()

    def _on_output(self, fd: int, events: int) -> None:
        output = next(output for output in self.stdio.outputs if output.fd == fd)
        if self._take(output) and output.is_full:
            self._unwatch(fd)

    def _take(self, output: Output) -> bool:
        data = output.read()
        if data == b"":
            self.hang_up(output)
        elif data and self._observer and output.name != "reply":
            self._observer.output(self, output.name, data)
            if self.kill_on_max_output and output.capture.truncated:
                self.end(Status.MAX_OUTPUT)
        return bool(data)

    def _on_feed(self, fd: int, events: int) -> None:
        feed = self.stdio.feed
        assert feed is not None
        feed.write()
        if feed.queue and events == _WRITABLE:  # anything else is a terminal's hang-up
            self._watch(fd, _WRITABLE, self._on_feed)
            return
        feed.broken |= bool(feed.queue)
        feed.queue.clear()
        self._unwatch(fd)
        if feed.ending:
            feed.close()

    def _on_refusal(self, listener: int, events: int) -> None:
        if not events & _READABLE:  # no process is under the filter any more
            self._unwatch(listener)
            return
        if (denial := refuse(listener)) and self._observer:
            self._observer.denied(self, denial)
        self._refusals += 1
        if self._refusals >= _REFUSALS_ANSWERED and not (self._observer and self._observer.counts_denials):
            self._give_listener_to_init()

    def _give_listener_to_init(self) -> None:
        """With no listener, a refused call would fail with ENOSYS."""
        listener, self.worker.listener = self.worker.listener, -1
        if listener >= 0:
            self._unwatch(listener)
            self.jail.tell(Steps().about("refuse calls").do("REFUSE", 0), [listener])
            os.close(listener)

    def _on_alarm(self, alarm: int, events: int) -> None:
        try:
            os.eventfd_read(alarm)
        except BlockingIOError:
            return
        self._oom_checks_left, self._oom_check = _OOM_CHECKS, self.jail.clock()
        self._schedule()

    def _check_usage(self, now: float) -> None:
        leaf = self.worker.leaf
        if leaf and now >= self._oom_check and self._alarm < 0 and (alarm := leaf.oom_alarm()) is not None:
            self._alarm = alarm
            self._watch(alarm, _READABLE, self._on_alarm)
        reading = leaf.read() if leaf else Reading()
        self._oom_checks_left -= now >= self._oom_check
        self._oom_check = now + 0.01 if self._oom_checks_left > 0 else self._oom_check
        self._oom_check = math.inf if self._oom_check <= now else self._oom_check
        if reading.oom_kills:
            self.end(Status.OOM)
        elif self._cpu_check < math.inf and reading.cpu_seconds is None:
            self._cpu_check = math.inf  # an rlimit does it
        elif self._cpu_check < math.inf and reading.cpu_seconds is not None:
            left = self._cpu_limit - reading.cpu_seconds
            if left <= 0:
                self.end(Status.CPU_TIME)
            # The earliest that it can run out: with every CPU busy.
            self._cpu_check = now + max(left / cpu_count(), _SHORTEST_CPU_CHECK)
        self._schedule()

    def _kill_round(self) -> None:
        now = self.jail.clock()
        self.due = now + _KILL_ROUND
        # A worker may still be on its way into the cgroup, so an empty one proves nothing before its end.
        if not self._tree_gone or (self.jail.reused and not self._worker_gone):
            self._tree_gone = kill_tree(self.jail, self.worker, self.worker.parent)
        if now > self._give_up:
            self.jail.kill()
        if (self._worker_gone and self._tree_gone) or now > self._give_up:
            self._finish()

    def _finish(self) -> None:
        if self.done:
            return
        self.done, self.due = True, math.inf
        alone = self.exit is not None and self.exit.alone and not self.jail.confinement.has_subreaper
        may_live_on = self.jail.reused and not alone and self.verdict is None
        try:
            self.drain()
            for output in self.stdio.outputs:
                if output.fd >= 0 and may_live_on:
                    self.jail.tell(Steps().about("discard later output").do("DRAIN", 0), [output.fd])
            if may_live_on:
                self._give_listener_to_init()
        finally:
            for fd in list(self._watched):
                self._unwatch(fd)
            self.stdio.close()
            if self._alarm >= 0:
                os.close(self._alarm)
            self.jail.vacate(self.worker, jail_is_empty=alone)
            try:
                if self._observer:
                    self._observer.finished(self)
            finally:
                self._notify()
                self.wake_driver()
