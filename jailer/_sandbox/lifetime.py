"""Closes what its owner forgot to: when the owner is collected, or else when the interpreter exits."""

from __future__ import annotations

import _thread
import atexit
import weakref
from collections.abc import Callable

from .._base.interrupts import to_the_end

_open: set[Callable[[], None]] = set()


class Lifetime:
    """Calls `close` at the latest when it is collected, so only the owner may hold it.

    `close` must be safe to begin again from any point, and must hold no reference to the owner.
    """

    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        _open.add(close)
        self._finalizer = weakref.finalize(self, _close_elsewhere, close)
        self._finalizer.atexit = False

    def end(self) -> None:
        _close(self._close)
        self._finalizer.detach()


def _close(close: Callable[[], None]) -> None:
    try:
        to_the_end(close)
    finally:
        _open.discard(close)


def _close_elsewhere(close: Callable[[], None]) -> None:
    # The collector interrupts any thread at any point, perhaps one that closing has to wait for.
    _thread.start_new_thread(_close, (close,))


@atexit.register
def _close_all() -> None:
    for close in list(_open):
        _close(close)
