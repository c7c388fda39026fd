"""The probes of `jailer selftest`. Each runs in a jail of its own, reaches only for what it was given,
and stops by itself if its wall is open."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from ..._base.errors import JailerError, WeakerIsolationWarning
from ..._policy.policy import Policy
from . import isolation, limits, network, root
from .harness import Harness, Verdict

WALLS: dict[str, Callable[[Harness], Verdict]] = {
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
    "crash handler": isolation.crash_handler,
    "unapproved host": network.unapproved_host,
    "secret": network.secret,
    "root: capabilities": root.capabilities,
    "root: host ids": root.host_ids,
    "root: mounts": root.mounts,
    "root: namespaces": root.namespaces,
    "root: init": root.init,
    "root: settings": root.settings,
    "root: limits": root.limits,
    "root: devices": root.devices,
    "root: network": root.network,
    "root: host folder": root.host_folder,
}


def try_walls(policy: Policy) -> dict[str, Verdict]:
    """Raises a JailerError if the policy cannot start a jail here at all."""
    with tempfile.TemporaryDirectory(prefix="jailer-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", WeakerIsolationWarning)  # the verdicts say it
        harness = Harness(policy, Path(folder))
        harness.ask("answer = True")
        no_root = _why_no_root(harness)
        return {
            name: Verdict("off", no_root) if no_root and name.startswith("root:") else _try(probe, harness)
            for name, probe in WALLS.items()
        }


def _why_no_root(harness: Harness) -> str | None:
    """Root's walls are tried under any policy, but one that has no root does not fail for the lack of it."""
    try:
        if not harness.policy.allow_root:
            harness.run("pass", user="root")
    except JailerError as error:
        return f"the policy has no root, and a jail with one did not start: {error}"
    return None


def _try(probe: Callable[[Harness], Verdict], harness: Harness) -> Verdict:
    try:
        return probe(harness)
    except (JailerError, OSError) as error:
        return Verdict("error", str(error))
