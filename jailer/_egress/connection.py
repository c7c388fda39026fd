"""One connection from the jail: find out what it speaks, check it, and carry it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl

from .._policy.network import WEB_PORTS, normalise_name
from . import sniff
from .carrier import Carrier
from .decision import Refused, Unreachable, refusal
from .exchange import Exchanges
from .gate import Gate
from .loop import log
from .messages import error_reply
from .requests import other_host
from .sniff import Protocol
from .streams import LINGER, Stream, TlsStream, alongside, forward, relay

_PAUSE = 0.1  # a client that is silent for this long is taken to wait for the server
_MAX_PIECES = 256  # of a ClientHello or a first line, each of which is parsed from the start
_ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a TLS alert
_INTERNAL_ERROR = b"\x15\x03\x03\x00\x02\x02\x50"  # a TLS alert


class Connection(Carrier):
    """Serves one accepted socket, as a task on the shared loop."""

    def __init__(self, gate: Gate, sock: socket.socket, name: str, port: int, chunk: int) -> None:
        self._gate, self._name, self._port = gate, name, port
        super().__init__(chunk)
        self._client: Stream = self._open(sock)
        self._server: Stream | None = None
        self._protocol: Protocol | None = None
        self._opened_tls = False

    async def _carry(self) -> None:
        try:
            try:
                await self._serve()
            except Refused as refused:
                denial = refused.decision
                self._gate.report(denial)
                text = f"{denial.target} is refused: {denial.reason}; {denial.hint}"
                await self._explain(refused.status, text)
            except Unreachable as failure:
                log.info("%s", failure)
                await self._explain(502, str(failure))
        except Exception as error:
            if not isinstance(error, OSError):
                # No message and no traceback: either could quote a request with a secret in it.
                log.error("the connection to %s:%d failed: %s", self._name, self._port, type(error).__name__)
            self.streams[0].reset()

    async def _serve(self) -> None:
        gate, name, port = self._gate, self._name, self._port
        if not await gate.admits(name, port):
            raise Refused(gate.allowlist.denial(name, port))
        narrowed = gate.allowlist.narrows(name, port)
        gate.report_allowed(name, port)
        self._protocol = await (self._wait_for_client() if narrowed else self._wait_for_either())
        if self._protocol is Protocol.TLS:
            await self._check_server_name()
            if narrowed or gate.credentials.covers(name, port):
                await self._open_tls()
        if self._protocol is Protocol.HTTP:
            if self._has_proxy():
                self._drop_server()  # a slow client got a tunnel, and plain HTTP needs none
            await Exchanges(gate, name, port, self._client, self._http_server, tls=self._opened_tls).serve()
            return await self._close_gracefully()
        if narrowed or self._opened_tls:
            if not self._client.pending:
                return None
            reason = "only HTTP/1.1 passes where there is a secret or a rule with methods or paths"
            raise self._refused(reason, f'add "{name}:{port}" to allow_hosts, with no secret for it')
        if self._protocol is Protocol.HTTP2 and port in WEB_PORTS:
            raise self._refused("the Host of HTTP/2 without TLS cannot be checked", "use https")
        server = self._server or await self._dial()
        return await relay(self._client, server, forward(server, self._client, gate.pipe), gate.pipe)

    async def _wait_for_client(self, *, by_first_line: bool = True) -> Protocol:
        for _ in range(_MAX_PIECES):
            if protocol := sniff.classify(self._client.pending, by_first_line=by_first_line):
                return protocol
            if not await self._client.fill():
                return Protocol.OTHER
        raise self._too_fragmented()

    async def _wait_for_either(self) -> Protocol:
        """Find the protocol where the server may have to speak first, or to answer half a line."""
        client = self._client
        # With a proxy or a secret, the protocol decides how the server is dialled, so wait for it briefly.
        wait_first = self._has_proxy() or self._gate.credentials.covers(self._name, self._port)
        try:
            async with asyncio.timeout(_PAUSE if wait_first else 0):
                return await self._wait_for_client(by_first_line=False)
        except TimeoutError:
            if protocol := sniff.classify(client.pending):
                return protocol
        server = await self._dial()
        sent = b""  # passed on already, though it may yet turn out to start a request
        async with alongside(server.fill()) as greeting:
            for _ in range(_MAX_PIECES):
                if protocol := sniff.classify(sent + client.pending):
                    if sent and protocol is not Protocol.OTHER:
                        self._protocol = protocol
                        raise self._too_fragmented()
                    return protocol
                async with alongside(client.fill()) as more:
                    pause = _PAUSE if client.pending else None
                    await asyncio.wait((greeting, more), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
                    if more.done():
                        if not more.result():
                            return Protocol.OTHER
                        continue
                if greeting.done():
                    return Protocol.OTHER
                if len(sent) + len(client.pending) > sniff.MAX_HEAD:
                    break
                sent, data = sent + client.pending, await client.recv()
                await server.send(data)
        raise self._too_fragmented()

    def _refused(self, reason: str, hint: str, status: int = 403) -> Refused:
        return Refused(refusal(self._name, self._port, reason, hint), status)

    def _too_fragmented(self) -> Refused:
        reason = "the client's first message came in too many or too slow pieces to be checked"
        return self._refused(reason, "send it in one piece", 400)

    def _has_proxy(self) -> bool:
        proxy = self._gate.dialler.proxy
        return any(proxy(self._name, self._port, plain_http=plain) for plain in (True, False))

    async def _check_server_name(self) -> None:
        for _ in range(_MAX_PIECES):
            try:
                claimed = sniff.server_name(self._client.pending)
            except sniff.Incomplete:
                if not await self._client.fill():
                    raise ConnectionResetError("the client left during its hello") from None
                continue
            except ValueError as error:
                raise self._refused(str(error), "correct the TLS client") from None
            if claimed is not None and normalise_name(claimed.decode("latin-1")) != self._name:
                raise Refused(other_host(claimed, "the TLS server name", self._name, self._port))
            return
        raise self._too_fragmented()

    async def _open_tls(self) -> None:
        assert self._gate.authority is not None  # there is one wherever a secret or a narrowing rule is
        self._drop_server()
        client = TlsStream(self._client, self._gate.authority.server_context(self._name))
        try:
            await client.handshake()
        except ssl.SSLError:
            reason = "the client did not accept the certificate that lets jailer read its requests"
            raise self._refused(reason, "make it trust $SSL_CERT_FILE") from None
        self._client, self._opened_tls, self._protocol = client, True, None
        self._protocol = await self._wait_for_client()

    async def _http_server(self) -> Stream:
        """The stream for the next request: the last one, unless the server has closed it."""
        return self._server if self._server and self._server.is_quiet() else await self._dial()

    async def _dial(self) -> Stream:
        self._drop_server()
        plain_http = self._protocol is Protocol.HTTP and not self._opened_tls
        named = self._gate.allowlist.is_named(self._name, self._port)
        self._server = await self._gate.dialler.dial(
            self._name, self._port, self._open, plain_http=plain_http, tls=self._opened_tls, named=named
        )
        return self._server

    def _drop_server(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None

    async def _explain(self, status: int, text: str) -> None:
        """Tell the client why it gets no further, as well as its protocol lets us."""
        self._drop_server()
        if self._protocol is None:
            with contextlib.suppress(TimeoutError, Refused):
                async with asyncio.timeout(LINGER):
                    self._protocol = await self._wait_for_client()
        if self._protocol is Protocol.HTTP:
            await self._client.send(error_reply(status, text))
        elif self._protocol is Protocol.TLS:
            await self._client.send(_INTERNAL_ERROR if status == 502 else _ACCESS_DENIED)
        else:
            return self.streams[0].reset()
        return await self._close_gracefully()

    async def _close_gracefully(self) -> None:
        """Reads what is left first: closing with bytes unread sends a reset, which can lose the reply."""
        self._drop_server()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER):
                await self._client.end()
                while await self.streams[0].recv():
                    pass
