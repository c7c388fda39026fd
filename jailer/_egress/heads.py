"""Bringing an HTTP head into the form that h11 takes, as far as curl and common servers forgive it. No I/O.

Whatever is mended here is written anew on its way on, so both ends read it the way that the broker did.
"""

from __future__ import annotations

import re
from urllib.parse import quote_from_bytes

import h11

_NAME = re.compile(rb"[-!#$%&'*+.^_`|~\w]+")
# h11 refuses these too, but after a long run of blanks it takes quadratic time to do so.
_NO_PART_OF_A_LINE = re.compile(rb"[\0\r\v\f]")
_ASCII = bytes(range(128))
_TRANSFER_ENCODING = b"transfer-encoding"


def request(head: bytes, *, strict: bool) -> tuple[bytes, bytes]:
    """The head for h11, and the request's target as it came. A strict reading mends nothing."""
    first, *lines = _lines(head)
    if any(map(_NO_PART_OF_A_LINE.search, lines)):
        raise h11.RemoteProtocolError("a control character in a header")
    target = first.partition(b" ")[2].partition(b" ")[0]
    if strict:
        return head, target
    fields = [_field(line) for line in lines]
    if not all(_NAME.fullmatch(name) for name, _ in fields):
        raise h11.RemoteProtocolError("a line that is no header")
    return _joined(in_ascii(first), fields), target


def reply(head: bytes) -> bytes:
    """The head for h11. Lines that are no headers are left out."""
    first, *lines = (_NO_PART_OF_A_LINE.sub(b" ", line) for line in _lines(head))
    fields = [(name, value) for name, value in map(_field, lines) if _NAME.fullmatch(name)]
    return _joined(b" ".join(first.split(None, 2)), fields)


def in_ascii(text: bytes) -> bytes:
    return text if text.isascii() else quote_from_bytes(text, safe=_ASCII).encode()


def _lines(head: bytes) -> list[bytes]:
    """Without the empty last one, and with each folded line joined to the one before."""
    return re.sub(rb"\n[ \t]+", b" ", head.replace(b"\r\n", b"\n")).split(b"\n")[:-2]


def _field(line: bytes) -> tuple[bytes, bytes]:
    name, colon, value = line.partition(b":")
    return name.rstrip(b" \t") if colon else b"", value.strip(b" \t")


def _joined(first: bytes, fields: list[tuple[bytes, bytes]]) -> bytes:
    """The codings of a transfer become one list, without "identity" and without repeats."""
    listed = b",".join(value for name, value in fields if name.lower() == _TRANSFER_ENCODING)
    codings = dict.fromkeys(word.strip() for word in listed.lower().split(b","))
    lines = [b"%s: %s" % field for field in fields if field[0].lower() != _TRANSFER_ENCODING]
    if kept := [coding for coding in codings if coding not in (b"", b"identity")]:
        lines.append(b"Transfer-Encoding: " + b", ".join(kept))
    return b"\r\n".join([first, *lines, b"", b""])
