"""One caller of the soak. It makes mixed calls until its stdin ends, and reports on stdout, in JSON lines."""

from __future__ import annotations

import collections
import json
import os
import random
import select
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jailer

WAYS = {"run": 80, "pool.run": 25, "pool.run_python": 5, "box.run": 890}  # of each thousand calls
_CALLS_IN_A_REPORT, _CALLS_IN_A_SANDBOX = 50, 400
_IS_FRESH = "[ ! -e /tmp/used ] && : >/tmp/used || exit 99; "


class Job(NamedTuple):
    """A script for sh, and the verdict that it must get."""

    script: str
    status: str = "exited"
    exit_code: int = 0
    denials: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012


def choose_job(dice: random.Random, has_memory_cgroup: bool) -> Job:
    luck, code = dice.random(), dice.randrange(90)
    if luck < 0.002:
        return Job("sleep 20 & sleep 20", "timeout", 124, options={"timeout": 0.05})
    if luck < 0.003 and has_memory_cgroup:
        return Job(
            "exec dd if=/dev/zero of=/dev/null bs=64M count=1", "oom", 137, ("memory",), {"memory": "16M"}
        )
    if luck < 0.02:
        return Job("exec unshare -U true", exit_code=1, denials=("unshare",))
    if luck < 0.05:
        return Job("kill -TERM $$", "signaled", 143)
    return Job(f"exit {code}", exit_code=code)


class Caller:
    """Holds a sandbox and two pools, and checks each call's verdict."""

    def __init__(self, seed: int) -> None:
        self._dice = random.Random(seed)
        self._box, self._box_calls = jailer.Sandbox(), 0
        self._pool, self._preloaded = jailer.Pool(2), jailer.Pool(1, preload=["json"])
        self._has_memory_cgroup = self._box.enforced["memory"].startswith("cgroup")

    def call(self) -> tuple[str, str | None]:
        """The way in which it called, and what was wrong, if anything."""
        (way,) = self._dice.choices(list(WAYS), list(WAYS.values()))
        job, word = choose_job(self._dice, self._has_memory_cgroup), f"{self._dice.getrandbits(64):x}"
        script = f"{'' if way == 'box.run' else _IS_FRESH}echo {word}; {job.script}"
        try:
            result = self._runner(way)(["/bin/sh", "-c", script], **job.options)
        except Exception as error:
            return way, f"{way} of {job.script!r} raised {error!r}"
        got = (result.status, result.exit_code, tuple(denial.target for denial in result.denials))
        # On a busy machine, a short timeout can come before the first word.
        said_it = result.stdout == f"{word}\n" or (job.status == "timeout" and not result.stdout)
        return way, None if got == job[1:4] and said_it else f"{way} of {job.script!r} gave {result!r}"

    def _runner(self, way: str) -> Callable[..., jailer.Result]:
        if way == "pool.run_python":
            code = "import os; os.execv('/bin/sh', {!r})"
            return lambda argv, **options: self._preloaded.run_python(code.format(argv), **options)
        if way == "box.run":
            self._box_calls += 1
            if self._box_calls % _CALLS_IN_A_SANDBOX == 0:
                self._box.close()
                self._box = jailer.Sandbox()
            return self._box.run
        return jailer.run if way == "run" else self._pool.run

    def close(self) -> None:
        for held in (self._box, self._pool, self._preloaded):
            held.close()


def main(seed: int) -> None:
    warnings.simplefilter("ignore", jailer.WeakerIsolationWarning)
    caller = Caller(seed)
    while not select.select([sys.stdin], [], [], 0)[0]:
        ways, problems = zip(*(caller.call() for _ in range(_CALLS_IN_A_REPORT)), strict=True)
        with open("/proc/self/statm") as numbers:
            memory = int(numbers.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        report = {"calls": collections.Counter(ways), "wrong": [*filter(None, problems)], "memory": memory}
        print(json.dumps({**report, "descriptors": len(os.listdir("/proc/self/fd"))}), flush=True)
    caller.close()


if __name__ == "__main__":
    main(int(sys.argv[1]))
