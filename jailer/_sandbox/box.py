"""What Sandbox and AsyncSandbox share: the state, and each operation as a task."""

from __future__ import annotations

import _thread
import functools
import os
import signal
import time
from collections.abc import Callable, Generator, Iterable
from errno import ESRCH
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from .._base.errors import PolicyError, SandboxClosedError, SetupError
from .._base.tasks import Sleep, Task, Until, blocking, perform_async
from .._base.units import parse_count, parse_seconds, parse_size
from .._jail.commands.execution import Command
from .._jail.commands.instance import Jail
from .._jail.commands.invocation import Invocation
from .._jail.commands.kill import open_folder
from .._jail.wire import native
from .._jail.wire.steps import Steps
from .._policy.network import Rule
from .._policy.options import PolicyOptions, make_policy
from .._policy.policy import Policy
from .._policy.values import StrPath
from .lifetime import Lifetime
from .request import Content, Hooks, Kind, Request, as_bytes, path_in_jail, take_hooks
from .resolve import jail_sockets, open_snapshot
from .result import Result, Status, as_text
from .session import Session

if TYPE_CHECKING:
    from .._workspace.changes import Changes

T = TypeVar("T")
_LISTENING = "0A"
_ANY_OR_LOOPBACK = ("00000000", "0100007F", "0" * 32, "0" * 24 + "01000000", "0" * 16 + "FFFF00000100007F")


class SandboxOptions(PolicyOptions, Hooks, total=False):
    pass


