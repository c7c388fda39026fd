"""The paths that a git index file lists. The format is in gitformat-index(5), and the file is untrusted."""

from __future__ import annotations

import os
import struct

from ..cursor import MAX_ENTRIES

_HEADER = struct.Struct(">4sII")
_STAT_SIZE = 40
_EXTENDED = 0x40  # in the first byte of an entry's flags: two more bytes of flags follow
_MAX_NAME_BYTES = 128 << 20  # in all; version 4 can repeat a long name at little cost


class TooLargeError(ValueError):
    """An index would take more memory than it may."""


def tracked_paths(data: bytes, id_size: int, room: int | None = None) -> set[str]:
    """A sparse index's folders end with "/". Raises ValueError if the file is damaged or too large.

    `room` is for the bytes of its names.
    """
    room = _MAX_NAME_BYTES if room is None else room
    if len(data) < _HEADER.size + id_size:
        raise ValueError("the git index is cut short")
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("the file is not a git index of version 2, 3 or 4")
    if count > MAX_ENTRIES:
        raise TooLargeError(f"the git index has more than {MAX_ENTRIES} entries")
    try:
        flags_at = _STAT_SIZE + id_size
        names, end = (
            _compressed_names(data, count, flags_at, room)
            if version == 4
            else _padded_names(data, count, flags_at)
        )
    except IndexError:
        raise ValueError("the git index is cut short") from None
    if end > len(data) - id_size:
        raise ValueError("the git index is cut short")
    if sum(map(len, names)) > room:
        raise TooLargeError(f"the git index has more than {room >> 20} MiB of names")
    joined = b"\0".join(names)
    paths = set(joined.decode().split("\0") if joined.isascii() else map(os.fsdecode, names))
    paths.discard("")  # a split index leaves out the names that its shared index has
    return paths


def _padded_names(data: bytes, count: int, flags_at: int) -> tuple[list[bytes], int]:
    names, at, find = [], _HEADER.size, data.find
    for _ in range(count):
        start = at + flags_at + (4 if data[at + flags_at] & _EXTENDED else 2)
        end = find(0, start)
        if end < 0:
            raise IndexError
        names.append(data[start:end])
        at += (end - at + 8) & ~7
    return names, at


def _compressed_names(data: bytes, count: int, flags_at: int, room: int) -> tuple[list[bytes], int]:
    """Each entry says how many bytes to drop from the name before it, and what to add."""
    names, name, at, size = [], b"", _HEADER.size, 0
    for _ in range(count):
        at += flags_at + (4 if data[at + flags_at] & _EXTENDED else 2)
        drop = data[at] & 0x7F
        while data[at] & 0x80 and drop <= len(name):
            at += 1
            drop = (drop + 1) << 7 | data[at] & 0x7F
        end = data.find(0, at + 1)
        if end < 0 or drop > len(name):
            raise ValueError("a name in the git index is damaged")
        name, at = name[: len(name) - drop] + data[at + 1 : end], end + 1
        names.append(name)
        size += len(name)
        if size > room:
            break  # the caller reports it
    return names, at
