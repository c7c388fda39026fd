"""The HTTP requests of one connection: each is checked, sent on, and its reply brought back."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeAlias

import h11

from . import heads, requests
from .credentials import Headers
from .decision import Refused, Unreachable, printable, refusal
from .gate import Gate
from .masking import Mask, spellings
from .messages import Side, header, without
from .streams import CHUNK, Stream, alongside, copy, forward, relay

_NextServer: TypeAlias = Callable[[], Awaitable[Stream]]
_Reply: TypeAlias = h11.Response | h11.InformationalResponse

_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


class Exchanges:
    """Serves the requests. It raises Refused or Unreachable only while the client can still be told."""

    def __init__(
        self, gate: Gate, name: str, port: int, client: Stream, server: _NextServer, *, tls: bool
    ) -> None:
        self._gate, self._name, self._port = gate, name, port
        self._client = client
        self._server = server
        self._tls = tls
        self._has_secret = gate.credentials.covers(name, port)
        self._proxy = None if tls else gate.dialler.proxy(name, port, plain_http=True)
        self._uploaded = False
        self._served = 0
        self._is_servers_last = False

    async def serve(self) -> None:
        try:
            while await self._exchange():
                self._served += 1
        except h11.RemoteProtocolError as error:
            # h11's message is left out, since it quotes the request.
            too_long = error.error_status_hint == 431
            reason = "the request's head is over 64 KiB" if too_long else "the request is not valid HTTP/1.1"
            denial = refusal(self._name, self._port, reason, "correct the request")
            raise Refused(denial, 431 if too_long else 400) from None

    async def _exchange(self) -> bool:
        """Serve one request. True if another may follow."""
        inside = Side(self._client, h11.SERVER)
        if not (head := await inside.request(strict=self._gate.allowlist.narrows(self._name, self._port))):
            return False
        request, target = head
        outgoing, target, masked = await self._prepare(request, target)
        outside = Side(await self._server(), h11.CLIENT)
        self._uploaded = False
        await outside.send_request(outgoing, target)
        async with alongside(self._upload(request, inside, outside)) as upload:
            async with alongside(self._reply_head(inside, outside, masked)) as answer:
                await asyncio.wait((upload, answer), return_when=asyncio.FIRST_COMPLETED)
                # If only the sending failed, the server may have answered early and closed.
                if not answer.done() and isinstance(upload.exception(), h11.ProtocolError):
                    await upload
                reply = await answer
            if reply is None:
                return False
            mask = Mask(masked | self._earlier_values())
            if reply.status_code != 101:
                goes_on = await self._download(request, reply, inside, outside, mask) and self._uploaded
                if self._is_servers_last:
                    outside.stream.close()
                return goes_on
        if not self._uploaded:
            raise Unreachable("the server switched protocols before the request had ended")
        await inside.send(_masked_head(reply, reply.headers.raw_items(), mask))
        await relay(self._client, outside.stream, self._after_upgrade(outside.stream, mask), self._gate.pipe)
        return False

    async def _prepare(self, request: h11.Request, target: bytes) -> tuple[h11.Request, bytes, set[bytes]]:
        """The request for the server, its target, and what to mask in its reply."""
        gate, name, port = self._gate, self._name, self._port
        method, path, query, headers, self._is_servers_last = requests.check(
            request, name, port, gate.allowlist, has_secret=self._has_secret, target=target
        )
        shown = printable(request.method), printable(path)
        secrets = gate.credentials.wanted(name, port, headers)
        if secrets and not self._tls and name not in gate.dialler.resolve:
            reason = f"the secret {secrets[0]} is not sent over plain HTTP"
            hint = f'use https, or name the address: resolve={{"{name}": ADDRESS}}'
            raise Refused(refusal(name, port, reason, hint, *shown))
        if method.upper() in ("TRACE", "TRACK") and (secrets or self._proxy):
            reason = "the reply would echo credentials"
            raise Refused(refusal(name, port, reason, "use another method", *shown))
        gate.report_allowed(name, port, *shown)
        headers, masked = await gate.credentials.insert(secrets, headers)
        target = path + query
        if self._proxy is not None:
            target = f"http://{name}:{port}".removesuffix(":80").encode() + target.removeprefix(b"*")
            headers += self._proxy.headers()
            if self._proxy.token:  # a proxy's error page may quote the request
                masked |= spellings(self._proxy.token.rstrip(b"=").decode())
        try:
            return h11.Request(method=method, target=heads.in_ascii(target), headers=headers), target, masked
        except h11.LocalProtocolError:  # its message could quote a secret
            raise Unreachable("the request is not valid with the secret in it") from None

    def _earlier_values(self) -> set[bytes]:
        """The secrets to mask because an earlier request may have brought them to the server."""
        return self._gate.credentials.masked() if self._has_secret else set()

    async def _upload(self, request: h11.Request, inside: Side, outside: Side) -> None:
        if size := int(header(request.headers.raw_items(), b"content-length") or 0):
            await copy(self._client, outside.stream, self._gate.pipe, size)
        else:
            while data := await inside.data():
                await outside.write(data)
            await outside.send(h11.EndOfMessage())
            inside.hand_back()
        self._uploaded = True
        # A client that gives up must not leave the server working on its reply.
        with contextlib.suppress(OSError):
            if self._client.pending or await self._client.fill():
                return
        await outside.stream.end()

    async def _reply_head(self, inside: Side, outside: Side, masked: set[bytes]) -> _Reply | None:
        while True:
            try:
                reply = await outside.reply()
            except (OSError, h11.ProtocolError):
                if self._served and not outside.has_spoken:
                    return None  # the server dropped an idle connection: so do we, and the client retries
                raise Unreachable(f"{self._name}:{self._port} sent no valid HTTP reply") from None
            if reply.status_code == 407 and self._proxy:
                raise Unreachable("the caller's proxy wants other credentials")
            if isinstance(reply, h11.Response) or reply.status_code == 101:
                return reply
            if inside.parser.their_http_version != b"1.0":
                mask = Mask(masked | self._earlier_values())
                await inside.send(_masked_head(reply, reply.headers.raw_items(), mask))
            await asyncio.sleep(0)

    async def _download(
        self, request: h11.Request, reply: _Reply, inside: Side, outside: Side, mask: Mask
    ) -> bool:
        headers = reply.headers.raw_items()
        has_body = request.method != b"HEAD" and reply.status_code not in (204, 304)
        encoding = (header(headers, b"content-encoding") or b"identity").lower()
        inflater = None
        if self._has_secret and has_body and encoding != b"identity":
            if encoding not in (b"gzip", b"x-gzip", b"deflate"):
                raise Unreachable("the reply is compressed in a way that cannot be searched for secrets")
            inflater = _Inflater()
        if inflater or header(headers, b"transfer-encoding"):
            headers = without(headers, b"content-length", *([b"content-encoding"] if inflater else []))
        size = header(headers, b"content-length")
        if self._is_servers_last and self._uploaded:  # the client may keep its own connection
            headers = without(headers, b"connection")
        if outside.parser.their_http_version == b"1.0":
            headers = [*without(headers, b"connection"), (b"Connection", b"close")]
        try:
            await inside.send(_masked_head(reply, headers, mask))
            if has_body and size is not None and not mask:
                await copy(outside.stream, self._client, self._gate.pipe, int(size))
            else:
                while has_body and (data := await outside.data()):
                    for piece in inflater.feed(data) if inflater else _pieces(data, mask):
                        await inside.write(mask.feed(piece))
                        if inflater or len(piece) == CHUNK:
                            await asyncio.sleep(0)
                await inside.write(mask.flush())
                await inside.send(h11.EndOfMessage())
                outside.hand_back()
        except (h11.ProtocolError, zlib.error):
            raise ConnectionResetError("the reply broke off") from None
        connection = header(request.headers.raw_items() + headers, b"connection") or b""
        return request.http_version == b"1.1" and b"close" not in connection.lower()

    async def _after_upgrade(self, server: Stream, mask: Mask) -> None:
        if not mask:
            return await forward(server, self._client, self._gate.pipe)
        # Unlike Mask.feed, this holds nothing back, or the end of a message could wait for ever.
        while data := await server.recv():
            await self._client.send(mask.whole(data))
        await self._client.end()


class _Inflater:
    """Undoes gzip or deflate in pieces of bounded size."""

    def __init__(self) -> None:
        self._state = zlib.decompressobj(_ZLIB_OR_GZIP)

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == CHUNK:
            if self._state.eof:  # gzip members may follow each other
                self._state = zlib.decompressobj(_ZLIB_OR_GZIP)
            yield (piece := self._state.decompress(data, CHUNK))
            data = self._state.unused_data if self._state.eof else self._state.unconsumed_tail


def _pieces(data: bytes, mask: Mask) -> list[bytes]:
    """Masking a large read at once could keep the other connections waiting."""
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)] if mask else [data]


def _masked_head(reply: _Reply, headers: Headers, mask: Mask) -> h11.Event:
    kept = [(mask.whole(k), v if k.lower() == b"content-length" else mask.whole(v)) for k, v in headers]
    return type(reply)(status_code=reply.status_code, reason=mask.whole(reply.reason), headers=kept)
