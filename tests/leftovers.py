"""What this process holds on the host, so that a test can see whether a jail left anything."""

import contextlib
import gc
import glob
import os
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from host import cgroups


def cgroups_of(pid):
    """From a login, they may lie in the scope of a lasting launcher."""
    folders = [
        f"{glob.escape(f)}{inner}" for f in cgroups().folders.values() for inner in ("", "/jailer-launcher-*")
    ]
    return {path for folder in set(folders) for path in glob.glob(f"{folder}/jailer-*-{pid}-*-*")}


def children():
    found = set()
    for path in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError):
            found.update(map(int, Path(path).read_text().split()))
    return found


def _working_for(caller, name):
    """jailer's live processes that have this name, as {pid: their status}. Each names its caller last."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as comm:
            if comm.read().startswith(name) and Path(f"/proc/{pid}/cmdline").read_bytes().endswith(
                b"\0%d\0" % caller
            ):
                rows = Path(f"/proc/{pid}/status").read_text().splitlines()
                found[int(pid)] = {row.split()[0]: row.split()[1:] for row in rows}
    return found


def launchers(caller=None):
    """The lasting launchers of a caller, without the forks that they make for each jail."""
    found = _working_for(caller or os.getpid(), b"jailer-launcher")
    return {pid for pid, status in found.items() if int(status["PPid:"][0]) not in found}


def jails():
    """The inits of this process's jails, and dead ones among its children that it has not reaped."""
    found = {
        pid for pid, status in _working_for(os.getpid(), b"jail-").items() if status["NSpid:"][-1] == "1"
    }
    for pid in children():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith("jail-"):
                found.add(pid)
    return found


def descriptors():
    """All but the lasting launcher's socket and the subordinate ids' namespace, which outlive a call."""
    launcher = getattr(sys.modules.get("jailer._jail.launcher"), "_current", None)
    namespaces = getattr(sys.modules.get("jailer._host.as_owner"), "_namespaces", {}).values()
    kept = {fd.number for fd in (*namespaces, launcher and launcher.socket) if fd}
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if int(name) not in kept:
                found.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return found


def marker():
    """An argument for `sleep` by which a process can be found from the host. It ends by itself."""
    return f"99.{uuid.uuid4().int % 10**12}"


def processes_with(text):
    found = []
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if text.encode() in Path(path).read_bytes().split(b"\0"):
                found.append(int(path.split("/")[2]))
    return found


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value


class Leftovers(NamedTuple):
    descriptors: set
    children: set
    threads: set
    cgroups: set
    mounts: set

    @classmethod
    def now(cls):
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("jailer")}
        mounts = set(Path("/proc/self/mountinfo").read_text().splitlines())
        return cls(descriptors(), children() | jails(), threads, cgroups_of(os.getpid()), mounts)

    def added(self):
        pairs = zip(self._fields, self, self.now(), strict=True)
        return {name: after - before for name, before, after in pairs if after - before}

    def assert_nothing_added(self):
        if self.added():  # a helper thread ends a moment after its last job
            gc.collect()
            eventually(lambda: not self.added(), 5)
        assert self.added() == {}, self.added()
