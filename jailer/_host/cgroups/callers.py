"""Moves the processes of a delegated cgroup one level down, since a v2 cgroup that holds a process cannot
hand controllers to the jails' cgroups."""

from __future__ import annotations

import atexit
import contextlib
import os

from .. import pseudo

LEAF = "callers"
_ROUNDS = 20  # a process may fork before it is moved


def move_down(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.mkdir(f"{folder}/{LEAF}", 0o755)
    for _ in range(_ROUNDS):
        if not (pids := pseudo.read_or(f"{folder}/cgroup.procs").split()):
            return
        for pid in pids:
            with contextlib.suppress(OSError):
                pseudo.write(f"{folder}/{LEAF}/cgroup.procs", pid)


def release_at_exit(folder: str, controllers: tuple[str, ...]) -> None:
    """systemd starts a service's next command, as after ExecStartPre=, in the top cgroup. The kernel refuses
    that while the cgroup hands controllers down."""
    atexit.unregister(_release)
    atexit.register(_release, folder, controllers)


def _release(folder: str, controllers: tuple[str, ...]) -> None:
    """The kernel refuses this while a jail uses a controller, so no jail can lose its limits."""
    others, pid = set(pseudo.read_or(f"{folder}/{LEAF}/cgroup.procs").split()), str(os.getpid())
    while pid in others:  # this process, and those that wait for it
        others.remove(pid)
        pid = "".join(pseudo.stat_fields(pseudo.read_or(f"/proc/{pid}/stat"))[1:2])
    if all(pseudo.read_or(f"/proc/{pid}/comm") in ("jailer-launcher\n", "") for pid in others):
        with contextlib.suppress(OSError):
            pseudo.write(f"{folder}/cgroup.subtree_control", " ".join(f"-{name}" for name in controllers))
