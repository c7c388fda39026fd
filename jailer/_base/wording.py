"""Pieces of the messages that tell a caller what to correct."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from .errors import PolicyError

_SHOWN = 80


def show(value: object) -> str:
    """The value's repr, cut to a length that fits in a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"  # repr() raises past 4300 digits
    text = repr(value)
    return text if len(text) <= _SHOWN else text[: _SHOWN - 3] + "..."


def unknown(what: str, given: object, choices: Collection[str]) -> PolicyError:
    """The error for a word that is not among `choices`. It names the nearest, or else all of them."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    word = given[:_SHOWN].lower() if isinstance(given, str) else ""
    nearest = difflib.get_close_matches(word, by_lower_case, n=1)
    if nearest:
        return PolicyError(f"unknown {what} {show(given)}: did you mean {by_lower_case[nearest[0]]!r}?")
    return PolicyError(f"unknown {what} {show(given)}: choose from {', '.join(choices)}")


@contextlib.contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Puts `prefix` and a colon before the message of a PolicyError that the block raises."""
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{prefix}: {error}") from None


def install_hint(extra: str) -> str:
    """How to install an extra. The name alone will not do: in the public index it is another project."""
    return f"run `pip install '.[{extra}]'` in a clone, or `pip install 'jailer[{extra}] @ git+URL'`"
