"""The one thread that drives the commands that no caller waits on. It exists only while there are some."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import select
import threading

from ..._base.errors import SetupError
from ..._base.forks import after_fork
from .events import Events

_lock = threading.RLock()
_current: _Reactor | None = None


def adopt(command: Events) -> None:
    global _current
    with command.lock, _lock:
        if command.closed:
            return
        _current = reactor = _current or _Reactor()
        reactor.commands.add(command)
        command.attach(_Registrations(reactor, command), reactor.thread.ident or 0, reactor.wake)
        reactor.wake()


class _Reactor:
    """One epoll set, and the thread that serves it."""

    def __init__(self) -> None:
        self.commands: set[Events] = set()
        self.owners: dict[int, Events] = {}
        # Taken out since the last poll. Their events are stale, and their numbers may be another's by now.
        self.gone: set[int] = set()
        self.thread = threading.Thread(target=self._serve, name="jailer-reactor", daemon=True)
        try:
            with contextlib.ExitStack() as undo:
                self.epoll = undo.enter_context(select.epoll())
                self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
                undo.callback(os.close, self._wakeup)
                self.epoll.register(self._wakeup, select.EPOLLIN)
                self.thread.start()
                undo.pop_all()
        except (OSError, RuntimeError) as error:
            raise SetupError(f"start the thread that watches commands: {error}") from error

    def wake(self) -> None:
        if threading.current_thread() is not self.thread:
            with _lock:
                if not self.epoll.closed:
                    os.eventfd_write(self._wakeup, 1)

    def register(self, command: Events, fd: int, events: int) -> None:
        with _lock:
            (self.epoll.modify if fd in self.owners else self.epoll.register)(fd, events)
            self.owners[fd] = command

    def unregister(self, fd: int) -> None:
        with _lock:
            self.gone.add(fd)
            del self.owners[fd]
            self.epoll.unregister(fd)

    def _serve(self) -> None:
        while commands := self._unfinished():
            timed = [command for command in commands if command.due < math.inf]
            for fd, events in self.epoll.poll(min((command.time_left() for command in timed), default=-1)):
                if fd == self._wakeup:
                    os.eventfd_read(fd)
                elif (command := self.owners.get(fd)) and fd not in self.gone:
                    self._step(command, fd, events)
            for command in timed:
                self._step(command)

    def _step(self, command: Events, fd: int = -1, events: int = 0) -> None:
        try:
            command.tick() if fd < 0 else command.handle(fd, events)
        except Exception:
            # Its deadline can no longer be kept, so the jail must not run on. The other jails may.
            logging.getLogger("jailer").exception("a command could not be watched, so its jail is killed")
            with contextlib.suppress(Exception):
                command.fail()

    def _unfinished(self) -> list[Events]:
        global _current
        with _lock:
            self.gone.clear()
            self.commands = {command for command in self.commands if not command.closed}
            if not self.commands and not self.owners:
                _current = None
                self.epoll.close()
                os.close(self._wakeup)
            # A command that another thread is finishing still has descriptors to take out.
            return list(self.commands) or list(self.owners.values())


class _Registrations:
    """One command's part of the reactor's epoll set."""

    def __init__(self, reactor: _Reactor, command: Events) -> None:
        self._reactor, self._command = reactor, command

    def register(self, fd: int, events: int) -> None:
        self._reactor.register(self._command, fd, events)

    def unregister(self, fd: int) -> None:
        self._reactor.unregister(fd)


@after_fork
def _forget_in_child() -> None:
    global _current, _lock
    _current, _lock = None, threading.RLock()
