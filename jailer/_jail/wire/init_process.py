"""A process that the launcher started: init, or a preloaded interpreter."""

from __future__ import annotations

import _thread
import contextlib
import errno
import functools
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from ..._base import syscalls
from ..._base.descriptors import Descriptor, socket_pair
from ..._base.errors import SandboxClosedError, SetupError
from . import channel
from .channel import FAILED, SENT, Record, is_readable
from .failures import StepError, failure
from .native import ffi, lib
from .steps import Program, Step, Steps, cached_steps, encode


@cached_steps
def fork_launcher() -> Steps:
    """For a lasting launcher. The fork takes its plan from the socket that comes with these steps."""
    return Steps().about("fork the lasting launcher").do("LAUNCH")


@functools.cache
def _launch_request() -> bytes:
    return encode(fork_launcher())


class InitProcess:
    """The caller's socket and pidfd for that process."""

    def __init__(self) -> None:
        # C fills these in, so that `kill` finds them even if `launch` is interrupted.
        self.socket, self._pidfd = Descriptor(), Descriptor()
        self._numbers = ffi.from_buffer("int[]", self.socket), ffi.from_buffer("int[]", self._pidfd)
        self._state = ffi.new("struct launch *", self._numbers)
        self._lock = _thread.RLock()
        self._owner = os.getpid()
        self._plan: Sequence[Step] = ()
        self.ended, self._is_child = False, True

    def launch(
        self,
        program: Program,
        fds: Sequence[Descriptor] = (),
        wrapper: tuple[list[str], list[str]] | None = None,
        lasting: Descriptor | None = None,
    ) -> None:
        """Returns while the plan is still being carried out.

        `lasting` is the socket of a lasting launcher, which is then forked in place of a new one.
        """
        self._plan, self._is_child = program.steps, lasting is None
        given = (self._state, program.data, len(program.data), [fd.number for fd in fds], len(fds))
        if lasting is not None:
            request = _launch_request()
            result = lib.jailer_launch_by(lasting.number, request, len(request), *given)
        elif wrapper:
            strings = [[ffi.new("char[]", os.fsencode(item)) for item in items] for items in wrapper]
            result = lib.jailer_launch(*given, *([*items, ffi.NULL] for items in strings))
        else:
            result = lib.jailer_launch(*given, ffi.NULL, ffi.NULL)
        if result < 0:
            self._fail(result, in_scope=wrapper is not None)

    def _fail(self, result: int, *, in_scope: bool = False) -> NoReturn:
        if self._state.last.kind == FAILED:
            self._check(self._last_record())
        if result in (-errno.EPIPE, -errno.ECONNRESET):
            if in_scope:
                raise StepError(Step(b"", "create a systemd scope", "scope", ""), errno.EIO)
            code = os.waitstatus_to_exitcode(self._state.status)
            raise SetupError(f"start the jail: the launcher ended early, with exit code {code}")
        raise failure("start the launcher", -result, "launcher")

    def _hear_launcher(self) -> int:
        """Wait until a lasting launcher's fork has started the process, or has failed."""
        with self._lock:
            return lib.jailer_hear_launcher(self._state) if self._state.is_unheard else 0

    def wait_until_started(self) -> None:
        if (result := self._hear_launcher()) < 0:
            self._fail(result)

    def wait_until_ready(self) -> None:
        self.wait_until_started()
        self._check(self._last_record() if self._state.last.kind else channel.wait_for_record(self.socket))
        self._plan = ()

    def _last_record(self) -> Record:
        return Record.parse(ffi.buffer(ffi.addressof(self._state.last))[:])

    def _check(self, record: Record) -> None:
        if record.kind == FAILED:
            raise StepError(self._plan[record.step], record.error)
        if record.kind != SENT:
            raise SetupError("start the jail: init ended while building it")

    def let_go(self) -> None:
        """Close the descriptors, and leave the process running."""
        channel.close_all((self.socket, self._pidfd))

    @property
    def inherited(self) -> bool:
        """True in a fork of the caller, which must leave its parent's jails alone."""
        return os.getpid() != self._owner

    def require_own(self) -> None:
        if self.inherited:
            raise SandboxClosedError(
                "this sandbox belongs to the process that opened it, not to a fork of it"
            )

    def tell(self, program: bytes, fds: Sequence[Descriptor] = ()) -> None:
        self.require_own()
        with self._lock:
            if self.ended:
                raise SandboxClosedError("the sandbox is closed")
            try:
                channel.send(self.socket, program, fds)
            except (BrokenPipeError, ConnectionResetError, TimeoutError):
                if not self._plan:  # during set-up the socket must stay, for the record of what failed
                    self.kill()
                raise SandboxClosedError("the sandbox has ended: its init was killed") from None

    def ask(self, steps: Sequence[Step]) -> Sequence[Descriptor]:
        """Run steps that end with SEND, and return what they sent."""
        ours, theirs = socket_pair()
        try:
            with ours:
                with theirs:
                    self.tell(encode(steps), [theirs])
                record = channel.wait_for_record(ours)
        except TimeoutError:
            self.kill()
            raise SandboxClosedError("the sandbox has ended: its init did not answer") from None
        if record.error:
            raise StepError(steps[record.step], record.error)
        if record.kind != SENT:
            raise SandboxClosedError("the sandbox has ended")
        return record.fds

    def is_alive(self) -> bool:
        with self._lock:
            if self._state.is_unheard:
                self._hear_launcher()
            return not self.ended and not is_readable(self._pidfd, 0)

    def kill(self) -> None:
        """Returns at once. The kernel kills the rest of the jail as init goes."""
        with self._lock:
            if self._state.is_unheard and not self.inherited:  # or it could make cgroups after their removal
                self._hear_launcher()
            self.ended = True
            if self.socket and self._pidfd:
                with contextlib.suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(self._pidfd.number, signal.SIGKILL)
            self.socket.close()

    def reap(self) -> None:
        """After `kill`: wait until every process and mount of the jail is gone."""
        if self._pidfd and is_readable(self._pidfd, channel.PATIENCE) and self._is_child:
            with contextlib.suppress(ChildProcessError):  # the caller ignores SIGCHLD, or reaps all it can
                os.waitid(syscalls.P_PIDFD, self._pidfd.number, os.WEXITED)
        with self._lock:
            self._pidfd.close()
