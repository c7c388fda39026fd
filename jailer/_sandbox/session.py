"""A jail in use. `run`, `Sandbox` and `Pool` all come down to this: one set-up path, one teardown path."""

from __future__ import annotations

import _thread
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._base.errors import CommandError, JailerError, PolicyError, SandboxClosedError, SetupError
from .._base.names import PRIVATE
from .._base.tasks import Completion, Task, Until, blocking
from .._jail.commands.execution import Command
from .._jail.commands.instance import Jail, start_jail
from .._jail.commands.invocation import Invocation
from .._jail.commands.kill import clearing
from .._jail.commands.outcome import Ending, ending_of, limit_denials, raise_if_never_ran, result_of, usage_of
from .._jail.commands.stdio import REPLY_FD, Stdio
from .._jail.commands.worker import Worker
from .._jail.setup.plan import ParentNamespace
from .._jail.wire.failures import StepError, failure
from .._jail.wire.steps import CWD, Steps
from .._policy.policy import Policy
from .._policy.values import DEFAULT
from .request import PYTHON_KINDS, Request
from .resolve import Furnishing
from .result import Denial, Result

if TYPE_CHECKING:
    from .._audit.recorder import Recorder
    from .._egress.decision import Decision
    from .._workspace.changes import Changes
    from .._workspace.snapshot import Snapshot

_PATIENCE_AT_CLOSE = 5.0
_USUAL = Request("run", "", {})


