"""The calls that most groups compare: jailer, a bare subprocess and bubblewrap."""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jailer

from .harness import TRUE, Call, Skip, WrongResult, need, succeeded

SYSTEM_FOLDERS = [path for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64") if os.path.exists(path)]

BARE, UNCAPTURED, BUBBLEWRAP, COLD = (
    "bare subprocess",
    "bare, output not captured",
    "bubblewrap",
    "jailer.run",
)


def bare(command: Sequence[str | Path] = TRUE, **options: Any) -> Call:
    """It captures output, as jailer does."""
    return functools.partial(subprocess.run, command, capture_output=True, **options)


def uncaptured() -> Call:
    return functools.partial(subprocess.run, TRUE)


def cold(**options: Any) -> Call:
    return functools.partial(jailer.run, TRUE, **options)


def bubblewrap_prefix() -> list[str]:
    """All namespaces, the host's system folders read-only, no limits and no seccomp filter."""
    command = [need("bwrap"), "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for path in SYSTEM_FOLDERS:
        command += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
        )
    return [*command, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--"]


def bubblewrap(skipped: dict[str, str]) -> dict[str, Call]:
    """The call under its name, or nothing and a reason in `skipped`."""
    try:
        call = bare([*bubblewrap_prefix(), *TRUE])
        succeeded(call())
    except (Skip, WrongResult) as reason:
        skipped[BUBBLEWRAP] = str(reason)
        return {}
    return {BUBBLEWRAP: call}
