"""Work that no call should wait for. One thread does it, and ends when there has been none for a while."""

from __future__ import annotations

import _thread
import contextlib
from _queue import Empty, SimpleQueue  # `queue` would import threading
from collections.abc import Callable

from ..._base.forks import after_fork

_LINGER = 1.0

_queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
_on_duty = _thread.allocate_lock()


def later(chore: Callable[[], None]) -> None:
    """A chore only ever saves time, so nothing may depend on its being done."""
    _queue.put(chore)
    if _on_duty.acquire(blocking=False):
        try:
            _thread.start_new_thread(_work, ())
        except RuntimeError:  # the interpreter is exiting, or may start no more threads
            _on_duty.release()


def _work() -> None:
    try:
        with contextlib.suppress(Empty):
            while True:
                _queue.get(timeout=_LINGER)()
    finally:
        _on_duty.release()


@after_fork
def _forget_in_child() -> None:
    global _queue, _on_duty
    _queue, _on_duty = SimpleQueue(), _thread.allocate_lock()
