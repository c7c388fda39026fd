"""The last stage of a filter: a search that finds the action of a call by its number.

libseccomp tests each call by itself. Neighbouring calls mostly share an action, so ranges take fewer tests.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .calls import CALL_NUMBER, IF_AT_LEAST, IF_EQUAL, JUMP, LOAD, RETURN, SOCK_FILTER, assemble
from .rules import ENOSYS


class _Range(NamedTuple):
    """The numbers from `first` to the next range. `odd` holds single numbers with another action."""

    first: int
    action: int
    odd: dict[int, int]


def compile_table(actions: Mapping[int, int]) -> bytes:
    """A number that has no action gets ENOSYS. That covers the x32 ABI, whose numbers have a high bit set."""
    ranges = [_Range(0, actions.get(0, ENOSYS), {})]
    for number in range(1, max(actions) + 2):
        action, last = actions.get(number, ENOSYS), ranges[-1]
        if action == last.action:
            continue
        if actions.get(number + 1, ENOSYS) == last.action:
            last.odd[number] = action
        else:
            ranges.append(_Range(number, action, {}))
    return assemble((LOAD, 0, 0, CALL_NUMBER)) + _search(ranges)


def _search(ranges: list[_Range]) -> bytes:
    """Every jump here is a long one and every branch has its own return. `shorten` removes most of both."""
    if len(ranges) == 1:
        tests = (
            assemble((IF_EQUAL, 0, 1, number), (RETURN, 0, 0, action))
            for number, action in ranges[0].odd.items()
        )
        return b"".join(tests) + assemble((RETURN, 0, 0, ranges[0].action))
    middle = len(ranges) // 2
    below, above = _search(ranges[:middle]), _search(ranges[middle:])
    length, first = len(below) // SOCK_FILTER.size, ranges[middle].first
    return assemble((IF_AT_LEAST, 0, 1, first), (JUMP, 0, 0, length)) + below + above
