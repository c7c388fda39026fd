import json
import os
import subprocess
import sys

import pytest
from cli.cli_rig import JAILER, PATIENCE, cli
from leftovers import eventually, marker, processes_with

import jailer
from jailer._cli.ps import own_jails
from jailer._host import running


def listed():
    return {entry["id"]: entry for entry in json.loads(cli("ps", "--json").stdout)["sandboxes"]}


def busy(box):
    code = "import time\nx = b'x' * (50 << 20)\nwhile time.process_time() < 0.3: pass\ninput('\\n')"
    process = box.spawn(["python3", "-c", code, "\x1b[2J"])
    process.stdout.readline()
    return process


@pytest.mark.parametrize("source", ["as the host has it", "/proc"])
@pytest.mark.guest
def test_usage(box, source, monkeypatch):
    if source == "/proc":
        monkeypatch.setattr(running, "_cgroups", lambda jail: (1, {}))
    with busy(box):
        (now,) = running.measure(jail for jail in own_jails() if jail.id == box.id).values()
    assert 50 << 20 < now.memory < 200 << 20 and 0.25 < now.cpu_seconds < 30 and now.pids in (1, 2)
    assert now.command[:2] == ["python3", "-c"] and not now.paused


@pytest.mark.cgroup
@pytest.mark.guest
def test_memory_comes_from_the_cgroup_which_counts_files_too(box):
    box.run("head -c 30000000 /dev/zero > /tmp/file", check=True)
    assert listed()[box.id]["memory"] >= 30_000_000


@pytest.mark.guest
def test_ps_lists_a_sandbox_while_it_lives(box):
    box.spawn(["sh", "-c", "echo; read x", "\x1b[2J\nforged"]).stdout.readline()
    assert listed()[box.id]["caller"] == os.getpid()
    (row,) = [line for line in cli("ps").stdout.splitlines() if box.id in line]
    assert "running" in row and row.endswith(r"\x1b[2J\nforged")
    box.close()
    assert box.id not in listed()


def test_a_workload_cannot_pass_for_a_jail(box):
    script = "printf jail-0123456789 > /proc/$$/comm; cat /proc/$$/comm; read x"
    assert box.spawn(script).stdout.readline() == "jail-0123456789\n"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as outsider:
        outsider.stdout.readline()
        ids = [jail.id for jail in own_jails()]
    assert "0123456789" not in ids and ids.count(box.id) == 1


# PID 1 of a new namespace, with a given uid, the name of a jail's init, and a caller's pid as its last word.
LOOKALIKE = """
import ctypes, os, sys
uid, flags, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
libc = ctypes.CDLL(None)
if flags & 0x10000000:
    os.setuid(uid)
assert libc.unshare(flags) == 0
if os.fork() == 0:
    if not flags & 0x10000000:
        os.setuid(uid)
    libc.prctl(15, name.encode())
    print(flush=True)
    sys.stdin.read()
else:
    os.wait()
"""
NEW_PIDS, NEW_USERS = 0x2000_0000, 0x1000_0000


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
@pytest.mark.parametrize(
    ("uid", "flags", "may_trace"),
    [
        (54321, NEW_PIDS | NEW_USERS, False),
        (0x7000_0001, NEW_PIDS | NEW_USERS, True),
        (0, NEW_PIDS, True),
    ],
    ids=["another user", "a user with an id like a jail's", "a container"],
)
def test_root_does_not_take_a_lookalike_for_its_jail(box, uid, flags, may_trace):
    arguments = map(str, (uid, flags, f"jail-{box.id}", os.getpid()))
    with subprocess.Popen([sys.executable, "-c", LOOKALIKE, *arguments], stdin=-1, stdout=-1) as lookalike:
        assert lookalike.stdout.readline() == b"\n"
        done = cli("kill", box.id, before=() if may_trace else ("setpriv", "--bounding-set=-sys_ptrace"))
        assert (done.returncode, done.stdout) == (0, f"{box.id}\n") and box.closed


def test_the_jails_of_a_preloaded_pool_are_listed():
    before = set(own_jails())
    with jailer.Pool(size=1, preload=["json"]):
        # One holds the interpreter, and the other's user namespace lies beneath that one's.
        assert eventually(lambda: sum(jail.caller == os.getpid() for jail in set(own_jails()) - before) >= 2)


def test_another_users_jails_are_not_listed(box, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    found = [jail.id for jail in own_jails()]
    monkeypatch.undo()
    assert box.id not in found


@pytest.mark.guest
def test_kill_ends_one_sandbox_with_its_forks(box):
    seconds = marker()
    process = box.spawn(f"for i in $(seq 200); do setsid sleep {seconds} & sleep 0.02; done; wait")
    assert eventually(lambda: processes_with(seconds))
    with jailer.Sandbox() as other:
        done = cli("kill", box.id[:9])
        assert (done.returncode, done.stdout) == (0, f"{box.id}\n")
        assert not processes_with(seconds)
        assert process.wait(PATIENCE).status == "killed"
        assert other.run("true").ok


@pytest.mark.guest
def test_kill_ends_a_paused_sandbox(nothing_left):
    with jailer.Sandbox() as box:
        process = busy(box)
        box.pause()
        assert listed()[box.id]["paused"]
        assert cli("kill", box.id).returncode == 0
        assert process.wait(PATIENCE).status == "killed"


def test_a_wrong_id_is_reported_and_spares_no_other(box):
    done = cli("kill", "nonesuch", box.id)
    assert (done.returncode, done.stdout) == (1, f"{box.id}\n")
    assert "nonesuch" in done.stderr and box.closed


def test_a_reused_pid_is_not_signalled(box):
    (jail,) = [jail for jail in own_jails() if jail.id == box.id]
    assert running.kill([jail._replace(started=jail.started - 1)]) == []
    assert box.run("true").ok


KILL_ALL = """
import contextlib, os, subprocess, sys, jailer
assert os.readlink("/proc/self") == "1"  # or --all would reach the host's jails
with contextlib.ExitStack() as stack:
    processes = [stack.enter_context(jailer.Sandbox()).spawn("sleep 50") for _ in range(3)]
    assert subprocess.run([*sys.argv[1:], "kill", ""], capture_output=True).returncode == 1
    assert not any(process.poll() for process in processes)
    print(len(subprocess.check_output([*sys.argv[1:], "kill", "--all"]).split()))
    print(*(process.wait(30).status for process in processes))
"""


def test_kill_all_in_a_pid_namespace_of_its_own(box):
    as_user = ["--map-current-user"] if os.geteuid() else []
    unshare = ["unshare", *as_user, "--pid", "--fork", "--kill-child", "--mount-proc"]
    output = subprocess.check_output([*unshare, sys.executable, "-c", KILL_ALL, *JAILER], timeout=PATIENCE)
    assert output.split() == [b"3", b"killed", b"killed", b"killed"]
    assert box.run("true").ok
