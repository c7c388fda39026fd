"""What a filter decides first in a jail that has a root."""

from __future__ import annotations

import errno
import functools

from .calls import (
    ALLOW,
    ARCH,
    AUDIT_ARCHES,
    CALL_NUMBER,
    ERRNO,
    IF_EQUAL,
    LOAD,
    RETURN,
    assemble,
    call_numbers,
    native_arch,
)

_FIRST_ARGUMENT, _THIRD_ARGUMENT = 16, 32  # the offsets of their low halves in struct seccomp_data
_AF_NETLINK, _NETLINK_AUDIT = 16, 9
_CHANGING_IDS = (
    *("chown", "fchown", "lchown", "fchownat", "setgroups"),
    *("setuid", "setreuid", "setresuid", "setgid", "setregid", "setresgid"),
)


@functools.lru_cache(maxsize=16)
def for_root(program: bytes, *, chroot: bool, pretend: bool) -> bytes:
    """With `pretend`, for a jail with one id, each change of owner or user is skipped and returns 0."""
    arch = native_arch()
    numbers = call_numbers(arch)
    actions = dict.fromkeys(_CHANGING_IDS if pretend else (), ERRNO | 0) | (
        {"chroot": ALLOW} if chroot else {}
    )
    rules = [(LOAD, 0, 0, CALL_NUMBER)]
    for name, action in actions.items():
        rules += [(IF_EQUAL, 0, 1, numbers[name]), (RETURN, 0, 0, action)] if name in numbers else []
    # useradd and PAM give up if the audit socket is refused, unless the kernel seems to have none.
    rules += [
        (IF_EQUAL, 0, 5, numbers["socket"]),
        (LOAD, 0, 0, _FIRST_ARGUMENT),
        (IF_EQUAL, 0, 3, _AF_NETLINK),
        (LOAD, 0, 0, _THIRD_ARGUMENT),
        (IF_EQUAL, 0, 1, _NETLINK_AUDIT),
        (RETURN, 0, 0, ERRNO | errno.EPROTONOSUPPORT),
    ]
    return assemble((LOAD, 0, 0, ARCH), (IF_EQUAL, 0, len(rules), AUDIT_ARCHES[arch]), *rules) + program
