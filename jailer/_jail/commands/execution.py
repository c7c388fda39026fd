"""Runs one command, from its worker to its Exit."""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Callable, Sequence

from ..._base.errors import PolicyError, SandboxClosedError, SetupError
from ..._base.outcomes import Denial, Status
from ..._host.cgroups.command import Reading
from ..instance import Instance
from ..spec import Afterwards, CommandSpec, Exit, Observer, Terms
from ..wire import channel
from ..wire.channel import ENDED, REFUSED, SENT, WAITING, Record
from ..wire.failures import StepError
from ..wire.steps import Step, Steps, encode
from ..workers.worker import Worker
from .deadlines import Deadlines
from .ending import ending_of
from .events import READABLE, WRITABLE, Events, Until
from .kill import kill_tree
from .seccomp_notify import Refusals, denial_of
from .stdio import Stdio

_SIGKILL = 9
_KILL_ROUND = 0.002
_GRACE = 10.0  # for a killed tree to go; then the whole jail is killed
_PATIENCE_AT_CLOSE = 5.0

Usage = tuple[float, float | None, int | None, int]  # the last four fields of an Exit


class Execution:
    """A command that runs. Any thread may call its public methods. The rest are handlers of its Events.

    One that has no observer is a helper of jailer's own, whose steps send descriptors back.
    """

    def __init__(self, jail: Instance, worker: Worker) -> None:
        self._jail, self._worker = jail, worker
        self._running: set[Execution] = set()
        self._events = Events(jail.clock, self._on_due, self._kill_jail)
        self._deadlines = Deadlines(self._events, worker.cgroup)
        self._refusals = Refusals(jail, worker, self._events)
        self.lock, self.stdio = self._events.lock, Stdio(self._events)
        self.sent_fds: list[int] = []
        self.found_cwd = False
        self.verdict: Status | None = None  # why it is being killed
        self._observer: Observer | None = None
        self._afterwards, self._cpu_rlimit = Afterwards.KEEP, False
        self._steps, self._unsent = worker.steps, memoryview(b"")
        self._record: Record | None = None
        self._usage: Usage | None = None  # from the moment when its own process ended
        self._exit: Exit | None = None
        self._never_started = self._tree_gone = False
        self._kill_by = 0.0

    # Starting.

    def start(self, spec: CommandSpec, terms: Terms, observer: Observer, running: set[Execution]) -> None:
        """It is a member of `running` until it is done."""
        connecting = self.stdio.connect(self._jail, self._worker, spec, terms.limits.max_output)
        self._accept(spec, terms, observer)
        steps = self._jail.steps.execute(spec, terms)
        self._start([*connecting, *steps], terms.limits.timeout, terms.limits.cpu_time)
        self._running = running
        running.add(self)

    def start_helper(self, steps: Sequence[Step]) -> None:
        self._deadlines.restart()  # in a jail for one use, it shares the cgroup with the command before it
        self._start(steps, channel.PATIENCE, None)

    def _start(self, steps: Sequence[Step], timeout: float | None, cpu_time: float | None) -> None:
        self._steps, self._unsent = [*self._steps, *steps], memoryview(encode(steps))
        self._send(self.stdio.given)
        self.stdio.start(self._worker, self._on_output)
        self._refusals.watch(self._on_denial)
        if self._worker.cgroup:
            self._worker.cgroup.begin()
        self._deadlines.set(timeout, cpu_time)
        if self._shares_jail:
            self._jail.workers.prepare_next()

    def assign(self, spec: CommandSpec, terms: Terms, observer: Observer) -> None:
        """Give new work to an interpreter that runs already. Its limits and its usage count from now."""
        with self.lock:
            if self._exit:
                observer.finished(self._exit)
                return
            self._accept(spec, terms, observer)
            self._deadlines.restart()
            self._deadlines.set(terms.limits.timeout, terms.limits.cpu_time)

    def lift_timeout(self) -> None:
        with self.lock:
            self._deadlines.lift_timeout()

    def rest(self) -> Exit:
        """Say that an interpreter has done its work and lives on. Returns what that work used."""
        with self.lock:
            if self._usage is None and not self._exit:  # init's reports of refused calls may still be unread
                self._on_socket(READABLE)
            self.stdio.drain()
            self._deadlines.set(None, None)
            return self._exit or Exit(Status.EXITED, 0, None, None, *self._measure(self._deadlines.used()))

    def _accept(self, spec: CommandSpec, terms: Terms, observer: Observer) -> None:
        self._observer, self._afterwards = observer, spec.afterwards
        self._cpu_rlimit = terms.limited_by["cpu_time"] == "rlimit"
        memory, cgroup = terms.limits.memory, self._worker.cgroup
        if cgroup and memory and memory != self._jail.plan.limits.memory and cgroup.limits_memory:
            try:
                cgroup.lower_memory(memory)
            except OSError as error:
                raise PolicyError(
                    f"memory cannot be lowered below what is in use: {error.strerror}"
                ) from None

    # While it runs.

    @property
    def pid(self) -> int:
        return self._worker.pid

    @property
    def done(self) -> bool:
        return self._events.closed

    def run_in_background(self) -> None:
        from .reactor import adopt

        try:
            adopt(self._events)
        except BaseException:
            self.give_up()
            raise

    def until(self, condition: Callable[[], object] = bool, timeout: float | None = None) -> Until:
        """A wait for a condition or for the end of a command that runs in the background."""
        return Until(self._events, lambda: self.done or condition(), timeout)

    def drive(self, until: Callable[[], object] = bool) -> None:
        self._events.drive(until)

    def now(self) -> None:
        """Run it to its end in this thread. If that is interrupted, its tree is killed first.

        With `later`, this makes an Execution something that a task can yield.
        """
        try:
            self.drive()
        except BaseException:
            try:
                self.kill()
                if not self._jail.clock.paused:
                    self.drive()
            except BaseException:  # a second Ctrl-C, or no descriptor to spare
                self._jail.kill()
            finally:
                self.abandon()
            raise

    async def later(self) -> None:
        import asyncio

        self.run_in_background()
        try:
            await self.until().later()
        except asyncio.CancelledError:
            self.kill()
            while not self.done and not self._jail.clock.paused:
                with contextlib.suppress(asyncio.CancelledError):
                    await self.until().later()
            raise

    def send_signal(self, number: int) -> None:
        """Signal its process group, unless it has ended."""
        with self.lock:
            if self.pid and not self._exit:
                self._jail.tell(Steps().about("send a signal").do("KILL", -self.pid, int(number)))

    def kill(self, verdict: Status = Status.KILLED) -> None:
        """Begin to kill its whole tree. The first verdict stands."""
        if self._jail.init.inherited:
            return
        with self.lock:
            if self.verdict is None and not self._exit:
                self.verdict, self._kill_by = verdict, self._jail.clock.now() + _GRACE
                self._deadlines.stop()
                self._kill_round()

    # The end.

    def exit(self) -> Exit:
        """How it ended. Raises if it never ran."""
        try:
            self.check_steps()
        except StepError as error:
            raise error.public() from None
        assert self._exit is not None
        return self._exit

    @property
    def left_nothing(self) -> bool:
        """Whether it has ended, and no process that it started lives on."""
        return self._record is not None and self._record.alone

    def check_steps(self) -> None:
        """Raise StepError if a step before the exec failed."""
        if self._record and self._record.error:
            if (step := self._steps[self._record.step]).layer != "exec":
                raise StepError(step, self._record.error)
        elif self._never_started:
            if not self._jail.init.is_alive():
                raise SandboxClosedError("the sandbox has ended: its init was killed")
            raise SetupError("the command's process was killed before it started")

    def abandon(self) -> None:
        """Let go of everything, for a command that no driver will see to its end."""
        with self.lock:
            self.verdict = self.verdict or Status.KILLED
            self._finish()

    def give_up(self) -> None:
        """Kill it, and abandon it unless it has a driver."""
        with self.lock:
            self.kill()
            if not self._events.driver:
                self.abandon()

    def wait_for_driver(self) -> None:
        """For a jail that was killed: wait until the command's driver, if it has one, has seen it end."""
        with self.lock:
            if not self._events.driver:
                self.abandon()
        if self._events.driver != _thread.get_ident():
            self.until(timeout=_PATIENCE_AT_CLOSE).now()

    # Handlers.

    @property
    def _shares_jail(self) -> bool:
        return self._jail.plan.lasting and self._afterwards is Afterwards.KEEP

    def _send(self, fds: Sequence[int] = ()) -> None:
        socket = self._worker.socket
        try:
            self._unsent = self._unsent[channel.send(socket, self._unsent, fds, wait=False) :]
        except (BrokenPipeError, ConnectionResetError):  # its records, or their absence, say why
            self._unsent, self._never_started = memoryview(b""), True
        self._events.watch(socket, READABLE | (WRITABLE if self._unsent else 0), self._on_socket)

    def _on_socket(self, events: int) -> None:
        if events & WRITABLE and self._unsent:
            self._send()
        while record := channel.receive(self._worker.socket):
            if record.kind not in (SENT, WAITING, REFUSED):
                self._on_end(record)
                return
            if record.kind == REFUSED:
                if denial := denial_of(record.status):
                    self._on_denial(denial)
            elif record.kind == SENT and self.pid and self._observer is None:
                self.sent_fds += record.fds
            elif record.kind == SENT and not record.fds:
                self.found_cwd = True
            else:
                self._worker.hear(record)
                self._refusals.watch(self._on_denial)

    def _on_end(self, record: Record) -> None:
        self._events.unwatch(self._worker.socket)
        used = self._deadlines.used()
        self._usage = self._measure(used)
        if record.kind == ENDED:  # the kernel is killing the whole jail
            self._jail.note_lost_command()
            self.verdict, self._tree_gone = self.verdict or Status.KILLED, True
        else:
            if self._afterwards is Afterwards.CLOSE:
                self._jail.init.kill()  # the kernel takes the jail apart while the Result is put together
            self._record = record
            self._tree_gone |= record.alone
            if used.oom_kills:
                self.kill(Status.OOM)
            if self._jail.plan.policy.kill_on_max_output:  # what is still in the pipes counts
                self.stdio.drain()
            if self._jail.plan.has_subreaper and self.pid and record.pid == self._worker.parent:
                # The workload killed the subreaper, so no deadline could find this tree any more.
                self.send_signal(_SIGKILL)
        if self.verdict is None or self._tree_gone:
            self._finish()

    def _on_output(self, stream: str, data: bytes) -> None:
        if self._observer:
            self._observer.output(stream, data)
        if self._jail.plan.policy.kill_on_max_output and self.stdio.outputs[stream].capture.truncated:
            self.kill(Status.MAX_OUTPUT)

    def _on_denial(self, denial: Denial) -> None:
        if self._observer:
            self._observer.denied(denial)

    def _on_due(self) -> None:
        if self.verdict:
            self._kill_round()
        elif verdict := self._deadlines.check():
            self.kill(verdict)

    def _kill_round(self) -> None:
        now, worker_gone = self._jail.clock.now(), self._usage is not None
        self._events.set_timer(now + _KILL_ROUND)
        # A worker may still be on its way into the cgroup, so an empty one proves nothing before its end.
        if not self._tree_gone or (self._shares_jail and not worker_gone):
            shares_jail = self._shares_jail and not self._worker.forked
            self._tree_gone = kill_tree(self._jail, self._worker, shares_jail=shares_jail)
        if now > self._kill_by:
            self._jail.kill()
        if (worker_gone and self._tree_gone) or now > self._kill_by:
            self._finish()

    def _kill_jail(self) -> None:
        self._jail.kill()
        self.abandon()

    def _measure(self, used: Reading) -> Usage:
        return self._deadlines.elapsed(), used.cpu_seconds, used.peak_memory, used.refused_forks

    def _finish(self) -> None:
        if self._exit:
            return
        ending = ending_of(self.verdict, self._record, cpu_rlimit=self._cpu_rlimit)
        self._exit = Exit(*ending, *(self._usage or self._measure(Reading())))
        alone = self.left_nothing and not self._jail.plan.has_subreaper  # which speaks for its own tree only
        try:
            self.stdio.drain()
            if self._shares_jail and not alone and self.verdict is None:  # its children live on
                for output in self.stdio.outputs.values():
                    if output.fd >= 0:
                        self._jail.tell(Steps().about("discard later output").do("DRAIN", 0), [output.fd])
                self._refusals.leave_to_init()
        finally:
            self._close(alone)

    def _close(self, jail_is_empty: bool) -> None:
        observer, self._observer = self._observer, None
        try:
            self._events.unwatch(self._worker.socket)
            self._refusals.stop()
            self._deadlines.stop()
            self.stdio.close()
            ended = self._record is not None
            self._jail.workers.release(self._worker, ended=ended, jail_is_empty=jail_is_empty)
            if observer and self._exit:
                observer.finished(self._exit)
        finally:
            self._running.discard(self)
            self._events.close()
