"""A pool's jails: built ahead by one thread, handed out once each, and torn down by that thread again."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import SandboxClosedError, SetupError
from .._base.tasks import Completion, Task, blocking
from .._jail.commands.execution import Command
from .._jail.commands.invocation import AHEAD, Invocation, source_of
from .._policy.policy import Policy
from .._policy.values import StrPath
from .request import Request
from .resolve import open_snapshot
from .result import Result, Status
from .session import Session

if TYPE_CHECKING:
    from .._jail.preload.fork_server import ForkServer
    from .._workspace.snapshot import Snapshot

# A short call should be over before its replacement is built: the two would share a lock and the CPUs.
_COURTESY = 0.003
_START_PATIENCE = 60.0


class Ready(NamedTuple):
    session: Session
    python: Command | None  # an interpreter in it that waits for a script


class Supply:
    def __init__(
        self,
        policy: Policy,
        hooks: Mapping[str, Any],
        size: int,
        preload: tuple[str, ...],
        snapshot: StrPath | None,
    ) -> None:
        self.policy, self._hooks, self.size = policy, hooks, size
        self._preload, self._snapshot_path = preload, snapshot
        self._snapshot: Snapshot | None = None
        self._template: ForkServer | None = None
        self._held = contextlib.ExitStack()
        self._ready: collections.deque[Ready] = collections.deque()
        self._spent: collections.deque[Session] = collections.deque()
        self._busy: set[Session] = set()
        self._wants_python = bool(preload)  # follows the latest call
        self._lifecycle = threading.RLock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._owner = os.getpid()
        self.opened = self.closed = False

    def open(self) -> None:
        with self._lifecycle:
            self._require_open()
            if self.opened:
                return
            try:
                self.policy, self._snapshot = self._held.enter_context(
                    open_snapshot(self.policy, self._snapshot_path)
                )
                if self._preload:
                    from .._jail.preload.fork_server import ForkServer

                    self._template = ForkServer(self.policy, self._preload)
                    self._held.callback(self._template.close)
                for _ in range(self.size):
                    self._ready.append(self._build(self._wants_python))
                self._thread = threading.Thread(target=self._keep_up, name="jailer-pool", daemon=True)
                self._thread.start()
                self.opened = True
            except BaseException:
                self.close()
                raise

    def _require_open(self) -> None:
        if self.closed or os.getpid() != self._owner:
            raise SandboxClosedError(
                "the pool is closed, or belongs to the process that this was forked from"
            )

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lifecycle:
            self.closed = True
            self._bell.put(None)
            if self._thread and self._thread.ident and self._thread is not threading.current_thread():
                self._thread.join()
            with self._held:
                for session in list(self._busy):
                    session.close()
                while ready := self._pop():
                    _discard(ready)
                self._bury()

    # The thread.

    def _keep_up(self) -> None:
        while not self.closed:
            self._bell.get()
            if self._ready and not self.closed:
                time.sleep(_COURTESY)
            while not self._bell.empty():
                self._bell.get()
            try:
                while not self.closed and len(self._ready) < self.size:
                    self._ready.append(self._build(self._wants_python))
                    self._bury()
            except Exception as error:  # a call that finds the pool empty meets it too, and raises it
                logging.getLogger("jailer").debug("the pool could not build a jail: %s", error)
            self._bury()

    def _bury(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._spent.popleft().close()

    def _build(self, with_python: bool) -> Ready:
        session = Session(self.policy, self._hooks, lasting=True, snapshot=self._snapshot)
        session.furnishing.files[AHEAD] = source_of("ahead.py")
        try:
            if self._template:
                session.fork_python = self._template.fork_into
                with self._template.nest() as nest:
                    session.open(nest, ahead=True)
            else:
                session.open(ahead=True)
            if not with_python:
                session.jail.ready_the_worker()
            return Ready(session, _start_python(session) if with_python else None)
        except BaseException:
            session.close()
            raise

    # Calls.

    def _pop(self) -> Ready | None:
        try:
            return self._ready.popleft()
        except IndexError:
            return None

    def _take_ready(self) -> Ready | None:
        self._require_open()
        while ready := self._pop():
            jail = ready.session.jail
            if jail.init.is_alive() and (self._template is None or self._template.can_enter(jail)):
                return ready
            _discard(ready)
        return None

    def take(self, request: Request | None, taken: list[Ready]) -> Task[None]:
        """Adds a jail to `taken`, where its caller finds it even if this is interrupted."""
        if not self.opened:
            yield from blocking(self.open)
        is_script = request is not None and request.kind == "python"
        self._wants_python = is_script and request is not None and _suits(request)
        if ready := self._take_ready():
            taken.append(ready)
        if len(self._ready) * 2 < self.size:  # or else this call's end is soon enough
            self._bell.put(None)
        if not taken:
            yield from blocking(lambda: taken.append(self._build(self._wants_python and bool(self._preload))))
        session, python = taken[0]
        self._busy.add(session)
        self._require_open()
        if python and not (request and is_script and _suits(request) and _limits_suit(session, request)):
            taken[0] = Ready(session, None)
            python.end(Status.KILLED)
            yield Completion(python)
        session.begin()

    def run(self, request: Request, watched: set[Session] | None = None) -> Task[Result]:
        taken: list[Ready] = []
        result = None
        try:
            yield from self.take(request, taken)
            session, python = taken[0]
            session.jail.reused = False
            if watched is not None:
                watched.add(session)
            result = yield from session.run(request, python)
            return result
        finally:
            for ready in taken:
                if watched is not None:
                    watched.discard(ready.session)
                yield from self._give_up(ready, result)

    def hand_over(self) -> Task[Session]:
        taken: list[Ready] = []
        try:
            yield from self.take(None, taken)
        except BaseException:
            for ready in taken:
                yield from self._give_up(ready, None)
            raise
        session = taken[0].session
        self._busy.discard(session)
        self._bell.put(None)
        session.jail.count_as_idle()
        session.fork_python = None  # a fork is only for a jail in which nothing has run
        return session

    def _give_up(self, ready: Ready, result: Result | None) -> Task[None]:
        session = ready.session
        # After a result the jail is empty, and its teardown can follow, unless something waits on that.
        if result is None or session.recorder or session.policy.workspace or len(self._spent) > self.size:
            yield from blocking(_discard, ready, result)
        else:
            self._spent.append(session)
        self._bell.put(None)
        self._busy.discard(session)
        if self.closed:
            self._bury()


def _discard(ready: Ready, result: Result | None = None) -> None:
    try:
        ready.session.close("closed", result.changes if result else None)
    finally:
        if ready.python:
            ready.python.abandon()


def _suits(request: Request) -> bool:
    """Whether an interpreter that was started without knowing of the request can serve it."""
    return not (request.cwd or request.merge_stderr or "env" in request.overrides)


def _limits_suit(session: Session, request: Request) -> bool:
    """An rlimit is set as a process starts; a cgroup can be changed at any time."""
    changed = request.overrides.keys() - {"timeout"}
    if not changed:
        return True
    before, now = session.jail.plan.enforced, Invocation(session.jail, request).enforced
    return all("rlimit" not in (before[name], now[name]) for name in changed)


def _start_python(session: Session) -> Command | None:
    """None if there is no Python to start: the script's own run will then say so."""
    command = session.worker_command(Invocation(session.jail, Request("ahead", "", {})))
    try:
        command.set_limits(_START_PATIENCE, None)
        command.drive(until=lambda: command.stdio.outputs[-1].fd < 0)
        if command.done and session.fork_python:
            invocation = Invocation(session.jail, Request("python", "", {}))
            raise SetupError(
                f"preload: the fork ended as it started. {session.result(command, invocation).explain()}"
            )
    except BaseException:
        command.abandon()
        raise
    if command.done:
        return None
    command.set_limits(None, None)
    command.restart_clocks((command.worker.leaf and command.worker.leaf.read().cpu_seconds) or 0)
    return command
