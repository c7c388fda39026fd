"""Undoing the escapes of JSON, string literals, URLs and HTML, in any mixture. No I/O."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
import string

SYNTAX = (string.ascii_letters + string.digits + "\\{}%&#;").encode()  # what escapes are written with
# Escapes such as \n are left alone: no secret holds a control character, and the letter may be its first.
_ESCAPE = re.compile(
    rb"""(
      \\ (?: u[Dd][89ABab]HEX{2} \\u[Dd][C-Fc-f]HEX{2}  # a surrogate pair
           | u(?![Dd][89A-Fa-f])HEX{4} | u\{HEX{1,6}\} | U00HEX{6} | xHEX{2} | [0-3][0-7]{2}
           | [ -/:-@\[-`{-~] )
    | % HEX{2}
    | & (?: \#[0-9]{1,8} | \#[Xx]HEX{1,8} | [A-Za-z][A-Za-z0-9]{1,23} ) ;
    )""".replace(b"HEX", b"[0-9A-Fa-f]"),
    re.VERBOSE,
)
_UNFINISHED = re.compile(
    rb"""(?:
      \\ (?: uHEX{4} (?:\\(?:uHEX{0,3})?)? | uHEX{0,3} | u\{HEX{0,6} | UHEX{0,7} | xHEX? | [0-7]{0,2} )
    | % HEX?
    | & \#? [A-Za-z0-9]{0,24}
    ) \Z""".replace(b"HEX", b"[0-9A-Fa-f]"),
    re.VERBOSE,
)
_LONGEST_ESCAPE = 26


def may_hold_escapes(data: bytes) -> bool:
    return data.find(b"\\") >= 0 or data.find(b"%") >= 0 or data.find(b"&") >= 0


class Unescaped:
    """A text with one layer of escapes undone, and the way back to its offsets."""

    def __init__(self, data: bytes) -> None:
        # Plain text and escapes take turns, and the first and last piece are plain.
        self._before = _ESCAPE.split(data) if may_hold_escapes(data) else [data]
        self._after = self._before.copy()
        self._after[1::2] = map(_meaning, self._before[1::2])
        self.data = b"".join(self._after)

    def unfinished(self) -> int:
        """How many bytes at the end may be the start of an escape."""
        found = _UNFINISHED.search(self._before[-1][-_LONGEST_ESCAPE:])
        return len(found[0]) if found else 0

    def start(self, offset: int) -> int:
        """Where the byte at this offset of `data` began in the original."""
        before, after = self._offsets
        piece = min(bisect.bisect_right(after, offset), len(self._after)) - 1
        return before[piece] + (offset - after[piece] if self._is_unchanged(piece) else 0)

    def end(self, offset: int) -> int:
        """Where the byte before this offset of `data` ended in the original."""
        before, after = self._offsets
        piece = bisect.bisect_left(after, offset) - 1
        return before[piece] + offset - after[piece] if self._is_unchanged(piece) else before[piece + 1]

    def _is_unchanged(self, piece: int) -> bool:
        return self._before[piece] == self._after[piece]

    @functools.cached_property
    def _offsets(self) -> list[list[int]]:
        return [[0, *itertools.accumulate(map(len, pieces))] for pieces in (self._before, self._after)]


@functools.lru_cache(maxsize=4096)
def _meaning(escape: bytes) -> bytes:
    """The bytes that an escape stands for, characters in UTF-8. An unknown one stands for itself."""
    text = escape.decode()
    if text[0] == "%" or text.startswith("\\x"):
        return bytes.fromhex(text[-2:])
    if text[0] == "&":
        if text[1] == "#":
            return _character(int(text[3:-1], 16) if text[2] in "Xx" else int(text[2:-1])) or escape
        from html.entities import html5

        return html5.get(text[1:], text).encode()
    if text[1].isdigit():
        return bytes([int(text[1:], 8)])
    if text[1] not in "uU":
        return escape[1:]
    if text.count("\\") == 2:
        return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be").encode()
    return _character(int(text[2:].strip("{}"), 16)) or escape


def _character(number: int) -> bytes | None:
    return chr(number).encode("utf-8", "surrogatepass") if number < 0x110000 else None
