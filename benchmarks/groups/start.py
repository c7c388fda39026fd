"""`run`, with every default layer and limit on. A process's first run and its later ones are timed apart.

To compare the first run with another version's, name that version's built checkout in JAILER_BENCH_EARLIER.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ..baselines import BARE, BUBBLEWRAP, COLD, UNCAPTURED, bare, bubblewrap, cold, uncaptured
from ..harness import Bench, interleave, timed
from ..tables import Table, at_least, at_most
from ..worker import start_worker

_EARLIER = "the same, in the earlier version"


def measure(bench: Bench) -> Iterator[Table]:
    yield _cold(bench)
    yield _without_launcher(bench)
    yield _many_mounts(bench)
    yield _large_caller(bench)
    yield _first_run(bench)


def _cold(bench: Bench) -> Table:
    skipped: dict[str, str] = {}
    calls = {UNCAPTURED: uncaptured(), BARE: bare(), **bubblewrap(skipped), COLD: cold()}
    samples = interleave({name: timed(call) for name, call in calls.items()}, bench.size(1500, 100))
    table = Table("cold", "A repeated run of /bin/true", "ms", samples, skipped=skipped).compare_all(BARE)
    if BUBBLEWRAP in samples:
        table.compare(COLD, BUBBLEWRAP, at_most(0.7), at_most(0.7, "p99 ratio"))
        table.notes.append("bubblewrap has all namespaces, and no limits or seccomp filter.")
    return table


def _without_launcher(bench: Bench) -> Table:
    usual, without = "with the lasting launcher", "JAILER_LAUNCHER=0"
    with (
        start_worker({"kind": "jailer"}) as one,
        start_worker({"kind": "jailer"}, env={**os.environ, "JAILER_LAUNCHER": "0"}) as other,
    ):
        samples = interleave({usual: one.latency, without: other.latency}, bench.size(300, 30))
    return Table("no-launcher", "What the lasting launcher saves", "ms", samples).compare(without, usual)


def _many_mounts(bench: Bench) -> Table:
    title, usual, more = "A repeated run on a host with many mounts", "the host's mounts", "1,000 more"
    if os.geteuid() != 0:
        return Table("mounts", title, "ms", {}, skipped={"all": "only root can add mounts"})
    python = ["unshare", "--mount", sys.executable]  # the mounts are in a namespace of the worker's own
    with (
        start_worker({"kind": "jailer"}, python) as one,
        start_worker({"kind": "jailer", "mounts": [str(bench.folder), 1000]}, python) as other,
    ):
        samples = interleave({usual: one.latency, more: other.latency}, bench.size(300, 30))
    return Table("mounts", title, "ms", samples).compare(more, usual, at_most(1.15))


def _large_caller(bench: Bench) -> Table:
    mebibytes = bench.size(2048, 256)
    small, large = "a small caller", f"a caller with {mebibytes:,} MiB and 8 threads"
    with (
        start_worker({"kind": "jailer"}) as from_small,
        start_worker({"kind": "jailer", "mebibytes": mebibytes, "threads": 8}) as from_large,
    ):
        samples = interleave({small: from_small.latency, large: from_large.latency}, bench.size(300, 30))
    table = Table("large-caller", "A repeated run from a large caller", "ms", samples)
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
    earlier = os.environ.get("JAILER_BENCH_EARLIER")
    if earlier:
        command = [sys.executable, "-c", programs[first]]
        trials[_EARLIER] = timed(bare(command, env={**environment, "PYTHONPATH": earlier}, cwd=earlier))
    table = Table("first-run", "In a new Python process", "ms", interleave(trials, bench.size(100, 8)))
    table.compare_all(baseline).require(first, at_most(4))
    return table.compare(_EARLIER, first, at_least(1)) if earlier else table
