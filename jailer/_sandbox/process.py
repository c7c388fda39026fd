"""A command that runs while the caller goes on."""

from __future__ import annotations

import codecs
import signal
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from .._base.errors import PolicyError
from .._base.tasks import Task, Until, perform, perform_async
from .._base.units import parse_count
from .._base.wording import show
from .._jail.commands.execution import Command
from .._jail.commands.invocation import Invocation
from .._jail.commands.stdio import Output
from .request import Content, as_bytes
from .result import Result, Status
from .session import Session

_END_OF_FILE = b"\x04"  # Ctrl-D


def terminal_size(rows: object, columns: object) -> tuple[int, int]:
    return parse_count(rows, "rows", minimum=1, maximum=0xFFFF), parse_count(
        columns, "columns", minimum=1, maximum=0xFFFF
    )


class _Reading:
    def __init__(self, command: Command, output: Output | None, text: bool) -> None:
        self._command, self._output = command, output
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if text else None
        self._chunk, self._at = b"", 0

    def close(self) -> None:
        """Read no more. The process gets SIGPIPE if it writes again; on a terminal, SIGHUP at once."""
        if self._output:
            self._command.hang_up(self._output)
            if self._command.stdio.terminal >= 0:
                self._command.send_signal(signal.SIGHUP)

    def _refill(self) -> Task[bool]:
        command, output = self._command, self._output
        if self._at < len(self._chunk) or output is None:
            return output is not None
        with command.lock:
            output.attach()
        backlog = output.backlog
        assert backlog is not None
        yield Until(command, lambda: backlog or output.fd < 0)
        with command.lock:
            self._chunk, self._at = backlog.popleft() if backlog else b"", 0
            output.queued -= len(self._chunk)
            command.resume_reading(output)
        return bool(self._chunk)

    def _take(self, end: int) -> bytes:
        data, self._at = self._chunk[self._at : end], min(end, len(self._chunk))
        return data

    def _decode(self, data: bytes, *, at_end: bool) -> Any:
        return self._decoder.decode(data, at_end) if self._decoder else data

    def _read(self, size: int) -> Task[Any]:
        parts = []
        while size and (yield from self._refill()):
            if size < 0:
                parts.append(self._take(len(self._chunk)))
            elif some := self._decode(self._take(self._at + size), at_end=False):
                return some
        return self._decode(b"".join(parts), at_end=size != 0)

    def _readline(self, size: int) -> Task[Any]:
        line = bytearray()
        while len(line) < size and not line.endswith(b"\n") and (yield from self._refill()):
            stop = self._at + size - len(line)
            line += self._take(self._chunk.find(b"\n", self._at, stop) + 1 or stop)
        return self._decode(bytes(line), at_end=len(line) < size)


class Reader(_Reading):
    """A process's stdout or stderr. From the first read on nothing is lost, so a process that gets 8 MiB
    ahead of its reader waits. Iterating gives lines."""

    def read(self, size: int = -1) -> Any:
        """Everything up to the end; or, with `size`, what has arrived of the next `size` bytes."""
        return perform(self._read(size))

    def readline(self, size: int = 1 << 24) -> Any:
        return perform(self._readline(size))

    def __iter__(self) -> Iterator[Any]:
        while line := self.readline():
            yield line


class AsyncReader(_Reading):
    async def read(self, size: int = -1) -> Any:
        return await perform_async(self._read(size))

    async def readline(self, size: int = 1 << 24) -> Any:
        return await perform_async(self._readline(size))

    async def __aiter__(self) -> AsyncIterator[Any]:
        while line := await self.readline():
            yield line


class _Writing:
    def __init__(self, command: Command) -> None:
        self._command = command

    def _write(self, content: Content) -> Task[None]:
        command, feed = self._command, self._command.stdio.feed
        assert feed is not None
        command.write(as_bytes(content, "the input"))
        yield Until(command, lambda: not feed.queue or command.done)
        if feed.queue or feed.broken:
            raise BrokenPipeError("the process ended, or closed its input, before it had read this")

    def close(self) -> None:
        """End the input. On a terminal this is Ctrl-D."""
        command, feed = self._command, self._command.stdio.feed
        with command.lock:
            if feed and not (feed.ending or feed.broken or command.done):
                is_terminal = command.stdio.terminal >= 0
                command.write(_END_OF_FILE * is_terminal, last=not is_terminal)


