"""The probes of `jailer selftest`. Each runs in a jail of its own, reaches only for what it was given,
and stops by itself if its wall is open."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from ..._policy.errors import JailerError, WeakerIsolationWarning
from ..._policy.policy import Policy
from . import isolation, limits, network
from .bench import Bench, Verdict

WALLS: dict[str, Callable[[Bench], Verdict]] = {
    "sibling folder": isolation.sibling_folder,
    "environment": isolation.environment,
    "loopback listener": network.loopback_listener,
    "unix socket": network.unix_socket,
    "read-only root": isolation.read_only_root,
    "memory": limits.memory,
    "pids": limits.pids,
    "cpus": limits.cpus,
    "cpu time": limits.cpu_time,
    "timeout": limits.timeout,
    "survivors": limits.survivors,
    "privileges": isolation.privileges,
    "refused calls": isolation.refused_calls,
    "unapproved host": network.unapproved_host,
    "secret": network.secret,
}


def try_walls(policy: Policy) -> dict[str, Verdict]:
    """Raises a JailerError if the policy cannot start a jail here at all."""
    with tempfile.TemporaryDirectory(prefix="jailer-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", WeakerIsolationWarning)  # the verdicts say it
        bench = Bench(policy, Path(folder))
        bench.ask("answer = True")
        return {name: _try(probe, bench) for name, probe in WALLS.items()}


def _try(probe: Callable[[Bench], Verdict], bench: Bench) -> Verdict:
    try:
        return probe(bench)
    except (JailerError, OSError) as error:
        return Verdict("error", str(error))
