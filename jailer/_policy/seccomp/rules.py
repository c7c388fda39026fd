"""What a seccomp filter is made of, in the kernel's and libseccomp's numbers."""

from __future__ import annotations

import enum
import errno
from typing import NamedTuple

from .calls import ALLOW as ALLOW
from .calls import ERRNO as ERRNO

# What a filter returns. Read as signed numbers, the stricter action is the lower one.
KILL_PROCESS = 0x8000_0000
KILL_THREAD = 0x0000_0000
TRAP = 0x0003_0000
LOG = 0x7FFC_0000

EPERM = ERRNO | errno.EPERM
ENOSYS = ERRNO | errno.ENOSYS

LOW_32_BITS = 0xFFFF_FFFF


class Op(enum.IntEnum):
    """libseccomp's enum scmp_compare."""

    NE = 1
    LT = 2
    LE = 3
    EQ = 4
    GE = 5
    GT = 6
    MASKED_EQ = 7


class Condition(NamedTuple):
    """A test of one 64-bit argument. For MASKED_EQ it is `argument & value == value_two`."""

    argument: int
    op: Op
    value: int
    value_two: int = 0

    def on_low_half(self) -> Condition:
        """An equality that ignores the high half, unless it asks for bits there."""
        if self.op is Op.EQ and self.value <= LOW_32_BITS:
            return int_is(self.argument, self.value)
        if self.op is Op.MASKED_EQ and self.value_two <= LOW_32_BITS:
            return self._replace(value=self.value & LOW_32_BITS)
        return self


class Rule(NamedTuple):
    """The action for a call when all the conditions hold."""

    call: str
    action: int
    conditions: tuple[Condition, ...] = ()


class Profile(NamedTuple):
    """A list of rules, and the action for a call that matches none of them."""

    default_action: int
    rules: tuple[Rule, ...]


def lets_through(action: int) -> bool:
    return action in (ALLOW, LOG)


def leniency(action: int) -> int:
    """A sort key that puts the strictest action first."""
    return -1 if action == KILL_PROCESS else action


def int_is(argument: int, value: int) -> Condition:
    """Compare an argument of C type int. The filter sees all 64 bits, but the call reads only the low 32."""
    return Condition(argument, Op.MASKED_EQ, LOW_32_BITS, value)


def has_bit(argument: int, bit: int) -> Condition:
    return Condition(argument, Op.MASKED_EQ, bit, bit)
