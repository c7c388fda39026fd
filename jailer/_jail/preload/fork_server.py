"""The caller's side of a preloaded interpreter. _sandbox/in_jail/fork_server.py is its other half."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from ..._base.descriptors import Descriptor, own, socket_pair
from ..._base.errors import PolicyError, SandboxClosedError, SetupError
from ..._base.paths import is_within
from ..._host.cgroups.parent import find_parent
from ..commands.stdio import REPLY_FD
from ..instance import Instance
from ..jail import Jail
from ..setup import cgroup_steps
from ..setup.plan import ParentNamespace
from ..spec import CommandSpec
from ..wire import channel
from ..wire.failures import StepError
from ..wire.init_process import InitProcess
from ..wire.native import library
from ..wire.steps import Program, encode
from ..workers.worker import Worker
from . import namespaces

__all__ = ["ForkServer", "library"]

_IMPORT_PATIENCE = 600


class ForkServer:
    """Runs `command` in the namespaces of a parent jail, and has it fork itself into other jails.

    `writable` names the host folders that those jails can write to.
    """

    def __init__(
        self,
        open_parent: Callable[[], contextlib.AbstractContextManager[Jail]],
        command: CommandSpec,
        writable: Sequence[str],
    ) -> None:
        self._open_parent, self._command, self._writable = open_parent, command, writable
        self._lock = threading.RLock()
        self._parent: Instance | None = None
        self._held = contextlib.ExitStack()
        self._process = InitProcess()
        self._socket = Descriptor()
        self._closed = False

    def _live_parent(self) -> Instance:
        if self._closed:
            raise SandboxClosedError("the pool is closed")
        if self._parent is None or not self._parent.init.is_alive():
            self._stop()
            self._held.close()
            parent = self._held.enter_context(self._open_parent()).instance
            self._refuse_writable_code(parent)
            self._parent = parent
        return self._parent

    def _refuse_writable_code(self, parent: Instance) -> None:
        for source in parent.plan.layout.sources:
            for folder in self._writable:
                if is_within(source.path, folder) or is_within(folder, source.path):
                    self._held.close()
                    raise PolicyError(
                        f"preload imports from {source.path} outside the jail, so jails must not be able to "
                        f"write to {folder}"
                    )

    @contextlib.contextmanager
    def namespace(self) -> Iterator[ParentNamespace]:
        """A user namespace for one new jail."""
        with self._lock:
            parent = self._live_parent()
            (userns,) = parent.ask(namespaces.new_user_namespace())
        with userns:
            yield ParentNamespace(userns, parent.plan.identity)

    def can_enter(self, jail: Jail) -> bool:
        """False if the jail's parent has been killed since the jail was built."""
        parent = self._parent
        return bool(parent and parent.init.is_alive() and jail.instance.plan.identity is parent.plan.identity)

    def _start(self) -> None:
        self._stop()
        parent = self._live_parent()
        paths, argv = parent.steps.program(self._command, parent.plan.environment)
        fds = namespaces.handles(parent)
        try:
            self._socket, theirs = socket_pair()
            fds.append(theirs)
            # Its forks can move to a jail's scope only from another scope.
            wrapper = cgroup_steps.wrapper(parent.plan.parent and find_parent())
            program = Program.of(namespaces.starting_server(parent, paths, argv, REPLY_FD))
            self._process.launch(program, fds, wrapper)
        except StepError as error:
            raise error.public() from None
        finally:
            channel.close_all(fds)
        is_up = channel.is_readable(self._socket, _IMPORT_PATIENCE)
        answer = os.read(self._socket.number, 4096) if is_up else b""
        if answer != b"\0":
            self._stop()
            if answer:
                only = "" if parent.plan.policy.caller_packages else ", where caller_packages is False"
                raise PolicyError(
                    f"preload: an import failed in the jail{only}:\n{answer.decode(errors='replace')}"
                )
            raise SetupError("preload: no interpreter started. The jail needs a Python, with ctypes")

    def fork_into(self, jail: Instance) -> Worker:
        """A worker whose process is a fork of the interpreter. A server that has died is started again."""
        group, has_rules = jail.plan.group, bool(jail.plan.landlock)
        more = (
            ("pid",) if group and group.version == 2 else ("pid", "cgroup")
        )  # on v2, each command has its own
        fds = namespaces.handles(jail, *more, with_landlock=has_rules)
        count = len(fds) - has_rules
        try:
            if not (socket := self._enter(fds[:count]) or self._enter(fds[:count])):
                raise SetupError("preload: the interpreter could not fork itself into the jail")
            cgroup = jail.workers.cgroups.take()
            join_files = cgroup.join_files(for_running_process=True) if cgroup else []
            for path, flags in join_files:
                fds.insert(len(fds) - has_rules, own(os.open, path, flags))
            steps = namespaces.confining(jail, len(join_files))
            channel.send(socket, encode(steps), fds[count:])
        finally:
            channel.close_all(fds)
        return Worker(socket, cgroup, steps, forked=True)

    def _enter(self, handles: list[Descriptor]) -> Descriptor | None:
        """The socket of a fork that has entered those namespaces, or None if the server has died."""
        steps = namespaces.entering(len(handles), confirm=True)
        ours, theirs = socket_pair()
        with theirs, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            channel.send(ours, encode(steps), handles)
            with self._lock:
                if not self._socket or not self._process.is_alive():
                    self._start()
                channel.send(self._socket, b"\0", [theirs])
        record = channel.wait_for_record(ours)
        if record.error:
            raise StepError(steps[record.step], record.error).public()
        if record.kind == channel.SENT:
            return ours
        with self._lock:
            self._stop()
        return None

    def _stop(self) -> None:
        self._process.kill()
        self._process.reap()
        self._socket.close()
        self._process = InitProcess()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()
            self._held.close()
