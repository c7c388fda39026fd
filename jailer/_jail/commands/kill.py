"""Ends every process that a command started, and no other."""

from __future__ import annotations

import os

from ..._base.errors import SandboxClosedError
from ..._host.processes import kill_descendants
from ..instance import Instance
from ..workers.worker import Worker


def kill_tree(jail: Instance, worker: Worker, *, shares_jail: bool) -> bool:
    """Send one round of signals. True if no further round is needed."""
    if not shares_jail:
        jail.clear(wait=False)
        return True
    if worker.cgroup:
        return worker.cgroup.kill()
    if not worker.parent:
        return False  # the worker has not named its subreaper yet
    try:
        proc = jail.open_folder("/proc")
    except SandboxClosedError:
        return True
    try:
        return not kill_descendants(proc, worker.parent)
    finally:
        os.close(proc)
