"""Latency where a jail exists before the call. The group `rate` shows what building it ahead costs."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import jailer

from ..baselines import BARE, UNCAPTURED, bare, uncaptured
from ..harness import PAUSE, TRUE, Bench, burst, interleave, timed
from ..tables import Table, at_most

_PAUSED = f"{PAUSE * 1000:.0f} ms pass before each call, the baselines' too."


def measure(bench: Bench) -> Iterator[Table]:
    yield _with_pause(bench)
    yield _back_to_back(bench)
    yield _python(bench)


def _with_pause(bench: Bench) -> Table:
    with jailer.Pool() as pool, jailer.Sandbox() as box:
        trials = {
            UNCAPTURED: timed(uncaptured()),
            BARE: timed(bare()),
            "pool.run": timed(lambda: pool.run(TRUE)),
            "box.run": timed(lambda: box.run(TRUE)),
        }
        samples = interleave(trials, bench.size(300, 30), pause=PAUSE)
    table = Table("paused", "/bin/true in a jail built ahead", "ms", samples, [_PAUSED]).compare_all(BARE)
    return table.require("pool.run", at_most(1.1)).require("box.run", at_most(1.1))


def _back_to_back(bench: Bench) -> Table:
    with jailer.Sandbox() as box:
        calls = {UNCAPTURED: uncaptured(), BARE: bare(), "box.run": lambda: box.run(TRUE)}
        trials = {name: burst(call, 20) for name, call in calls.items()}
        samples = interleave(trials, bench.size(25, 5), warm_up=1)
    table = Table("back-to-back", "/bin/true in one sandbox, back to back", "ms", samples)
    table.notes.append("Bursts of 20 calls with no pause, so the sandbox has no idle time to prepare in.")
    return table.compare_all(BARE).require("box.run", at_most(1.6))


def _python(bench: Bench) -> Table:
    baseline, forked = "bare python -c pass", "pool.run_python, with preload"
    with jailer.Pool() as plain, jailer.Pool(preload=["json"]) as preloaded:
        trials = {
            baseline: timed(bare([sys.executable, "-c", "pass"])),
            "pool.run_python": timed(lambda: plain.run_python("pass")),
            forked: timed(lambda: preloaded.run_python("pass")),
        }
        samples = interleave(trials, bench.size(100, 20), pause=PAUSE)
    notes = [
        _PAUSED,
        "The preloaded module is json. Without preload, each call has an interpreter of its own.",
    ]
    table = Table("python", "An empty Python program", "ms", samples, notes)
    return table.compare_all(baseline).require(forked, at_most(0.2))
