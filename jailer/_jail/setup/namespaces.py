"""The steps that create a jail's namespaces, and hand them from the launcher to init."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from errno import EACCES, EAFNOSUPPORT, EBADF, EPERM

from ..._base.names import HOSTNAME, RESOLVER, SANDBOX, Account
from ..._host.identity import Identity
from ..._host.ids import as_text
from ..wire import linux, slots
from ..wire.steps import CWD, Step, Steps, cached_steps

_LOOPBACK_INDEX = 1
_LINK_LOCAL = b"\xfe\x80" + bytes(13) + b"\x01"  # fe80::1


def own_user_namespace(steps: Steps, uid_map: str, gid_map: str) -> Steps:
    steps.do("UNSHARE", linux.CLONE_NEWUSER).write_setting("/proc/self/setgroups", "deny")
    return steps.write_setting("/proc/self/uid_map", uid_map).write_setting("/proc/self/gid_map", gid_map)


def user_namespace(identity: Identity, user: Account) -> Sequence[Step]:
    """With subordinate ids, it lies beneath the namespace that newuidmap made, which comes with the plan."""
    uid, gid, changed, _, ids = identity
    if ids:
        says = f"create a user namespace, whose root is {ids.outside(0, 0)[0]} outside"
        maps = as_text(ids.uids), as_text(ids.gids)
    else:
        says = f"create a user namespace, whose only user is {uid} outside"
        maps = f"{user.uid} {uid} 1", f"{user.gid} {gid} 1"
    steps = Steps().about(says, "userns")
    if not (changed or ids):
        return own_user_namespace(steps, *maps)
    if not changed:
        steps.do("SETNS", slots.USERNS, linux.CLONE_NEWUSER)
    return [*steps.do("NEW_USERNS", *maps, not changed, keep=slots.USERNS), *enter_user_namespace()]


@cached_steps
def enter_user_namespace() -> Steps:
    steps = Steps().about("enter the jail's user namespace", "userns")
    return steps.do("SETNS", slots.USERNS, linux.CLONE_NEWUSER)


@cached_steps
def private_mounts() -> Steps:
    steps = Steps().about("create a mount namespace", "namespaces").do("UNSHARE", linux.CLONE_NEWNS)
    steps.about("stop mounts from propagating", "namespaces")
    return steps.do("MOUNT", None, "/", None, linux.MS_REC | linux.MS_PRIVATE, None)


@cached_steps
def ipc_and_uts() -> Steps:
    steps = Steps().about("create IPC and UTS namespaces", "namespaces")
    steps.do("UNSHARE", linux.CLONE_NEWIPC | linux.CLONE_NEWUTS)
    return steps.about(f"name the host {HOSTNAME}", "namespaces").do("SETHOSTNAME", HOSTNAME, len(HOSTNAME))


@cached_steps
def network() -> Steps:
    steps = Steps().about("create a network namespace", "namespaces").do("UNSHARE", linux.CLONE_NEWNET)
    steps.about("bring up loopback", "namespaces")
    steps.do("SOCKET", linux.AF_UNIX, linux.SOCK_DGRAM, 0, keep=slots.LOOPBACK)
    steps.do("IOCTL", slots.LOOPBACK, linux.SIOCSIFFLAGS, struct.pack("<16sH22x", b"lo", linux.IFF_UP))
    # With AI_ADDRCONFIG, glibc answers only for a family that has an address besides 127.0.0.1 or ::1.
    ipv4 = struct.pack("<16sH2x4B16x", b"lo:jailer", linux.AF_INET, *map(int, RESOLVER.split(".")))
    _add_address(steps, linux.AF_INET, ipv4)
    if os.path.exists("/proc/self/net/if_inet6"):  # or the socket would have the kernel look for a module
        _add_address(steps, linux.AF_INET6, struct.pack("<16sIi16x", _LINK_LOCAL, 128, _LOOPBACK_INDEX))
    return steps


def _add_address(steps: Steps, family: int, request: bytes) -> None:
    """The jail does without it if the family is switched off, or forbidden to the caller."""
    steps.do(
        "SOCKET", family, linux.SOCK_DGRAM, 0, keep=slots.LOOPBACK, tolerate=[EAFNOSUPPORT, EACCES, EPERM]
    )
    steps.do("IOCTL", slots.LOOPBACK, linux.SIOCSIFADDR, request, tolerate=[EBADF, EACCES])


@cached_steps
def give_network() -> Steps:
    steps = Steps().about("hand the network namespace to init")
    steps.do("OPEN", CWD, "/proc/self/ns/net", os.O_RDONLY | os.O_CLOEXEC, 0, keep=slots.FIRST_NAMESPACE)
    return steps.do("GIVE", slots.OTHER_HALF, slots.FIRST_NAMESPACE, 1)


@cached_steps
def take_network() -> Steps:
    """The launcher gives it last, so it also says that the limits are set."""
    steps = Steps().about("enter the network namespace that the launcher made", "handover")
    steps.do("TAKE", slots.OTHER_HALF, slots.FIRST_NAMESPACE, 1)
    return steps.do("SETNS", slots.FIRST_NAMESPACE, linux.CLONE_NEWNET)


@cached_steps
def become_jail_user(change_ids: bool, user: Account = SANDBOX) -> Steps:
    steps = Steps()
    if change_ids:
        steps.about("become the jail's user").do("SETRESGID", *[user.gid] * 3).do(
            "SETRESUID", *[user.uid] * 3
        )
    return steps.about("close init to tracing").do("PRCTL", linux.PR_SET_DUMPABLE, 0, 0, 0, 0)
