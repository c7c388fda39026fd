"""The forms in which Compose takes a value. Every scalar of a document is a string, or None."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection
from typing import Any

from ..._base.errors import PolicyError
from ..._base.units import parse_count
from ..._base.wording import show, unknown

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"([0-9]{1,19}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(ns|us|\u00b5s|ms|s|m|h)"


def text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise PolicyError(f"must be a string, not {show(value)}")
    return value


def flag(value: object) -> bool:
    word = "false" if value is None else text(value).lower()
    if word not in ("true", "yes", "on", "y", "false", "no", "off", "n"):
        raise PolicyError(f"must be true or false, not {show(value)}")
    return word in ("true", "yes", "on", "y")


def count(value: object) -> int:
    """A whole number. In a limit, -1 means none."""
    return parse_count(value, "the number", minimum=-1, maximum=2**62)


def seconds(value: object) -> float:
    if value != "0" and not re.fullmatch(f"(?:{_DURATION_PART})+", text(value)):
        raise PolicyError(f'must be a duration such as "5s" or "1m30s", not {show(value)}')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_DURATION_PART, text(value)))


def mapping(value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
    """With `keys`, any other key is refused, and extensions and empty values are left out."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise PolicyError(f"must be a mapping, not {show(value)}")
    if keys is None:
        return dict(value)
    for key in value:
        if key not in keys and not key.startswith("x-"):
            raise unknown("or unsupported key", key, keys)
    return {key: item for key, item in value.items() if key in keys and item is not None}


def items(value: object) -> list[Any]:
    """A list, or one item that stands for a list."""
    return [] if value is None else value if isinstance(value, list) else [value]


def strings(value: object) -> list[str]:
    return [text(item) for item in items(value)]


def words(value: object) -> tuple[str, ...]:
    """A command. A string is split as a shell would split it, and no shell runs it."""
    if not isinstance(value, str):
        return tuple(strings(value))
    try:
        return tuple(shlex.split(text(value)))
    except ValueError as error:
        raise PolicyError(f"cannot be split into words: {str(error).lower()}") from None


def pairs(value: object) -> dict[str, str | None]:
    """A mapping, or a list of NAME=VALUE. A name alone has the value None."""
    if isinstance(value, dict):
        return {name: None if item is None else text(item) for name, item in value.items()}
    parts = (item.partition("=") for item in strings(value))
    return {name: item if equals else None for name, equals, item in parts}


def named(value: object) -> dict[str, Any]:
    """A mapping of names to settings, or a list of names."""
    return mapping(value) if isinstance(value, dict) else dict.fromkeys(strings(value))
