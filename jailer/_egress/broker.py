"""The broker of one jail: its only way to the network.

The jail's namespace holds nothing but loopback. The broker owns sockets in it, a name server and listeners,
and dials out from the caller's own namespace for what the rules allow.
"""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Iterable, Mapping

from .._base.errors import PolicyError, SandboxClosedError, SetupError
from .._base.names import RESOLV_CONF
from .._policy import network
from .._policy.network import Rule, Secret
from .._policy.values import Origin
from . import loop, trust
from .allowlist import Allowlist
from .approvals import OnDenied
from .closed_ports import ClosedPorts
from .connection import Connection
from .decision import Decision, refusal
from .gate import Gate
from .listeners import Listeners, MakeSockets, close_all
from .resolver import Resolver
from .streams import CHUNK, LARGE_CHUNK

MAX_CONNECTIONS = 256
_FAST_CONNECTIONS = 8  # with large reads; 256 such could hold gigabytes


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
        self._connections: set[Connection] = set()
        self._running: tuple[loop.Loop, Resolver, Listeners] | None = None
        self._closed_ports: ClosedPorts | None = None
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

    def secret_values(self) -> frozenset[str]:
        """The real values so far: every fixed one, and what the functions have returned."""
        return self._gate.credentials.values()

    def start(self, make_sockets: MakeSockets) -> None:
        """Begin to serve. `make_sockets` gives fresh sockets of the jail's network namespace."""
        with self._lock:
            self._require_open()
            if self._running is not None:
                raise RuntimeError("the broker is started already")
            listeners = Listeners(make_sockets, self._on_client)
            udp, tcp = make_sockets(
                [(socket.AF_INET, socket.SOCK_DGRAM), (socket.AF_INET, socket.SOCK_STREAM)]
            )
            try:
                resolver = Resolver(udp, tcp, self._gate, listeners)
                shared = loop.acquire(self, self._after_fork)
            except (OSError, RuntimeError) as error:
                close_all((udp, tcp))
                raise SetupError(f"start the jail's name server: {error}") from None
            self._running = shared, resolver, listeners
            shared.call_soon_threadsafe(resolver.start)

    def watch_closed_ports(self, raw: socket.socket) -> None:
        """After `start`. Takes over a raw TCP socket of the jail's network namespace."""
        assert self._running is not None
        try:
            self._closed_ports = ClosedPorts(raw, self._gate, self._running[2])
        except BaseException:
            raw.close()
            raise
        self._running[0].call_soon_threadsafe(self._closed_ports.start)

    def catch_up(self) -> None:
        """Report now what the kernel has refused so far."""
        if self._closed_ports:
            self._closed_ports.report()

    def allow(self, *hosts: str | Rule) -> None:
        """Add rules, in any spelling that allow_hosts takes."""
        rules = network.allow_hosts(hosts, Origin("allow"))
        wanted: list[tuple[str, int]] = []

        def extend() -> None:
            self._gate.allow(*rules)
            # A client may still hold a name's address, and dial a new port with no new lookup.
            for name in self._running[2].names() if self._running else ():
                wanted.extend((name, port) for port in Allowlist(rules).ports(name))

        self._call(extend)
        for name, port in wanted:
            self._open_port(name, port)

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

    def _open_port(self, name: str, port: int) -> None:
        assert self._running is not None
        listeners = self._running[2]
        (unbound,) = listeners.fetch(1)
        try:
            self._call(lambda: listeners.adopt(name, port, unbound))
        except SandboxClosedError:
            unbound.close()
            raise

    def _on_client(self, sock: socket.socket, name: str, port: int) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            reason = f"the jail has {MAX_CONNECTIONS} connections open, which is the limit"
            self._gate.report(refusal(name, port, reason, "close some, or open fewer at once"))
            sock.close()
            return
        chunk = LARGE_CHUNK if len(self._connections) < _FAST_CONNECTIONS else CHUNK
        connection = Connection(self._gate, sock, name, port, chunk)
        self._connections.add(connection)
        connection.task.add_done_callback(lambda _: self._on_end(connection))

    def _on_end(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._gate.pipe.close()  # its size counts against the user's quota for all pipes

    def _refuse_everything(self) -> None:
        self._gate.allowlist = Allowlist(disconnected=True)
        self._gate.approvals.stop()
        for connection in self._connections:
            connection.abort()

    def _shut_down(self) -> None:
        assert self._running is not None
        _, resolver, listeners = self._running
        self._refuse_everything()
        resolver.close()
        if self._closed_ports:
            self._closed_ports.close()
        listeners.close()
        self._gate.pipe.close()

    def _after_fork(self) -> None:
        """Close the child's copies, which would keep the parent's connections open."""
        if self._running is not None:
            _, resolver, listeners = self._running
            close_all([*resolver.sockets(), *listeners.sockets()])
            if self._closed_ports:
                self._closed_ports.socket.close()
            close_all(stream.socket for connection in self._connections for stream in connection.streams)
            self._gate.pipe.close()
