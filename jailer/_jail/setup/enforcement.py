"""How each limit is enforced on this host, and the rule for those that cannot be: fail closed."""

from __future__ import annotations

import sys
import warnings

from ..._base.errors import UnsupportedError, WeakerIsolationWarning
from ..._base.units import format_size
from ..._host.cgroups.parent import Parent
from ..._host.diagnosis import CGROUP_REMEDY, CPU_REMEDY
from ..._policy.limits import Limits, may_weaken
from ..._policy.policy import Policy

# limit -> (its controller, the fallback, what the fallback amounts to)
_LIMITS = {
    "memory": ("memory", "rlimit", "a limit on each process's private memory"),
    "pids": ("pids", "rlimit", "RLIMIT_NPROC"),
    "cpus": ("cpu", "none", "no quota"),
    "cpu_time": ("cpuacct", "rlimit", "a limit on each process, in whole seconds"),
}
_warned: list[bool] = []


def mechanism(name: str, parent: Parent | None, *, may_fall_back: bool) -> str:
    controller, fallback, meaning = _LIMITS[name]
    if parent and controller in parent.folders:
        return f"cgroup{parent.version}"
    if may_fall_back:
        return fallback
    remedy = CPU_REMEDY if parent and parent.version == 2 and name == "cpus" else CGROUP_REMEDY
    raise UnsupportedError(
        f"{name} cannot be enforced, because this process has no {controller} cgroup to create jails in. "
        f'{remedy}. Or pass allow_weaker=["{name}"] to accept {meaning}'
    )


def enforce_limits(policy: Policy, limits: Limits, parent: Parent | None) -> dict[str, str]:
    enforced = {
        name: "none"
        if getattr(limits, name) is None
        else mechanism(name, parent, may_fall_back=may_weaken(policy, name))
        for name in _LIMITS
    }
    enforced["disk"] = _disk(policy, limits)
    unasked = [name for name, how in enforced.items() if how == "rlimit" and name not in policy.allow_weaker]
    if unasked and not _warned:
        warnings.warn(
            f"no cgroup is available, so rlimits stand in for the default limit on {' and '.join(unasked)}. "
            f"{CGROUP_REMEDY}. Name the limits in allow_weaker to accept this",
            WeakerIsolationWarning,
            stacklevel=_depth_of_caller(),
        )
        _warned.append(True)  # not before: where warnings are errors, every run must be refused
    return enforced


def _disk(policy: Policy, limits: Limits) -> str:
    if limits.disk is None:
        return "none"
    if policy.storage == "disk":
        if not may_weaken(policy, "disk"):
            raise UnsupportedError(
                'with storage="disk" the kernel keeps no quota for a jail, so disk can only be polled, and a '
                'jail can pass it for a moment. Pass allow_weaker=["disk"] to accept that'
            )
        return "polled"
    if limits.memory is not None and limits.disk > limits.memory:
        warnings.warn(
            f"disk={format_size(limits.disk)} cannot be filled, because what the jail writes counts towards "
            f'memory={format_size(limits.memory)}. Pass storage="disk", or raise memory',
            stacklevel=_depth_of_caller(),
        )
    return "tmpfs"


def _depth_of_caller() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jailer."):
        frame, depth = frame.f_back, depth + 1
    return depth
