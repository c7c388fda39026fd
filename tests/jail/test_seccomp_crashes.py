"""A crash in a jail starts no handler on the host, whatever the program does to its core limit."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jailer

LOWER = """
import ctypes, os, resource, subprocess
zero, core = (0, 0), resource.RLIMIT_CORE
resource.setrlimit(core, zero)
resource.prlimit(0, core, zero)
resource.prlimit(os.getpid(), core, zero)
setrlimit = {"x86_64": 160, "aarch64": 164}[os.uname().machine]  # libc calls prlimit64 instead
assert ctypes.CDLL(None).syscall(setrlimit, core, bytes(16)) == 0
subprocess.run(["prlimit", "--core=0", f"--pid={os.getpid()}"], check=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
print(resource.getrlimit(core), resource.getrlimit(resource.RLIMIT_NOFILE))
"""
LOWERED = "(1, 1) (50, 50)\n"


@pytest.mark.parametrize("options", [{}, {"seccomp": "strict"}, {"max_denials": 1}], ids=str)
def test_lowering_the_core_limit_succeeds_and_leaves_it_at_1(options):
    result = jailer.run_python(LOWER, **options)
    assert (result.stdout, result.stderr, list(result.denials)) == (LOWERED, "", [])


def test_under_a_users_own_profile(tmp_path):
    (tmp_path / "all.json").write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW"}))
    assert jailer.run_python(LOWER, seccomp=tmp_path / "all.json").stdout == LOWERED


def test_in_a_preloaded_fork():
    with jailer.Pool(size=1, preload=["json"]) as pool:
        assert pool.run_python(LOWER).stdout == LOWERED


def test_in_a_sandboxs_shell(box):
    assert "1 1 bytes" in " ".join(box.run("ulimit -c 0 && grep core /proc/self/limits").stdout.split())


def test_a_caller_whose_hard_limit_is_0_gives_its_jails_1_if_it_may():
    code = f"import jailer\nfor _ in range(4): print(jailer.run_python({LOWER!r}).stdout, end='')"
    may_raise = subprocess.run(["sh", "-c", "ulimit -c 0; ulimit -c 1"], capture_output=True).returncode == 0
    said = subprocess.check_output(["prlimit", "--core=0", sys.executable, "-c", code], text=True)
    assert said == 4 * (LOWERED if may_raise else "(0, 0) (50, 50)\n")


@pytest.mark.guest
@pytest.mark.skipif(
    os.environ.get("JAILER_TEST_HOST") != "root", reason="only the guest's root may set core_pattern"
)
def test_the_hosts_handler_does_not_run(tmp_path):
    settings = {
        Path("/proc/sys/kernel/core_pattern"): f"|/bin/touch {tmp_path}/%s",
        Path("/proc/sys/kernel/core_pipe_limit"): "1",  # a crash then lasts until its handler has ended
    }
    before = {path: path.read_text() for path in settings}
    try:
        for path, value in settings.items():
            path.write_text(value)
        result = jailer.run("ulimit -c 0 && kill -SEGV $$")
        os.system("ulimit -c 0 && kill -ABRT $$")
    finally:
        for path, value in before.items():
            path.write_text(value)
    assert result.signal == signal.SIGSEGV
    assert os.listdir(tmp_path) == [str(signal.SIGABRT.value)], "it runs for the host's crash alone"
