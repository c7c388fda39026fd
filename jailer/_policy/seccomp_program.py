"""From the guard and a profile to one classic BPF program.

The program is a chain of stages. Each either decides a call or falls through to the next:

    1. the guard
    2. numbers that are no known call: ENOSYS
    3. the profile's rules with conditions, the strictest action first
    4. a table that gives every known call its action

The kernel checks and compiles the program for every command, at a cost that grows with its length. After
stage 2 only known calls are left, so the table can list just those that differ from its commonest action:
an allowlist of 300 calls becomes a list of the 80 others.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from .errors import PolicyError
from .libseccomp import FIRST_COMMON_CALL, compile_rules
from .seccomp_rules import (
    ENOSYS,
    EPERM,
    ERRNO,
    LOW_32_BITS,
    Condition,
    Op,
    Profile,
    Rule,
    int_is,
    leniency,
    lets_through,
)

_INSTRUCTION = struct.Struct("=HBBI")  # struct sock_filter: code, jump if true, jump if false, operand
_LOAD, _JUMP, _JUMP_IF_GREATER, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x05, 0x25, 0x35, 0x06
_CALL_NUMBER = 0  # its offset in struct seccomp_data
_MAX_INSTRUCTIONS = 4096
_MAX_CONDITIONAL_RULES = 1000  # more would not fit, and libseccomp would take long to say so

# Stands for "not decided here" until the stages are joined. No profile can ask for this errno.
_FALL_THROUGH = ERRNO | 4094

# The arguments that profiles test and the kernel reads as 32 bits. None of them is ever negative.
_INT_ARGUMENTS = {
    "clone": (0,),
    "fcntl": (1,),
    "getsockopt": (1, 2),
    "ioctl": (1,),
    "madvise": (2,),
    "personality": (0,),
    "prctl": (0,),
    "setsockopt": (1, 2),
    "socket": (0, 1, 2),
    "socketpair": (0, 1, 2),
}


def build_program(guard: Iterable[Rule], profile: Profile, numbers: Mapping[str, int]) -> bytes:
    """The bytes of a struct sock_filter[]. Rules for calls that are not in `numbers` are left out."""
    guard = [rule for rule in guard if rule.call in numbers]
    rules = [rule for rule in profile.rules if rule.call in numbers]
    table, conditional = _decide(rules, profile.default_action, numbers)
    _require_execve(table, conditional)
    if len(conditional) > _MAX_CONDITIONAL_RULES:
        raise _too_long()

    for rule in guard:
        if not rule.conditions:
            table.pop(rule.call)  # never reached
    commonest = Counter(table.values()).most_common(1)[0][0]
    exceptions = [Rule(call, action) for call, action in table.items() if action != commonest]

    stages = [_stage(guard, numbers), _refuse_unknown(numbers.values())]
    stages += (_stage(group, numbers) for group in _groups(conditional))
    if exceptions:
        stages.append(_stage(exceptions, numbers))
    program = b"".join(stages) + _INSTRUCTION.pack(_RETURN, 0, 0, commonest)
    if len(program) > _MAX_INSTRUCTIONS * _INSTRUCTION.size:
        raise _too_long()
    return program


def _decide(
    rules: list[Rule], default_action: int, numbers: Mapping[str, int]
) -> tuple[dict[str, int], list[Rule]]:
    """Each known call's action when no condition holds, and the conditional rules that can change it."""
    plain: dict[str, int] = {}
    for call, action, conditions in rules:
        if not conditions:
            plain[call] = min(action, plain.get(call, action), key=leniency)

    # A call newer than all that an allowlist names is one that its author had not heard of.
    newest = max([FIRST_COMMON_CALL - 1, *(numbers[rule.call] for rule in rules)])
    for_newer_calls = default_action if lets_through(default_action) else ENOSYS
    table = {
        call: plain.get(call, for_newer_calls if number > newest else default_action)
        for call, number in numbers.items()
    }
    conditional = [
        narrowed
        for rule in rules
        if rule.conditions and (rule.call not in plain or leniency(rule.action) < leniency(plain[rule.call]))
        for narrowed in _mind_int_arguments(rule)
    ]
    return table, list(dict.fromkeys(conditional))


def _mind_int_arguments(rule: Rule) -> Iterator[Rule]:
    """Keep a program from slipping past a rule by setting high bits, which the call would ignore."""
    conditions = []
    for condition in rule.conditions:
        if condition.argument in _INT_ARGUMENTS.get(rule.call, ()) and condition.value <= LOW_32_BITS:
            if condition.op is Op.EQ and not lets_through(rule.action):
                condition = int_is(condition.argument, condition.value)
            elif condition.op not in (Op.EQ, Op.MASKED_EQ):  # libseccomp cannot mask these
                yield Rule(rule.call, EPERM, (Condition(condition.argument, Op.GT, LOW_32_BITS),))
        conditions.append(condition)
    yield rule._replace(conditions=tuple(conditions))


def _require_execve(table: Mapping[str, int], conditional: list[Rule]) -> None:
    outcomes = [table["execve"], *(rule.action for rule in conditional if rule.call == "execve")]
    if not any(map(lets_through, outcomes)):
        raise PolicyError("forbids execve, so no command could start: allow that call")


def _groups(rules: list[Rule]) -> Iterator[list[Rule]]:
    """Split the rules into stages, so that their precedence does not depend on libseccomp."""
    for action in sorted({rule.action for rule in rules}, key=leniency):
        yield [rule for rule in rules if rule.action == action]


def _stage(rules: list[Rule], numbers: Mapping[str, int]) -> bytes:
    """Compile the rules; a call that none of them matches goes on to whatever follows the stage."""
    instructions = list(_INSTRUCTION.iter_unpack(compile_rules(rules, _FALL_THROUGH, numbers)))
    for position, (code, _, _, operand) in enumerate(instructions):
        if (code, operand) == (_RETURN, _FALL_THROUGH):
            instructions[position] = (_JUMP, 0, 0, len(instructions) - position - 1)
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in instructions)


def _refuse_unknown(known: Iterable[int]) -> bytes:
    """Fall through for a number in one of the runs of known calls. libseccomp has no rules for ranges."""
    numbers = set(known)
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    instructions = [(_LOAD, 0, 0, _CALL_NUMBER)]
    for done, (first, last) in enumerate(zip(firsts, lasts, strict=True), 1):
        rest = 2 * (len(firsts) - done)
        instructions.append((_JUMP_IF_AT_LEAST, 0, rest + 1, first))  # below the run: to the refusal
        instructions.append((_JUMP_IF_GREATER, 0, rest + 1, last))  # inside it: past the refusal
    instructions.append((_RETURN, 0, 0, ENOSYS))
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in instructions)


def _too_long() -> PolicyError:
    return PolicyError(
        f"is too long for the kernel's limit of {_MAX_INSTRUCTIONS} instructions: use fewer conditions"
    )
