"""Who the jail's user is on the host."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from .._base.errors import UnsupportedError
from . import pseudo

# No distribution hands these out: they lie above the ranges of /etc/subuid and systemd-nspawn, and
# below systemd's range for foreign images. The second choice is for a container that maps 65536 ids.
_SPARE_RANGES = (range(0x7000_0000, 0x7FFE_0000), range(60_578, 61_184))
_CAP_SETGID, _CAP_SETUID, _CAP_SYS_ADMIN = 6, 7, 21


class Identity(NamedTuple):
    """The host's uid and gid that a jail's processes run as."""

    uid: int
    gid: int
    changed: bool = False  # the caller is root, and these ids are the jail's own
    may_mount: bool = False  # the caller can also mount outside a namespace, as id-mapping needs


def choose_identity() -> Identity:
    if os.geteuid() != 0 or (privileges := _root_privileges(os.getpid())) is None:
        return Identity(os.geteuid(), os.getegid())
    spare, may_mount = privileges
    number = spare[int.from_bytes(os.urandom(4)) % len(spare)]
    return Identity(number, number, True, may_mount)


@functools.lru_cache(maxsize=1)
def _root_privileges(pid: int) -> tuple[range, bool] | None:
    """The ids that root can give a jail, and whether it may mount. None if it is not really root."""
    spare = spare_ids()
    ranges = [] if spare else _mapped("uid_map")
    if sum(map(len, ranges)) == 1 and pseudo.read("/proc/self/uid_map").split()[1] != "0":
        return None  # as under `unshare -r`
    status = pseudo.read("/proc/self/status").split()
    capabilities = int(status[status.index("CapEff:") + 1], 16)
    if capabilities & (1 << _CAP_SETUID) and capabilities & (1 << _CAP_SETGID) and spare:
        return spare, bool(capabilities & (1 << _CAP_SYS_ADMIN))
    raise UnsupportedError(
        "a jail never runs as root, and this root process cannot give it another id: it lacks CAP_SETUID "
        "and CAP_SETGID, or its user namespace maps too few ids. Run jailer as an ordinary user"
    )


def spare_ids() -> range | None:
    """The ids that root gives its jails in this user namespace."""
    uids, gids = _mapped("uid_map"), _mapped("gid_map")
    return next((spare for spare in _SPARE_RANGES if _covers(uids, spare) and _covers(gids, spare)), None)


def _mapped(name: str) -> list[range]:
    numbers = list(map(int, pseudo.read(f"/proc/self/{name}").split()))
    return [range(first, first + count) for first, count in zip(numbers[::3], numbers[2::3], strict=True)]


def _covers(mapped: list[range], wanted: range) -> bool:
    return any(wanted[0] in ids and wanted[-1] in ids for ids in mapped)
