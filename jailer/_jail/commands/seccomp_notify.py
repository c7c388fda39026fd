"""Answers the calls that the seccomp filter refuses, and learns their names. It never lets one pass."""

from __future__ import annotations

import errno
import select
import struct
from collections.abc import Callable

from ..._base.outcomes import Denial
from ..._policy.seccomp.calls import PRIVILEGED
from ..._policy.seccomp.filters import call_name
from ..instance import Instance
from ..wire import linux
from ..wire.steps import Steps
from ..workers.worker import Worker
from .events import READABLE, Events

# Libraries try these as they start, and go on unharmed without them.
_PROBES = frozenset(
    {"get_mempolicy", "set_mempolicy", "mbind", "migrate_pages", "move_pages", "name_to_handle_at", "syslog"}
)
_NEVER = frozenset({"unshare", "setns", "clone", "add_key", "keyctl", "request_key", "ioctl"})
_CHANGES_MODE = frozenset({"chmod", "fchmod", "fchmodat", "fchmodat2"})
_CREATES = frozenset({"open", "openat", "creat", "mknod", "mknodat"})
_NOTIFICATION = struct.Struct("<QIIiI56x")  # id, pid, flags, the call's number and its ABI
_ABI_OF_64_BITS = 0x8000_0000
_CALL_OF_32_BITS = -1  # in place of its number, as native/refusals.c reports it
_ANSWERED_BY_CALLER = 1000  # then init takes over, and a flood costs the caller nothing


class Refusals:
    """Watches the listener of a worker that has a filter of its own. Otherwise init answers, and reports."""

    def __init__(self, jail: Instance, worker: Worker, events: Events) -> None:
        self._jail, self._worker, self._events = jail, worker, events
        self._answered = 0

    def watch(self, on_denial: Callable[[Denial], None]) -> None:
        if listener := self._worker.listener:
            self._events.watch(listener.number, READABLE, lambda ready: self._on_call(ready, on_denial))

    def stop(self) -> None:
        self._events.unwatch(self._worker.listener.number)

    def leave_to_init(self) -> None:
        """Someone must go on answering: with no listener, a refused call would fail with ENOSYS."""
        self.stop()
        if listener := self._worker.listener:
            self._jail.tell(Steps().about("refuse calls").do("REFUSE", 0), [listener])
            listener.close()

    def _on_call(self, ready: int, on_denial: Callable[[Denial], None]) -> None:
        if not ready & READABLE:  # no process is under the filter any more
            self.stop()
            return
        if denial := _refuse(self._worker.listener.number):
            on_denial(denial)
        self._answered += 1
        if self._answered >= _ANSWERED_BY_CALLER and not isinstance(self._jail.plan.policy.max_denials, int):
            self.leave_to_init()


def _refuse(listener: int) -> Denial | None:
    """Answer one call with an error. None if there was none, or it is of no interest."""
    import fcntl

    poller = select.poll()
    poller.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in poller.poll(0)):
        return None  # receiving would block, whatever the descriptor's flags
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, linux.SECCOMP_IOCTL_NOTIF_RECV, notification)
        identifier, _, _, number, abi = _NOTIFICATION.unpack(notification)
        number, error = (number, errno.EPERM) if abi & _ABI_OF_64_BITS else (_CALL_OF_32_BITS, errno.ENOSYS)
        fcntl.ioctl(listener, linux.SECCOMP_IOCTL_NOTIF_SEND, struct.pack("<QqiI", identifier, 0, -error, 0))
    except (FileNotFoundError, InterruptedError):  # the process died meanwhile
        return None
    return denial_of(number)


def denial_of(number: int) -> Denial | None:
    if number == _CALL_OF_32_BITS:
        hint = "32-bit programs cannot run in a jail, under any profile; use a 64-bit build"
        return Denial("syscall", "32-bit", hint)
    name = call_name(number)
    return None if name in _PROBES else Denial("syscall", name, _hint(name))


def _hint(name: str) -> str:
    if name in _NEVER:
        return "no jail allows this use of it, under any profile"
    if name == "chroot":
        return "it needs root, for whom the default seccomp profile allows it"
    if name in PRIVILEGED:
        return "it needs root on the host, which no one in a jail has"
    if name == "socket":
        return (
            "the built-in profiles allow only TCP, UDP, ping, Unix and a few netlink sockets; "
            "a seccomp profile of your own can allow more, but no raw socket"
        )
    if name in _CHANGES_MODE:
        return (
            "with a writable host folder no setuid or setgid mode may be set, not even to keep a folder's "
            "setgid bit, since the filter cannot tell a folder from a file. In a setgid folder, use `cp -r` "
            "for `cp -a`, run `umask 002` before git, and write `chmod 00755`, which clears the bit. "
            "Without a writable host folder, see the seccomp profile"
        )
    if name in _CREATES or name == "renameat2":
        return (
            "with a writable host folder no setuid or setgid file and no device may be made; "
            "else see the seccomp profile"
        )
    return "do without it, or allow it in a seccomp profile of your own"
