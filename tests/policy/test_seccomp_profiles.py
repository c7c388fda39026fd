"""Seccomp profiles that users write, in Docker's format."""

import errno
import signal
import sys
from pathlib import Path

import pytest
from policy.seccomp_probe import REACHED, errnos, run_with

from jailer._base.errors import PolicyError, UnsupportedError
from jailer._policy.seccomp.calls import call_numbers, native_arch
from jailer._policy.seccomp.filters import compile_filter

NUMBERS = call_numbers(native_arch())
PODMAN = Path("/usr/share/containers/seccomp.json")
HIGH = 1 << 32
CLEAN = """{
  "defaultAction": "SCMP_ACT_ALLOW",
  "syscalls": [{"names": ["uname"], "action": "SCMP_ACT_ERRNO", "comment": "a // b, ] /*"}]
}
"""


def ask(program, *calls):
    return errnos(program, [(NUMBERS[name], *arguments) for name, *arguments in calls])


def refuse(call="uname", **more):
    return {"names": [call], "action": "SCMP_ACT_ERRNO", **more}


def when(index, op, value, value_two=0):
    return {"index": index, "op": f"SCMP_CMP_{op}", "value": value, "valueTwo": value_two}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ('// a "note\n' + CLEAN.replace("{\n", "{ /* more\n */ // and more\n")).encode(),
        CLEAN.replace("}]", "},],").encode(),
        CLEAN.replace('"names": ["uname"]', '"name": "uname", "args": null').encode(),
        CLEAN.replace('["uname"]', '["uname", "no_such_call", "chown32"]').encode(),
    ],
)
def test_untidy_files_read_like_the_clean_one(compiled, content):
    assert compiled(content) == compiled(CLEAN.encode()) != compiled()


def test_a_rule_may_equal_the_default_action(compiled):
    rules = [{"name": "uname", "action": "SCMP_ACT_ALLOW", "args": args} for args in ([], [when(0, "EQ", 1)])]
    assert ask(compiled(rules), ("uname",), ("uname", 1)) == [REACHED, REACHED]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (refuse(), errno.EPERM),
        (refuse(errnoRet=13), errno.EACCES),
        (refuse(errnoRet=13, errno="EINVAL"), errno.EINVAL),
        (refuse(includes={"arches": [native_arch()]}), errno.EPERM),
        (refuse(includes={"arches": ["s390x"]}), REACHED),
        (refuse(excludes={"arches": ["SCMP_ARCH_X86_64", "SCMP_ARCH_AARCH64"]}), REACHED),
        (refuse(includes={"caps": ["CAP_SYS_ADMIN"]}), REACHED),
        (refuse(excludes={"caps": ["CAP_SYS_ADMIN"]}), errno.EPERM),
        (refuse(includes={"minKernel": "4.8"}), errno.EPERM),
        (refuse(includes={"minKernel": "999.0"}), REACHED),
        (refuse(args=[when(0, "EQ", 0), when(1, "EQ", 1)]), REACHED),
        (refuse(args=[when(0, "EQ", 0), when(0, "EQ", 1)]), errno.EPERM),
    ],
)
def test_a_rule(compiled, rule, expected):
    assert ask(compiled([rule]), ("uname",)) == [expected]


@pytest.mark.parametrize(
    "condition", [when(0, "EQ", 17), when(0, "MASKED_EQ", 2**64 - 1, 17), when(0, "LE", 17)]
)
def test_high_bits_do_not_slip_past_a_refusal(compiled, condition):
    program = compiled([refuse("socket", args=[condition])])
    results = ask(program, ("socket", 17), ("socket", 17 | HIGH), ("socket", 18))
    assert results == [errno.EPERM, errno.EPERM, REACHED]


def test_a_kill_action_kills(compiled):
    program = compiled([{"name": "uname", "action": "SCMP_ACT_KILL_PROCESS"}])
    code = "import os, resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); probe.load(program); os.uname()"
    assert run_with(program, code).returncode == -signal.SIGSYS


@pytest.mark.skipif(not PODMAN.exists(), reason="needs the package golang-github-containers-common")
def test_podmans_profile():
    expected = {
        ("read",): REACHED,
        ("personality", 8): REACHED,
        ("personality", 0x400000): errno.ENOSYS,
        ("socket", 2, 1, 0): REACHED,
        ("socket", 16, 3, 0): REACHED,
        ("socket", 16, 3, 9): errno.EINVAL,
        ("socket", 16, 3, 9 | HIGH): errno.EPERM,
        ("chroot",): errno.EPERM,  # only with a capability
        ("unshare",): errno.EPERM,  # podman allows it, and the guard does not
    }
    if "arch_prctl" in NUMBERS:
        expected["arch_prctl",] = REACHED
    program = compile_filter(str(PODMAN), host_writable=True)
    assert dict(zip(expected, ask(program, *expected), strict=True)) == expected


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ([refuse("execve")], "forbids execve"),
        (b'{"defaultAction": "SCMP_ACT_ERRNO"}', "forbids execve"),
        (b'{"defaultActon": 1}', "did you mean 'defaultAction'"),
        (b"{}", '"defaultAction" is missing'),
        (b"[]", "must be an object"),
        (b"{", "not valid JSON"),
        ([refuse("mount, umount2")], "cannot be the name of a system call"),
        (b'{"syscalls": [], "syscalls": []}', "appears twice"),
        (b"{}\n/* open", "line 2 that is never closed"),
        pytest.param(b"[" * 100_000, "nested more than", id="deep"),
        pytest.param(b" " * (2**20 + 1), "larger than", id="large"),
        ([refuse(), refuse(action="SCMP_ACT_ALOW")], r"syscalls\[1\].*did you mean 'SCMP_ACT_ALLOW'"),
        ([refuse(action="SCMP_ACT_NOTIFY")], "needs a supervisor"),
        ([refuse(names="uname")], "names must be a list"),
        ([refuse(name="uname")], 'either "names" or "name"'),
        ([refuse(errnoRet=4094)], "from 0 to 4093"),
        ([refuse(errno="EPREM")], "unknown errno"),
        ([refuse(args=[when(6, "EQ", 0)])], "index must be"),
        ([refuse(args=[when(0, "EQ", -1)])], "value must be"),
        ([refuse(includes={"minKernel": "new"})], "minKernel must be"),
        ([refuse(args=[when(0, "EQ", n) for n in range(1001)])], "too long"),
        ([refuse(names=[f"call{n}" for n in range(10_001)])], "more than 10000 rules"),
    ],
)
def test_a_bad_profile_is_named_with_its_fault(compiled, profile, message):
    with pytest.raises(PolicyError, match=rf"profile\.json: .*{message}"):
        compiled(profile)


def test_a_profile_with_long_jumps_loads(compiled):
    program = compiled([refuse(args=[when(0, "EQ", n), when(1, "EQ", n)]) for n in range(1, 200)])
    calls = [("uname", n, n + odd) for n in range(1, 200) for odd in (0, 1)]
    assert ask(program, *calls) == [errno.EPERM, REACHED] * 199


def test_a_missing_pyseccomp_names_the_remedy(compiled, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyseccomp", None)
    with pytest.raises(UnsupportedError, match="pip install pyseccomp"):
        compiled([refuse(comment="compiled by no other test")])
