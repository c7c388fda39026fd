"""Sizes, durations and counts, as people spell them."""

from __future__ import annotations

import re
from typing import SupportsIndex

from .errors import PolicyError
from .wording import show

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

# The kernel keeps sizes in signed 64 bits and rounds them up to pages, and times in 64 bits of nanoseconds.
MAX_SIZE = 2**62
MAX_SECONDS = 10**9

_PREFIXES = "KMGTP"
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}

# Compiled on first use, by the cache of the re module.
_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{1,30})?|\.[0-9]{1,30})"
_SIZE = rf"({_NUMBER})\s*(?:([kmgtp])i?)?b?"
_DURATION_PART = rf"({_NUMBER})\s*([a-z]+)\s*"
_DURATION = rf"(?:{_DURATION_PART}){{1,5}}"

_NO_LIMIT_HINT = 'for no limit, write None ("none" in a file or a flag)'


def parse_size(value: object, name: str, *, minimum: int = 1) -> int:
    """Bytes, from a number or from a spelling such as "256m" or "1.5 GiB". Units are powers of 1024."""
    size = _size_in(value) if isinstance(value, str) else _whole(value)
    if size is None:
        raise PolicyError(f'{name} must be a number of bytes or a size such as "256M", not {show(value)}')
    if size < minimum:
        hint = _NO_LIMIT_HINT if size <= 0 else 'a bare number counts bytes, so give a unit, as in "256M"'
        raise PolicyError(f"{name} must be at least {format_size(minimum)}, not {show(value)}: {hint}")
    if size > MAX_SIZE:
        raise PolicyError(
            f"{name} must be at most {format_size(MAX_SIZE)}, not {show(value)}: {_NO_LIMIT_HINT}"
        )
    return size


def parse_seconds(value: object, name: str) -> float:
    """Seconds, from a number, a timedelta or a spelling such as "30s" or "1h30m"."""
    seconds = _real(value)
    if seconds is None and isinstance(value, str):
        seconds = _seconds_in(value)
    elif seconds is None and hasattr(value, "total_seconds"):
        seconds = _real(value.total_seconds())
    if seconds is None:
        raise PolicyError(f'{name} must be seconds or a duration such as "30s" or "2m", not {show(value)}')
    if not 0 < seconds <= MAX_SECONDS:
        raise PolicyError(
            f"{name} must be above 0 and at most {MAX_SECONDS} seconds, not {show(value)}: {_NO_LIMIT_HINT}"
        )
    return float(seconds)


def parse_count(value: object, name: str, *, minimum: int, maximum: int) -> int:
    """A whole number within bounds, from a number or its digits."""
    count = _whole(_real(value))
    if count is None:
        raise PolicyError(f"{name} must be a whole number, not {show(value)}")
    _check_range(count, name, minimum, maximum)
    return count


def parse_real(value: object, name: str, *, minimum: float, maximum: float) -> float:
    """A number within bounds, from a number or its digits."""
    number = _real(value)
    if number is None:
        raise PolicyError(f"{name} must be a number such as 0.5 or 2, not {show(value)}")
    _check_range(number, name, minimum, maximum)
    return float(number)


def format_size(n: int) -> str:
    """A size for people: "256M", "1.5G", "100B". It is rounded to two decimals."""
    power = min(max(n.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{n}B"
    return f"{n / 1024**power:.2f}".rstrip("0").rstrip(".") + _PREFIXES[power - 1]


def _check_range(number: float, name: str, minimum: float, maximum: float) -> None:
    if not minimum <= number <= maximum:  # false for NaN too
        raise PolicyError(f"{name} must be from {minimum} to {maximum}, not {show(number)}: {_NO_LIMIT_HINT}")


def _whole(value: object) -> int | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if value is not None and isinstance(value, SupportsIndex):  # numpy's integers; a slow check, so last
        try:
            return value.__index__()
        except TypeError:
            return None
    return None


def _real(value: object) -> float | None:
    if isinstance(value, str):
        return float(value) if re.fullmatch(f"-?{_NUMBER}", value.strip()) else None
    return value if isinstance(value, float) else _whole(value)


def _size_in(text: str) -> int | None:
    match = re.fullmatch(_SIZE, text.strip().lower())
    if match is None:
        return None
    number, prefix = match.groups()
    whole, _, decimals = number.partition(".")
    unit = 1 << 10 * (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
    size, remainder = divmod(int(whole + decimals) * unit, int(10 ** len(decimals)))
    return None if remainder and not prefix else size


def _seconds_in(text: str) -> float | None:
    text = text.strip().lower()
    if not re.fullmatch(_DURATION, text):
        return None
    parts = re.findall(_DURATION_PART, text)
    if any(unit not in _SECONDS_IN for _, unit in parts):
        return None
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
