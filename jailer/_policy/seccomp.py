"""The seccomp filter of a policy, compiled once."""

from __future__ import annotations

import functools
import os
import threading

from .errors import PolicyError, SetupError
from .profiles import BUILT_IN, profile_path

# libseccomp makes no promise about threads, and a burst of first calls should compile only once.
_lock = threading.Lock()


def compile_filter(seccomp: str, *, host_writable: bool) -> bytes:
    """The fixed guard followed by a profile, as the bytes of one struct sock_filter[].

    `seccomp` is a built-in name or an absolute path. `host_writable` says that the jail can write directly
    to a host folder, and adds the refusal of setuid and setgid modes.
    """
    try:
        if seccomp in BUILT_IN:
            return _compile_built_in(seccomp, host_writable)
        return _compile_file(seccomp, host_writable)
    except PolicyError as error:
        raise PolicyError(f"seccomp profile {seccomp}: {error}") from None
    except OSError as error:
        raise SetupError(f"compile the seccomp profile {seccomp}: {error.strerror}") from error


@functools.cache
def _compile_built_in(name: str, host_writable: bool) -> bytes:
    return _compile_file(profile_path("seccomp", f"{name}.json"), host_writable)


def _compile_file(path: str, host_writable: bool) -> bytes:
    from .documents import read_file

    content = read_file(path)
    with _lock:
        return _compile(content, host_writable)


@functools.lru_cache(maxsize=32)
def _compile(content: bytes, host_writable: bool) -> bytes:
    from .documents import parse_json
    from .libseccomp import call_numbers, native_arch
    from .seccomp_docker import Host, read_profile
    from .seccomp_guard import guard_rules
    from .seccomp_program import build_program

    arch = native_arch()
    profile = read_profile(parse_json(content), Host(arch, os.uname().release))
    return build_program(guard_rules(host_writable=host_writable), profile, call_numbers(arch))


def _renew_lock() -> None:
    """A forked child would wait for ever on a lock that another thread of its parent held."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # importing jailer must work on Windows, to say what is wrong there
    os.register_at_fork(after_in_child=_renew_lock)
