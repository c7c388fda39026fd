"""Answers the calls that the seccomp filter refuses, and learns their names. It never lets one pass."""

from __future__ import annotations

import errno
import select
import struct

from ..._policy.seccomp.filters import call_name
from ..._sandbox.result import Denial
from ..wire import linux

# Libraries try these as they start, and go on unharmed without them.
_PROBES = frozenset(
    {"get_mempolicy", "set_mempolicy", "mbind", "migrate_pages", "move_pages", "name_to_handle_at", "syslog"}
)
_NEVER = frozenset({"unshare", "setns", "clone", "add_key", "keyctl", "request_key", "ioctl"})
_SETS_MODE = frozenset({"chmod", "fchmod", "fchmodat", "fchmodat2", "open", "openat", "creat"})
_NOTIFICATION = struct.Struct("<QIIi60x")  # id, pid, flags, the call's number


def refuse(listener: int) -> Denial | None:
    """Answer one call with EPERM. None if there was none, or it is of no interest."""
    import fcntl

    poller = select.poll()
    poller.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in poller.poll(0)):
        return None  # receiving would block, whatever the descriptor's flags
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, linux.SECCOMP_IOCTL_NOTIF_RECV, notification)
        identifier, _, _, number = _NOTIFICATION.unpack(notification)
        fcntl.ioctl(
            listener, linux.SECCOMP_IOCTL_NOTIF_SEND, struct.pack("<QqiI", identifier, 0, -errno.EPERM, 0)
        )
    except (FileNotFoundError, InterruptedError):  # the process died meanwhile
        return None
    name = call_name(number)
    return None if name in _PROBES else Denial("syscall", name, _hint(name))


def _hint(name: str) -> str:
    if name in _NEVER:
        return "no jail allows this use of it, under any profile"
    if name in _SETS_MODE:
        return "with a writable host folder no setuid or setgid mode may be set; else see the seccomp profile"
    return "do without it, or allow it in a seccomp profile of your own"