class Box:
    def __init__(
        self,
        *,
        policy: Policy | StrPath | None = None,
        snapshot: StrPath | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        fields: dict[str, Any] = dict(options)
        hooks = take_hooks(fields)
        self._given = make_policy(policy, fields)
        native.require()
        self._snapshot_path, self._hooks = snapshot, hooks
        self._adopt(None)

    @classmethod
    def _around(cls, session: Session) -> Self:
        box = cls.__new__(cls)
        box._given = session.policy
        box._adopt(session)
        return box

    def _adopt(self, session: Session | None) -> None:
        self._lock = _thread.RLock()
        self._forwards: dict[int, tuple[str, int]] = {}
        self._closed = False
        self._started = session
        self._lifetime = Lifetime(session.close) if session else None

    def _start(self) -> None:
        with self._lock:
            if self._started or self._closed:
                return
            with open_snapshot(self._given, self._snapshot_path) as (policy, snapshot):
                session = Session(policy, self._hooks, lasting=True, snapshot=snapshot)
                self._lifetime = Lifetime(session.close)
                session.open()
                self._started = session

    def _close(self) -> None:
        with self._lock:
            self._closed = True
        if self._lifetime:
            self._lifetime.end()

    @property
    def _session(self) -> Session:
        if self._started is None:
            raise SandboxClosedError(
                "the sandbox is closed" if self._closed else "the sandbox has not started: use `async with`"
            )
        return self._started

    @property
    def id(self) -> str:
        return self._session.jail.plan.id

    @property
    def cwd(self) -> str:
        """Where commands start, and relative paths."""
        return self._session.jail.plan.layout.cwd

    @property
    def policy(self) -> Policy:
        return self._started.policy if self._started else self._given

    @property
    def enforced(self) -> dict[str, str]:
        return dict(self._session.jail.plan.enforced)

    @property
    def workspace_mode(self) -> str | None:
        """What "auto" came to; None without a host workspace."""
        return self._session.workspace_mode

    @property
    def closed(self) -> bool:
        """Also true if it was killed."""
        return self._closed or (self._started is not None and not self._started.jail.init.is_alive())

    def __repr__(self) -> str:
        state = "closed" if self.closed else self.id if self._started else "not started"
        return f"<{type(self).__name__} {state}>"

    # Tasks.

    def _ready(self) -> Task[Session]:
        if self._started is None:
            yield from blocking(self._start)
        return self._session

    def _do(self, operation: Callable[..., T], *arguments: Any) -> Task[T]:
        yield from self._ready()
        return (yield from blocking(operation, *arguments))

    def _run(self, kind: Kind, command: object, options: Any) -> Task[Result]:
        request = Request(kind, command, options)
        session = self._started or (yield from self._ready())
        return (yield from session.run(request))

    def _spawn(
        self, command: object, tty: bool, size: tuple[int, int], stream: bool, options: Any
    ) -> Task[tuple[Session, Command, Invocation]]:
        from .._jail.commands.reactor import adopt
        from .process import terminal_size

        if unusable := {"collect", "check"} & options.keys():
            raise PolicyError(
                f"spawn takes no {unusable.pop()}: use read_file, or look at the Result of wait()"
            )
        if tty:
            options = {
                **options,
                "env": {"TERM": "xterm-256color", **self.policy.env, **options.get("env", {})},
            }
        request = Request("spawn", command, options)
        session = yield from self._ready()
        yield from session.admit(request)
        started, invocation = session.start(request, terminal=terminal_size(*size) if tty else None)
        try:
            if request.input is not None:
                session.feed(started, request.input, last=not tty)
            for output in started.stdio.outputs if stream else ():
                output.attach()
            adopt(started)
            yield Until(started, lambda: started.done or (started.found_cwd if request.cwd else started.pid))
            if started.done:
                session.result(started, invocation)  # raises if it could not be started
        except BaseException:
            started.end(Status.KILLED)
            if not started.driver:
                started.abandon()
            raise
        return session, started, invocation

    def _wait_for_port(self, port: int, timeout: float | None) -> Task[None]:
        port = _port(port)
        deadline = time.monotonic() + (float("inf") if timeout is None else parse_seconds(timeout, "timeout"))
        pause = 0.002
        while not (yield from self._do(self._is_listening, port)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"nothing in the jail listens on port {port} after {timeout} s")
            yield Sleep(pause := min(pause * 1.5, 0.05))

    # Operations that block for a moment.

    def _is_listening(self, port: int) -> bool:
        """Read from the kernel's table: a probing connection could be the only one that is accepted."""
        proc = open_folder(self._session.usable(while_paused=True), "/proc")
        wanted = {f"{address}:{port:04X}" for address in _ANY_OR_LOOPBACK}
        try:
            for table in {"tcp", "tcp6"}.intersection(os.listdir(f"/proc/self/fd/{proc}/1/net")):
                with open(f"/proc/self/fd/{proc}/1/net/{table}") as rows:
                    if any(row[3] == _LISTENING and row[1] in wanted for row in map(str.split, rows)):
                        return True
            return False
        finally:
            os.close(proc)

    def _at(self, action: str, path: StrPath, **details: Any) -> tuple[Jail, str]:
        jail = self._session.usable()
        inside = os.path.join(self.cwd, path_in_jail(path, "the path"))
        self._session.note(action, path=inside, **details)
        return jail, inside

    def _read_file(self, path: StrPath, text: bool, max_size: int | str | None) -> Any:
        from .._jail.files import read_file

        limit = None if max_size is None else parse_size(max_size, "max_size", minimum=0)
        data = read_file(*self._at("read_file", path), limit)
        return as_text(data) if text else data

    def _write_file(self, path: StrPath, data: Content) -> None:
        from .._jail.files import entries_of, put

        content = as_bytes(data, "the data")
        jail, inside = self._at("write_file", path, content=content)
        put(jail, entries_of(inside, content))

    def _list_files(self, path: StrPath, recursive: bool) -> list[str]:
        from .._jail.files import list_files

        return list_files(*self._at("list_files", path), recursive)

    def _upload(self, source: StrPath, destination: StrPath | None) -> None:
        from pathlib import Path

        from .._jail.files import entries_of, put

        origin = Path(source)
        origin.stat()  # before any folder is made for it
        target = os.fspath(destination or "./")
        target += (
            origin.resolve().name if target.endswith("/") or (target == "." and origin.is_file()) else ""
        )
        jail, inside = self._at("upload", target, source=os.fspath(source))
        put(jail, entries_of(inside, origin))

    def _download(self, source: StrPath, destination: StrPath) -> None:
        from .._jail.files import download

        download(*self._at("download", source, destination=os.fspath(destination)), os.fspath(destination))

    def _changes(self) -> Changes:
        if self._closed:  # but one that was killed still has its changes
            raise SandboxClosedError("the sandbox is closed: ask for its changes before closing it")
        changes = self._session.furnishing.changes()
        if changes is None:
            raise PolicyError('changes() needs a workspace in the mode "auto", "overlay" or "copy"')
        return changes

    def _apply(self, paths: Iterable[StrPath] | None) -> None:
        if self._closed:
            raise SandboxClosedError("the sandbox is closed: apply its changes before closing it")
        self._session.note("apply")
        self._session.furnishing.apply(paths)

    def _sync(self) -> None:
        jail = self._session.usable()
        self._session.note("sync")
        self._session.furnishing.sync(jail)

    def _snapshot(self, path: StrPath) -> None:
        jail = self._session.usable(while_paused=True)
        self._session.note("snapshot", path=os.fspath(path))
        self._session.furnishing.save(jail, path)

    def _forward(self, port: int) -> tuple[str, int]:
        from .._egress.forward import Forward

        port, session = _port(port), self._session
        with self._lock:
            jail = session.usable(while_paused=True)
            if port not in self._forwards:
                session.note("forward", port=port)
                forward = Forward(port, functools.partial(_stream_socket, jail))
                session.furnishing.hold(forward.close)
                self._forwards[port] = forward.address
            return self._forwards[port]

    def _allow(self, hosts: tuple[str | Rule, ...]) -> None:
        rules, session = Policy(allow_hosts=hosts).allow_hosts, self._session
        with self._lock:
            jail = session.usable(while_paused=True)
            session.note("allow", hosts=[rule._to_plain() for rule in rules])
            broker = session.furnishing.broker or session.furnishing.start_broker(jail, session.decided)
            broker.allow(*rules)
            jail.plan.enforced["network"] = "allowlist"

    def _disconnect(self) -> None:
        jail, broker = self._session.usable(while_paused=True), self._session.furnishing.broker
        if broker:
            broker.disconnect()
        jail.plan.enforced["network"] = "loopback only"
        self._session.note("disconnect")

    def _pause(self) -> None:
        with self._lock:
            jail = self._session.usable(while_paused=True)
            if jail.paused:
                return
            self._session.note("pause")
            jail.mark_paused(True)
            group = jail.plan.group
            if not (group and group.can_freeze):
                _signal_all(jail, signal.SIGSTOP)
            elif not group.freeze():
                self._resume()
                raise SetupError("pause the sandbox: a process is stuck in the kernel, and would not stop")

    def _resume(self) -> None:
        with self._lock:
            jail = self._session.usable(while_paused=True)
            if not jail.paused:
                return
            group = jail.plan.group
            if group and group.can_freeze:
                group.thaw()
            else:
                _signal_all(jail, signal.SIGCONT)
            jail.mark_paused(False)
            self._session.note("resume")


def _port(port: object) -> int:
    return parse_count(port, "port", minimum=1, maximum=0xFFFF)


def _stream_socket(jail: Jail, family: int) -> Any:
    import socket

    return jail_sockets(jail, [(family, socket.SOCK_STREAM)])[0]


def _signal_all(jail: Jail, number: int) -> None:
    jail.ask(Steps().about("signal every process").do("KILL", -1, number, tolerate=[ESRCH]).do("SEND", 0, 0))


class Companion:
    """A shell or an interpreter. It keeps its sandbox open."""

    def __init__(self, box: Box) -> None:
        self._box = box

    @property
    def _session(self) -> Session:
        return self._box._session


class AwaitableCompanion(Companion):
    """Making one waits for nothing, but it may be awaited, like all else of an AsyncSandbox."""

    def __await__(self) -> Generator[Any, None, Self]:
        yield from perform_async(self._box._ready()).__await__()
        return self
