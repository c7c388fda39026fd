"""The guard and the built-in profiles, as the running kernel applies them."""

import errno
import itertools
import json
from errno import EACCES, ENOPROTOOPT, ENOSYS, EPERM
from pathlib import Path

import pytest
from host import ARCHITECTURE
from policy.seccomp_probe import REACHED, errnos, run_with

from jailer._policy.profiles import BUILT_IN, profile_path
from jailer._policy.seccomp.calls import call_numbers, native_arch
from jailer._policy.seccomp.filters import call_name, compile_filter, notifying

NUMBERS = call_numbers(native_arch())
HIGH = 1 << 32  # ignored by a call that takes an int
BAD_FD = 0xFFFF_FFFF
CLONE_SIGHAND = 0x800  # invalid without CLONE_VM
NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
SCHEDULING = ("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
# TIOCSETD; bridges; VLANs; fs-verity and fscrypt.
LOAD_MODULES = (0x5423, 0x8940, 0x8941, *range(0x89A0, 0x89A4), 0x8982, 0x8983)
LOAD_MODULES += (0x4080_6685, 0x800C_6613, 0xC050_6617)

# The kernel rejects each of these calls by itself, so they can be made for real.
GUARD_INVALID = {
    **{("clone", CLONE_SIGHAND | flag): EPERM for flag in NAMESPACES},
    ("unshare", 1): EPERM,
    ("setns", BAD_FD): EPERM,
    ("clone3",): ENOSYS,
    ("io_uring_setup",): ENOSYS,
    ("io_uring_enter", BAD_FD): ENOSYS,
    ("io_uring_register", BAD_FD): ENOSYS,
    **{("ioctl", BAD_FD, request | high): EPERM for request in (0x5412, 0x541C) for high in (0, HIGH)},
    **{("ioctl", BAD_FD, request | high): EPERM for request in LOAD_MODULES for high in (0, HIGH)},
    ("add_key",): EPERM,
    ("keyctl", 9999): EPERM,
    ("request_key",): EPERM,
    ("socket", 40, 0xFF00): EPERM,
    ("socket", 40 | HIGH, 0xFF00): EPERM,
}
GUARD_INIT = {
    **{("prlimit64", pid, 9999, limit): EPERM for pid in (1, 1 | HIGH) for limit in (1, HIGH)},
    **{(call, pid): EPERM for call in SCHEDULING for pid in (1, 1 | HIGH)},
    **{(call, 99, pid): EPERM for call in ("setpriority", "ioprio_set") for pid in (1, 1 | HIGH)},
    ("setpriority", 2, 54321): EPERM,
    ("ioprio_set", 3, 54321): EPERM,
}
GUARD_CORE_LIMIT = {
    **{("setrlimit", 4 | high, 1): 0 for high in (0, HIGH)},
    **{("prlimit64", pid, 4 | high, new): 0 for pid in (0, 2) for high in (0, HIGH) for new in (1, HIGH)},
}
BESIDE_THE_GUARD = [
    ("setrlimit", 7, 1),
    ("prlimit64", 0, 4, 0, 1),
    ("clone", CLONE_SIGHAND),
    ("ioctl", BAD_FD, 0x5413),
    ("socket", 1, 0xFF00),
    ("prlimit64", 1, 9999, 0),
    ("prlimit64", 2, 9999, 1),
    *((call, 2) for call in SCHEDULING),
    ("setpriority", 0, 2),
    ("ioprio_set", 1, 2),
]


def with_mode(mode):
    yield from ((call, 0, mode) for call in ("chmod", "creat", "mknod"))
    yield "fchmod", BAD_FD, mode
    yield from ((call, BAD_FD, 0, mode) for call in ("fchmodat", "fchmodat2", "mknodat"))
    for creates in (0o100, 0o2000_0000):
        yield "open", 0, creates, mode
        yield "openat", BAD_FD, 0, creates, mode


def outcomes(program, calls, **options):
    calls = [call for call in calls if call[0] in NUMBERS]
    results = errnos(program, [(NUMBERS[name], *arguments) for name, *arguments in calls], **options)
    return dict(zip(calls, results, strict=True))


def assert_outcomes(program, expected, **options):
    assert outcomes(program, expected, **options) == {
        call: result for call, result in expected.items() if call[0] in NUMBERS
    }


def groups(name):
    return json.loads(Path(profile_path("seccomp", f"{name}.json")).read_text())["syscalls"]


def names(name):
    return {call for group in groups(name) for call in group["names"]}


@pytest.fixture(params=[*BUILT_IN, "allow everything", "allow by name"])
def any_filter(request, compiled):
    if request.param in BUILT_IN:
        return lambda **options: compile_filter(request.param, **options)
    if request.param == "allow everything":
        return compiled
    rules = [{"names": list(NUMBERS), "action": "SCMP_ACT_ALLOW"}]
    return lambda **options: compiled(rules, "SCMP_ACT_ERRNO", **options)


@pytest.mark.parametrize("host_writable", [False, True])
def test_the_guard_holds_under_any_profile(any_filter, host_writable):
    expected = GUARD_INVALID | GUARD_INIT | GUARD_CORE_LIMIT | dict.fromkeys(BESIDE_THE_GUARD, REACHED)
    assert_outcomes(any_filter(host_writable=host_writable), expected)


def test_the_guard_refuses_real_calls(compiled):
    assert_outcomes(compiled(), GUARD_INVALID, backstop=False)
    assert 0 not in outcomes(b"", GUARD_INVALID, backstop=False).values()


def test_setuid_modes_are_refused_only_beside_a_writable_host_folder(any_filter):
    refused = dict.fromkeys([*with_mode(0o4755), *with_mode(0o2755)], EPERM) | {("openat2", BAD_FD): ENOSYS}
    harmless = [*with_mode(0o1777), ("open", 0, 0, 0o6755), ("openat", BAD_FD, 0, 0, 0o6755)]
    assert_outcomes(any_filter(host_writable=True), refused | dict.fromkeys(harmless, REACHED))
    assert_outcomes(any_filter(host_writable=False), dict.fromkeys(refused, REACHED))


def test_unknown_and_x32_calls_get_enosys(any_filter):
    numbers = [400, 423, max(NUMBERS.values()) + 1, 1000, 0x4000_0000 | NUMBERS["getpid"], 0xFFFF_FFFF]
    assert set(errnos(any_filter(host_writable=False), [[number] for number in numbers])) == {ENOSYS}


@pytest.mark.skipif(ARCHITECTURE != "amd64", reason="int 0x80 is an x86 instruction")
def test_the_32_bit_abi_gets_enosys(compiled):
    child = run_with(
        compiled(),
        """
import ctypes, mmap, os
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20; int 0x80; ret
getpid = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
print(getpid() == os.getpid(), flush=True)
probe.load(program)
print(getpid())
""",
    )
    if child.returncode < 0 and not child.stdout:
        pytest.skip("this kernel has no 32-bit ABI")
    assert child.stdout.split() == ["True", str(-ENOSYS)], child.stderr


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_group_takes_effect_and_gives_its_reason(name):
    expected = {}
    for group in groups(name):
        assert group["comment"]
        assert set(group["names"]) <= set(call_numbers("amd64")), "a misspelt call would be ignored"
        conditions = group.get("args", [])
        alternatives = len({each["index"] for each in conditions}) < len(conditions)
        for chosen in [[each] for each in conditions] if alternatives else [conditions]:
            values = {each["index"]: each.get("valueTwo", each["value"]) for each in chosen}
            calls = [(call, *(values.get(index, 0) for index in range(5))) for call in group["names"]]
            expected |= dict.fromkeys(calls, getattr(errno, group["errno"]) if "errno" in group else REACHED)
    assert_outcomes(compile_filter(name, host_writable=False), expected)


@pytest.mark.parametrize("name", BUILT_IN)
def test_internet_sockets_are_tcp_udp_or_ping(name):
    expected = {}
    for family, kind, protocol in itertools.product((2, 10), range(16), range(264)):
        icmp = 1 if family == 2 else 58
        allowed = (kind, protocol) in [(1, 0), (1, 6), (2, 0), (2, 17), (2, icmp), (3, icmp)]
        refusal = EACCES if protocol == 262 else EPERM
        for flags in (0, 0o200_4000):  # SOCK_CLOEXEC and SOCK_NONBLOCK
            expected["socket", family, kind | flags, protocol] = REACHED if allowed else refusal
    for call in [(2 | HIGH, 1, 132), (2, 5 | HIGH, 0), (2, 1, 132 | HIGH)]:
        expected["socket", *call] = EPERM
    expected |= {("socket", family, 1, 6): EPERM for family in range(64) if family not in (1, 2, 10)}
    expected |= {("socketpair", family, 1, 132): EPERM for family in (2, 10)}
    expected |= {("socket", 16, 3, protocol): EPERM for protocol in range(1, 32) if protocol != 4}
    assert_outcomes(compile_filter(name, host_writable=False), expected)


@pytest.mark.parametrize("name", BUILT_IN)
def test_socket_options_that_load_modules_are_absent(name):
    iptables = [(0, option) for option in range(64, 68)]
    absent = {
        "getsockopt": iptables,
        "setsockopt": [*iptables, (6, 14), (6, 31), (6, 32), (6, 38), (17, 100)],
    }
    expected = {
        (call, BAD_FD, level | high, option | high): ENOPROTOOPT if (level, option) in options else REACHED
        for call, options in absent.items()
        for level, option, high in itertools.product((0, 1, 6, 17, 41), range(110), (0, HIGH))
    }
    assert_outcomes(compile_filter(name, host_writable=False), expected)


def test_what_docker_allows_is_allowed_or_absent():
    allowed = ["vmsplice", "adjtimex", "clock_adjtime"]
    absent = ["cachestat", "statmount", "listmount", "name_to_handle_at", "memfd_secret", "modify_ldt"]
    expected = {(call,): REACHED if call in allowed else ENOSYS for call in allowed + absent}
    assert_outcomes(compile_filter("default", host_writable=False), expected)


@pytest.mark.parametrize("name", BUILT_IN)
def test_everything_else_is_refused(name):
    fall_back = {"clone3", "io_uring_setup", "io_uring_enter", "io_uring_register"}
    fall_back |= {"open_tree_attr", "file_getattr", "file_setattr"}
    expected = {(call,): ENOSYS if call in fall_back else EPERM for call in set(NUMBERS) - names(name)}
    assert {("mount",), ("bpf",), ("userfaultfd",), ("perf_event_open",), ("chroot",)} <= set(expected)
    others = [("socket", 17), ("socket", 38), ("socket", 16, 3, 12), ("socket", 1 | HIGH), ("socketpair", 30)]
    expected |= dict.fromkeys([*others, ("personality", 0x400000)], EPERM)
    assert_outcomes(compile_filter(name, host_writable=False), expected)


def test_strict_takes_away_from_default():
    assert all(group in groups("default") for group in groups("strict"))
    calls = [("ptrace",), ("process_vm_readv",), ("sync",), ("io_setup",), ("mbind",)]
    calls += [("personality", 0x40000), ("socket", 16, 3, 4)]
    assert_outcomes(compile_filter("default", host_writable=False), dict.fromkeys(calls, REACHED))
    assert_outcomes(compile_filter("strict", host_writable=False), dict.fromkeys(calls, EPERM))


@pytest.mark.parametrize("host_writable", [False, True])
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_filters_allow_what_runs_between_their_loading_and_exec(name, host_writable):
    plain = ["recvmsg", "read", "sendmsg", "close_range", "dup3", "chdir", "mmap", "getpid", "getppid"]
    calls = [(call,) for call in [*plain, "execve", "exit_group"]]
    calls += [("prlimit64", 0, 7, 1), ("ioctl", 0, 0x540E)]  # TIOCSCTTY
    assert_outcomes(compile_filter(name, host_writable=host_writable), dict.fromkeys(calls, REACHED))


@pytest.mark.parametrize("name", BUILT_IN)
def test_threads_and_subprocesses_work(name):
    child = run_with(
        compile_filter(name, host_writable=True),
        """
probe.load(program)
import subprocess, threading
threading.Thread(target=subprocess.run, args=(["sh", "-c", "echo hi | cat"],)).start()
""",
    )
    assert (child.stdout, child.stderr) == ("hi\n", "")


def test_a_listener_hears_of_eperm_refusals_only():
    child = run_with(
        notifying(compile_filter("default", host_writable=False)),
        f"""
import ctypes, fcntl, os, struct
listener = probe.libc.syscall(*probe.words({NUMBERS["seccomp"]}, 1, 8), probe.prepare(program))
if listener < 0:
    sys.exit(ctypes.get_errno())
if os.fork() == 0:
    for number in {NUMBERS["clone3"]}, 1000, {NUMBERS["setns"]}:
        probe.libc.syscall(*probe.words(number, {BAD_FD}, 0))
        print(ctypes.get_errno(), flush=True)
    os._exit(0)
notice = bytearray(80)
fcntl.ioctl(listener, 0xC0502100, notice)
identity, _, _, number = struct.unpack_from("QIIi", notice)
fcntl.ioctl(listener, 0xC0182101, struct.pack("QqiI", identity, 0, -{EPERM}, 0))
os.wait()
print(number)
""",
    )
    if child.returncode == 16:
        pytest.skip("the tests already run under a seccomp listener")
    *results, number = map(int, child.stdout.split())
    assert (results, call_name(number)) == ([ENOSYS, ENOSYS, EPERM], "setns")
