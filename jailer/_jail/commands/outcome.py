"""From a finished command to its Result."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._base.errors import SandboxClosedError, SetupError
from ..._base.units import format_size
from ..._policy.limits import Limits
from ..._sandbox.result import Context, Denial, Result, Status, Usage
from ..wire.failures import StepError
from .execution import Command
from .invocation import Invocation
from .stdio import Capture

_SIGNALLED, _TIMED_OUT, _CANNOT_RUN, _NOT_FOUND, _SIGKILL = 128, 124, 126, 127, 9


class Ending(NamedTuple):
    status: Status
    exit_code: int
    signal: int | None = None
    exec_errno: int | None = None


def raise_if_never_ran(command: Command) -> None:
    record = command.exit
    if record and record.error:
        if command.steps[record.step].layer != "exec":
            raise StepError(command.steps[record.step], record.error)
    elif command.never_started:
        if not command.jail.init.is_alive():
            raise SandboxClosedError("the sandbox has ended: its init was killed")
        raise SetupError("the command's process was killed before it started")


def ending_of(command: Command, cpu_time_by: str = "") -> Ending:
    record = command.exit
    if command.verdict or record is None:
        status = command.verdict or Status.KILLED
        return Ending(status, _TIMED_OUT if status is Status.TIMEOUT else _SIGNALLED + _SIGKILL, _SIGKILL)
    if record.error:
        return Ending(
            Status.EXITED, _NOT_FOUND if record.error == errno.ENOENT else _CANNOT_RUN, None, record.error
        )
    code = os.waitstatus_to_exitcode(record.status)
    if code >= 0:
        return Ending(Status.EXITED, code)
    out_of_time = -code == signal.SIGXCPU and cpu_time_by == "rlimit"
    return Ending(Status.CPU_TIME if out_of_time else Status.SIGNALED, _SIGNALLED - code, -code)


def limit_denials(ending: Ending, refused_forks: int, limits: Limits) -> Iterator[Denial]:
    if refused_forks > 0:
        hint = f"the jail may hold {limits.pids} processes and threads; start fewer at once, or raise pids"
        yield Denial("limit", "pids", hint)
    if ending.status is Status.OOM:
        yield Denial("limit", "memory", "use less memory, or raise memory")
    if ending.signal == signal.SIGXFSZ and limits.file_size is not None:
        yield Denial(
            "limit", "file_size", f"a file may grow to {format_size(limits.file_size)}; raise file_size"
        )


def usage_of(command: Command) -> Usage:
    cpu, peak, _, _ = command.reading
    return Usage(None if cpu is None else max(0.0, cpu - command.cpu_before), peak)


def result_of(
    command: Command, invocation: Invocation, ending: Ending, captures: dict[str, Capture], **fields: Any
) -> Result:
    plan, text = command.jail.plan, invocation.request.text
    stdout, stderr = captures["stdout"], captures.get("stderr")
    workspace = plan.layout.workspace
    return Result(
        status=ending.status,
        exit_code=ending.exit_code,
        signal=ending.signal,
        exec_errno=ending.exec_errno,
        stdout=stdout.content(text=text),
        stderr=stderr.content(text=text) if stderr else "" if text else b"",
        truncated=stdout.truncated or bool(stderr and stderr.truncated),
        seconds=max(0.0, command.ended_at - command.started_at),
        usage=usage_of(command),
        denials=list(command.denials.values()),
        enforced=invocation.enforced,
        _context=Context(
            invocation.name,
            invocation.limits,
            workspace is not None and workspace.kind == "overlay",
            plan.policy.tmp_exec,
            fields.pop("killed_because", ""),
            workspace=workspace.dst if workspace else "",
            workspace_is_live=workspace is not None and workspace.kind not in ("overlay", "copy"),
            hide=plan.policy.hide,
            whiteouts=plan.layout.whiteouts,
            cwd=invocation.cwd,
            jail_started_ns=plan.layout.made_at_ns,
        ),
        **fields,
    )
