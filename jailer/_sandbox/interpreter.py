"""A Python that keeps its variables between calls. inside/kernel.py is its other half."""

from __future__ import annotations

import base64
import json
import signal
import threading
from typing import Any, NamedTuple

from .._base.errors import SetupError
from .._base.names import PRIVATE
from .._base.tasks import Sleep, Task, Until, perform, perform_async
from .._jail.commands.execution import Command
from .._jail.commands.invocation import Invocation, framed, source_of
from .._jail.commands.outcome import Ending, ending_of, result_of
from .._jail.commands.stdio import Capture, Output
from .._policy.options import Seconds
from .._policy.values import DEFAULT
from .box import AwaitableCompanion, Box, Companion
from .request import Request
from .result import Result, Status

_START_PATIENCE = 60.0
_TIME_TO_STOP = 1.0  # after Ctrl-C; then the interpreter is killed
_LONGEST_REPLY = 64 << 20
_TIMED_OUT = Ending(Status.TIMEOUT, 124)


class _Reply(NamedTuple):
    code: int
    value: str | None
    images: list[bytes]


def _parse(line: bytes) -> _Reply | None:
    """The jail wrote it, so it may be anything."""
    try:
        match json.loads(line):
            case {"code": int(code), "value": str() | None as value, "images": list(images)} if (
                0 <= code < 256
            ):
                text = value and value.encode("utf-8", "replace").decode()
                return _Reply(code, text, [base64.b64decode(image, validate=True) for image in images])
    except (ValueError, TypeError, RecursionError):
        pass
    return None


