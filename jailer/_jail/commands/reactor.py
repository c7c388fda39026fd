"""The one thread that drives the commands that no caller waits on. It exists only while there are some."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import select
import threading

from ..._base.descriptors import own
from ..._base.errors import SetupError
from ..._base.forks import after_fork
from ..._base.interrupts import uninterrupted
from ..._base.monkey_patching import require_real_threads
from .events import READABLE, Events, Watch

_lock = threading.RLock()
_current: _Reactor | None = None


def adopt(command: Events) -> None:
    with command.lock, _lock:
        if not command.closed:
            reactor = _current or uninterrupted(_start)
            command.attach(reactor.thread.ident or 0, reactor.wake, functools.partial(reactor.note, command))


def _start() -> _Reactor:
    global _current
    require_real_threads("a command that runs in the background")
    try:
        reactor = _Reactor()
        reactor.thread.start()
    except (OSError, RuntimeError) as error:
        raise SetupError(f"start the thread that watches commands: {error}") from error
    _current = reactor
    return reactor


class _Reactor:
    """A thread and its poll object. Other threads only note which commands have changed."""

    def __init__(self) -> None:
        self._changed: set[Events] = set()
        self._commands: dict[Events, list[int]] = {}
        self._owners: dict[int, tuple[Events, Watch]] = {}
        self._wakeup = own(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poller = select.poll()
        self._poller.register(self._wakeup.number, READABLE)
        self.thread = threading.Thread(target=self._serve, name="jailer-reactor", daemon=True)

    def wake(self) -> None:
        if threading.get_ident() != self.thread.ident:
            with _lock:
                if self._wakeup:
                    os.eventfd_write(self._wakeup.number, 1)

    def note(self, command: Events) -> None:
        with _lock:
            self.wake()
            self._changed.add(command)

    def _serve(self) -> None:
        while self._catch_up():
            timed = [command for command in self._commands if command.due < math.inf]
            timeout = min([command.time_left() * 1000 for command in timed], default=None)
            for fd, events in self._poller.poll(timeout):
                if fd == self._wakeup.number:
                    os.eventfd_read(fd)
                else:
                    self._step(self._owners[fd][0], fd, events)
            for command in timed:
                self._step(command)

    def _step(self, command: Events, fd: int = -1, events: int = 0) -> None:
        try:
            command.tick() if fd < 0 else command.handle(fd, events, self._owners[fd][1])
        except Exception:
            # Its deadline can no longer be kept, so the jail must not run on. The other jails may.
            logging.getLogger("jailer").exception("a command could not be watched, so its jail is killed")
            with contextlib.suppress(Exception):
                command.fail()

    def _catch_up(self) -> bool:
        """False if no command is left, and the thread is to end."""
        global _current
        while True:
            with _lock:
                changed, self._changed = self._changed, set()
                if not (changed or self._commands):
                    _current = None
                    self._wakeup.close()
                if not changed:
                    return bool(self._commands)
            for command in changed:
                self._update(command)

    def _update(self, command: Events) -> None:
        for fd in self._commands.pop(command, ()):
            if fd in self._owners and self._owners[fd][0] is command:  # or it is another's by now
                del self._owners[fd]
                self._poller.unregister(fd)
        with command.lock:
            if command.closed or command.driver != self.thread.ident:
                return
            self._commands[command] = list(command.watched)
            for fd, watch in command.watched.items():
                self._owners[fd] = command, watch
                self._poller.register(fd, watch[0])


@after_fork
def _forget_in_child() -> None:
    global _current, _lock
    _current, _lock = None, threading.RLock()
