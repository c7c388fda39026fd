"""jailer's own words on a terminal. They quote text from jails, which must stay text."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence


def harmless(text: str, keep: str = "") -> str:
    """The text with each control character spelt out, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """One line on stderr. Having no stderr must not change how a command ends."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"jailer: {harmless(message)}", file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[harmless(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json(document: dict[str, object]) -> None:
    import json

    print(json.dumps({"version": 1, **document}, indent=2))
