"""Two ways to finish a piece of work although a KeyboardInterrupt comes in the middle of it."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def to_the_end(work: Callable[..., object], *arguments: Any) -> None:
    """For work that is safe to begin again from any point. If it is interrupted, it runs once more."""
    try:
        work(*arguments)
    except BaseException:
        work(*arguments)
        raise


def uninterrupted(work: Callable[..., T], *arguments: Any) -> T:
    """For short work that must not stop half way. Signals reach only the main thread, so it runs in another.

    An interruption is raised once the work is done, or before it has begun. A second one is raised at once.
    """
    threading = sys.modules.get("threading")
    if threading and _thread.get_ident() != threading.main_thread().ident:
        return work(*arguments)
    results: list[T] = []
    errors: list[BaseException] = []
    begun, done = _thread.allocate_lock(), _thread.allocate_lock()

    def run() -> None:
        if not begun.acquire(blocking=False):
            return
        try:
            results.append(work(*arguments))
        except BaseException as error:
            errors.append(error)
        finally:  # before 3.13, `threading` never forgets a thread that it did not start
            getattr(sys.modules.get("threading"), "_active", {}).pop(_thread.get_ident(), None)
            done.release()

    done.acquire()
    try:
        try:
            _thread.start_new_thread(run, ())
        except RuntimeError:  # the interpreter is exiting, or may start no more threads
            return work(*arguments)
        done.acquire()
    except BaseException:
        if not begun.acquire(blocking=False) and not (results or errors):
            done.acquire()
        raise
    if errors:
        raise errors.pop()
    return results[0]
