"""Prints patches, logs, tables and JSON. Control characters from a jail never reach a terminal."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Sequence

from .._audit.terminal import harmless as harmless
from .._audit.terminal import say as say


def print_patch(pieces: Iterable[str]) -> None:
    """On stdout. For `git apply` it must be exact, and for a terminal harmless."""
    if sys.stdout is not None:
        on_terminal = sys.stdout.isatty()
        for piece in pieces:
            sys.stdout.buffer.write(encoded(harmless(piece, keep="\n\t") if on_terminal else piece))
        sys.stdout.flush()


def print_log(log: str) -> None:
    """On stderr, with each line behind a bar, so that a commit's message cannot pass for jailer's words."""
    if log and sys.stderr is not None:
        with contextlib.suppress(OSError):
            # A list of short lines would be many times the log's size.
            for line in re.finditer(r"(?!\Z)(.*)\n?", log):
                sys.stderr.write("| " + harmless(line[1], keep="\t") + "\n")
            sys.stderr.flush()


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[harmless(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json(document: dict[str, object]) -> None:
    import json

    print(json.dumps({"version": 1, **document}, indent=2))
