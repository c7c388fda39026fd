"""Work that no call should wait for. One thread does it, and ends when there has been none for a while."""

from __future__ import annotations

import _thread
import contextlib
from _queue import Empty, SimpleQueue  # `queue` would import threading
from collections.abc import Callable

from ..._base.forks import after_fork

_LINGER = 1.0

_queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
_running = _thread.allocate_lock()


def later(work: Callable[[], None]) -> None:
    """The work may only save time: nothing may depend on its being done."""
    _queue.put(work)
    if _running.acquire(blocking=False):
        try:
            _thread.start_new_thread(_serve, ())
        except RuntimeError:  # the interpreter is exiting, or may start no more threads
            _running.release()


def _serve() -> None:
    try:
        with contextlib.suppress(Empty):
            while True:
                _queue.get(timeout=_LINGER)()
    finally:
        _running.release()


@after_fork
def _forget_in_child() -> None:
    global _queue, _running
    _queue, _running = SimpleQueue(), _thread.allocate_lock()
