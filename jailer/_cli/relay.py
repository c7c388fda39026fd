"""Stands between a jailed command and the caller's streams, terminal and signals.

The jail never holds a descriptor of the caller's. Each stream is copied by a thread that may block for as
long as it likes: the sandbox keeps the deadlines, and the main thread only waits for events.
"""

from __future__ import annotations

import contextlib
import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self

from .._base.errors import JailerError
from .._base.outcomes import Status
from .._sandbox.result import Result

if TYPE_CHECKING:
    from .._sandbox.process import Process, Reader
    from .._sandbox.sandbox import Sandbox

_READ, _WRITE = 1 << 20, 1 << 16
_PATIENCE = 2.0  # with a reader that takes nothing, once the command has been cut short
_SIGNAL_DELAY = 0.2
_USUAL_SIZE = (24, 80)
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Outlet:
    """Copies one output. Under a limit its first half goes out at once, and the tail when it is known."""

    def __init__(self, name: str, fd: int, process: Process, limit: int | None) -> None:
        self.name, self._fd, self._process = name, fd, process
        self._head = None if limit is None else (limit + 1) // 2
        self.written = 0
        self.error: OSError | None = None

    def copy(self) -> None:
        reader: Reader = getattr(self._process, self.name)
        try:
            while data := reader.read(_READ):
                self._write(data if self._head is None else data[: self._head - self.written])
            if self._head is not None:
                with contextlib.suppress(JailerError):  # the main thread reports it
                    self._write(getattr(self._process.wait(), self.name)[self._head :])
        except OSError as error:
            self.error = error
            reader.close()

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                count = os.write(self._fd, rest[:_WRITE])
            except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
                select.select([], [self._fd], [])
            else:
                self.written += count
                rest = rest[count:]


class Relay:
    """For one command. Leaving the `with` block restores the terminal and the signal handlers."""

    def __init__(self, *, tty: bool, interactive: bool, streaming: bool, limit: int | None) -> None:
        self._tty, self._interactive, self._streaming, self._limit = tty, interactive, streaming, limit
        # A signal's number, the command's end, or an outlet that is done. A handler may call `put`.
        self._events: queue.SimpleQueue[int | Result | Exception | _Outlet] = queue.SimpleQueue()
        self._outlets: list[_Outlet] = []
        self._busy: set[_Outlet] = set()
        self._undo = contextlib.ExitStack()
        self._raw = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in (*_FORWARDED, signal.SIGWINCH, signal.SIGTSTP):
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
            if not is_ignored or number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda caught, _: self._events.put(caught))
                self._undo.callback(signal.signal, number, previous)
        self._undo.push(self._raw)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def run(self, box: Sandbox, command: list[str], *, cwd: str | None, timeout: float | None) -> Result:
        """Returns when the command has ended. Some of its output may still be on its way."""
        self._take_terminal()
        process = box.spawn(
            command, tty=self._tty, size=_size(), cwd=cwd, timeout=timeout, text=False, stream=self._streaming
        )
        for name, fd in (("stdout", 1), ("stderr", 2)) if self._streaming else ():
            self._start_outlet(_Outlet(name, fd, process, self._limit))
        if self._interactive or not os.isatty(0):
            _in_background(lambda: _feed(process))
        elif not self._tty:
            process.stdin.close()
        _in_background(lambda: self._events.put(_outcome(process)))

        interrupted = False
        while not isinstance(event := self._next_event(None), Result):
            if isinstance(event, Exception):
                raise event
            if isinstance(event, _Outlet):
                self._busy.remove(event)
            elif event == signal.SIGWINCH:
                if self._tty:
                    process.resize(*_size())
            elif event == signal.SIGTSTP:
                self._suspend(box)
            elif event == signal.SIGINT and interrupted:
                process.kill()
            else:
                interrupted |= event == signal.SIGINT
                process.send_signal(event)
        return event

    def finish(self, result: Result) -> bool:
        """Deliver the rest of the output. False if its reader has stopped, and it was given up."""
        patience = None if result.status is Status.EXITED else _PATIENCE
        while self._busy:
            before = [outlet.written for outlet in self._outlets]
            try:
                event = self._next_event(patience)
            except queue.Empty:
                if before == [outlet.written for outlet in self._outlets]:
                    return False
                continue
            if isinstance(event, _Outlet):
                self._busy.remove(event)
            elif isinstance(event, int) and event in _FORWARDED:
                raise SystemExit(128 + event)
        for outlet in self._outlets:
            if outlet.error and not isinstance(outlet.error, BrokenPipeError):
                raise JailerError(f"the command's {outlet.name} was lost: {outlet.error.strerror}")
        return True

    def _next_event(self, timeout: float | None) -> int | Result | Exception | _Outlet:
        """Python runs a handler only between two waits, and a signal may come just as one begins."""
        while timeout is None:
            with contextlib.suppress(queue.Empty):
                return self._events.get(timeout=_SIGNAL_DELAY)
        return self._events.get(timeout=timeout)

    def _start_outlet(self, outlet: _Outlet) -> None:
        def copy() -> None:
            try:
                outlet.copy()
            finally:
                self._events.put(outlet)

        self._outlets.append(outlet)
        self._busy.add(outlet)
        _in_background(copy)

    def _take_terminal(self) -> None:
        if self._tty and self._interactive and os.isatty(0):
            self._raw.enter_context(_raw_mode())

    def _suspend(self, box: Sandbox) -> None:
        """Ctrl-Z. A stopped jailer keeps no deadline, so the jail stops with it."""
        if box.closed:
            return
        box.pause()
        self._raw.close()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self._take_terminal()
        self._events.put(signal.SIGWINCH)
        if not box.closed:
            box.resume()


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def _outcome(process: Process) -> Result | Exception:
    try:
        return process.wait()
    except Exception as error:
        return error


def _feed(process: Process) -> None:
    # Reading the terminal from the background then fails. Otherwise it would stop jailer, and not the jail.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(OSError):  # either side has gone, which ends the input
        while True:
            try:
                data = os.read(0, _READ)
            except BlockingIOError:
                select.select([0], [], [])
                continue
            if not data:
                break
            process.stdin.write(data)
    process.stdin.close()


def _size() -> tuple[int, int]:
    for fd in (1, 0, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return _USUAL_SIZE


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSANOW, before)
            # A terminal answers some escapes as if they were typed, and the caller's shell reads next.
            termios.tcflush(0, termios.TCIFLUSH)
