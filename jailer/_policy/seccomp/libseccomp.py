"""The two things that libseccomp does for us: it names system calls, and it turns rules into BPF."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..._base import syscalls
from ..._base.errors import UnsupportedError
from .calls import AUDIT_ARCHES, FIRST_COMMON_CALL
from .rules import ENOSYS, Rule

# The calls from FIRST_COMMON_CALL on. They are listed here because an older libseccomp lacks some, and
# because a call that is not listed has not been checked for ways around the guard.
_COMMON_CALLS = """
    pidfd_send_signal io_uring_setup io_uring_enter io_uring_register open_tree move_mount
    fsopen fsconfig fsmount fspick pidfd_open clone3 close_range openat2 pidfd_getfd faccessat2
    process_madvise epoll_pwait2 mount_setattr quotactl_fd landlock_create_ruleset landlock_add_rule
    landlock_restrict_self memfd_secret process_mrelease futex_waitv
    set_mempolicy_home_node cachestat fchmodat2 map_shadow_stack futex_wake futex_wait futex_requeue
    statmount listmount lsm_get_self_attr
    lsm_set_self_attr lsm_list_modules mseal setxattrat getxattrat listxattrat removexattrat
    open_tree_attr file_getattr file_setattr
"""

# The last call below those that a filter sees: rseq on x86-64, kexec_file_load on arm64.
_LAST_OWN_CALL = {"amd64": 334, "arm64": 294}
_BINARY_TREE = 2


def list_calls(arch: str) -> Iterator[tuple[int, str]]:
    """The number and name of every known system call of `arch`."""
    binding = _binding()
    for number in range(_LAST_OWN_CALL[arch] + 1):
        with contextlib.suppress(ValueError):  # an unassigned number
            yield number, binding.resolve_syscall(AUDIT_ARCHES[arch], number).decode()
    yield from enumerate(_COMMON_CALLS.split(), FIRST_COMMON_CALL)


def compile_rules(rules: Iterable[Rule], default_action: int, numbers: Mapping[str, int]) -> bytes:
    """A BPF program for the rules. It opens with a test for this machine's ABI, whatever `numbers` is for."""
    binding = _binding()
    context = binding.SyscallFilter(default_action)
    context.set_attr(binding.Attr.ACT_BADARCH, ENOSYS)
    with contextlib.suppress(OSError):  # before 2.5 there is only the slower, linear layout
        context.set_attr(binding.Attr.CTL_OPTIMIZE, _BINARY_TREE)
    for call, action, conditions in rules:
        context.add_rule(action, numbers[call], *(binding.Arg(*condition) for condition in conditions))
    with open(syscalls.memfd_create("seccomp"), "rb", buffering=0) as file:
        context.export_bpf(file)
        file.seek(0)
        return file.readall()


def _binding() -> Any:
    try:
        import pyseccomp
    except ImportError as error:
        raise UnsupportedError("the Python package pyseccomp is missing: pip install pyseccomp") from error
    except (RuntimeError, OSError) as error:
        raise UnsupportedError(
            f"libseccomp cannot be loaded ({error}): install the package libseccomp2 on Debian, Ubuntu "
            "or openSUSE, or libseccomp on Fedora, Arch or Alpine"
        ) from error
    return pyseccomp
