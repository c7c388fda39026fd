"""What this kernel can do. A version that is high enough vouches for a feature. A lower one proves nothing,
since distributions backport features, so the kernel is then asked."""

from __future__ import annotations

import functools
import os
from errno import ENOSYS

from .._base import syscalls
from .._base.descriptors import own

_HAS_EVERYTHING = (5, 14)
# The newest calls that every jail needs. They have the same numbers on x86-64 and arm64.
_CALLS = {
    "open_tree": 428,
    "move_mount": 429,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "mount_setattr": 442,
}


def is_recent(release: str) -> bool:
    """Whether a kernel of this release, as `uname -r` gives it, has all that jailer needs."""
    numbers = release.replace("-", ".").replace("+", ".").split(".")[:2]
    return all(map(str.isdecimal, numbers)) and tuple(map(int, numbers)) >= _HAS_EVERYTHING


def missing_calls() -> list[str]:
    """Each call is made with invalid arguments, so it does nothing."""
    import ctypes

    syscall, invalid = ctypes.CDLL(None, use_errno=True).syscall, [ctypes.c_long(-1)] * 5
    return [
        name
        for name, number in _CALLS.items()
        if syscall(ctypes.c_long(number), *invalid) < 0 and ctypes.get_errno() == ENOSYS
    ]


def can_kill_cgroups(mount: str) -> bool:
    """Whether cgroup v2, mounted there, has cgroup.kill. The root cgroup never has that file."""
    return is_recent(os.uname().release) or any(
        os.path.exists(f"{mount}/{name}/cgroup.kill") for name in (".", *os.listdir(mount))
    )


@functools.cache
def tmpfs_keeps_attributes() -> bool:
    """Whether a file in memory can have `user.` attributes, as from Linux 6.6. A memfd is such a file."""
    with own(syscalls.memfd_create, "jailer-probe") as file:
        try:
            os.setxattr(file, "user.probe", b"")
        except OSError:
            return False
    return True
