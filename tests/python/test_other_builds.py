"""A Python that lacks the calls which conda's lacks."""

import subprocess
import sys

WITHOUT = """
import os, signal
del os.P_PIDFD, os.pidfd_open, os.memfd_create, signal.pidfd_send_signal
"""


def test_the_calls_are_made_through_libc():
    code = """
import subprocess
from jailer._base import syscalls
child = subprocess.Popen(["sleep", "30"])
pidfd, memfd = syscalls.pidfd_open(child.pid), syscalls.memfd_create("a")
syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
print(os.waitid(syscalls.P_PIDFD, pidfd, os.WEXITED).si_status, os.write(memfd, b"ab"))
print(os.get_inheritable(pidfd), os.get_inheritable(memfd))
try:
    syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
except ProcessLookupError:
    print("gone")
"""
    said = subprocess.check_output([sys.executable, "-c", WITHOUT + code], text=True)
    assert said.split() == ["9", "2", "False", "False", "gone"]


def test_jails_start_and_end(tmp_path):
    code = """
import jailer, sys
with jailer.Sandbox(workspace=sys.argv[1]) as box:
    print(box.run("sleep 30 & sleep 30", timeout=0.1).status.value, box.run("touch a").ok, *box.changes().added)
"""
    said = subprocess.check_output([sys.executable, "-c", WITHOUT + code, tmp_path], text=True)
    assert said.split() == ["timeout", "True", "a"]