class Session:
    jail: Jail

    def __init__(
        self, policy: Policy, hooks: Mapping[str, Any], *, lasting: bool, snapshot: Snapshot | None = None
    ) -> None:
        self.policy, self.hooks, self._lasting = policy, hooks, lasting
        self.fork_python: Callable[[Jail], Worker] | None = None  # of a pool that preloads
        self.furnishing = Furnishing(policy, snapshot)
        self.recorder: Recorder | None = None
        self.opened = self.closed = self._saw_init_die = False
        self.killed_because = ""
        self.counts_denials = policy.max_denials not in (None, DEFAULT)
        self._lifecycle = _thread.RLock()
        self._running: dict[Command, tuple[Invocation, int | None]] = {}
        self._denials, self._scripts = itertools.count(1), itertools.count(1)
        self._failure: JailerError | None = None

    # Beginning and end.

    def open(self, nest: ParentNamespace | None = None, *, ahead: bool = False) -> None:
        """A jail that is built `ahead` goes on record only when `begin` says that it is used."""
        with self._lifecycle:
            if self.closed:
                raise SandboxClosedError("the sandbox is closed")
            if self.opened:
                return
            try:
                self._open(nest)
                if not ahead:
                    self.begin()
                if self._lasting and not ahead:
                    self.jail.count_as_idle()
            except BaseException as error:
                self.close("failed")
                if isinstance(error, OSError):
                    raise failure("start the jail", error.errno) from error
                raise

    def _open(self, nest: ParentNamespace | None) -> None:
        policy, furnishing, recorder = self.policy, self.furnishing, None
        if policy.audit or "on_event" in self.hooks or _is_logged():
            from .._audit.recorder import Recorder

            recorder = Recorder(
                policy,
                on_event=self.hooks.get("on_event"),
                secret_values=furnishing.secret_values,
                on_failure=self._fail,
            )
        extras = furnishing.prepare(self.hooks.get("on_denied"), self.decided)
        self.jail = jail = start_jail(policy, extras, lasting=self._lasting, nest=nest)
        if furnishing.broker:
            jail.plan.enforced["network"] = "allowlist"
        jail.usual_command = Invocation(jail, _USUAL).setting()
        furnishing.furnish(self)
        self._recorder_in_waiting, self.opened = recorder, True

    def begin(self) -> None:
        self.recorder, plan = self._recorder_in_waiting, self.jail.plan
        if self.recorder:
            digest = self.furnishing.image_digest
            self.recorder.started(
                plan.id, plan.enforced, workspace_mode=self.workspace_mode, image_digest=digest
            )

    @property
    def workspace_mode(self) -> str | None:
        place = self.jail.plan.layout.workspace
        return place and (place.kind if place.kind in ("overlay", "copy") else self.policy.workspace_mode)

    def kill(self, because: str) -> None:
        """From any thread, without waiting."""
        self.killed_because = self.killed_because or because
        if hasattr(self, "jail"):
            self.jail.kill()

    def _fail(self, error: JailerError) -> None:
        self._failure = self._failure or error
        self.kill(str(error))

    def close(self, reason: str = "closed", changes: Changes | None = None) -> None:
        if hasattr(self, "jail") and self.jail.init.inherited:
            return
        with self._lifecycle:
            if self.closed:
                return
            self.closed = True
            try:
                if self.recorder:
                    reason, changes = self._last_look(reason, changes)
            finally:
                self._tear_down(reason, changes)

    def _last_look(self, reason: str, changes: Changes | None) -> tuple[str, Changes | None]:
        if (
            self.killed_because
            or self._saw_init_die
            or not (self.jail.init.ended or self.jail.init.is_alive())
        ):
            reason = "max_denials" if "max_denials" in self.killed_because else "killed"
        self.kill("its sandbox was closed")  # first, so that the record has the workspace's last state
        self.jail.close()
        try:
            return reason, self.furnishing.changes() if changes is None else changes
        except (JailerError, OSError):  # the record then ends without a diff
            return reason, None

    def _tear_down(self, reason: str, changes: Changes | None) -> None:
        try:
            self.kill("its sandbox was closed")
            for command in list(self._running):
                if not command.driver:
                    command.abandon()
                elif command.driver != _thread.get_ident():
                    Until(command, lambda: command not in self._running, _PATIENCE_AT_CLOSE).now()  # noqa: B023
            if hasattr(self, "jail"):
                self.jail.close()
        finally:
            self.furnishing.close()
            if self.recorder:
                known = self._failure
                self.recorder.ended(reason, changes)
                if self._failure and not known:  # the record's last lines could not be written
                    raise self._failure

    def usable(self, *, while_paused: bool = False) -> Jail:
        if self._failure:
            raise self._failure
        if self.closed or self.killed_because:
            raise SandboxClosedError(
                "the sandbox is closed" if self.closed else f"the sandbox has ended: {self.killed_because}"
            )
        if self.jail.init.inherited:
            raise SandboxClosedError(
                "this sandbox belongs to the process that opened it, not to a fork of it"
            )
        if self.jail.paused and not while_paused:
            raise PolicyError("the sandbox is paused: call resume() first")
        return self.jail

    def note(self, action: str, **details: Any) -> None:
        if self.recorder:
            with self._on_record():
                self.recorder.action(action, **details)

    @contextlib.contextmanager
    def _on_record(self) -> Iterator[None]:
        """A record that cannot be written stops what runs already, too."""
        try:
            yield
        except SetupError as error:
            self._fail(error)
            raise

    # Commands.

    def run(self, request: Request, ahead: Command | None = None) -> Task[Result]:
        """`ahead` is an interpreter that was started before there was a script for it."""
        yield from self.admit(request)
        command, invocation = self.start(request, ahead=ahead)
        script = None
        if request.kind == "python":
            script = f"{PRIVATE}/script-{next(self._scripts)}.py"
            self.feed(command, invocation.script(script, apply_environment=not command.worker.executes))
        if command.stdio.feed:
            self.feed(command, request.input or b"", last=True)
        command.is_last = not (self._lasting or request.collect or self.furnishing.workspace)
        try:
            yield Completion(command)
        finally:
            if script and self.jail.reused:
                self.jail.tell(Steps().about("remove the script").do("UNLINK", CWD, script, 0))
        ends_empty = self.jail.reused or command.is_last or (command.exit and command.exit.alone)
        if request.collect or not ends_empty or (self.furnishing.workspace and not self.jail.reused):
            return (yield from blocking(self._result_with_files, command, invocation))
        return self.result(command, invocation)

    def admit(self, request: Request) -> Task[None]:
        if request.files or "before_run" in self.hooks:
            from .admission import admit

            yield from blocking(admit, self, request)

    @staticmethod
    def feed(command: Command, data: bytes, *, last: bool = False) -> None:
        with contextlib.suppress(BrokenPipeError):  # the program need not read its input
            command.write(data, last=last)

    def start(
        self, request: Request, *, ahead: Command | None = None, terminal: tuple[int, int] | None = None
    ) -> tuple[Command, Invocation]:
        invocation = Invocation(self.usable(), request)
        limits = invocation.limits
        number = None if request.kind == "cell" else self.announce(invocation)
        command = ahead or self.worker_command(invocation, terminal=terminal)
        self._running[command] = invocation, number
        if ahead:
            self._lower_memory(ahead.worker, invocation)
            ahead.restart_clocks(ahead.cpu_before)
        command.kill_on_max_output = self.policy.kill_on_max_output
        if request.kind != "cell":
            command.set_limits(limits.timeout, limits.cpu_time)
        return command, invocation

    def announce(self, invocation: Invocation, command: Command | None = None) -> int | None:
        """Put a command on record. With `command`, that is a cell of an interpreter that runs already."""
        number, request = None, invocation.request
        if self.recorder:
            limits = {name: getattr(invocation.limits, name) for name in ("timeout", "cpu_time", "memory")}
            env = request.overrides.get("env", {})
            with self._on_record():
                number = self.recorder.command(
                    request.shown, kind=request.kind, cwd=invocation.cwd, env=env, limits=limits
                )
        if command in self._running:
            self._running[command] = invocation, number
        return number

    def worker_command(self, invocation: Invocation, *, terminal: tuple[int, int] | None = None) -> Command:
        jail, stdio, command = self.jail, Stdio(), None
        is_script = invocation.request.kind in ("python", "ahead")
        take_worker = self.fork_python if is_script and self.fork_python else Jail.take_worker
        try:
            command = Command(jail, take_worker(jail), stdio, self)
            _connect(command, invocation, terminal)
            self._lower_memory(command.worker, invocation)
            command.start([*stdio.steps(), *invocation.steps(executes=command.worker.executes)])
            return command
        except BaseException as error:
            if command:
                command.abandon()
            if isinstance(error, OSError):
                raise failure("start the command", error.errno) from error
            raise

    def _lower_memory(self, worker: Worker, invocation: Invocation) -> None:
        if invocation.lower_memory is not None and worker.leaf:
            try:
                worker.leaf.lower_memory(invocation.lower_memory)
            except OSError as error:
                raise PolicyError(
                    f"memory cannot be lowered below what is in use: {error.strerror}"
                ) from None

    def result(self, command: Command, invocation: Invocation, **fields: Any) -> Result:
        try:
            raise_if_never_ran(command)
        except StepError as error:
            raise error.public() from None
        ending = ending_of(command, invocation.enforced["cpu_time"])
        captures = {output.name: output.capture for output in command.stdio.outputs}
        result = result_of(
            command, invocation, ending, captures, killed_because=self.killed_because, **fields
        )
        return self.checked(result, invocation.request)

    def checked(self, result: Result, request: Request) -> Result:
        if self._failure:
            raise self._failure
        if known := self.policy.secrets and self.furnishing.secret_values():
            leaks = result._find_leaks(known, shapes=False)
            result = dataclasses.replace(result, _known_leaks=tuple(leaks))
        if request.check and not result.ok:
            raise CommandError(result)
        return result

    def _result_with_files(self, command: Command, invocation: Invocation) -> Result:
        fields: dict[str, Any] = {}
        with contextlib.suppress(SandboxClosedError):  # the jail was killed, and the status says so
            if not self.jail.reused:
                self.jail.ask(clearing())
            if patterns := invocation.request.collect:
                from .._jail.files import collect

                fields["files"] = collect(self.jail, patterns, invocation.cwd, command.add_denial)
        try:
            fields["changes"] = None if self.jail.reused else self.furnishing.changes()
        except JailerError as error:  # a tree past the limits is the program's doing
            hint = f"the workspace's changes could not be read, so they are lost (changes is None): {error}"
            command.add_denial(Denial("limit", "changes", hint))
        return self.result(command, invocation, **fields)

    # What commands and the broker report, from whichever thread drives them.

    def output(self, command: Command, stream: str, data: bytes) -> None:
        if self.recorder and (number := self._number(command)) is not None:
            self.recorder.output(number, stream, data)

    def denied(self, command: Command, denial: Denial) -> None:
        if command.add_denial(denial) and self.recorder:
            self.recorder.denial(self._number(command), denial.kind, denial.target, denial.hint)
        self._count_denial()

    def decided(self, decision: Decision) -> None:
        if self.recorder:
            self.recorder.network(decision)
        if not decision.allowed:
            # A connection does not say which command made it, so each that is running is told.
            for command in list(self._running):
                command.add_denial(Denial("network", decision.target, decision.hint))
            self._count_denial()

    def _count_denial(self) -> None:
        limit = self.policy.max_denials
        if isinstance(limit, int) and next(self._denials) >= limit:
            self.kill(f"its sandbox reached max_denials={limit}")

    def _number(self, command: Command) -> int | None:
        return self._running[command][1] if command in self._running else None

    def finished(self, command: Command) -> None:
        self._saw_init_die |= command.exit is None and not self.jail.init.is_alive()
        if command in self._running:
            invocation, _ = self._running[command]
            try:
                self.conclude(command, ending_of(command, invocation.enforced["cpu_time"]))
            finally:
                del self._running[command]

    def conclude(self, command: Command, ending: Ending) -> None:
        """A command has ended, or a cell of one."""
        if command not in self._running:
            return
        invocation, number = self._running[command]
        if self.furnishing.broker:
            self.furnishing.broker.catch_up()
        for denial in limit_denials(ending, command.reading.refused_forks, invocation.limits):
            self.denied(command, denial)
        if self.recorder and number is not None:
            usage = usage_of(command)
            self.recorder.finished(
                number,
                status=ending.status.value,
                exit_code=ending.exit_code,
                seconds=command.ended_at - command.started_at,
                cpu_seconds=usage.cpu_seconds,
                peak_memory=usage.peak_memory,
            )
            self._running[command] = invocation, None


def _connect(command: Command, invocation: Invocation, terminal: tuple[int, int] | None) -> None:
    stdio, jail = command.stdio, command.jail
    request, owner, limit = invocation.request, jail.plan.identity, invocation.limits.max_output
    if terminal:
        stdio.add_terminal(jail, terminal, limit)
        return
    if request.input is not None or request.kind in ("spawn", *PYTHON_KINDS):
        stdio.add_input(owner)
    if request.merge_stderr:
        stdio.add_output("stdout", (1, 2), owner, limit)
    elif command.worker.pipes:
        stdio.take_over(command.worker, limit)
    else:
        stdio.add_output("stdout", (1,), owner, limit)
        stdio.add_output("stderr", (2,), owner, limit)
    if request.kind in ("cell", "ahead"):
        stdio.add_output("reply", (REPLY_FD,), owner, 0)


def _is_logged() -> bool:
    logging = sys.modules.get("logging")  # a program that never imported it has no handler
    return logging is not None and bool(logging.getLogger("jailer").isEnabledFor(logging.INFO))
