"""What the audit record costs to write and to verify."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import jailer
from jailer._audit.record import Chain, encode

from ..baselines import BUBBLEWRAP, bubblewrap, cold
from ..footprint import peak_mebibytes
from ..harness import TRUE, Bench, expect, interleave, timed
from ..tables import Table, at_most

_CHAIN_FIELDS = {"seq", "time", "sandbox", "event", "hash"}


def measure(bench: Bench) -> Iterator[Table]:
    yield from _writing(bench)
    yield _verifying(bench)


def _writing(bench: Bench) -> Iterator[Table]:
    skipped: dict[str, str] = {}
    folder, rounds = bench.folder / "records", bench.size(300, 30)
    calls = {"plain": cold(), "audited": cold(audit=folder), **bubblewrap(skipped)}
    samples = interleave({name: timed(call) for name, call in calls.items()}, rounds)
    expect(len(list(folder.glob("*.jsonl"))) >= rounds, "some audited runs left no record")
    table = Table("audited", "An audited cold start", "ms", samples, skipped=skipped)
    table.compare("audited", "plain", at_most(1.15))
    if BUBBLEWRAP in samples:
        table.compare("plain", BUBBLEWRAP, at_most(0.75))
    yield table


def _verifying(bench: Bench) -> Table:
    jailer.run(TRUE, audit=bench.folder / "one", check=True)
    [small] = (bench.folder / "one").glob("*.jsonl")
    commands = bench.size(100_000, 10_000)
    huge = _repeat_commands(small, bench.folder / "huge.jsonl", commands)
    names = "a record of 1 command", f"a record of {commands:,} commands ({huge.stat().st_size >> 20} MiB)"
    trials = {
        name: functools.partial(peak_mebibytes, "audit", "verify", path)
        for name, path in zip(names, (small, huge), strict=True)
    }
    samples = interleave(trials, bench.size(2, 1), warm_up=0)
    table = Table("verify", "Peak memory of `jailer audit verify`", "MiB", samples)
    table.notes.append("The target is constant memory. The bound on the ratio leaves room for noise.")
    return table.compare(names[1], names[0], at_most(1.1))


def _repeat_commands(real: Path, path: Path, times: int) -> Path:
    """A real record, with all between its start and its end repeated, and chained anew."""
    events = [json.loads(line) for line in real.read_bytes().splitlines()]
    start, *middle, end = (
        (event["event"], encode({name: value for name, value in event.items() if name not in _CHAIN_FIELDS}))
        for event in events
    )
    chain = Chain(events[0]["sandbox"])
    with path.open("wb") as file:
        file.writelines(chain.line(*event) for event in [start, *middle * times, end])
    return path
