"""Make mixed run, Sandbox and Pool calls from several processes, and kill callers and launchers at random.

The exit code is 1 if a verdict was wrong, if a process or a cgroup was left, or if memory grew. The first
caller is never killed, so that its memory can be watched.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import ctypes
import itertools
import json
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jailer
from tests.leftovers import cgroups_of, children, eventually, launchers

from ..harness import CHECKOUT, TRUE

_PR_SET_CHILD_SUBREAPER = 36
_MOST_GROWTH = 4 << 20
_PATIENCE = 300


class Soak:
    """The callers, and all that they have reported. As a subreaper, it adopts whatever they leave."""

    def __init__(self, processes: int, seed: int) -> None:
        self._dice, self._seeds = random.Random(seed), itertools.count(seed * 1_000_000)
        self.pids: list[int] = []
        self.calls: collections.Counter[str] = collections.Counter()
        self.kills: collections.Counter[str] = collections.Counter()
        self.wrong: list[str] = []
        self.samples: list[tuple[int, int]] = []  # of the first caller: its memory and its descriptors
        self._callers = [self._start() for _ in range(processes)]

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", f"{__package__}.caller", str(next(self._seeds))]
        caller = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=CHECKOUT, bufsize=0
        )
        self.pids.append(caller.pid)
        return caller

    def run(self, calls: int, calls_between_kills: int) -> None:
        next_kill = calls_between_kills
        while self.calls.total() < calls:
            ready = select.select([caller.stdout for caller in self._callers], [], [], _PATIENCE)[0]
            if not ready or not all(self._hear(caller) for caller in self._callers if caller.stdout in ready):
                self.wrong.append("a caller ended by itself, or none has answered for minutes")
                return
            if self.calls.total() >= next_kill:
                next_kill += calls_between_kills
                self._kill_something()
                self._reap_orphans()

    def _hear(self, caller: subprocess.Popen[bytes]) -> bool:
        assert caller.stdout
        line = caller.stdout.readline()
        if not line.endswith(b"\n"):
            return False
        report = json.loads(line)
        self.calls.update(report["calls"])
        self.wrong += report["wrong"]
        if caller is self._callers[0]:
            self.samples.append((report["memory"], report["descriptors"]))
        return True

    def _kill_something(self) -> None:
        time.sleep(self._dice.uniform(0, 0.02))  # or it would always come just after a report
        at = self._dice.randrange(len(self._callers))
        if at and self._dice.random() < 0.3:
            self._callers[at].kill()
            self._finish(self._callers[at])
            self._callers[at] = self._start()
            self.kills["callers"] += 1
        # Only this process reaps its children, so none of these pids can have been given to another.
        for pid in launchers(self._callers[at].pid) & children():
            os.kill(pid, signal.SIGKILL)
            self.kills["launchers"] += 1

    def _finish(self, caller: subprocess.Popen[bytes]) -> None:
        assert caller.stdin
        with caller:
            caller.stdin.close()
            while self._hear(caller):
                pass

    def _reap_orphans(self) -> None:
        for pid in children() - {caller.pid for caller in self._callers}:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)

    def stop(self) -> None:
        while self._callers:
            self._finish(self._callers[-1])
            if self._callers.pop().returncode:
                self.wrong.append("a caller failed as it closed")

    def left(self) -> list[str]:
        """The processes and cgroups that remain, after one more run has swept up after the killed callers."""
        eventually(lambda: self._reap_orphans() or not children())
        processes = [f"process {pid}: {Path(f'/proc/{pid}/comm').read_text().strip()}" for pid in children()]
        jailer.run(TRUE, allow_weaker=["memory", "pids"], check=True)
        return [*processes, *(path for pid in self.pids for path in cgroups_of(pid))]


def _growth(samples: list[tuple[int, int]]) -> dict[str, Any]:
    """The second quarter against the last. In the first, the caller is still loading code."""
    quarter = max(1, len(samples) // 4)
    early, late = samples[quarter : 2 * quarter] or samples, samples[-quarter:]
    memory, descriptors = (
        [statistics.median_low(sample[column] for sample in part) for part in (early, late)]
        for column in (0, 1)
    )
    return {"memory": memory, "descriptors": descriptors}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--kill-every", type=int, default=500, metavar="CALLS")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args(argv)
    if min(arguments.calls, arguments.processes, arguments.kill_every) < 1:
        parser.error("--calls, --processes and --kill-every must be at least 1")
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        parser.error("this process could not become a subreaper")
    began, soak = time.monotonic(), Soak(arguments.processes, arguments.seed)
    try:
        soak.run(arguments.calls, arguments.kill_every)
    finally:
        soak.stop()
    left, growth = soak.left(), _growth(soak.samples or [(0, 0)])
    report = {"calls": soak.calls, "killed": soak.kills, "wrong": soak.wrong, "left": left, **growth}
    print(json.dumps({**report, "seconds": round(time.monotonic() - began)}, indent=1))
    return int(bool(soak.wrong or left) or growth["memory"][1] - growth["memory"][0] > _MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
