"""Classic BPF as seccomp uses it, and the shortening of what libseccomp writes.

The kernel checks and compiles a filter for every jail, at about a microsecond an instruction.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .calls import (
    ALLOW,
    AND,
    ARCH,
    CALL_NUMBER,
    IF_ANY_BIT,
    IF_AT_LEAST,
    IF_EQUAL,
    IF_GREATER,
    JUMP,
    LOAD,
    RETURN,
    SOCK_FILTER,
)

_FARTHEST = 255  # instructions that a conditional jump can skip


class Instruction(NamedTuple):
    """`yes` and `no` are the positions that run next. They differ only for a conditional jump."""

    code: int
    operand: int
    yes: int
    no: int


def goto(target: int) -> Instruction:
    return Instruction(JUMP, 0, target, target)


def decode(program: bytes) -> list[Instruction]:
    return [
        goto(after + operand) if code == JUMP else Instruction(code, operand, after + yes, after + no)
        for after, (code, yes, no, operand) in enumerate(SOCK_FILTER.iter_unpack(program), 1)
    ]


def encode(instructions: Iterable[Instruction]) -> bytes:
    return b"".join(
        SOCK_FILTER.pack(JUMP, 0, 0, yes - after)
        if code == JUMP
        else SOCK_FILTER.pack(code, yes - after, no - after, operand)
        for after, (code, operand, yes, no) in enumerate(instructions, 1)
    )


@functools.lru_cache(maxsize=32)
def always_allows(program: bytes, arch: int, number: int) -> bool:
    """Whether a filter lets a call through without a look at its arguments."""
    instructions = decode(program)
    at = value = 0
    while True:
        code, operand, yes, no = instructions[at]
        holds = {
            JUMP: True,
            IF_EQUAL: value == operand,
            IF_GREATER: value > operand,
            IF_AT_LEAST: value >= operand,
            IF_ANY_BIT: value & operand != 0,
        }
        if code == LOAD and operand in (CALL_NUMBER, ARCH):
            at, value = yes, arch if operand == ARCH else number
        elif code in holds:
            at = yes if holds[code] else no
        else:
            return (code, operand) == (RETURN, ALLOW)


def shorten(program: bytes) -> bytes:
    """A program that returns the same for every call."""
    instructions = _compact(decode(program))
    _drop_masks(instructions)
    instructions = _compact(instructions)
    _merge_bit_tests(instructions)
    while True:  # what one round removes brings more within reach of a jump
        length = len(instructions)
        _share_endings(instructions)
        instructions = _compact(instructions)
        if len(instructions) == length:
            return encode(instructions)


def _drop_masks(program: list[Instruction]) -> None:
    """libseccomp tests each half of an argument by load, mask and compare, even with a mask of 0 or 1 bit."""
    entries = _entries(program)
    for at in range(len(program) - 2):
        load, mask, test = program[at : at + 3]
        if (load.code, mask.code, test.code) != (LOAD, AND, IF_EQUAL) or test.operand != mask.operand:
            continue
        if entries[at + 1] > 1 or entries[at + 2] > 1 or _reads_loaded_value(program, test.yes):
            continue
        if mask.operand == 0:
            program[at] = goto(test.yes)
        elif mask.operand.bit_count() == 1 and not _reads_loaded_value(program, test.no):
            program[at + 1] = goto(at + 2)
            program[at + 2] = test._replace(code=IF_ANY_BIT)


def _merge_bit_tests(program: list[Instruction]) -> None:
    """Two bit tests in a row, of one word and with one outcome, become one test of both bits."""
    entries = _entries(program)
    for at in range(len(program) - 3):
        load, first, again, second = program[at : at + 4]
        if (
            (load.code, first.code, again.code, second.code) == (LOAD, IF_ANY_BIT, LOAD, IF_ANY_BIT)
            and (load.operand, first.yes, first.no) == (again.operand, second.yes, at + 2)
            and entries[at + 1] == entries[at + 2] == entries[at + 3] == 1
        ):
            program[at] = goto(at + 2)
            program[at + 3] = second._replace(operand=first.operand | second.operand)


def _share_endings(program: list[Instruction]) -> None:
    """Of the positions from which the program does the same, each jump takes the last that it can reach."""
    ending: dict[int, int] = {}  # for each position, the last one that does the same
    known: dict[tuple[int, ...], int] = {}
    alike: dict[int, list[int]] = {}  # for each such last position, all that do the same, from the last on
    for at in reversed(range(len(program))):
        code, operand, yes, no = program[at]
        if code == JUMP or (code == LOAD and not _reads_loaded_value(program, yes)):
            program[at], ending[at] = goto(ending[yes]), ending[yes]
        elif code == RETURN:
            ending[at] = known.setdefault((code, operand), at)
        else:
            ending[at] = known.setdefault((code, operand, ending[yes], ending[no]), at)
            if code not in (LOAD, AND):
                yes, no = (
                    next(each for each in alike[ending[target]] if each - at - 1 <= _FARTHEST)
                    for target in (yes, no)
                )
                program[at] = Instruction(code, operand, yes, no)
        alike.setdefault(ending[at], []).append(at)


def _reads_loaded_value(program: list[Instruction], at: int) -> bool:
    while program[at].code == JUMP:
        at = program[at].yes
    return program[at].code not in (LOAD, RETURN)


def _successors(instruction: Instruction) -> set[int]:
    return set() if instruction.code == RETURN else {instruction.yes, instruction.no}


def _entries(program: list[Instruction]) -> Counter[int]:
    """For each position, how many instructions lead to it."""
    return Counter(at for instruction in program for at in _successors(instruction))


def _compact(program: list[Instruction]) -> list[Instruction]:
    """Remove what is never reached, and jumps over nothing. No offset grows, so each still fits its byte."""
    reached = {0}
    for at, instruction in enumerate(program):  # every jump goes forward
        if at in reached:
            reached |= _successors(instruction)
    order = sorted(reached)
    following = dict(zip(order, [*order[1:], None], strict=True))
    kept = {at for at in order if program[at].code != JUMP or program[at].yes != following[at]}
    moved = list(itertools.accumulate((at in kept for at in range(len(program))), initial=0))
    return [
        instruction._replace(yes=moved[instruction.yes], no=moved[instruction.no])
        for at, instruction in enumerate(program)
        if at in kept
    ]
