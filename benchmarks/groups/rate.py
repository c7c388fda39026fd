"""Sustained rates, in which all work counts: building jails ahead, and tearing them down."""

from __future__ import annotations

import gc
import importlib.util
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jailer
from tests.leftovers import Leftovers, eventually

from ..baselines import BARE, BUBBLEWRAP, COLD, bare, bubblewrap, cold
from ..harness import TRUE, Bench, Call, Trial, interleave, succeeded, sustained
from ..tables import Table, at_least, at_most

_POOL_SIZE = 4
_IMPORTS = "import numpy, pandas"


def measure(bench: Bench) -> Iterator[Table]:
    yield _starts(bench)
    yield _empty_python(bench)
    yield _preloaded(bench)
    yield _endurance(bench)


def _starts(bench: Bench) -> Table:
    skipped: dict[str, str] = {}
    crowds = {1: "1 thread", 2: "2 threads", 8: "8 threads"}
    seconds = 0.15 if bench.quick else 0.3
    with jailer.Pool(_POOL_SIZE) as pool:
        calls = {BARE: bare(), **bubblewrap(skipped), COLD: cold(), "pool.run": lambda: pool.run(TRUE)}
        trials = {
            f"{name}, {crowd}": sustained(call, threads, seconds, lead_in=2 * _POOL_SIZE)
            for threads, crowd in crowds.items()
            for name, call in calls.items()
        }
        samples = interleave(trials, bench.size(9, 2), warm_up=0)
    notes = [f"Each sample follows {2 * _POOL_SIZE} calls off the clock, which use up the pool's stock."]
    table = Table("starts", "Sustained runs of /bin/true", "runs/s", samples, notes, skipped=skipped)
    for crowd in crowds.values():
        baseline = f"{BARE if skipped else BUBBLEWRAP}, {crowd}"
        table.compare(
            f"{COLD}, {crowd}", baseline, *([at_least(1.4)] if crowd == crowds[2] and not skipped else [])
        )
        table.compare(f"pool.run, {crowd}", baseline)
    return table


def _empty_python(bench: Bench) -> Table:
    baseline, forked = "bare python -c pass", "pool.run_python, with preload"
    with jailer.Pool(_POOL_SIZE, preload=["json"]) as pool:
        trials = {
            baseline: sustained(bare([sys.executable, "-c", "pass"]), 2, 0.5, lead_in=2 * _POOL_SIZE),
            forked: sustained(lambda: pool.run_python("pass"), 2, 0.5, lead_in=2 * _POOL_SIZE),
        }
        samples = interleave(trials, bench.size(9, 2), warm_up=0)
    table = Table("empty-python", "Sustained empty Python programs, from 2 threads", "runs/s", samples)
    return table.compare(forked, baseline, at_least(1.2))


def _preloaded(bench: Bench) -> Table:
    title, calls = f"`{_IMPORTS}`, back to back", bench.size(500, 50)
    if missing := [name for name in ("numpy", "pandas") if not importlib.util.find_spec(name)]:
        return Table("preloaded", title, "runs/s", {}, skipped={"all": f"{missing[0]} is not installed"})
    baseline, forked = "bare python -c", f"pool.run_python with preload, {calls} calls"
    with jailer.Pool(_POOL_SIZE, preload=["numpy", "pandas"]) as pool:
        plain, preloaded = bare([sys.executable, "-c", _IMPORTS]), lambda: pool.run_python(_IMPORTS)
        for warm_up in (plain, preloaded):
            succeeded(warm_up())
        trials = {baseline: _counted(plain, bench.size(5, 2)), forked: _counted(preloaded, calls)}
        samples = interleave(trials, bench.size(3, 1), warm_up=0)
    return Table("preloaded", title, "runs/s", samples).compare(forked, baseline, at_least(10))


def _counted(call: Call, count: int) -> Trial:
    def trial() -> float:
        began = time.perf_counter()
        for _ in range(count):
            succeeded(call())
        return count / (time.perf_counter() - began)

    return trial


def _endurance(bench: Bench) -> Table:
    runs, before = bench.size(3000, 200), Leftovers.now()  # type: ignore[no-untyped-call]

    def problem(_: int) -> str | None:
        try:
            result = jailer.run(TRUE)
        except jailer.JailerError as error:
            return str(error)
        return None if result.ok else result.explain()

    with ThreadPoolExecutor(8) as threads:
        problems = [words for words in threads.map(problem, range(runs)) if words]
    for words in set(problems):
        print(words, file=sys.stderr)
    gc.collect()
    # A helper thread ends a moment after its last job.
    eventually(lambda: not before.added(), 5)  # type: ignore[no-untyped-call]
    left = before.added()
    counts = {"failed runs": len(problems)}
    counts |= {f"{kind} left": len(left.get(kind, ())) for kind in Leftovers._fields}
    samples = {name: [count] for name, count in counts.items()}
    table = Table("endurance", f"{runs:,} runs from 8 threads", "count", samples)
    for name in counts:
        table.require(name, at_most(0, "value"))
    return table
