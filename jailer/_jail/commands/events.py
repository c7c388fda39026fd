"""What one command waits for, and who waits for that command."""

from __future__ import annotations

import _thread
import contextlib
import math
import select
import time
from collections.abc import Callable

from ..clock import Clock

READABLE, WRITABLE = 1, 4  # POLLIN and POLLOUT
Callback = Callable[[], None]
Watch = tuple[int, Callable[[int], None]]  # the events to wait for, and their handler


def nothing() -> None:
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
        self.watched: dict[int, Watch] = {}
        self._wake_driver: Callback = nothing
        self._before_change: Callback = nothing
        self._poller: select.poll | None = None
        self._waiters: list[Callback] = []

    # For the parts of a command.

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        if self.watched.get(fd, (0,))[0] != events:
            self._before_change()
            self.watched[fd] = (events, handler)
            if self._poller:
                self._poller.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if fd in self.watched:
            self._before_change()
            del self.watched[fd]
            if self._poller:
                self._poller.unregister(fd)

    def set_timer(self, due: float) -> None:
        self.due = due
        self._wake_driver()

    def notify(self) -> None:
        """Wake those who wait, so that each looks at its condition again."""
        for waiter in self._waiters:
            waiter()
        self._waiters.clear()

    def close(self) -> None:
        self._before_change()
        self.watched.clear()
        self.notify()
        self.closed, self.due, self._on_due, self._on_failure = True, math.inf, nothing, nothing

    # For the driver.

    def attach(self, thread: int, wake: Callback, before_change: Callback) -> None:
        """For the reactor. It hears of a change to `watched` beforehand, and must then wait for `lock`."""
        with self.lock:
            before_change()
            self.driver, self._wake_driver, self._before_change = thread, wake, before_change

    def drive(self, until: Callable[[], object] = bool) -> None:
        """Be the driver in this thread: to the end, or until a condition holds."""
        with self.lock:
            self._poller, self.driver = (poller := self._new_poller()), _thread.get_ident()
        while not self.closed and not until():
            for fd, events in poller.poll(None if self.due == math.inf else self.time_left() * 1000):
                self.handle(fd, events)
            self.tick()
        self.stop_driving()

    def stop_driving(self) -> None:
        self.driver, self._poller = 0, None

    def _new_poller(self) -> select.poll:
        poller = select.poll()
        for fd, (events, _) in self.watched.items():
            poller.register(fd, events)
        return poller

    def time_left(self) -> float:
        return min(max(self.due - self.clock.now(), 0.05 if self.clock.paused else 0), 86_400)

    def handle(self, fd: int, events: int, expected: Watch | None = None) -> None:
        """With `expected`, the events are dropped if that watch has ended since the poll."""
        with self.lock:
            if (watch := self.watched.get(fd)) and (expected is None or watch is expected):
                watch[1](events)
                self.notify()

    def handle_ready(self) -> None:
        for fd, events in self._new_poller().poll(0):
            self.handle(fd, events)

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

        def wake() -> None:
            if woken.locked():
                woken.release()

        try:
            while not self._events.holds_else_call(self._condition, wake):
                left = self._left()
                if left == 0 or not woken.acquire(timeout=-1 if left is None else left):
                    return bool(self._condition())
            return True
        finally:
            self._events.forget(wake)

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
            return bool(self._condition())
        finally:
            self._events.forget(wake)
