"""The caller's side of a preloaded interpreter. inside/fork_server.py is its other half."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Iterator

from ..._base.errors import PolicyError, SandboxClosedError, SetupError
from ..._base.paths import is_within
from ..._policy.policy import Policy
from ..._sandbox.request import Request
from ..._sandbox.session import Session
from ..commands.instance import Jail
from ..commands.invocation import AHEAD, Invocation, source_of
from ..commands.stdio import REPLY_FD
from ..commands.worker import Worker
from ..setup import cgroup_steps
from ..setup.plan import ParentNamespace
from ..wire import channel, native
from ..wire.failures import StepError
from ..wire.init_process import InitProcess
from ..wire.steps import encode
from . import namespaces

_FOLDER = os.path.dirname(AHEAD)
_IMPORT_PATIENCE = 600


class ForkServer:
    def __init__(self, policy: Policy, modules: tuple[str, ...]) -> None:
        # Nothing that a jail could have written, since what it imports runs outside the filter.
        bare = policy.replace(
            workspace=None, hide=(), writable=(), allow_hosts=(), resolve={}, secrets={}, audit=None
        )
        shared = [mount.src for mount in policy.writable] + [policy.workspace or ""] * (
            policy.workspace_mode == "rw"
        )
        self._writable = [os.path.realpath(path) for path in shared if path]
        self._policy, self._modules = bare, modules
        self._lock = threading.RLock()
        self._nest: Session | None = None
        self._process = InitProcess()
        self._socket = -1
        self._closed = False

    def _live_nest(self) -> Jail:
        if self._closed:
            raise SandboxClosedError("the pool is closed")
        if self._nest is None or not self._nest.jail.init.is_alive():
            self._stop(nest_too=True)
            nest = Session(self._policy, {}, lasting=False)
            nest.furnishing.files[f"{_FOLDER}/fork_server.py"] = source_of("fork_server.py")
            nest.furnishing.files[AHEAD] = source_of("ahead.py")
            nest.furnishing.files[f"{_FOLDER}/steps.so"] = native.library()
            nest.open(ahead=True)
            self._nest = nest
            self._refuse_writable_code(nest.jail)
        return self._nest.jail

    def _refuse_writable_code(self, nest: Jail) -> None:
        for source in nest.plan.layout.sources:
            for folder in self._writable:
                if is_within(source.path, folder) or is_within(folder, source.path):
                    self._stop(nest_too=True)
                    raise PolicyError(
                        f"preload imports from {source.path} outside the jail, so jails must not be able to "
                        f"write to {folder}"
                    )

    @contextlib.contextmanager
    def nest(self) -> Iterator[ParentNamespace]:
        """A user namespace for one new jail."""
        with self._lock:
            jail = self._live_nest()
            (userns,) = jail.ask(namespaces.new_user_namespace())
        try:
            yield ParentNamespace(userns, jail.plan.identity)
        finally:
            os.close(userns)

    def can_enter(self, jail: Jail) -> bool:
        """False for a jail whose nest has been killed since."""
        nest = self._nest
        return (
            nest is not None and nest.jail.init.is_alive() and jail.plan.identity is nest.jail.plan.identity
        )

    def _start(self) -> None:
        self._stop(nest_too=False)
        nest = self._live_nest()
        paths, argv = Invocation(nest, Request("python", "", {})).python(
            f"{_FOLDER}/fork_server.py", *self._modules
        )
        fds = namespaces.handles(nest)
        try:
            self._socket, theirs = channel.socket_pair()
            fds.append(theirs)
            # Its forks can move to a jail's scope only from another scope.
            wrapper = cgroup_steps.wrapper(nest.plan.group, named=False)
            self._process.launch(namespaces.starting_template(nest, paths, argv, REPLY_FD), fds, wrapper)
        except StepError as error:
            raise error.public() from None
        finally:
            channel.close_all(fds)
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        answer = os.read(self._socket, 4096) if poller.poll(_IMPORT_PATIENCE * 1000) else b""
        if answer != b"\0":
            self._stop(nest_too=False)
            if answer:
                raise PolicyError(
                    f"preload: an import failed in the jail:\n{answer.decode(errors='replace')}"
                )
            raise SetupError("preload: no interpreter started. The jail needs a Python, with ctypes")

    def fork_into(self, jail: Jail) -> Worker:
        """A worker whose process is a fork of the interpreter. One that has died is started again."""
        for _ in range(2):
            socket = self._usher(jail)
            if socket is not None:
                break
        else:
            raise SetupError("preload: the interpreter could not fork itself into the jail")
        fds: list[int] = []
        try:
            leaf = jail.new_leaf()
            for path, flags in leaf.join_files(for_running_process=True) if leaf else ():
                fds.append(os.open(path, flags))
            steps = namespaces.settling(jail, len(fds))
            fds += namespaces.landlock_rules(jail)
            channel.send(socket, encode(steps), fds)
        except BaseException:
            os.close(socket)
            raise
        finally:
            channel.close_all(fds)
        return Worker(socket, leaf, steps, executes=False)

    def _usher(self, jail: Jail) -> int | None:
        """The socket of a fork that has entered the jail's namespaces, or None if the template died."""
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            fds = namespaces.handles(
                jail, "pid", *["cgroup"] * (not jail.plan.group or jail.plan.group.version == 1)
            )
            always.callback(channel.close_all, fds)
            ours, theirs = channel.socket_pair()
            on_failure.callback(os.close, ours)
            steps = namespaces.entering(len(fds)).do("SEND", 0, 0)
            try:
                channel.send(ours, encode(steps), fds)
                with self._lock:
                    if self._socket < 0 or not self._process.is_alive():
                        self._start()
                    channel.send(self._socket, b"\0", [theirs])
            except (BrokenPipeError, ConnectionResetError):
                pass
            finally:
                os.close(theirs)
            record = channel.wait_for_record(ours)
            if record.error:
                raise StepError(steps[record.step], record.error).public()
            if record.kind != channel.SENT:
                with self._lock:
                    self._stop(nest_too=False)
                return None
            on_failure.pop_all()
            return ours

    def _stop(self, *, nest_too: bool) -> None:
        process, self._process = self._process, InitProcess()
        process.kill()
        process.reap()
        socket, self._socket = self._socket, -1
        if socket >= 0:
            os.close(socket)
        if nest_too and self._nest:
            self._nest.close()
            self._nest = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop(nest_too=True)
