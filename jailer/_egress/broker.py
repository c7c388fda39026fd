"""The broker of one jail: its only way to the network.

The jail's namespace holds nothing but loopback. The broker owns sockets in it, for a name server and for
the jail's connections, and dials out from the caller's own namespace for what the rules allow.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Mapping

from .._base.errors import PolicyError, SandboxClosedError, SetupError, UnsupportedError
from .._base.names import RESOLV_CONF, RESOLVER
from .._policy import network
from .._policy.network import Rule, Secret
from .._policy.values import Origin
from . import loop, trust
from .allowlist import Allowlist
from .approvals import OnDenied
from .carrier import Carrier
from .connection import Connection
from .decision import Decision, refusal
from .gate import Gate
from .interceptor import NETLINK, Interceptor
from .listeners import Listeners, MakeSockets, close_all
from .resolver import Resolver
from .segments import Attempt
from .services import Link, Service
from .streams import CHUNK, LARGE_CHUNK

MAX_CONNECTIONS = 256
_FAST_CONNECTIONS = 8  # with large reads; 256 such could hold gigabytes
_NAME_SERVER = ((socket.AF_INET, socket.SOCK_DGRAM), (socket.AF_INET, socket.SOCK_STREAM))


class Broker:
    """Every method may be called from any thread, and has taken effect when it returns.

    `on_decision` runs on the thread that all brokers share, before the client sees the outcome, and must not
    block. `on_denied` runs on a thread of its own. In a forked child, an inherited broker counts as closed.
    """

    def __init__(
        self,
        allow_hosts: Iterable[Rule],
        resolve: Mapping[str, str],
        secrets: Mapping[str, Secret],
        *,
        on_denied: OnDenied | None = None,
        on_decision: Callable[[Decision], None],
    ) -> None:
        if on_denied is not None and not callable(on_denied):
            raise PolicyError(f"on_denied must be a function, not a {type(on_denied).__name__}")
        self._gate = Gate(tuple(allow_hosts), resolve, secrets, on_denied, on_decision)
        self._needs_bundle = self._gate.authority is not None or self._gate.roots.custom
        self._connections: set[Carrier] = set()
        self._running: tuple[loop.Loop, Resolver, Interceptor | Listeners] | None = None
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._closed = False

    def environment(self) -> dict[str, str]:
        """Variables for the jail: a placeholder for each secret, and where to find the certificates."""
        return (trust.VARIABLES if self._needs_bundle else {}) | self._gate.credentials.placeholders

    def files(self) -> dict[str, bytes]:
        """Files for the jail, by their paths there."""
        files = {"/etc/resolv.conf": RESOLV_CONF.encode()}
        if self._needs_bundle:
            roots, authority = self._gate.roots, self._gate.authority
            try:
                files |= trust.jail_files(roots, authority.certificate if authority else None)
            except OSError as error:
                raise SetupError(f"read the certificates in {roots.file}: {error.strerror}") from None
        return files

    @property
    def uses_proxy(self) -> bool:
        return self._gate.dialler.proxies.in_use

    def secret_values(self) -> frozenset[str]:
        """The real values so far: every fixed one, and what the functions have returned."""
        return self._gate.credentials.values()

    def start(self, make_sockets: MakeSockets, raw: socket.socket | None = None) -> None:
        """Begin to serve. `make_sockets` gives fresh sockets of the jail's network namespace.

        It takes over `raw`, a raw TCP socket of that namespace. Without one it has to listen there.
        """
        with self._lock, contextlib.ExitStack() as on_failure:
            if raw:
                on_failure.enter_context(raw)
            self._require_open()
            if self._running is not None:
                raise RuntimeError("the broker is started already")
            entrance, udp, tcp = self._open_sockets(make_sockets, raw)
            for sock in (udp, tcp):
                on_failure.enter_context(sock)
            try:
                resolver = Resolver(
                    udp, tcp, self._gate, entrance if isinstance(entrance, Listeners) else None
                )
                shared = loop.acquire(self, self._after_fork)
            except (OSError, RuntimeError) as error:
                raise SetupError(f"start the jail's name server: {error}") from None
            on_failure.pop_all()
            self._running = shared, resolver, entrance
            shared.call_soon_threadsafe(resolver.start)
            if isinstance(entrance, Interceptor):
                shared.call_soon_threadsafe(entrance.start)

    def _open_sockets(
        self, make_sockets: MakeSockets, raw: socket.socket | None
    ) -> tuple[Interceptor | Listeners, socket.socket, socket.socket]:
        """What takes the jail's connections, and the name server's sockets. Init is asked only once."""
        if raw:
            # It fails without policy routing, or where a security module forbids it.
            with (
                contextlib.suppress(OSError, SetupError, UnsupportedError),
                contextlib.ExitStack() as on_failure,
            ):
                on_failure.enter_context(raw)
                netlink, udp, tcp = map(on_failure.enter_context, make_sockets([NETLINK, *_NAME_SERVER]))
                with netlink:
                    interceptor = Interceptor(raw, netlink, make_sockets, self._on_attempt)
                on_failure.pop_all()
                return interceptor, udp, tcp
        udp, tcp = make_sockets(_NAME_SERVER)
        return Listeners(self._gate.names, make_sockets, self._on_client), udp, tcp

    def new_service(self, number: int) -> Service:
        """This jail as one of a group. Nothing changes until `join`."""
        self._require_open()
        if self._gate.service or self._gate.allowlist.disconnected:
            raise PolicyError("a sandbox can be linked only once, and not after disconnect()")
        if not isinstance(self._running and self._running[2], Interceptor):
            raise UnsupportedError(
                "services need a raw socket and routing rules in each jail's own network namespace: this "
                "kernel lacks CONFIG_IP_MULTIPLE_TABLES, or a security module forbids them"
            )
        return Service(number, self._interceptor)

    def join(self, service: Service) -> None:
        try:
            self._interceptor.join_services(service.address)
        except OSError as error:
            raise SetupError(f"give the jail its address as a service: {error.strerror}") from None
        self._call(lambda: setattr(self._gate, "service", service))

    @property
    def _interceptor(self) -> Interceptor:
        assert self._running is not None and isinstance(self._running[2], Interceptor)
        return self._running[2]

    def allow(self, *hosts: str | Rule) -> None:
        """Add rules, in any spelling that allow_hosts takes."""
        rules = network.allow_hosts(hosts, Origin("allow"))
        wanted: list[tuple[Listeners, str, int]] = []

        def extend() -> None:
            self._gate.allow(*rules)
            # A client may still hold a name's address, and dial a new port with no new lookup.
            if self._running and isinstance(listeners := self._running[2], Listeners):
                for name in listeners.names():
                    wanted.extend((listeners, name, port) for port in Allowlist(rules).ports(name))

        self._call(extend)
        for listeners, name, port in wanted:
            self._open_port(listeners, name, port)

    def disconnect(self) -> None:
        """End every connection, drop every rule, and stop asking on_denied. Only `allow` reopens anything."""
        self._call(self._refuse_everything)

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if self._running is not None:
                loop.release(self._running[0], self, self._shut_down)

    def _require_open(self) -> None:
        if self._closed or os.getpid() != self._owner:
            raise SandboxClosedError(
                "the sandbox is closed, or belongs to the process that this was forked from"
            )

    def _call(self, function: Callable[[], None]) -> None:
        """Run `function` where the broker's state may be changed: on the loop, once there is one."""
        self._require_open()  # before the lock, which a forked child may have inherited while it was held
        if self._running is not None and threading.current_thread() is self._running[0].thread:
            return function()  # whoever holds the lock may be waiting for this very thread
        with self._lock:
            self._require_open()
            return function() if self._running is None else self._running[0].call(function)

    def _open_port(self, listeners: Listeners, name: str, port: int) -> None:
        (unbound,) = listeners.fetch(1)
        try:
            self._call(lambda: listeners.adopt(name, port, unbound))
        except SandboxClosedError:
            unbound.close()
            raise

    async def _on_attempt(self, attempt: Attempt) -> None:
        gate, interceptor, (address, port) = self._gate, self._interceptor, attempt.server
        if address == RESOLVER or (gate.service and address == gate.service.address):
            return  # the jail's kernel has answered
        connection: Carrier | None = None
        if gate.service and address in gate.service.peers:
            connection = self._link(gate.service, attempt)
        elif name := gate.names.name_at(address):
            gate.names.address_of(name)
            if port in gate.allowlist.answered_ports(name):
                connection = self._on_client(await interceptor.accept(attempt), name, port)
            elif port:
                gate.report(gate.allowlist.denial(name, port))
        if connection is None:
            return interceptor.refuse(attempt)
        await asyncio.wait((connection.task,))
        interceptor.release(attempt)

    def _link(self, caller: Service, attempt: Attempt) -> Link | None:
        (name, service), port = caller.peers[attempt.server[0]], attempt.server[1]
        if not caller.connected:
            hint = "a sandbox reaches no service after disconnect()"
            self._gate.report(refusal(name, port, "the sandbox was disconnected", hint))
        elif self._has_room(name, port) and self._gate.report(
            Decision(True, f"{name}:{port}", "a linked service", "", name, port)
        ):
            link = Link(caller, service, self._interceptor, attempt, self._gate.pipe, self._chunk())
            self._add(link)
            return link
        return None

    def _on_client(self, sock: socket.socket, name: str, port: int) -> Connection | None:
        if not self._has_room(name, port):
            sock.close()
            return None
        connection = Connection(self._gate, sock, name, port, self._chunk())
        self._add(connection)
        return connection

    def _has_room(self, name: str, port: int) -> bool:
        if len(self._connections) < MAX_CONNECTIONS:
            return True
        reason = f"the jail has {MAX_CONNECTIONS} connections open, which is the limit"
        self._gate.report(refusal(name, port, reason, "close some, or open fewer at once"))
        return False

    def _chunk(self) -> int:
        return LARGE_CHUNK if len(self._connections) < _FAST_CONNECTIONS else CHUNK

    def _add(self, connection: Carrier) -> None:
        self._connections.add(connection)
        connection.task.add_done_callback(lambda _: self._on_end(connection))

    def _on_end(self, connection: Carrier) -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._gate.pipe.close()  # its size counts against the user's quota for all pipes

    def _refuse_everything(self) -> None:
        self._gate.allowlist = Allowlist(disconnected=True, resolved=self._gate.allowlist.resolved)
        self._gate.approvals.stop()
        if self._gate.service:
            self._gate.service.disconnect()
        for connection in self._connections:
            connection.abort()

    def _shut_down(self) -> None:
        assert self._running is not None
        _, resolver, entrance = self._running
        self._refuse_everything()
        resolver.close()
        entrance.close()
        self._gate.pipe.close()

    def _after_fork(self) -> None:
        """Close the child's copies, which would keep the parent's connections open."""
        if self._running is not None:
            _, resolver, entrance = self._running
            close_all([*resolver.sockets(), *entrance.sockets()])
            close_all(stream.socket for connection in self._connections for stream in connection.streams)
            self._gate.pipe.close()
