"""The small part of DNS (RFC 1035) that a stub resolver needs. No I/O."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

A = 1
NO_ERROR, FORMAT_ERROR, SERVER_FAILURE, NO_SUCH_NAME, NOT_IMPLEMENTED = range(5)
_HEADER = struct.Struct("!6H")
_RESPONSE, _OPCODE, _AUTHORITATIVE = 0x8000, 0x7800, 0x400
_RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x100, 0x80
_INTERNET = 1


class Query(NamedTuple):
    """A parsed DNS question, with what the reply must repeat."""

    id: int
    flags: int
    name: bytes  # as sent, its labels joined by dots
    type: int
    question: bytes


def parse_query(packet: bytes) -> Query | None:
    """The packet's one question, or None if it is anything else."""
    if len(packet) < _HEADER.size:
        return None
    identifier, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        return None
    labels, position = [], _HEADER.size
    while position < len(packet) and (size := packet[position]):
        if size > 63 or position + size - _HEADER.size > 253:  # the first name cannot be compressed
            return None
        # A dot inside a label must not pass for the boundary of two.
        labels.append(packet[position + 1 : position + 1 + size].replace(b".", b"\\."))
        position += 1 + size
    end = position + 5
    if end > len(packet):
        return None
    kind, family = struct.unpack_from("!2H", packet, position + 1)
    if family != _INTERNET:
        return None
    return Query(identifier, flags, b".".join(labels), kind, packet[_HEADER.size : end])


def reply(query: Query, code: int, address: str | None = None) -> bytes:
    """An answer that no client may keep, since the rules can change at any time."""
    record = b""
    if address is not None and query.type == A:
        name = 0xC000 | _HEADER.size  # a pointer to the question's
        record = struct.pack("!3HIH", name, A, _INTERNET, 0, 4) + socket.inet_aton(address)
    flags = _RESPONSE | _AUTHORITATIVE | _RECURSION_AVAILABLE | query.flags & _RECURSION_DESIRED | code
    return _HEADER.pack(query.id, flags, 1, 1 if record else 0, 0, 0) + query.question + record


def rejection(packet: bytes) -> bytes | None:
    """The answer to a packet that `parse_query` does not take, or None if it asks for no answer."""
    if len(packet) < _HEADER.size:
        return None
    identifier, flags, *_ = _HEADER.unpack_from(packet)
    if flags & _RESPONSE:
        return None
    code = NOT_IMPLEMENTED if flags & _OPCODE else FORMAT_ERROR
    return _HEADER.pack(identifier, _RESPONSE | flags & (_OPCODE | _RECURSION_DESIRED) | code, 0, 0, 0, 0)