class _Keeping(Companion):
    def __init__(self, box: Box) -> None:
        super().__init__(box)
        self._kernel: Command | None = None
        self._turn = threading.Lock()

    def close(self) -> None:
        """End the interpreter and all that it started. A later `run` starts a new one."""
        kernel, self._kernel = self._kernel, None
        if kernel:
            kernel.end(Status.KILLED)

    def _run(self, code: str, options: dict[str, Any]) -> Task[Result]:
        request = Request("cell", code, options)
        yield from self._box._ready()
        while not self._turn.acquire(blocking=False):  # one cell at a time, from threads or tasks alike
            yield Sleep(0.005)
        try:
            invocation = Invocation(self._session.usable(), request)
            yield from self._session.admit(request)
            lost_before = self._kernel is not None and self._kernel.done
            kernel = self._kernel if self._kernel and not lost_before else (yield from self._start())
            try:
                return (yield from self._cell(kernel, invocation, lost_before))
            except BaseException as error:
                if not isinstance(error, Exception):  # cancelled, or Ctrl-C: the cell must not run on
                    yield from self._interrupt(kernel)
                    self._session.conclude(kernel, Ending(Status.KILLED, 130))
                raise
        finally:
            self._turn.release()

    def _start(self) -> Task[Command]:
        from .._jail.commands.reactor import adopt

        request = Request("cell", source_of("kernel.py").decode(), {})
        kernel, invocation = self._session.start(request)
        try:
            _replies(kernel).attach()
            self._session.feed(kernel, invocation.script(f"{PRIVATE}/kernel.py"))
            adopt(kernel)
            if (yield from self._reply(kernel, _START_PATIENCE)) is None:
                kernel.end(Status.KILLED)
                yield Until(kernel, lambda: kernel.done)
                result = self._session.result(kernel, invocation)
                raise SetupError(f"start the interpreter: {result.explain()} {result.stderr[-1000:]}".strip())
        except BaseException:
            kernel.end(Status.KILLED)
            raise
        self._kernel = kernel
        return kernel

    def _cell(self, kernel: Command, invocation: Invocation, lost_before: bool) -> Task[Result]:
        session, limits, leaf = self._session, invocation.limits, kernel.worker.leaf
        with kernel.lock:
            session.announce(invocation, kernel)
            kernel.denials = {}
            used = leaf.read() if leaf and not kernel.done else kernel.reading
            kernel.restart_clocks(used.cpu_seconds or 0)
            kernel.set_limits(None, limits.cpu_time)
            session.feed(kernel, framed(invocation.request.command))
        reply = yield from self._reply(kernel, limits.timeout)
        timed_out = reply is None and not kernel.done and kernel.verdict is None
        if timed_out:
            reply = yield from self._interrupt(kernel, Status.TIMEOUT)
        if reply is None:
            yield Until(kernel, lambda: kernel.done)
        with kernel.lock:
            ending = (
                ending_of(kernel, invocation.enforced["cpu_time"])
                if reply is None
                else _TIMED_OUT
                if timed_out
                else Ending(Status.EXITED, reply.code)
            )
            if kernel.done:
                self._kernel = None
            else:
                kernel.drain()
                now = leaf.read() if leaf else used
                kernel.reading = now._replace(refused_forks=now.refused_forks - used.refused_forks)
                kernel.ended_at = session.jail.clock()
                session.conclude(kernel, ending)
            result = result_of(
                kernel,
                invocation,
                ending,
                _take_captures(kernel, limits.max_output),
                value=reply and reply.value,
                images=reply.images if reply else [],
                state_lost=lost_before or kernel.done,
                killed_because=session.killed_because,
            )
            kernel.set_limits(None, None)
        return session.checked(result, invocation.request)

    def _interrupt(self, kernel: Command, verdict: Status = Status.KILLED) -> Task[_Reply | None]:
        reply = None
        try:
            if not kernel.done and not self._session.jail.paused:
                kernel.send_signal(signal.SIGINT)
                reply = yield from self._reply(kernel, _TIME_TO_STOP)
        finally:
            if reply is None:
                kernel.end(verdict)
        return reply

    def _reply(self, kernel: Command, timeout: float | None) -> Task[_Reply | None]:
        """None if the time ran out, or the interpreter has ended or is being killed."""
        replies, clock = _replies(kernel), self._session.jail.clock
        backlog, line = replies.backlog, bytearray()
        assert backlog is not None
        deadline = None if timeout is None else clock() + timeout
        while not line.endswith(b"\n") and len(line) <= _LONGEST_REPLY:
            left = None if deadline is None else deadline - clock()
            if left is not None and left <= 0 and not line:
                return None
            if left is not None and left < -_TIME_TO_STOP:  # half an answer, and no more
                break
            yield Until(kernel, lambda: backlog or kernel.done, None if left is None else max(left, 0.01))
            with kernel.lock:
                if not backlog and kernel.done:
                    return None
                while backlog:
                    line += backlog.popleft()
                replies.queued = 0
                kernel.resume_reading(replies)
        reply = _parse(bytes(line)) if len(line) <= _LONGEST_REPLY else None
        if reply is None:
            kernel.end(Status.KILLED)
        return reply


def _replies(kernel: Command) -> Output:
    return kernel.stdio.outputs[-1]


def _take_captures(kernel: Command, limit: int | None) -> dict[str, Capture]:
    captures = {}
    for output in kernel.stdio.outputs[:-1]:
        captures[output.name], output.capture = output.capture, Capture(limit)
    return captures


class Interpreter(_Keeping):
    """From `Sandbox.python`. A Result's `value` is the repr of the last expression, and its `images` are
    matplotlib's figures as PNG. A timeout interrupts the call; `state_lost` says if that was not enough."""

    def run(self, code: str, *, timeout: Seconds = DEFAULT, check: bool = False) -> Result:
        return perform(self._run(code, {"timeout": timeout, "check": check}))


class AsyncInterpreter(_Keeping, AwaitableCompanion):
    async def run(self, code: str, *, timeout: Seconds = DEFAULT, check: bool = False) -> Result:
        return await perform_async(self._run(code, {"timeout": timeout, "check": check}))
