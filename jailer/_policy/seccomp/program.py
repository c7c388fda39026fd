"""Compiles the guard and a profile into one classic BPF program.

The program is a chain of stages. Each either decides a call or falls through to the next:

    1. foreign ABIs: ENOSYS
    2. the guard's rules with conditions
    3. the profile's rules with conditions, the strictest action first
    4. a table that gives every known call its action, and every other number ENOSYS

The kernel checks and compiles the program for every jail, at a cost that grows with its length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ..._base.errors import PolicyError, UnsupportedError
from . import bpf
from .calls import (
    ARCH,
    AUDIT_ARCHES,
    CALL_NUMBER,
    FIRST_COMMON_CALL,
    IF_AT_LEAST,
    IF_EQUAL,
    LOAD,
    RETURN,
    SOCK_FILTER,
    assemble,
    call_numbers,
)
from .libseccomp import compile_rules
from .rules import ENOSYS, EPERM, ERRNO, LOW_32_BITS, Condition, Op, Profile, Rule, leniency, lets_through
from .table import compile_table

_X32_TEST = [(LOAD, CALL_NUMBER), (IF_AT_LEAST, 0x4000_0000)]
_MAX_INSTRUCTIONS = 4096
_ADDED_AT_LOADING = 3  # by filters.notifying
_MAX_CONDITIONAL_RULES = 1000  # more would not fit, and libseccomp would take long to say so

# Stands for "not decided here" until the stages are joined. No profile can ask for this errno.
_FALL_THROUGH = ERRNO | 4094

# The arguments that profiles test and the kernel reads as 32 bits.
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


def build_program(guard: Iterable[Rule], profile: Profile, arch: str) -> bytes:
    """The bytes of a struct sock_filter[]. Rules for calls that `arch` does not have are left out."""
    numbers = call_numbers(arch)
    guard = [rule for rule in guard if rule.call in numbers]
    rules = [rule for rule in profile.rules if rule.call in numbers]
    table, conditional = _decide(rules, profile.default_action, numbers)
    for_execve = [table["execve"], *(rule.action for rule in conditional if rule.call == "execve")]
    if not any(map(lets_through, for_execve)):
        raise PolicyError("forbids execve, so no command could start: allow that call")
    if len(conditional) > _MAX_CONDITIONAL_RULES:
        raise _too_long()

    fixed = {rule.call: rule.action for rule in guard if not rule.conditions}
    conditional = [rule for rule in conditional if rule.call not in fixed]
    groups = [[rule for rule in guard if rule.conditions], *_groups(conditional)]
    stages = [_refuse_foreign(arch), *(_stage(group, numbers) for group in groups)]
    stages.append(compile_table({numbers[call]: action for call, action in (table | fixed).items()}))
    program = bpf.shorten(b"".join(stages))
    if len(program) > (_MAX_INSTRUCTIONS - _ADDED_AT_LOADING) * SOCK_FILTER.size:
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
        for narrowed in _guard_int_arguments(rule)
    ]
    return table, list(dict.fromkeys(conditional))


def _guard_int_arguments(rule: Rule) -> Iterator[Rule]:
    """Keep a program from slipping past a rule by setting high bits, which the call would ignore."""
    conditions = []
    for condition in rule.conditions:
        if condition.argument in _INT_ARGUMENTS.get(rule.call, ()):
            if condition.op not in (Op.EQ, Op.MASKED_EQ):
                if condition.value <= LOW_32_BITS:  # libseccomp cannot mask these
                    yield Rule(rule.call, EPERM, (Condition(condition.argument, Op.GT, LOW_32_BITS),))
            elif not lets_through(rule.action):
                condition = condition.on_low_half()
        conditions.append(condition)
    yield rule._replace(conditions=tuple(conditions))


def _groups(rules: list[Rule]) -> Iterator[list[Rule]]:
    """Split the rules into stages, so that their precedence does not depend on libseccomp.

    A rule with an inequality gets a stage of its own. Merging such rules for one call, libseccomp 2.5.4
    can write a filter that decides wrongly, or never return.
    """
    for action in sorted({rule.action for rule in rules}, key=leniency):
        equalities = []
        for rule in (rule for rule in rules if rule.action == action):
            if all(condition.op in (Op.EQ, Op.MASKED_EQ) for condition in rule.conditions):
                equalities.append(rule)
            else:
                yield [rule]
        if equalities:
            yield equalities


def _stage(rules: list[Rule], numbers: Mapping[str, int]) -> bytes:
    """Compile the rules; a call that none of them matches goes on to whatever follows the stage."""
    program = bpf.decode(compile_rules(rules, _FALL_THROUGH, numbers))
    if program[0][:2] != (LOAD, ARCH) or program[1].code != IF_EQUAL:
        raise UnsupportedError("this libseccomp lays filters out in an unknown way: use a built-in profile")
    # Stages 1 and 4 refuse the other ABIs. Without libseccomp's own test the stage suits any machine.
    program[:2] = bpf.goto(1), bpf.goto(program[1].yes)
    load = program[1].yes
    if [instruction[:2] for instruction in program[load : load + 2]] == _X32_TEST:
        program[load + 1] = bpf.goto(program[load + 1].no)
    return bpf.encode(
        bpf.goto(len(program)) if instruction[:2] == (RETURN, _FALL_THROUGH) else instruction
        for instruction in program
    )


def _refuse_foreign(arch: str) -> bytes:
    return assemble((LOAD, 0, 0, ARCH), (IF_EQUAL, 1, 0, AUDIT_ARCHES[arch]), (RETURN, 0, 0, ENOSYS))


def _too_long() -> PolicyError:
    return PolicyError(
        f"is too long for the kernel's limit of {_MAX_INSTRUCTIONS} instructions: use fewer conditions"
    )
