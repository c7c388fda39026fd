"""Compiles the guard and a profile into one classic BPF program.

The program is a chain of stages. Each either decides a call or falls through to the next:

    1. foreign ABIs, and numbers that are no known call: ENOSYS
    2. the guard
    3. the profile's rules with conditions, the strictest action first
    4. a table that gives every known call its action

The kernel checks and compiles the program for every command, at a cost that grows with its length. After
stage 1 only known calls are left, so the table can list just those that differ from its commonest action:
an allowlist of 300 calls becomes a list of the 80 others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ..._base.errors import PolicyError, UnsupportedError
from . import bpf
from .calls import AUDIT_ARCHES, FIRST_COMMON_CALL, call_numbers
from .libseccomp import compile_rules
from .rules import ENOSYS, EPERM, ERRNO, LOW_32_BITS, Condition, Op, Profile, Rule, leniency, lets_through

_X32_TEST = [(bpf.LOAD, bpf.CALL_NUMBER), (bpf.IF_AT_LEAST, 0x4000_0000)]
_MAX_INSTRUCTIONS = 4096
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

    for rule in guard:
        if not rule.conditions:
            table.pop(rule.call)  # never reached
    commonest = Counter(table.values()).most_common(1)[0][0]
    exceptions = [Rule(call, action) for call, action in table.items() if action != commonest]

    stages = [_refuse_unknown(arch, numbers.values()), _stage(guard, numbers)]
    stages += (_stage(group, numbers) for group in _groups(conditional))
    if exceptions:
        stages.append(_stage(exceptions, numbers))
    program = bpf.shorten(b"".join(stages) + bpf.encode([bpf.Instruction(bpf.RETURN, commonest, 1, 1)]))
    if len(program) > _MAX_INSTRUCTIONS * bpf.INSTRUCTION_SIZE:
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
    if program[0][:2] != (bpf.LOAD, bpf.ARCH) or program[1].code != bpf.IF_EQUAL:
        raise UnsupportedError("this libseccomp lays filters out in an unknown way: use a built-in profile")
    # Stage 1 has tested the ABI, x32 included. Without libseccomp's own test the stage suits any machine.
    program[:2] = bpf.goto(1), bpf.goto(program[1].yes)
    load = program[1].yes
    if [instruction[:2] for instruction in program[load : load + 2]] == _X32_TEST:
        program[load + 1] = bpf.goto(program[load + 1].no)
    return bpf.encode(
        bpf.goto(len(program)) if instruction[:2] == (bpf.RETURN, _FALL_THROUGH) else instruction
        for instruction in program
    )


def _refuse_unknown(arch: str, known: Iterable[int]) -> bytes:
    """Fall through for a number in one of the runs of known calls. libseccomp has no rules for ranges."""
    numbers = set(known)
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    refusal = 3 + 2 * len(firsts)
    onward = refusal + 1
    program = [
        bpf.Instruction(bpf.LOAD, bpf.ARCH, 1, 1),
        bpf.Instruction(bpf.IF_EQUAL, AUDIT_ARCHES[arch], 2, refusal),
        bpf.Instruction(bpf.LOAD, bpf.CALL_NUMBER, 3, 3),
    ]
    for first, last in zip(firsts, lasts, strict=True):
        program.append(bpf.Instruction(bpf.IF_AT_LEAST, first, len(program) + 1, refusal))
        program.append(bpf.Instruction(bpf.IF_GREATER, last, len(program) + 1, onward))
    return bpf.encode([*program, bpf.Instruction(bpf.RETURN, ENOSYS, onward, onward)])


def _too_long() -> PolicyError:
    return PolicyError(
        f"is too long for the kernel's limit of {_MAX_INSTRUCTIONS} instructions: use fewer conditions"
    )
