"""Work that no call should wait for. One thread does it, and ends when there has been none for a while."""

from __future__ import annotations

import _thread
import collections
import contextlib
from collections.abc import Callable

from ..._base.forks import after_fork

_LINGER = 1.0

_queue: collections.deque[Callable[[], None]] = collections.deque()
_running, _idle = _thread.allocate_lock(), _thread.allocate_lock()


def later(work: Callable[[], None]) -> None:
    """The work may only save time: nothing may depend on its being done."""
    _queue.append(work)
    with contextlib.suppress(RuntimeError):  # it is awake, the interpreter is exiting, or no thread can start
        if not _running.locked():
            _thread.start_new_thread(_serve, ())
        _idle.release()


def _serve() -> None:
    if not _running.acquire(blocking=False):
        return
    try:
        while _queue or _idle.acquire(timeout=_LINGER):
            if _queue:
                _queue.popleft()()
    finally:
        _running.release()


@after_fork
def _forget_in_child() -> None:
    global _running, _idle
    _queue.clear()
    _running, _idle = _thread.allocate_lock(), _thread.allocate_lock()
