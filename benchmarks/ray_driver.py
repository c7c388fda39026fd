"""The measuring side of the group `ray`, which starts it in a network namespace of its own.

Arguments: jobs in each sample, rounds, and the file for the samples.
"""

from __future__ import annotations

import collections
import fcntl
import json
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jailer

from .harness import TRUE, Trial, expect, interleave, succeeded

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _busy_seconds() -> float:
    """Of the whole host: much of a jail's cost is in kernel threads, which no process is charged for."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def _compare(pools: dict[str, Any], count: int, rounds: int) -> dict[str, dict[str, list[float]]]:
    cpu: dict[str, list[float]] = collections.defaultdict(list)

    def mapping(name: str, results: Callable[[], Iterable[jailer.Result]]) -> Trial:
        def trial() -> float:
            began, busy, done = time.perf_counter(), _busy_seconds(), 0
            for result in results():
                succeeded(result)
                done += 1
            elapsed = time.perf_counter() - began
            expect(done == count, f"{done} results for {count} jobs")
            cpu[name].append((_busy_seconds() - busy) / count * 1000)
            return count / elapsed

        return trial

    def trials_of(label: str, pool: Any) -> dict[str, Trial]:
        works = {
            f"{label}, /bin/true": lambda: pool.map([TRUE] * count),
            f"{label}, empty Python program": lambda: pool.map(["pass"] * count, python=True),
        }
        return {name: mapping(name, work) for name, work in works.items()}

    trials = {name: trial for label, pool in pools.items() for name, trial in trials_of(label, pool).items()}
    rates = interleave(trials, rounds, warm_up=1)
    return {"rate": rates, "cpu": {name: cpu[name][-rounds:] for name in rates}}


def main(count: int, rounds: int, output: Path) -> None:
    ours, parents = (os.readlink(f"/proc/{pid}/ns/net") for pid in ("self", os.getppid()))
    expect(ours != parents, "this must run in a network namespace of its own")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

    import ray

    from jailer.integrations.ray import RayPool

    cores = len(os.sched_getaffinity(0))
    # A worker declares its policy's memory to Ray, and there must be room for one on each core.
    policy = jailer.Policy(memory="256M")
    ray.init(
        address="local",
        num_cpus=cores,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        with (
            jailer.Pool(2 * cores, preload=["json"], policy=policy) as local,
            RayPool(cores, preload=["json"], policy=policy, patience=60) as spread,
        ):
            deadline = time.monotonic() + 60
            while spread.workers < cores:
                expect(time.monotonic() < deadline, f"only {spread.workers} of {cores} workers started")
                time.sleep(0.1)
            samples = _compare({"Pool": local, "RayPool": spread}, count, rounds)
    finally:
        ray.shutdown()
    output.write_text(json.dumps({**samples, "version": ray.__version__}))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
