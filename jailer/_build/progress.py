"""What a build tells its caller as it goes."""

from __future__ import annotations


class Progress:
    """Hears nothing. A caller overrides what it wants to hear. All text is untrusted."""

    def step(self, number: int, total: int, text: str, *, cached: bool) -> None:
        """A step begins, or was found in the cache."""

    def output(self, data: bytes) -> None:
        """The step's command wrote to stdout or stderr."""
