"""Telling TLS and HTTP from other protocols by a client's first bytes. No I/O."""

from __future__ import annotations

import enum
import re

MAX_HEAD = 64 * 1024  # for an HTTP head and for a TLS ClientHello

# Wider than the standard: whatever a lenient server would take for a request has to be checked as one.
_SPACE = rb"[\s\x1c-\x1f\x85\xa0]"  # all that str.split() splits at
_BLANK = rb"(?!\n)" + _SPACE
_CONTROL = rb"[\0-\x09\x0b-\x20\x7f\x85\xa0]"
_TOKEN = rb"[-!#$%&'*+.^_`|~\w]"
_METHOD = _SPACE + rb"*+" + _TOKEN + rb"{1,32}+"
_IGNORED = rb"(?:\xef\xbb\xbf)?[\0-\x20\x7f\x85\xa0]*+"
# Without a version, only a header on the next line tells a request from a command such as Redis's GET.
_NO_VERSION = _IGNORED + rb"(?:GET|HEAD|POST|PUT|PATCH|DELETE)" + _CONTROL + rb"[^\n]*+\n"
_HEADER_NAME = rb"[!-9;-~]*+"
_REQUEST_LINES = (
    _SPACE + rb"*+" + _TOKEN + rb"++" + _BLANK + rb"[^\n]*?(?i:HTTP/)",
    _IGNORED + rb"[A-Za-z][^\n]*?" + _CONTROL + rb"(?i:HTTP/)[0-9.]++" + _CONTROL + rb"*+\n",
    _NO_VERSION + rb"(?:[ \t]|From |" + _HEADER_NAME + rb":)",
)
_REQUEST_LINE = re.compile(b"|".join(_REQUEST_LINES))
_UNFINISHED_LINE = re.compile(
    b"|".join((_SPACE + rb"*+", _METHOD + rb"(?:" + _BLANK + rb"[^\n]*+)?", _NO_VERSION + _HEADER_NAME))
)
_LONG_REQUEST = re.compile(
    b"|".join((_SPACE + rb"*+\Z", _METHOD + _SPACE + rb"++(?:/|\w++://|\Z)", _NO_VERSION))
)
_HTTP2 = b"PRI * HTTP/2.0"
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0


class Protocol(enum.Enum):
    """What a client speaks on a connection."""

    TLS = enum.auto()
    HTTP = enum.auto()
    HTTP2 = enum.auto()
    OTHER = enum.auto()


class Incomplete(Exception):
    """More bytes are needed."""


def classify(data: bytes, *, by_first_line: bool = False) -> Protocol | None:
    """The protocol that starts with these bytes, or None if they could still begin several."""
    if data[:1] == b"\x16":
        return None if len(data) < 2 else Protocol.TLS if data[1] == 3 else Protocol.OTHER
    if data.startswith(_HTTP2):
        return Protocol.HTTP2
    if _HTTP2.startswith(data):
        return None
    if _REQUEST_LINE.match(data):
        return Protocol.HTTP
    if not _UNFINISHED_LINE.fullmatch(data) or (by_first_line and b"\n" in data.lstrip()):
        return Protocol.OTHER
    if len(data) <= MAX_HEAD:
        return None
    return Protocol.HTTP if _LONG_REQUEST.match(data) else Protocol.OTHER


def server_name(data: bytes) -> bytes | None:
    """The name in the ClientHello that `data` starts with, if it has one. Raises Incomplete or ValueError."""
    hello = _Fields(_client_hello(data))
    hello.take(2 + 32)  # version and random
    for width in (1, 2, 1):  # session, ciphers and compression
        hello.block(width)
    extensions = _Fields(hello.block(2) if hello else b"")
    names = []
    while extensions:
        kind, body = extensions.number(2), _Fields(extensions.block(2))
        if kind == _SERVER_NAME:
            entries = _Fields(body.block(2))
            while entries:
                entries.take(1)
                names.append(entries.block(2))
            if body:
                raise ValueError("bytes follow the server name")
    if hello or len(names) > 1:  # the server might read another name than the one checked
        raise ValueError("the ClientHello is ambiguous")
    return names[0] if names else None


def _client_hello(data: bytes) -> bytes:
    """The first handshake message, which may span any number of records."""
    message, position = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        header = data[position : position + 5]
        end = position + 5 + int.from_bytes(header[3:])
        if end > MAX_HEAD:
            raise ValueError("the ClientHello is too long")
        if end > len(data):
            raise Incomplete
        if header[0] != _HANDSHAKE or end == position + 5:
            raise ValueError("a record is no part of a handshake")
        message += data[position + 5 : end]
        position = end
    if message[0] != _CLIENT_HELLO:
        raise ValueError("the first message is no ClientHello")
    return bytes(message[4 : 4 + int.from_bytes(message[1:4])])


class _Fields:
    """Reads the numbers and length-prefixed blocks of a TLS structure. True while bytes are left."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise ValueError("a field runs past its end")
        return self._data[start : self._position]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def block(self, width: int) -> bytes:
        return self.take(self.number(width))