class Writer(_Writing):
    """A process's stdin. It takes str or bytes, and holds nothing back."""

    def write(self, data: Content) -> None:
        perform(self._write(data))

    def flush(self) -> None:
        """There is nothing to do; code written for `subprocess` calls it."""


class AsyncWriter(_Writing):
    async def write(self, data: Content) -> None:
        await perform_async(self._write(data))


class _Running:
    def __init__(self, owner: object, session: Session, command: Command, invocation: Invocation) -> None:
        self._owner = owner  # the sandbox stays open while its process is held
        self._session, self._command, self._invocation = session, command, invocation
        self._outputs = {output.name: output for output in command.stdio.outputs}
        self._result: Result | None = None

    @property
    def pid(self) -> int:
        """As the jail numbers it."""
        return self._command.pid

    def output(self) -> Any:
        """What it has printed so far, stdout and then stderr, each within `max_output`. Never blocks."""
        text = self._invocation.request.text
        with self._command.lock:
            parts: list[Any] = [output.capture.content(text=text) for output in self._outputs.values()]
        return parts[0][:0].join(parts)

    def poll(self) -> Result | None:
        """The Result, or None while it runs."""
        with self._command.lock:
            if self._result is None and self._command.done:
                self._result = self._session.result(self._command, self._invocation)
            return self._result

    def send_signal(self, number: int) -> None:
        """Signal its process group, as a terminal would. After its end this does nothing."""
        if number not in signal.valid_signals():
            raise PolicyError(f"{show(number)} is no signal: give one such as signal.SIGTERM")
        self._command.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill it and all that it started. `wait` then gives the status "killed"."""
        self._command.end(Status.KILLED)

    def resize(self, rows: int, columns: int) -> None:
        size = terminal_size(rows, columns)
        with self._command.lock:
            if self._command.stdio.terminal >= 0:
                self._command.stdio.resize(*size)
            elif not self._command.done:
                raise PolicyError("only a process that was spawned with tty=True has a size")

    def _wait(self, timeout: float | None) -> Task[Result]:
        if not (yield Until(self._command, lambda: self._command.done, timeout)):
            raise TimeoutError(f"the process is still running after {timeout:g} s")
        result = self.poll()
        assert result is not None
        return result

    def _stop(self) -> Task[None]:
        self.kill()
        jail = self._session.jail
        if not jail.init.inherited:
            yield Until(self._command, lambda: self._command.done or jail.paused)


class Process(_Running):
    """From `Sandbox.spawn`. Leaving a `with` block kills it. On a terminal, all output is `stdout`."""

    def __init__(self, owner: object, session: Session, command: Command, invocation: Invocation) -> None:
        super().__init__(owner, session, command, invocation)
        self.stdin = Writer(command)
        self.stdout = Reader(command, self._outputs["stdout"], invocation.request.text)
        self.stderr = Reader(command, self._outputs.get("stderr"), invocation.request.text)

    def wait(self, timeout: float | None = None) -> Result:
        """Raises TimeoutError, and leaves it running, if it has not ended in time."""
        return perform(self._wait(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        perform(self._stop())


class AsyncProcess(_Running):
    """As Process. What can wait is awaited: `wait`, reading and writing."""

    def __init__(self, owner: object, session: Session, command: Command, invocation: Invocation) -> None:
        super().__init__(owner, session, command, invocation)
        self.stdin = AsyncWriter(command)
        self.stdout = AsyncReader(command, self._outputs["stdout"], invocation.request.text)
        self.stderr = AsyncReader(command, self._outputs.get("stderr"), invocation.request.text)

    async def wait(self, timeout: float | None = None) -> Result:
        return await perform_async(self._wait(timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await perform_async(self._stop())
