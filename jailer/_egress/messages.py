"""Reading and writing HTTP/1.1 on streams, with h11."""

from __future__ import annotations

import http
from typing import Any

import h11

from .credentials import Headers
from .sniff import MAX_HEAD
from .streams import Stream


class Side:
    """Exchanges one request and its reply with one peer. The next Side continues on the same stream."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.parser = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)

    async def head(self) -> Any:
        """The next request or response. h11 bounds only an unfinished one, so the bytes are counted here."""
        room = MAX_HEAD - len(self.parser.trailing_data[0])
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            if room <= 0:
                raise h11.RemoteProtocolError("the head is too long", error_status_hint=431)
            data = await self.stream.recv()
            data, self.stream.pending = data[:room], data[room:]
            room -= len(data)
            self.parser.receive_data(data)
        return event

    async def data(self) -> bytes:
        """The next piece of the body, or nothing at its end. Trailers are dropped."""
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            self.parser.receive_data(await self.stream.recv())
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def send(self, event: h11.Event) -> None:
        await self.stream.send(self.parser.send(event) or b"")

    async def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            await self.send(h11.Data(data))

    def hand_back(self) -> None:
        """Return to the stream what was read ahead. Nothing more may be read through this Side."""
        self.stream.pending = self.parser.trailing_data[0] + self.stream.pending


def header(headers: Headers, name: bytes) -> bytes | None:
    values = [value for key, value in headers if key.lower() == name]
    return b", ".join(values) if values else None


def without(headers: Headers, *names: bytes) -> Headers:
    # Servers in the tradition of CGI read "_" as "-".
    return [(key, value) for key, value in headers if key.lower().replace(b"_", b"-") not in names]


def error_reply(status: int, text: str) -> bytes:
    body = f"jailer: {text}\n".encode()
    head = (
        f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body
