"""RayPool on one node against a local Pool, on the same cores."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..baselines import bare
from ..harness import CHECKOUT, Bench, Skip, need, succeeded
from ..tables import Table, at_least


def measure(bench: Bench) -> Iterator[Table]:
    if not importlib.util.find_spec("ray"):
        raise Skip("Ray is not installed")
    if os.geteuid() != 0:
        raise Skip("keeping Ray off the host's network needs root")
    count, output = bench.size(300, 30), bench.folder / "samples.json"
    driver = [sys.executable, "-m", "benchmarks.ray_driver", str(count), str(bench.size(4, 1)), str(output)]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # the paths of Ray's sockets must be short
        # Without this file Ray would look for a cloud's metadata service, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "PATH": os.environ["PATH"],
            "JAILER_CGROUP": os.environ.get("JAILER_CGROUP", ""),
            **dict.fromkeys(("HOME", "RAY_TMPDIR"), home),
            "PYTHONPATH": str(CHECKOUT),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray to loopback
        }
        succeeded(bare([need("unshare"), "--net", *driver], cwd=CHECKOUT, env=env)())
    measured = json.loads(output.read_text())

    about = f"Ray {measured['version']}, a worker for each core. Both pools preload json, and limit memory."
    rate = Table("rate", f"map over {count} jobs", "jobs/s", measured["rate"], [about])
    notes = [
        "The whole host's CPU time, so it needs a quiet machine. Ray's idle processes count in every row.",
        "A million jobs need this figure times 0.278 in core-hours, besides their own work.",
    ]
    cpu = Table("cpu", "CPU time for each job", "ms", measured["cpu"], notes)
    for name in rate.samples:
        if name.startswith("Ray"):
            rate.compare(name, name.removeprefix("Ray"), at_least(0.7))
            cpu.compare(name, name.removeprefix("Ray"))
    yield from (rate, cpu)
