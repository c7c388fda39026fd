"""A Python that keeps its variables between calls. in_jail/kernel.py is its other half."""

from __future__ import annotations

import base64
import json
import signal
import threading
from typing import Any, NamedTuple

from .._base.errors import SetupError
from .._base.exports import public
from .._base.names import PRIVATE
from .._base.outcomes import Status
from .._base.tasks import Sleep, Task, perform, perform_async
from .._jail.jail import Execution
from .._policy.options import Seconds
from .._policy.values import DEFAULT
from .box import AwaitableCompanion, Box, Companion
from .call import Call
from .request import make_request
from .result import Result
from .scripts import framed, source_of

_START_PATIENCE = 60.0
_TIME_TO_STOP = 1.0  # after Ctrl-C; then the interpreter is killed
_LONGEST_REPLY = 64 << 20


class _Reply(NamedTuple):
    """What the interpreter answers to a cell."""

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


class _Cells(Companion):
    """The base of Interpreter and AsyncInterpreter. It calls its process in the jail the kernel."""

    def __init__(self, box: Box) -> None:
        super().__init__(box)
        self._kernel: Execution | None = None
        self._turn = threading.Lock()

    def close(self) -> None:
        """End the interpreter and all that it started. A later `run` starts a new one."""
        kernel, self._kernel = self._kernel, None
        if kernel:
            kernel.kill()

    def _run(self, code: str, options: dict[str, Any]) -> Task[Result]:
        request = make_request("cell", code, options)
        session = yield from self._box._ready()
        while not self._turn.acquire(blocking=False):  # one cell at a time, from threads or tasks alike
            yield Sleep(0.005)
        try:
            yield from session.admit(request)
            lost_before = self._kernel is not None and self._kernel.done
            kernel = self._kernel if self._kernel and not lost_before else (yield from self._start())
            call = session.call(request)
            try:
                return (yield from self._cell(kernel, call, lost_before))
            except BaseException as error:
                if not isinstance(error, Exception):  # cancelled, or Ctrl-C: the cell must not run on
                    yield from self._interrupt(kernel)
                    with kernel.lock:
                        call.finished(kernel.rest()._replace(status=Status.KILLED, exit_code=130))
                raise
        finally:
            self._turn.release()

    def _start(self) -> Task[Execution]:
        request = make_request("cell", "", {"timeout": None})
        call = self._session.call(request, request.spec()._replace(replies=True))
        kernel = call.start()
        try:
            kernel.stdio.outputs["reply"].keep_for_reader()
            kernel.stdio.input.send(framed((f"{PRIVATE}/kernel.py", source_of("kernel.py"), None)))
            kernel.run_in_background()
            if (yield from self._reply(kernel, _START_PATIENCE)) is None:
                kernel.kill()
                yield kernel.until()
                result = call.result(kernel)
                raise SetupError(f"start the interpreter: {result.explain()} {result.stderr[-1000:]}".strip())
            with kernel.lock:
                call.finished(kernel.rest())
        except BaseException:
            kernel.give_up()
            raise
        self._kernel = kernel
        return kernel

    def _cell(self, kernel: Execution, call: Call, lost_before: bool) -> Task[Result]:
        with kernel.lock:
            call.announce()
            call.start(kernel)
            kernel.lift_timeout()  # which would kill it, while a cell is interrupted first
            kernel.stdio.input.send(framed(call.request.command))
        reply = yield from self._reply(kernel, call.terms.limits.timeout)
        timed_out = reply is None and not kernel.done and kernel.verdict is None
        if timed_out:
            reply = yield from self._interrupt(kernel, Status.TIMEOUT)
        if reply is None:
            yield kernel.until()
        with kernel.lock:
            exit = kernel.rest()
            if reply:
                status, code = (Status.TIMEOUT, 124) if timed_out else (Status.EXITED, reply.code)
                exit = exit._replace(status=status, exit_code=code, signal=None)
            if kernel.done:
                self._kernel = None
            call.finished(exit)
            value, images = (reply.value, reply.images) if reply else (None, [])
            try:
                return call.result(
                    kernel, exit, value=value, images=images, state_lost=lost_before or kernel.done
                )
            finally:
                for output in kernel.stdio.outputs.values():
                    output.forget()

    def _interrupt(self, kernel: Execution, verdict: Status = Status.KILLED) -> Task[_Reply | None]:
        reply = None
        try:
            if not kernel.done and not self._session.jail.paused:
                kernel.send_signal(signal.SIGINT)
                reply = yield from self._reply(kernel, _TIME_TO_STOP)
        finally:
            if reply is None:
                kernel.kill(verdict)
        return reply

    def _reply(self, kernel: Execution, timeout: float | None) -> Task[_Reply | None]:
        """None if the time ran out, or the interpreter has ended or is being killed."""
        replies, clock, line = kernel.stdio.outputs["reply"], self._session.jail.now, bytearray()
        deadline = None if timeout is None else clock() + timeout
        while not line.endswith(b"\n") and len(line) <= _LONGEST_REPLY:
            left = None if deadline is None else deadline - clock()
            if left is not None and left <= 0 and not line:
                return None
            if left is not None and left < -_TIME_TO_STOP:  # half an answer came, and no more
                break
            wait = None if left is None else max(left, 0.01)
            data = yield from replies.read(wait)
            if data == b"" and (yield kernel.until(timeout=wait)):
                return None
            line += data or b""
        reply = _parse(bytes(line)) if len(line) <= _LONGEST_REPLY else None
        if reply is None:
            kernel.kill()
        return reply


@public
class Interpreter(_Cells):
    """A Python from `Sandbox.python` that keeps its variables between calls.

    A Result's `value` is the repr of the last expression, and its `images` are matplotlib's figures as PNG.
    A timeout interrupts the call. If the interpreter had to be killed instead, `state_lost` says so.
    """

    def run(self, code: str, *, timeout: Seconds = DEFAULT, check: bool = False) -> Result:
        return perform(self._run(code, {"timeout": timeout, "check": check}))


@public
class AsyncInterpreter(_Cells, AwaitableCompanion):
    """An Interpreter for asyncio."""

    async def run(self, code: str, *, timeout: Seconds = DEFAULT, check: bool = False) -> Result:
        return await perform_async(self._run(code, {"timeout": timeout, "check": check}))
