"""One copy of the logic for both interfaces.

An operation is a generator that yields whatever has to wait. `perform` waits in the calling thread, and
`perform_async` on the event loop. Each throws an interruption back in, so that the generator cleans up.
"""

from __future__ import annotations

import _thread
import contextlib
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from .._jail.commands.execution import Command
from .._sandbox.result import Status

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Wait(Protocol):
    def now(self) -> Any: ...
    async def later(self) -> Any: ...


Task: TypeAlias = Generator[Wait, Any, T]


def perform(task: Task[T], interruption: BaseException | None = None) -> T:
    try:
        wait = next(task) if interruption is None else task.throw(interruption)
        while True:
            wait = task.send(wait.now())
    except StopIteration as stop:
        result: T = stop.value
        return result
    except BaseException as error:
        # From a wait, or a Ctrl-C in this very loop: either way a task that is not over must hear of it.
        if task.gi_frame is None:  # type: ignore[attr-defined]
            raise
        return perform(task, error)
    finally:
        del interruption  # or an error, its traceback and this frame would hold each other


async def perform_async(task: Task[T]) -> T:
    resume: Callable[[Any], Wait] = task.send
    outcome: Any = None
    try:
        while True:
            wait = resume(outcome)
            try:
                resume, outcome = task.send, await wait.later()
            except GeneratorExit as error:  # its loop is gone, so the clean-up cannot be awaited
                return perform(task, error)
            except BaseException as error:
                resume, outcome = task.throw, error
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        del outcome


def blocking(function: Callable[..., T], *arguments: Any) -> Task[T]:
    """Work that ends soon by itself. On a loop it gets a thread, and a cancellation waits for it."""
    result: T = yield _Blocking(function, arguments)
    return result


class _Blocking:
    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments

    def now(self) -> Any:
        return self._function(*self._arguments)

    async def later(self) -> Any:
        import asyncio
        import contextvars

        work = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, self.now)
        return await _to_the_end(work)


async def _to_the_end(future: asyncio.Future[T]) -> T:
    import asyncio

    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        future.exception()  # seen, so that asyncio does not log it
        raise cancelled
    return future.result()


class Completion:
    """Drives a command to its end. If the wait is interrupted, the command's tree is killed first."""

    def __init__(self, command: Command) -> None:
        self._command = command

    def now(self) -> None:
        command = self._command
        try:
            command.drive()
        except BaseException:
            try:
                command.end(Status.KILLED)
                if not command.jail.paused:
                    command.drive()
            except BaseException:  # a second Ctrl-C, or no descriptor to spare: the sure way, then
                command.jail.kill()
            finally:
                command.abandon()
            raise

    async def later(self) -> None:
        import asyncio

        from .._jail.commands.reactor import adopt

        command = self._command
        ended = Until(command, lambda: command.done)
        try:
            adopt(command)
        except BaseException:
            command.end(Status.KILLED)
            command.abandon()
            raise
        try:
            await ended.later()
        except asyncio.CancelledError:
            command.end(Status.KILLED)
            while not command.done and not command.jail.paused:
                with contextlib.suppress(asyncio.CancelledError):
                    await ended.later()
            raise


class Until:
    """Waits until something is true of a command that the reactor drives. False if the time ran out."""

    def __init__(
        self, command: Command, condition: Callable[[], object], timeout: float | None = None
    ) -> None:
        self._command, self._condition = command, condition
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def _holds_else_call(self, waiter: Callable[[], None]) -> bool:
        with self._command.lock:
            if self._condition():
                return True
            self._command.waiters.append(waiter)
            return False

    def _forget(self, waiter: Callable[[], None]) -> None:
        with self._command.lock, contextlib.suppress(ValueError):
            self._command.waiters.remove(waiter)

    def _left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def now(self) -> bool:
        bell = _thread.allocate_lock()
        bell.acquire()
        try:
            while not self._holds_else_call(bell.release):
                left = self._left()
                if left == 0 or not bell.acquire(timeout=-1 if left is None else left):
                    return False
            return True
        finally:
            self._forget(bell.release)

    async def later(self) -> bool:
        import asyncio

        loop, bell = asyncio.get_running_loop(), asyncio.Event()

        def ring() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(bell.set)

        try:
            async with asyncio.timeout(self._left()):
                while not self._holds_else_call(ring):
                    await bell.wait()
                    bell.clear()
            return True
        except TimeoutError:
            return False
        finally:
            self._forget(ring)


class Sleep:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def now(self) -> None:
        time.sleep(self._seconds)

    async def later(self) -> None:
        import asyncio

        await asyncio.sleep(self._seconds)
