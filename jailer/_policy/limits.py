"""The numbers that a policy's limits come to, once DEFAULT is resolved."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from .._base.units import GIB, MIB
from .policy import Policy
from .values import DEFAULT, Default

_Number = TypeVar("_Number", int, float)


class Limits(NamedTuple):
    """Sizes in bytes and times in seconds. None is no limit."""

    memory: int | None
    cpus: float | None
    pids: int | None
    timeout: float | None
    cpu_time: float | None
    open_files: int | None
    stack: int | None
    file_size: int | None
    tmp_size: int | None
    disk: int | None
    max_output: int | None


def limits_of(policy: Policy) -> Limits:
    memory = _resolve(policy.memory, 2 * GIB)
    return Limits(
        memory=memory,
        cpus=_resolve(policy.cpus, None),
        pids=_resolve(policy.pids, 512),
        timeout=_resolve(policy.timeout, 60.0),
        cpu_time=_resolve(policy.cpu_time, None),
        open_files=_resolve(policy.open_files, 4096),
        stack=_resolve(policy.stack, 8 * MIB),
        file_size=_resolve(policy.file_size, None),
        tmp_size=_resolve(policy.tmp_size, None if memory is None else memory // 4),
        disk=_resolve(policy.disk, None if memory is None else memory // 2),
        max_output=_resolve(policy.max_output, 8 * MIB),
    )


def may_weaken(policy: Policy, name: str) -> bool:
    """Whether the limit `name` may fall back to a weaker mechanism on a host that cannot enforce it."""
    return getattr(policy, name) is DEFAULT or name in policy.allow_weaker


def _resolve(value: _Number | Default | None, default: _Number | None) -> _Number | None:
    return default if value is DEFAULT else value
