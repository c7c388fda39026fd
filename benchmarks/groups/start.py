"""A cold start: every default layer and limit on, and nothing built ahead."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ..baselines import BARE, BUBBLEWRAP, COLD, UNCAPTURED, bare, bubblewrap, cold, uncaptured
from ..harness import Bench, interleave, timed
from ..tables import Table, at_most
from ..worker import start_worker


def measure(bench: Bench) -> Iterator[Table]:
    yield _cold(bench)
    yield _large_caller(bench)
    yield _first_run(bench)


def _cold(bench: Bench) -> Table:
    skipped: dict[str, str] = {}
    calls = {UNCAPTURED: uncaptured(), BARE: bare(), **bubblewrap(skipped), COLD: cold()}
    samples = interleave({name: timed(call) for name, call in calls.items()}, bench.size(600, 100))
    table = Table("cold", "Cold start of /bin/true", "ms", samples, skipped=skipped).compare_all(BARE)
    if BUBBLEWRAP in samples:
        table.compare(COLD, BUBBLEWRAP, at_most(0.75), at_most(1, "p99 ratio"))
        table.notes.append("bubblewrap has all namespaces, and no limits or seccomp filter.")
    return table


def _large_caller(bench: Bench) -> Table:
    mebibytes = bench.size(2048, 256)
    small, large = "a small caller", f"a caller with {mebibytes:,} MiB and 8 threads"
    with (
        start_worker({"kind": "jailer"}) as from_small,
        start_worker({"kind": "jailer", "mebibytes": mebibytes, "threads": 8}) as from_large,
    ):
        samples = interleave({small: from_small.latency, large: from_large.latency}, bench.size(300, 30))
    table = Table("large-caller", "Cold start from a large caller", "ms", samples)
    table.notes.append("Each thread wakes 50 times a second.")
    return table.compare(large, small, at_most(1.2))


def _first_run(bench: Bench) -> Table:
    baseline, first = "import subprocess", "import jailer, and a first run"
    programs = {
        baseline: baseline,
        "import jailer": "import jailer",
        first: "import jailer; jailer.run(['/bin/true'], check=True)",
    }
    # An installed package has its bytecode compiled. The warm-up does that here.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(bench.folder), "PYTHONDONTWRITEBYTECODE": ""}
    trials = {
        name: timed(bare([sys.executable, "-c", code], env=environment)) for name, code in programs.items()
    }
    table = Table("first-run", "In a new Python process", "ms", interleave(trials, bench.size(50, 8)))
    return table.compare_all(baseline).require(first, at_most(4))
