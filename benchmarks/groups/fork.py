"""What a fork of a sandbox costs, beside the start of an empty one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

import jailer

from ..harness import TRUE, Bench, Skip, Trial, interleave, succeeded
from ..tables import Table, at_most

_EMPTY = "an empty start"
_FILL = """
import os
for number in range({files}):
    os.makedirs(str(number // 100), exist_ok=True)
    with open(f"{{number // 100}}/{{number}}", "wb") as file:
        file.write(os.urandom(8192))
"""


def measure(bench: Bench) -> Iterator[Table]:
    yield _forks(bench, "memory")
    yield _forks(bench, "disk")


def _until_first_command(start: Callable[[], jailer.Sandbox], command: list[str]) -> Trial:
    def trial() -> float:
        began = time.perf_counter()
        with start() as box:
            result = box.run(command)
            elapsed = time.perf_counter() - began
        succeeded(result)
        return elapsed * 1000

    return trial


def _forks(bench: Bench, storage: Literal["memory", "disk"]) -> Table:
    trials = {_EMPTY: _until_first_command(lambda: jailer.Sandbox(storage=storage), TRUE)}
    notes = []
    with contextlib.ExitStack() as stack:
        for files in (10, bench.size(20_000, 500)):
            try:
                box = stack.enter_context(jailer.Sandbox(storage=storage))
                succeeded(box.run_python(_FILL.format(files=files), timeout=None))
                fork = _until_first_command(box.fork, ["/bin/test", "-s", "0/0"])
                notes.append(f"The first fork of {files:,} files took {fork():,.0f} ms.")
            except jailer.UnsupportedError as error:
                raise Skip(str(error)) from None
            trials[f"a later fork, {files:,} files of 8 KiB"] = fork
        samples = interleave(trials, bench.size(200, 20))
    table = Table(
        f"fork-{storage}", f'A fork and its first command, storage="{storage}"', "ms", samples, notes
    )
    for name in trials.keys() - {_EMPTY}:
        table.compare(name, _EMPTY, at_most(2))
    return table
