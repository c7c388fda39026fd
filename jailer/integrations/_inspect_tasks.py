"""Keeps the packages that define Inspect's tasks out of a jail, since they hold the answers."""

from __future__ import annotations

import contextlib
import inspect
import os

from inspect_ai._util.registry import registry_find

from .. import Policy
from .._host.packages import packages_of


def without_tasks(policy: Policy) -> Policy:
    """Every task that is loaded counts: a sandbox is told only a name, and one task may wrap another."""
    files = set()
    for task in registry_find(lambda info: info.type == "task"):
        with contextlib.suppress(TypeError, OSError):  # it was defined in no file, as in a notebook
            files.add(inspect.getfile(inspect.unwrap(task)))  # type: ignore[arg-type]
    return policy._withholding(packages_of(frozenset(filter(os.path.isfile, files))))
