"""What one command waits for, and who waits for that command."""

from __future__ import annotations

import _thread
import contextlib
import math
import select
import time
from collections.abc import Callable
from typing import Protocol

from ..clock import Clock

READABLE, WRITABLE = 1, 4  # for poll and for epoll
Callback = Callable[[], None]


class Poller(Protocol):
    """A poll object, or the reactor's stand-in for one."""

    def register(self, fd: int, events: int, /) -> None: ...
    def unregister(self, fd: int, /) -> None: ...


def _nothing() -> None:
    pass


class Events:
    """The descriptors and the timer of one command. Their handlers never block, and run under `lock`.

    A driver waits on them: either the calling thread, in `drive`, or the reactor. It calls `handle` for each
    descriptor that is ready, and then `tick`.
    """

    def __init__(self, clock: Clock, on_due: Callback, on_failure: Callback) -> None:
        self.clock, self._on_due, self._on_failure = clock, on_due, on_failure
        self.lock = _thread.RLock()
        self.due, self.closed = math.inf, False
        self.driver = 0  # the thread's identifier
        self._wake_driver: Callback = _nothing
        self._poller: Poller | None = None
        self._watched: dict[int, tuple[int, Callable[[int], None]]] = {}
        self._waiters: list[Callback] = []

    # For the parts of a command.

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        if self._watched.get(fd, (0,))[0] != events:
            self._watched[fd] = (events, handler)
            if self._poller:
                self._poller.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) and self._poller:
            self._poller.unregister(fd)

    def set_timer(self, due: float) -> None:
        self.due = due
        self._wake_driver()

    def notify(self) -> None:
        """Wake those who wait, so that each looks at its condition again."""
        while self._waiters:
            self._waiters.pop()()

    def close(self) -> None:
        for fd in list(self._watched):
            self.unwatch(fd)
        self.closed, self._on_due, self._on_failure = True, _nothing, _nothing
        self.notify()
        self.set_timer(math.inf)

    # For the driver.

    def attach(self, poller: Poller, thread: int, wake: Callback = _nothing) -> None:
        with self.lock:
            self._poller, self.driver, self._wake_driver = poller, thread, wake
            for fd, (events, _) in self._watched.items():
                poller.register(fd, events)

    def drive(self, until: Callable[[], object] = bool) -> None:
        """Be the driver in this thread: to the end, or until a condition holds."""
        poller = select.poll()
        self.attach(poller, _thread.get_ident())
        while not self.closed and not until():
            for fd, events in poller.poll(None if self.due == math.inf else self.time_left() * 1000):
                self.handle(fd, events)
            self.tick()
        self.driver, self._poller = 0, None

    def time_left(self) -> float:
        return min(max(self.due - self.clock.now(), 0.05 if self.clock.paused else 0), 86_400)

    def handle(self, fd: int, events: int) -> None:
        with self.lock:
            if watched := self._watched.get(fd):
                watched[1](events)
                self.notify()

    def tick(self) -> None:
        if self.due <= self.clock.now() or self.clock.paused:  # a kill must go on while the clock stands
            with self.lock:
                self._on_due()

    def fail(self) -> None:
        """For a driver that can no longer watch the command."""
        self._on_failure()

    # For those who wait.

    def holds_else_call(self, condition: Callable[[], object], waiter: Callback) -> bool:
        with self.lock:
            if condition():
                return True
            self._waiters.append(waiter)
            return False

    def forget(self, waiter: Callback) -> None:
        with self.lock, contextlib.suppress(ValueError):
            self._waiters.remove(waiter)


class Until:
    """Waits until something is true of a command that the reactor drives. False if the time ran out."""

    def __init__(self, events: Events, condition: Callable[[], object], timeout: float | None = None) -> None:
        self._events, self._condition = events, condition
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def _left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def now(self) -> bool:
        woken = _thread.allocate_lock()
        woken.acquire()
        try:
            while not self._events.holds_else_call(self._condition, woken.release):
                left = self._left()
                if left == 0 or not woken.acquire(timeout=-1 if left is None else left):
                    return False
            return True
        finally:
            self._events.forget(woken.release)

    async def later(self) -> bool:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        try:
            async with asyncio.timeout(self._left()):
                while not self._events.holds_else_call(self._condition, wake):
                    await woken.wait()
                    woken.clear()
            return True
        except TimeoutError:
            return False
        finally:
            self._events.forget(wake)
