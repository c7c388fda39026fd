"""The seccomp filter of a policy, compiled once."""

from __future__ import annotations

import _thread  # threading takes over a millisecond to import
import errno
import functools
import os

from ..._base.errors import SetupError
from ..._base.forks import after_fork
from ..._base.wording import prefix_errors
from ..profiles import BUILT_IN, filter_name, read_compiled
from .calls import (
    ALLOW,
    ARCH,
    AUDIT_ARCHES,
    CALL_NUMBER,
    CLONE3,
    ERRNO,
    IF_EQUAL,
    LOAD,
    RETURN,
    USER_NOTIF,
    assemble,
    call_names,
    native_arch,
)

_RETURN_EPERM = assemble((RETURN, 0, 0, ERRNO | errno.EPERM))
_RETURN_USER_NOTIF = assemble((RETURN, 0, 0, USER_NOTIF))

# libseccomp makes no promise about threads, and a burst of first calls should compile only once.
_lock = _thread.allocate_lock()


def compile_filter(seccomp: str, *, host_writable: bool) -> bytes:
    """The fixed guard followed by a profile, as the bytes of one struct sock_filter[].

    `seccomp` is a built-in name or an absolute path. `host_writable` says that the jail can write directly
    to a host folder, and adds the refusal of setuid and setgid modes.
    """
    if seccomp in BUILT_IN:
        return _built_in(seccomp, host_writable)
    from ..formats.documents import read_file

    try:
        with prefix_errors(f"seccomp profile {seccomp}"):
            content = read_file(seccomp)
            with _lock:
                return _compile(content, host_writable)
    except OSError as error:
        raise SetupError(f"compile the seccomp profile {seccomp}: {error.strerror}") from error


@functools.lru_cache(maxsize=32)
def notifying(program: bytes, *, but_clone3: bool = False) -> bytes:
    """The program, with a user notification for a foreign ABI and wherever it returned EPERM.

    The listener must answer ENOSYS to the first and EPERM to the rest. `but_clone3` lets that call through.
    """
    start = assemble((LOAD, 0, 0, ARCH), (IF_EQUAL, 1, 0, AUDIT_ARCHES[native_arch()])) + _RETURN_USER_NOTIF
    if but_clone3:
        start += _for_clone3(ALLOW)
    instructions = (program[at : at + 8] for at in range(0, len(program), 8))
    return start + b"".join(_RETURN_USER_NOTIF if each == _RETURN_EPERM else each for each in instructions)


def clone3_filter() -> bytes:
    """Refuses what `but_clone3` let through, and nothing else."""
    return _for_clone3(ERRNO | errno.ENOSYS) + assemble((RETURN, 0, 0, ALLOW))


def _for_clone3(action: int) -> bytes:
    return assemble((LOAD, 0, 0, CALL_NUMBER), (IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, action))


def call_name(number: int) -> str:
    """The name of a system call of this machine, or "syscall_NUMBER". The table is read on first use."""
    return call_names(native_arch()).get(number, f"syscall_{number}")


@functools.cache
def _built_in(name: str, host_writable: bool) -> bytes:
    return read_compiled(filter_name(name, native_arch(), host_writable))


@functools.lru_cache(maxsize=32)
def _compile(content: bytes, host_writable: bool) -> bytes:
    from ..formats.documents import parse_json
    from .docker import Host, read_profile
    from .guard import guard_rules
    from .program import build_program

    arch = native_arch()
    profile = read_profile(parse_json(content), Host(arch, os.uname().release))
    return build_program(guard_rules(host_writable=host_writable), profile, arch)


@after_fork
def _renew_lock() -> None:
    """A forked child would wait for ever on a lock that another thread of its parent held."""
    global _lock
    _lock = _thread.allocate_lock()
