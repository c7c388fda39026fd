"""The time that a jail's deadlines are kept in."""

import time


class Clock:
    """A monotonic clock that stands still while its jail is paused."""

    def __init__(self) -> None:
        # When the pause began, and the length of earlier ones. One tuple, so that reading needs no lock.
        self._state: tuple[float | None, float] = None, 0.0

    def now(self) -> float:
        paused_at, time_paused = self._state
        return (paused_at or time.monotonic()) - time_paused

    @property
    def paused(self) -> bool:
        return self._state[0] is not None

    @property
    def time_paused(self) -> float:
        """How far it lags behind time.monotonic(), not counting a pause that is not over."""
        return self._state[1]

    def pause(self) -> None:
        paused_at, time_paused = self._state
        self._state = paused_at or time.monotonic(), time_paused

    def resume(self) -> None:
        paused_at, time_paused = self._state
        if paused_at is not None:
            self._state = None, time_paused + time.monotonic() - paused_at
