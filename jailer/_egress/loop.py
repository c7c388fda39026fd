"""The one thread that serves every broker of the process, for as long as there is one.

Nothing on it may block. What can (a name lookup, a caller's function) goes through `Workers`.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import selectors
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._base.forks import after_fork

log = logging.getLogger("jailer")
_T = TypeVar("_T")


class Loop(asyncio.SelectorEventLoop):
    """The event loop that all brokers share, with the thread that runs it."""

    def __init__(self) -> None:
        self.inherited = False  # true in a forked child, where the thread does not exist
        self._epoll = selectors.EpollSelector()
        super().__init__(self._epoll)
        self.users: dict[object, Callable[[], None]] = {}
        self.thread = threading.Thread(target=self._serve, name="jailer-egress", daemon=True)

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` on the loop, and wait for it."""
        if threading.get_ident() == self.thread.ident:
            return function()
        done: Future[None] = Future()

        def run() -> None:
            try:
                function()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self.call_soon_threadsafe(run)
        return done.result()

    def is_closed(self) -> bool:
        return self.inherited or super().is_closed()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.inherited:  # it is no error that a child drops the parent's tasks unfinished
            super().call_exception_handler(context)

    def _serve(self) -> None:
        # splice() has no MSG_NOSIGNAL, and the caller may have restored SIGPIPE's default.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        self.run_forever()
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks))
        self.close()


_lock = threading.RLock()  # a finaliser may close one broker while another is starting
_current: Loop | None = None


def acquire(user: object, close_inherited: Callable[[], None]) -> Loop:
    """The running loop. In a forked child, `close_inherited` closes the user's descriptors."""
    global _current
    with _lock:
        loop = _current or Loop()
        loop.users[user] = close_inherited
        if loop is not _current:
            try:
                loop.thread.start()
            except RuntimeError:
                loop.close()
                raise
            _current = loop
        return loop


def release(loop: Loop, user: object, shut_down: Callable[[], None]) -> None:
    """Run `shut_down` on the loop, and end the thread if no other user is left."""
    global _current
    loop.call(shut_down)
    with _lock:
        del loop.users[user]
        if loop.users:
            return
        _current = None
    loop.call_soon_threadsafe(loop.stop)
    if threading.current_thread() is not loop.thread:
        loop.thread.join()


@after_fork
def _forget_in_child() -> None:
    global _current, _lock
    loop, _current, _lock = _current, None, threading.RLock()
    if loop is not None:
        # The child shares the parent's epoll set, so it must never take a descriptor out of it.
        loop.inherited = True
        loop._epoll.close()
        for close_inherited in loop.users.values():
            close_inherited()


class Workers:
    """Runs blocking calls on short-lived threads, a bounded number at once.

    They are daemons, unlike an executor's: a prompt that nobody answers must not hold up the exit.
    """

    def __init__(self, limit: int) -> None:
        self._free = asyncio.Semaphore(limit)

    async def run(self, function: Callable[[], _T], discard: Callable[[_T], None] | None = None) -> _T:
        """The function's result. If nobody waits for it any more, it goes to `discard`."""
        loop = asyncio.get_running_loop()
        outcome: Future[_T] = Future()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPIPE})
            try:
                outcome.set_result(function())
            except BaseException as error:
                # A future cannot carry StopIteration, and SystemExit would end the loop.
                ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
                outcome.set_exception(error if ordinary else RuntimeError(type(error).__name__))
            with contextlib.suppress(RuntimeError):  # the loop ended meanwhile
                loop.call_soon_threadsafe(finish)

        def finish() -> None:
            self._free.release()
            finished.set()

        finished = asyncio.Event()
        await self._free.acquire()
        try:
            threading.Thread(target=work, name="jailer-egress-call", daemon=True).start()
        except RuntimeError:
            self._free.release()
            raise
        try:
            await finished.wait()
        except asyncio.CancelledError:
            if discard is not None:
                outcome.add_done_callback(lambda done: done.exception() or discard(done.result()))
            raise
        return outcome.result()
