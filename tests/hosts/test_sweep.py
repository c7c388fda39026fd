"""On cgroup v1, a dead caller need not have shared all its cgroups with the caller that sweeps."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from host import cgroups
from leftovers import cgroups_of, eventually

import jailer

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
