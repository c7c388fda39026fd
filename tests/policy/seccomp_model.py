"""What a filter returns, by running its instructions, and what it should return, by reading its rules.

With these the arm64 filters are checked on x86-64, and the other way round.
"""

import operator
import struct

from jailer._policy.seccomp.calls import AUDIT_ARCHES, call_numbers
from jailer._policy.seccomp.rules import ALLOW, ENOSYS, LOG, Op, leniency

_TESTS = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge, 0x45: operator.and_}
_OPS = {op: getattr(operator, op.name.lower()) for op in Op if op is not Op.MASKED_EQ}


def execute(program, arch, number, arguments=()):
    data = struct.pack("<IIQ6Q", number, AUDIT_ARCHES[arch], 0, *arguments, *[0] * (6 - len(arguments)))
    at = value = 0
    while True:
        code, yes, no, operand = struct.unpack_from("<HBBI", program, 8 * at)
        at += 1
        if code == 0x06:
            return operand
        if code == 0x20:
            (value,) = struct.unpack_from("<I", data, operand)
        elif code == 0x54:
            value &= operand
        elif code == 0x05:
            at += operand
        else:
            at += yes if _TESTS[code](value, operand) else no


def holds(condition, arguments):
    argument = arguments[condition.argument]
    if condition.op is Op.MASKED_EQ:
        return argument & condition.value == condition.value_two
    return _OPS[condition.op](argument, condition.value)


def check(program, guard, profile, arch, random):
    """Compare program and rules for every call, with arguments on and around each value that is tested."""
    numbers = call_numbers(arch)
    newest = max([423, *(numbers.get(rule.call, 0) for rule in profile.rules)])
    for call, number in numbers.items():
        layers = [[rule for rule in rules if rule.call == call] for rules in (guard, profile.rules)]
        unheard_of = number > newest and profile.default_action not in (ALLOW, LOG)
        default = ENOSYS if unheard_of else profile.default_action
        for arguments in _arguments([*layers[0], *layers[1]], random):
            matches = [
                [rule.action for rule in rules if all(holds(each, arguments) for each in rule.conditions)]
                for rules in layers
            ]
            expected = min(matches[0] or matches[1] or [default], key=leniency)
            assert execute(program, arch, number, arguments) == expected, (call, arguments)
    for number in {*range(600), 0x4000_0000, 0x4000_0027, 0xFFFF_FFFF} - set(numbers.values()):
        assert execute(program, arch, number) == ENOSYS, number
    (foreign,) = set(AUDIT_ARCHES) - {arch}
    assert {execute(program, foreign, number) for number in range(600)} == {ENOSYS}


def _arguments(rules, random):
    values = [{0, 0xFFFF_FFFF} for _ in range(6)]
    conditions = [condition for rule in rules for condition in rule.conditions]
    for argument, op, value, value_two in conditions:
        wanted = value_two if op is Op.MASKED_EQ else value
        values[argument] |= {wanted, abs(wanted - 1), wanted ^ 1, wanted ^ 2}
        if value > 0xFFFF_FFFF:
            values[argument] |= {wanted ^ 1 << 32, wanted ^ 1 << 33}
    choices = list(map(sorted, values))
    for _ in range(1 + 30 * len(conditions)):
        yield [random.choice(each) for each in choices]
