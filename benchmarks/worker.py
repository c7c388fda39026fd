"""A process that times calls on request, for callers that cannot be the benchmark's own process.

It takes its job as JSON on the command line. Each line on stdin is a request, answered by a line on stdout.
A peer's own Python may run it, so it imports only the standard library until the job says more.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .harness import CHECKOUT, TRUE, WrongResult, expect, succeeded, sustained, timed

UNIQUE = "{unique}"  # in a job's command, replaced at each call: runtimes want a name for each container

Runner = Callable[[Sequence[str]], Any]


class Worker:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def latency(self, command: Sequence[str] = TRUE) -> float:
        return float(self._ask("latency", command))

    def rate(self, threads: int, seconds: float) -> float:
        return float(self._ask("rate", threads, seconds))

    def look(self, command: Sequence[str]) -> list[str]:
        """What a command prints outside the sandbox, and inside it."""
        return list(self._ask("look", command))

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), json.dumps(request).encode() + b"\n")
        line = self._process.stdout.readline()
        expect(line, "its worker process ended")
        answer = json.loads(line)
        if "error" in answer:
            raise WrongResult(answer["error"])
        return answer["value"]


@contextlib.contextmanager
def start_worker(
    job: Mapping[str, Any], python: Sequence[str] = (sys.executable,), env: Mapping[str, str] | None = None
) -> Iterator[Worker]:
    command = [*python, "-m", "benchmarks.worker", json.dumps(job)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=CHECKOUT, env=env) as process:
        yield Worker(process)


def _runner(job: Mapping[str, Any]) -> Runner:
    if job["kind"] == "jailer":
        import jailer

        return jailer.run
    if job["kind"] == "sandlock":
        return _sandlock(job["readable"])
    names = (f"jailer-bench-{job.get('tag', '')}-{number}" for number in itertools.count())
    lock = threading.Lock()

    def run(command: Sequence[str]) -> Any:
        with lock:
            name = next(names)
        prefix = [word.replace(UNIQUE, name) for word in job["prefix"]]
        if job["kind"] == "bundle":  # the command is in the bundle; there is one for each that is run
            prefix, command = [*prefix, "--bundle", job["bundles"][command[0]], name], []
        return subprocess.run([*prefix, *command], stdin=subprocess.DEVNULL, capture_output=True)

    return run


def _sandlock(readable: list[str]) -> Runner:
    from sandlock import Sandbox  # type: ignore[import-not-found]

    def run(command: Sequence[str]) -> Any:
        result = Sandbox(fs_readable=readable).run(command)
        code = 0 if result.success else result.exit_code or 1
        return subprocess.CompletedProcess(command, code, result.stdout, result.stderr or result.error)

    return run


def _wake_often() -> None:
    """Like an agent's threads: mostly waiting. One that never waits would measure only the GIL."""
    while True:
        time.sleep(0.02)


def _add_mounts(folder: str, count: int) -> None:
    """For a worker in a mount namespace of its own."""
    import ctypes

    for point in (folder, *(f"{folder}/{number}" for number in range(count - 1))):
        os.makedirs(point, exist_ok=True)
        expect(ctypes.CDLL(None).mount(b"tmpfs", os.fsencode(point), b"tmpfs", 0, None) == 0, "mount failed")


def _answer(run: Runner, request: str, *arguments: Any) -> object:
    if request == "latency":
        return timed(lambda: run(*arguments))()
    if request == "rate":
        return sustained(lambda: run(TRUE), *arguments)()
    results = subprocess.run(arguments[0], capture_output=True), run(arguments[0])
    for result in results:
        succeeded(result)
    return [os.fsdecode(result.stdout) for result in results]


def _serve(job: Mapping[str, Any]) -> None:
    run = _runner(job)
    held = [bytearray(b"x") * 2**20 for _ in range(job.get("mebibytes", 0))]
    for _ in range(job.get("threads", 0)):
        threading.Thread(target=_wake_often, daemon=True).start()
    if mounts := job.get("mounts"):
        _add_mounts(*mounts)
    if folder := job.get("folder"):
        os.chdir(folder)
    if user := job.get("user"):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for line in sys.stdin:
        try:
            answer = {"value": _answer(run, *json.loads(line))}
        except Exception as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)
    del held


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
