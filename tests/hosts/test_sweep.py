"""On cgroup v1, a dead caller need not have shared all its cgroups with the caller that sweeps."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from host import cgroups
from leftovers import cgroups_of, eventually, launchers

import jailer
from jailer._jail import launcher
from jailer._jail.setup.plan import Plan
from jailer._jail.spec import JailSpec
from jailer._jail.wire.init_process import InitProcess

CALLER = """
import sys, jailer
with open(sys.argv[1] + "/cgroup.procs", "w") as file:
    file.write("0")
box = jailer.Sandbox(cpus=1)
print(box.run("echo ready").stdout, end="", flush=True)
sys.stdin.read()
"""


@pytest.mark.cgroup("memory", "pids", "cpu")
@pytest.mark.skipif(cgroups().version == 2, reason="cgroup v2 has one hierarchy")
@pytest.mark.parametrize("controller", ["memory", "cpu", "pids", "freezer"])
def test_a_caller_killed_in_another_cgroup_is_swept(controller):
    other = Path(cgroups().folders[controller], f"other-{os.getpid()}")
    other.mkdir()

    def inside():
        return [path for path in other.iterdir() if path.is_dir()]

    try:
        with subprocess.Popen([sys.executable, "-c", CALLER, other], stdin=-1, stdout=-1) as caller:
            assert caller.stdout.readline() == b"ready\n"
            assert jailer.run(["true"]).ok and inside()
            caller.kill()
        assert eventually(lambda: jailer.run(["true"]).ok and not inside() and not cgroups_of(caller.pid), 15)
    finally:
        eventually(lambda: not (other / "cgroup.procs").read_text())
        for folder, _, _ in os.walk(other, topdown=False):
            os.rmdir(folder)


@pytest.mark.cgroup
def test_a_plan_that_its_caller_gave_up_on_makes_no_cgroups(monkeypatch, nothing_left):
    """A caller waits a minute for a lasting launcher that is stopped. This one gives up at once."""
    monkeypatch.delenv("JAILER_LAUNCHER", raising=False)
    with jailer.Pool(size=1) as pool:
        pool.run(["true"])
    lasting = launcher.find(may_start=True)
    plan, init, stopped = Plan(JailSpec(jailer.Policy()), scope=lasting.scope), InitProcess(), launchers()
    try:
        for pid in stopped:
            os.kill(pid, signal.SIGSTOP)
        init.launch(plan.program(None), lasting=lasting.socket)
        init.let_go()
    finally:
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)
    assert jailer.run(["true"]).ok  # the launcher has now read both requests
    lasting.drop()
    assert eventually(lambda: not launchers())
