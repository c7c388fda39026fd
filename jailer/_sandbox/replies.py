"""Reads an interpreter's answers. The jail writes them, so they may be anything.

An answer is a fixed header, the length of each image, the value in UTF-8, and the images. The header alone
shows whether the answer is within the limits, and nothing in it takes more room once it is read.
"""

from __future__ import annotations

import itertools
import struct
from typing import NamedTuple

from .._base.units import MIB

# in_jail/kernel.py has the same header and limits.
_HEADER = struct.Struct("<4sIB?fIII")
_MAGIC = b"\xffjlr"
_LENGTH_SIZE = 4
_MOST_VALUE_BYTES = 4 * MIB  # 1 Mi characters
_MOST_IMAGES, _MOST_IMAGE_BYTES = 10_000, 32 * MIB


class NotAReplyError(Exception):
    """The channel holds something else than the answer that is due."""


class Reply(NamedTuple):
    """What the interpreter answers to a cell. `seconds` is by its own account."""

    code: int
    seconds: float
    value: str | None
    images: list[bytes]


def parse(data: bytearray, number: int) -> Reply | None:
    """The answer to the cell `number`, or None if `data` is only its start."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise NotAReplyError
    if len(data) < _HEADER.size:
        return None
    _, cell, code, has_value, seconds, value_size, count, images_size = _HEADER.unpack_from(data)
    value_at = _HEADER.size + count * _LENGTH_SIZE
    images_at = value_at + value_size
    too_large = value_size > _MOST_VALUE_BYTES or count > _MOST_IMAGES or images_size > _MOST_IMAGE_BYTES
    if too_large or cell != number or len(data) > images_at + images_size:
        raise NotAReplyError
    if len(data) < images_at + images_size:
        return None
    lengths = struct.unpack_from(f"<{count}I", data, _HEADER.size)
    if sum(lengths) != images_size:
        raise NotAReplyError
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=images_at))
    with memoryview(data) as view:
        images = [bytes(view[start:end]) for start, end in edges]
    value = data[value_at:images_at].decode("utf-8", "replace") if has_value else None
    return Reply(code, seconds, value, images)
