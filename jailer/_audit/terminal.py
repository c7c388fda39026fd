"""Showing text from a jail or a record on a terminal, where a control character could hide or forge lines."""

import contextlib
import sys


def harmless(value: object, keep: str = "") -> str:
    """The value as text, with control characters and invisible ones as escapes, except those in `keep`."""
    text = str(value)
    if text.isprintable():
        return text
    return text.translate({ord(c): ascii(c)[1:-1] for c in set(text) if not (c.isprintable() or c in keep)})


def say(message: str) -> None:
    """Prints one line on stderr. Having no stderr must not change how a command ends."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"jailer: {harmless(message)}", file=sys.stderr, flush=True)
