"""The refusals that hold under any profile, because the jail's other layers rely on them.

The constants and argument positions are the same on x86-64 and arm64.
"""

from __future__ import annotations

import stat
from collections.abc import Iterator

from .rules import ENOSYS, EPERM, ERRNO, Condition, Op, Rule, has_bit, int_is

_INIT = 1

_NAMESPACE_FLAGS = {
    "CLONE_NEWNS": 0x0002_0000,
    "CLONE_NEWCGROUP": 0x0200_0000,
    "CLONE_NEWUTS": 0x0400_0000,
    "CLONE_NEWIPC": 0x0800_0000,
    "CLONE_NEWUSER": 0x1000_0000,
    "CLONE_NEWPID": 0x2000_0000,
    "CLONE_NEWNET": 0x4000_0000,
}
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_AF_VSOCK = 40
_RLIMIT_CORE = 4
_PRIO_USER, _IOPRIO_WHO_USER = 2, 3
_RENAME_WHITEOUT = 4
_O_CREAT, _O_TMPFILE = 0o100, 0o2000_0000

_MODULE_REQUESTS = {
    "TIOCSETD": 0x5423,
    "SIOCGIFBR": 0x8940,
    "SIOCSIFBR": 0x8941,
    "SIOCGIFVLAN": 0x8982,
    "SIOCSIFVLAN": 0x8983,
    "SIOCBRADDBR": 0x89A0,
    "SIOCBRDELBR": 0x89A1,
    "SIOCBRADDIF": 0x89A2,
    "SIOCBRDELIF": 0x89A3,
    "FS_IOC_ENABLE_VERITY": 0x4080_6685,
    "FS_IOC_SET_ENCRYPTION_POLICY": 0x800C_6613,
    "FS_IOC_ADD_ENCRYPTION_KEY": 0xC050_6617,
}

# The position of the mode. mkdir is absent because the kernel drops both bits from its mode.
_MODE_ARGUMENT = {
    "chmod": 1,
    "fchmod": 1,
    "fchmodat": 2,
    "fchmodat2": 2,
    "creat": 1,
    "mknod": 1,
    "mknodat": 2,
}
# The position of the flags; the mode follows them.
_OPEN_FLAGS_ARGUMENT = {"open": 1, "openat": 2}


def guard_rules(*, host_writable: bool) -> list[Rule]:
    rules = [*_no_namespaces(), *_no_way_around_the_filter(), *_no_shared_facilities(), *_no_starving_init()]
    rules += [*_no_modules_by_ioctl(), *_no_crash_handler()]
    if host_writable:
        rules += [*_no_setuid_files(), *_no_whiteouts()]
    return rules


def _no_namespaces() -> Iterator[Rule]:
    """A new user namespace would hand back every capability, and the kernel code that they unlock."""
    for flag in _NAMESPACE_FLAGS.values():
        yield Rule("clone", EPERM, (has_bit(0, flag),))
    yield Rule("unshare", EPERM)
    yield Rule("setns", EPERM)


def _no_way_around_the_filter() -> Iterator[Rule]:
    """These take their requests from memory, which a filter cannot read. On ENOSYS, programs fall back."""
    for call in ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register"):
        yield Rule(call, ENOSYS)


def _no_shared_facilities() -> Iterator[Rule]:
    """No namespace confines a terminal's input queue, the session keyring, or sockets to the hypervisor."""
    for request in (_TIOCSTI, _TIOCLINUX):
        yield Rule("ioctl", EPERM, (int_is(1, request),))
    for call in ("add_key", "keyctl", "request_key"):
        yield Rule(call, EPERM)
    yield Rule("socket", EPERM, (int_is(0, _AF_VSOCK),))


def _no_starving_init() -> Iterator[Rule]:
    """Init has the workload's uid, so the kernel would let the workload starve it."""
    yield Rule("prlimit64", EPERM, (int_is(0, _INIT), Condition(2, Op.NE, 0)))
    for call in ("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"):
        yield Rule(call, EPERM, (int_is(0, _INIT),))
    for call, whole_user in (("setpriority", _PRIO_USER), ("ioprio_set", _IOPRIO_WHO_USER)):
        # Process 1 or group 1. "My own group" never holds init: each command starts a session.
        yield Rule(call, EPERM, (int_is(1, _INIT),))
        yield Rule(call, EPERM, (int_is(0, whole_user),))


def _no_modules_by_ioctl() -> Iterator[Rule]:
    """For these the kernel loads a line discipline, a network driver or a cipher, whoever asks."""
    for request in _MODULE_REQUESTS.values():
        yield Rule("ioctl", EPERM, (int_is(1, request),))


def _no_crash_handler() -> Iterator[Rule]:
    """Only a core limit of exactly 1 keeps the kernel from piping a crash to the host's handler.

    Programs that hold secrets lower the limit to 0, and exit if they cannot. So the call is skipped and
    returns 0. They get what they wanted, since no core file fits in one byte.
    """
    skipped = ERRNO | 0
    yield Rule("setrlimit", skipped, (int_is(0, _RLIMIT_CORE),))
    yield Rule("prlimit64", skipped, (int_is(1, _RLIMIT_CORE), Condition(2, Op.NE, 0)))


def _no_setuid_files() -> Iterator[Rule]:
    """A nosuid mount stops the jail from using such a file, but not from leaving one on the host."""
    for bit in (stat.S_ISUID, stat.S_ISGID):
        for call, mode in _MODE_ARGUMENT.items():
            yield Rule(call, EPERM, (has_bit(mode, bit),))
        # Without a flag that creates, the mode's register holds whatever was left in it.
        for call, flags in _OPEN_FLAGS_ARGUMENT.items():
            for creates in (_O_CREAT, _O_TMPFILE):
                yield Rule(call, EPERM, (has_bit(flags, creates), has_bit(flags + 1, bit)))
    yield Rule("openat2", ENOSYS)  # its mode is in memory


def _no_whiteouts() -> Iterator[Rule]:
    """The character device 0:0 is the one device that anyone may make."""
    for call in ("mknod", "mknodat"):
        yield Rule(call, EPERM, (has_bit(_MODE_ARGUMENT[call], stat.S_IFCHR),))
    yield Rule("renameat2", EPERM, (has_bit(4, _RENAME_WHITEOUT),))
