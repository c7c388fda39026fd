"""What a jail is told about itself: the generated part of /etc, and the environment."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable

from ..._base.names import GIT_DEFAULTS, HOME, HOSTNAME, JAIL_ID, RESOLV_CONF, USER
from ..._host.system import cpu_count
from ..._policy.limits import Limits

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_MAX_THREADS"),
    *("RAYON_NUM_THREADS", "GOMAXPROCS", "PYTHON_CPU_COUNT"),
)
_SHELL = "/bin/sh"
_POOLS_AT_ONCE = 4  # numpy, scipy and torch each bring a thread pool of their own


def generated_files() -> dict[str, bytes]:
    files = {
        "passwd": (
            "root:x:0:0:root:/root:/bin/sh\n"
            f"{USER}:x:{JAIL_ID}:{JAIL_ID}:{USER}:{HOME}:{_SHELL}\n"
            "nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
        ),
        "group": f"root:x:0:\n{USER}:x:{JAIL_ID}:\nnogroup:x:65534:\n",
        "hostname": f"{HOSTNAME}\n",
        "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "resolv.conf": RESOLV_CONF,
        "gitconfig": "".join(
            "[{}]\n\t{} = {}\n".format(*key.split("."), value) for key, value in GIT_DEFAULTS.items()
        ),
    }
    return {f"/etc/{name}": text.encode() for name, text in files.items()}


def machine_id(jail_id: str) -> str:
    """It begins with the jail's id, so that a template replaces it along with that."""
    return f"{jail_id}{_random_digits()}"[:32] + "\n"


@functools.cache
def _random_digits() -> str:
    return os.urandom(16).hex()


def base_environment(first_on_path: Iterable[str], path: str, limits: Limits) -> dict[str, str]:
    environment = {
        "PATH": ":".join(dict.fromkeys([*first_on_path, *path.split(":")])),
        "HOME": HOME,
        "USER": USER,
        "LOGNAME": USER,
        "SHELL": _SHELL,
        "TERM": "xterm",  # with "dumb", `clear` and `tput bold` fail
        "LANG": "C.UTF-8",
        "TMPDIR": "/tmp",
    }
    # Libraries start a thread for each of the host's CPUs, whatever the quota and the limit on threads.
    threads = cpus = cpu_count()
    if limits.pids is not None:
        threads = min(threads, max(1, limits.pids // _POOLS_AT_ONCE))
    if limits.cpus is not None:
        threads = min(threads, math.ceil(limits.cpus))
    if threads < cpus or limits.cpus is not None:
        environment |= dict.fromkeys(THREAD_COUNTS, str(threads))
    return environment


def java_options(memory: int) -> list[str]:
    """For a jail with no cgroup, where Java would begin with a 64th of the host's memory as its heap.
    Java announces the variable at every start, so it is set only where that would not fit."""
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return [f"-XX:MaxRAM={memory}"] if host_memory // 64 > memory // 2 else []
