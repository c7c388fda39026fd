"""Ends every process that a command started, and no other."""

from __future__ import annotations

import functools
import os

from ..._base.errors import SandboxClosedError
from ..._host.processes import kill_descendants
from ..wire.steps import CWD, Steps
from .instance import Jail
from .worker import Worker


def kill_tree(jail: Jail, worker: Worker, subreaper: int) -> bool:
    """One round of signals. True if no further round is needed."""
    if not jail.reused or not worker.executes:  # then the jail holds nothing else
        jail.tell(clearing())
        return True
    if worker.leaf:
        return worker.leaf.kill()
    if not subreaper:
        return False  # the worker has not said who it is yet
    try:
        proc = open_folder(jail, "/proc")
    except SandboxClosedError:
        return True
    try:
        return not kill_descendants(proc, subreaper)
    finally:
        os.close(proc)


@functools.cache
def clearing() -> Steps:
    return Steps().about("end every process").do("CLEAR").do("SEND", 0, 0)


def open_folder(jail: Jail, mount_point: str) -> int:
    """Init opens it, so it is for mount points only: the workload cannot put a link in their place."""
    steps = (
        Steps().about(f"open {mount_point}").do("OPEN", CWD, mount_point, os.O_PATH | os.O_CLOEXEC, 0, keep=1)
    )
    (handle,) = jail.ask(steps.do("SEND", 1, 1))
    try:
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle)
    except PermissionError:  # its mode shuts the owner out; whoever reads it has a way past that
        return os.dup(handle)
    finally:
        os.close(handle)
