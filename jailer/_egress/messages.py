"""Reading and writing HTTP/1.1 on streams, with h11."""

from __future__ import annotations

import http
import re
from collections.abc import Iterable
from typing import Any

import h11

from . import heads
from .chunks import Chunks
from .credentials import Headers
from .sniff import MAX_HEAD
from .streams import Stream

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_NO_LETTER_OR_DIGIT = re.compile(rb"[^a-z0-9]")


class Side:
    """Exchanges one request and its reply with one peer. The next Side continues on the same stream."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.parser = h11.Connection(role)
        self.has_spoken = False  # whether the peer has sent a byte of a head
        self._chunks: Chunks | None = None

    async def request(self, *, strict: bool) -> tuple[h11.Request, bytes] | None:
        """The request and its target as it came, or None if the client has left."""
        if not (head := await self._head()):
            return None
        head, target = heads.request(head, strict=strict)
        return self._parse(head), target

    async def reply(self) -> h11.Response | h11.InformationalResponse:
        if not (head := await self._head()):
            raise h11.RemoteProtocolError("the server left without a reply")
        reply: h11.Response | h11.InformationalResponse = self._parse(heads.reply(head))
        return reply

    async def _head(self) -> bytes:
        head, skipped = bytearray(), 0
        while data := await self.stream.recv():
            self.has_spoken = True
            searched, room = max(0, len(head) - 2), MAX_HEAD - skipped - len(head)
            piece = data[:room] if head else data[:room].lstrip(b"\r\n")  # RFC 9112, 2.2
            skipped += min(room, len(data)) - len(piece)
            head += piece
            if end := _END_OF_HEAD.search(head, searched):
                self.stream.pending = data[min(room, len(data)) - (len(head) - end.end()) :]
                return bytes(head[: end.end()])
            if len(data) >= room:
                raise h11.RemoteProtocolError("the head is too long", error_status_hint=431)
            if head and head[0] <= 0x20:
                break
        if head:
            raise h11.RemoteProtocolError("this is no head")
        return b""

    def _parse(self, head: bytes) -> Any:
        self.parser.receive_data(head)
        event: Any = self.parser.next_event()
        self._chunks = Chunks(self.stream) if header(event.headers, b"transfer-encoding") else None
        return event

    async def data(self) -> bytes:
        """The next piece of the body, or nothing at its end."""
        if self._chunks:
            return await self._chunks.read()
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            self.parser.receive_data(await self.stream.recv())
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def send(self, event: h11.Event) -> None:
        await self.stream.send(self.parser.send(event) or b"")

    async def send_request(self, request: h11.Request, target: bytes) -> None:
        """Sends `target` in place of the request's own, which h11 holds to ASCII."""
        await self.stream.send((self.parser.send(request) or b"").replace(request.target, target, 1))

    async def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            await self.send(h11.Data(data))

    def hand_back(self) -> None:
        """Return to the stream what was read ahead. Nothing more may be read through this Side."""
        self.stream.pending = self.parser.trailing_data[0] + self.stream.pending


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes | None:
    values = [value for key, value in headers if key.lower() == name]
    return b", ".join(values) if values else None


def without(headers: Headers, *names: bytes) -> Headers:
    return [(key, value) for key, value in headers if lenient_name(key) not in names]


def lenient_name(key: bytes) -> bytes:
    """Servers in the tradition of CGI read "_" as "-", and some do so with any punctuation."""
    return _NO_LETTER_OR_DIGIT.sub(b"-", key.lower())


def error_reply(status: int, text: str) -> bytes:
    body = f"jailer: {text}\n".encode()
    head = (
        f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body
