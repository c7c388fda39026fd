"""Who the jail's user is on the host."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from .._base.errors import UnsupportedError
from .._base.names import SANDBOX, Account
from . import pseudo
from .ids import ID_COUNT, IdMap

# No distribution hands these out: they lie above the ranges of /etc/subuid and systemd-nspawn, and
# below systemd's range for foreign images. The second choice is for a container that maps 65536 ids.
_SPARE_RANGES = (range(0x7000_0000, 0x7FFE_0000), range(60_578, 61_184))
_CAP_SETGID, _CAP_SETUID, _CAP_SYS_ADMIN = 6, 7, 21


class Identity(NamedTuple):
    """The host's uid and gid that a jail's init, and the policy's user, run as."""

    uid: int
    gid: int
    changed: bool = False  # the caller is root, and these ids are the jail's own
    may_mount: bool = False  # the caller can also mount outside a namespace, as id-mapping needs
    ids: IdMap | None = None  # all the jail's ids, if it has more than one


def choose_identity(stored: IdMap | None = None, user: Account = SANDBOX, *, fixed: bool = False) -> Identity:
    """`stored` are the ids of the jail's layers. Root gives the jail others, unless they are `fixed`."""
    ids = None if stored is None or stored.is_single else stored
    if os.geteuid() != 0 or (privileges := _root_privileges(os.getpid())) is None:
        return Identity(os.geteuid(), os.getegid(), ids=ids)
    spare, may_mount = privileges
    if stored and (fixed or not may_mount):
        return Identity(*stored.outside(user.uid, user.gid), True, may_mount, ids)
    chance = int.from_bytes(os.urandom(4))
    if ids is None:
        return Identity(spare[chance % len(spare)], spare[chance % len(spare)], True, may_mount)
    firsts = spare[ID_COUNT:-ID_COUNT]
    ids = IdMap.starting_at(firsts[chance % len(firsts)])
    return Identity(*ids.outside(user.uid, user.gid), True, may_mount, ids)


def roots_ids() -> range | None:
    """The ids that the caller can give its jails, if it is root."""
    privileges = None if os.geteuid() else _root_privileges(os.getpid())
    return privileges[0] if privileges else None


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
