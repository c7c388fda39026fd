"""How much an image may hold."""

from __future__ import annotations

import os

from .._base.errors import SetupError
from .._base.units import GIB, KIB, format_size, parse_count, parse_size

MAX_LAYERS = 256
MAX_DEPTH = 128  # also keeps the recursion that deletes a tree within Python's stack
MAX_LINKS_FOLLOWED = 40  # as in the kernel
MAX_HEADER = 128 * KIB  # one entry's names and attributes, which tarfile reads into memory
MAX_EXTENDED_HEADERS = 8  # before one entry
MAX_ARCHIVE_ENTRIES = 10_000

_FREE_STEPS = 50_000
_STEPS_PER_ENTRY = 64
_BYTES_PER_STEP = 16 * KIB

_SIZE_VARIABLE = "JAILER_IMAGE_MAX_SIZE"
_ENTRIES_VARIABLE = "JAILER_IMAGE_MAX_ENTRIES"


class Effort:
    """Keeps the work that an image causes in proportion to the entries and bytes that it delivers.

    A step is some microseconds of work that an image can ask for as often as it likes.
    """

    def __init__(self) -> None:
        self._steps: float = _FREE_STEPS

    def earn(self, *, entries: int = 0, size: int = 0) -> None:
        self._steps += entries * _STEPS_PER_ENTRY + size / _BYTES_PER_STEP

    def spend(self, steps: float, cause: str) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise SetupError(f"its {cause} take more work than the limit for an image of its size")


class Budget:
    """Counts bytes and entries over all layers, those that a later layer deletes included."""

    def __init__(self) -> None:
        self.max_size = parse_size(os.environ.get(_SIZE_VARIABLE) or 32 * GIB, _SIZE_VARIABLE)
        self.max_entries = parse_count(
            os.environ.get(_ENTRIES_VARIABLE) or 1_000_000, _ENTRIES_VARIABLE, minimum=1, maximum=2**32
        )
        self.effort = Effort()
        self.size = 0
        self.entries = 0

    def add_bytes(self, count: int) -> None:
        self.add_holes(count)
        self.effort.earn(size=count)

    def add_holes(self, count: int) -> None:
        """Bytes that count towards the size, but take no time to write."""
        self.size += count
        self.check_size(self.size)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise SetupError(
                f"it is larger than the limit of {format_size(self.max_size)}, which {_SIZE_VARIABLE} sets"
            )

    def add_entry(self, count: int = 1) -> None:
        self.entries += count
        if self.entries > self.max_entries:
            raise SetupError(
                f"it has more than the limit of {self.max_entries} entries, which {_ENTRIES_VARIABLE} sets"
            )
