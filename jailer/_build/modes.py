"""The value of `--chmod`: octal, or symbolic as for chmod(1)."""

from __future__ import annotations

import re

from .._base.errors import PolicyError
from .._base.wording import show

_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def changed_mode(change: str, mode: int, is_folder: bool) -> int:
    if re.fullmatch(r"0*[0-7]{1,4}", change):
        return int(change, 8)
    for clause in change.split(","):
        match = re.fullmatch(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)", clause)
        if match is None:
            raise PolicyError(f"--chmod must be like 755 or u=rwX,go=rX, not {show(change)}")
        mask = 0
        for who in match[1] or "a":
            mask |= _WHO[who]
        for operator, letters in re.findall(r"([-+=])([^-+=]*)", match[2]):
            bits = _bits(letters, mode, is_folder) & mask
            mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~mask | bits}[operator]
    return mode


def _bits(letters: str, mode: int, is_folder: bool) -> int:
    if letters in _SHIFTS:
        return (mode >> _SHIFTS[letters] & 7) * 0o111
    letters = letters.replace("X", "x" if is_folder or mode & 0o111 else "")
    return sum(_RIGHTS[letter] for letter in set(letters))
