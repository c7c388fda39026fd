"""Taking samples. Times on a shared machine drift, so whatever is compared is measured interleaved."""

from __future__ import annotations

import dataclasses
import random
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

CHECKOUT = Path(__file__).resolve().parent.parent
TRUE = ["/bin/true"]
PAUSE = 0.020  # between calls, where a pool needs to refill

# Does the work once, checks the outcome, and returns one sample or several.
Trial: TypeAlias = Callable[[], float | list[float]]
Call: TypeAlias = Callable[[], Any]
Check: TypeAlias = Callable[[Any], None]


class Skip(Exception):
    """This machine cannot make the measurement. The message says why."""


class WrongResult(Exception):
    """The work failed, so its time means nothing."""


@dataclasses.dataclass(frozen=True)
class Bench:
    """What a group is given. `folder` is its own, and is removed afterwards."""

    quick: bool
    folder: Path

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full


def need(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise Skip(f"{program} is not on PATH")


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise WrongResult(problem)


def succeeded(result: Any) -> None:
    """Takes a jailer.Result or a subprocess.CompletedProcess."""
    if hasattr(result, "returncode"):
        ok, code = result.returncode == 0, result.returncode
    else:
        ok, code = result.ok, result.exit_code
    if not ok:
        said = result.stderr or result.stdout or ""
        said = said.decode(errors="replace") if isinstance(said, bytes) else said
        raise WrongResult(f"exit code {code}: {said.strip()[-400:]}")


def timed(call: Call, check: Check = succeeded) -> Callable[[], float]:
    """Milliseconds for one call. The check is not on the clock."""

    def trial() -> float:
        began = time.perf_counter()
        result = call()
        elapsed = time.perf_counter() - began
        check(result)
        return elapsed * 1000

    return trial


def burst(call: Call, count: int) -> Trial:
    """Calls back to back. The first is dropped: it follows a pause, while other trials ran."""
    once = timed(call)
    return lambda: [once() for _ in range(count + 1)][1:]


def sustained(call: Call, threads: int, seconds: float, lead_in: int = 0) -> Trial:
    """Calls a second. `lead_in` calls come first, off the clock, to use up what was built ahead."""

    def trial() -> float:
        for _ in range(lead_in):
            succeeded(call())
        together = threading.Barrier(threads)

        def work(_: int) -> tuple[float, float, int]:
            together.wait()
            began, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - began < seconds:
                succeeded(call())
                calls += 1
            return began, time.perf_counter(), calls

        with ThreadPoolExecutor(threads) as executor:
            starts, ends, counts = zip(*executor.map(work, range(threads)), strict=True)
        return float(sum(counts) / (max(ends) - min(starts)))

    return trial


def interleave(
    trials: Mapping[str, Trial], rounds: int, *, warm_up: int = 3, pause: float = 0
) -> dict[str, list[float]]:
    """Each round runs every trial once, in a new order. `pause` comes before each, baselines too."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    order, shuffler = list(trials), random.Random(0)
    for number in range(-warm_up, rounds):
        shuffler.shuffle(order)
        for name in order:
            if pause:
                time.sleep(pause)
            try:
                taken = trials[name]()
            except WrongResult as error:
                raise WrongResult(f"{name}: {error}") from None
            if number >= 0:
                samples[name] += taken if isinstance(taken, list) else [taken]
    return samples
