"""A moment that file timestamps can be compared with."""

from __future__ import annotations

import os
import time

from .._base import syscalls
from .._base.descriptors import own

_SECOND = 10**9
_LONGEST_TICK = 0.02


class Timestamp:
    """Now. Whatever changed earlier is not `passed_by`, and whatever changes after `settle()` is.

    The kernel stamps files from a clock that lags by up to a tick, so for a few milliseconds a new change can
    still get a time before this moment.
    """

    def __init__(self) -> None:
        self._ns = time.time_ns()
        self._settled = self._stamps_are_later()

    def settle(self) -> None:
        deadline = time.monotonic() + _LONGEST_TICK  # reached only if the clock is set back
        while not self._settled and time.monotonic() < deadline:
            self._settled = self._stamps_are_later()
            if not self._settled:
                time.sleep(0.0005)

    def passed_by(self, stamp_ns: int) -> bool:
        if stamp_ns % _SECOND == 0:  # the filesystem rounds down to seconds, FAT to even ones
            stamp_ns += 2 * _SECOND
        return stamp_ns > self._ns

    def _stamps_are_later(self) -> bool:
        # Since Linux 6.13 a change that follows a stat gets the exact time, and moves the lagging clock up to
        # it for every filesystem. There, nobody waits.
        with own(syscalls.memfd_create, "jailer-clock") as fd:
            for _ in range(2):
                os.fstat(fd)
                os.utime(fd)
            return os.fstat(fd).st_ctime_ns > self._ns
