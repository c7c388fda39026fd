"""Lets the blocking and the async interface share one copy of the logic.

An operation is a generator that yields whatever has to wait. `perform` waits in the calling thread, and
`perform_async` on the event loop. Each throws an interruption back in, so that the generator cleans up.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from .errors import UnsupportedError

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Wait(Protocol):
    """Something that a task yields: `now` waits for it in this thread, and `later` on the event loop."""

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
    _require_asyncio()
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


def _require_asyncio() -> None:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise UnsupportedError(
            "jailer's async calls need asyncio. Under trio, or anyio on trio, run the blocking call in a "
            "thread: `await trio.to_thread.run_sync(lambda: jailer.run(...))`"
        ) from None


def blocking(function: Callable[..., T], *arguments: Any) -> Task[T]:
    """Work that ends soon by itself. On a loop it gets a thread, and a cancellation waits for it."""
    result: T = yield _Blocking(function, arguments)
    return result


class _Blocking:
    """A call of a function that blocks."""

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


class Sleep:
    """A pause."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def now(self) -> None:
        time.sleep(self._seconds)

    async def later(self) -> None:
        import asyncio

        await asyncio.sleep(self._seconds)
