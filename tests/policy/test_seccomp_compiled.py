"""The shipped filters and tables against their sources, and the compiler against its rules."""

import json
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from policy.seccomp_model import check, execute

from jailer._base.errors import SetupError
from jailer._policy.profiles import read_compiled
from jailer._policy.seccomp import precompile
from jailer._policy.seccomp.bpf import always_allows
from jailer._policy.seccomp.calls import AUDIT_ARCHES, call_names, call_numbers, native_arch
from jailer._policy.seccomp.filters import call_name, compile_filter, notifying
from jailer._policy.seccomp.guard import guard_rules
from jailer._policy.seccomp.libseccomp import list_calls
from jailer._policy.seccomp.program import build_program
from jailer._policy.seccomp.rules import (
    ALLOW,
    ENOSYS,
    EPERM,
    ERRNO,
    KILL_PROCESS,
    LOG,
    Condition,
    Op,
    Profile,
    Rule,
)

STALE = "run: python -m jailer._policy.seccomp.precompile"
SOURCES = dict(precompile.sources())


def test_the_shipped_filters_were_compiled_from_these_sources():
    assert json.loads(read_compiled("manifest.json")) == precompile.manifest(), STALE


@pytest.mark.parametrize("name", SOURCES)
def test_shipped_and_fresh_filters_follow_their_rules(name):
    check(read_compiled(name), *SOURCES[name], Random(1))
    check(build_program(*SOURCES[name]), *SOURCES[name], Random(1))
    assert len(read_compiled(name)) <= 256 * 8, "the kernel compiles every instruction for every command"


@pytest.mark.parametrize("arch", AUDIT_ARCHES)
def test_the_shipped_table_agrees_with_libseccomp(arch):
    assert call_names(arch) == dict(list_calls(arch)), STALE


def test_call_name():
    assert call_name({"amd64": 165, "arm64": 40}[native_arch()]) == "mount"
    assert [call_name(number) for number in (462, 9999, -1)] == ["mseal", "syscall_9999", "syscall_-1"]


def test_notifying_changes_eperm_returns_and_nothing_else(compiled):
    condition = {"index": 0, "op": "SCMP_CMP_EQ", "value": EPERM}  # an operand that looks like the action
    program = compiled([{"name": "dup", "action": "SCMP_ACT_ERRNO", "errnoRet": 13, "args": [condition]}])
    changed = notifying(program)
    seen = set()
    for number in range(500):
        before, after = (execute(each, native_arch(), number, [EPERM]) for each in (program, changed))
        seen.add((before, after))
    assert seen == {(EPERM, 0x7FC0_0000), (ENOSYS, ENOSYS), (ALLOW, ALLOW), (ERRNO | 13, ERRNO | 13)}


def test_built_in_filters_need_no_heavy_module():
    code = """
import sys
import jailer._policy.limits, jailer._policy.options
from jailer._policy.seccomp.filters import call_name, compile_filter, notifying
notifying(compile_filter("default", host_writable=False)), compile_filter("strict", host_writable=True)
call_name(0)
print(*sys.modules)
"""
    root = Path(precompile.__file__).parents[3]
    # An empty stand-in for the package keeps the rest of jailer out of the count.
    stand_in = (
        f"import sys; p = sys.modules['jailer'] = type(sys)(''); p.__path__ = [{str(root / 'jailer')!r}]"
    )
    loaded = subprocess.check_output([sys.executable, "-S", "-c", stand_in + code], text=True).split()
    assert "jailer._policy.seccomp.calls" in loaded
    assert not {"pyseccomp", "ctypes", "json", "tomllib", "datetime", "difflib"} & set(loaded)


def test_a_missing_shipped_file_is_not_blamed_on_the_caller():
    with pytest.raises(SetupError, match=r"absent\.bpf, which is part of jailer"):
        read_compiled("absent.bpf")


def test_the_native_filter_is_the_one_served():
    served = compile_filter("strict", host_writable=True)
    assert served == read_compiled(f"strict.{native_arch()}.host-writable.bpf")


def random_condition(random, argument):
    op = random.choice(list(Op))
    value = random.choice([0, 1, 2, 4, 5, 8, 0xFFFF_FFFF, 1 << 32, (1 << 32) + 4, 2**64 - 1])
    return Condition(argument, op, value, value & random.choice([0, 4, value]) if op is Op.MASKED_EQ else 0)


@pytest.mark.parametrize("seed", range(40))
def test_random_profiles_follow_their_rules(seed):
    random = Random(seed)
    arch = random.choice(list(AUDIT_ARCHES))
    actions = [ALLOW, EPERM, ERRNO | 22, LOG, KILL_PROCESS][: random.randint(2, 5)]
    plain = random.sample([call for call in call_numbers(arch) if call != "execve"], random.randrange(320))
    rules = [Rule("execve", ALLOW), *(Rule(call, random.choice(actions)) for call in plain)]
    for _ in range(random.randrange(12)):
        arguments = random.sample(range(3), random.randint(1, 3))
        conditions = tuple(random_condition(random, argument) for argument in arguments)
        rules.append(Rule(random.choice(["read", "mmap", "openat"]), random.choice(actions), conditions))
    source = guard_rules(host_writable=seed % 2), Profile(random.choice(actions), tuple(rules)), arch
    check(build_program(*source), *source, random)


def test_a_table_too_long_for_short_jumps_follows_its_rules():
    actions = {call: ERRNO | number % 7 for call, number in call_numbers("amd64").items()}
    rules = tuple(Rule(call, action) for call, action in (actions | {"execve": ALLOW}).items())
    source = guard_rules(host_writable=True), Profile(EPERM, rules), "amd64"
    program = build_program(*source)
    assert len(program) > 400 * 8
    check(program, *source, Random(1))


@pytest.mark.parametrize(
    ("call", "allowed"), [("sendmsg", True), ("read", True), ("unshare", False), ("clone", False)]
)
def test_always_allows_only_a_call_whose_arguments_do_not_matter(call, allowed):
    for arch, audit_arch in AUDIT_ARCHES.items():
        program, number = read_compiled(f"default.{arch}.bpf"), call_numbers(arch)[call]
        assert always_allows(program, audit_arch, number) is allowed
        assert not always_allows(program, audit_arch + 1, number)
