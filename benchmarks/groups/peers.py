"""jailer beside every other sandbox that is installed."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

import jailer

from ..baselines import BARE, COLD
from ..harness import PAUSE, TRUE, Bench, Skip, Trial, WrongResult, interleave, sustained, timed
from ..layers import PROBE, describe_layers
from ..peers import PEERS, make_rootfs
from ..tables import Table
from ..worker import Worker, start_worker

POOLED = "jailer.Pool"


def measure(bench: Bench) -> Iterator[Table]:
    bench.folder.chmod(0o755)  # some peers run as another user
    rootfs = make_rootfs(bench.folder / "rootfs")
    ours = _our_limits()
    layers, versions, skipped = {BARE: "none"}, {}, {}
    with contextlib.ExitStack() as stack:
        workers: dict[str, Worker] = {
            BARE: stack.enter_context(start_worker({"kind": "command", "prefix": []})),
            COLD: stack.enter_context(start_worker({"kind": "jailer"})),
        }
        layers[COLD] = layers[POOLED] = f"{describe_layers(*workers[COLD].look(PROBE))}; {ours}"
        for name, set_up in PEERS.items():
            folder = bench.folder / name
            folder.mkdir()
            try:
                peer = set_up(folder, rootfs)
                worker = stack.enter_context(peer.started(folder))
                worker.latency()
                layers[name] = f"{describe_layers(*worker.look(PROBE))}; {peer.also}"
            except (Skip, WrongResult) as reason:
                skipped[name] = str(reason)
            else:
                workers[name], versions[name] = worker, peer.find_version()
        pool = stack.enter_context(jailer.Pool())

        trials: dict[str, Trial] = {name: worker.latency for name, worker in workers.items()}
        trials[POOLED] = timed(lambda: pool.run(TRUE))
        samples = interleave(trials, bench.size(100, 5), warm_up=1, pause=PAUSE)
        notes = [
            f"{PAUSE * 1000:.0f} ms pass before each call. The pool builds its jails in that time.",
            "Namespaces, capabilities and seccomp were read from inside each sandbox.",
        ]
        title = "Latency: /bin/true from start to finish, called from Python"
        yield Table("latency", title, "ms", samples, notes, layers, skipped, versions).compare_all(COLD)

        threads, seconds = len(os.sched_getaffinity(0)), 0.2 if bench.quick else 0.5
        trials = {name: functools.partial(worker.rate, threads, seconds) for name, worker in workers.items()}
        trials[POOLED] = sustained(lambda: pool.run(TRUE), threads, seconds, lead_in=8)
        samples = interleave(trials, bench.size(3, 1), warm_up=0)
        title = f"Sustained rate from {threads} threads"
        notes = ["The pool's stock is used up before the clock starts, so building its jails is counted."]
        yield Table("rate", title, "runs/s", samples, notes).compare_all(COLD)


def _our_limits() -> str:
    enforced = jailer.run(TRUE, check=True).enforced
    limits = [f"{name} by {enforced[name]}" for name in ("memory", "pids") if enforced[name] != "none"]
    landlock = ["Landlock"] if enforced["landlock"] != "none" else []
    return "; ".join([*landlock, f"limits: {', '.join(['time', *limits])}"])
