"""What this process holds on the host, so that a test can see whether a jail left anything."""

import contextlib
import gc
import glob
import os
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from host import cgroups


def cgroups_of(pid):
    folders = set(cgroups().folders.values())
    return {path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/jailer-*-{pid}-*-*")}


def children():
    found = set()
    for path in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError):
            found.update(map(int, Path(path).read_text().split()))
    return found


def jails():
    """The inits among this process's children, dead ones that it has not reaped too."""
    found = set()
    for pid in children():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith("jail-"):
                found.add(pid)
    return found


def descriptors():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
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
        return cls(descriptors(), children(), threads, cgroups_of(os.getpid()), mounts)

    def added(self):
        pairs = zip(self._fields, self, self.now(), strict=True)
        return {name: after - before for name, before, after in pairs if after - before}

    def assert_nothing_added(self):
        if self.added():  # a helper thread ends a moment after its last job
            gc.collect()
            eventually(lambda: not self.added(), 5)
        assert self.added() == {}
