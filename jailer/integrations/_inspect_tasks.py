"""What Inspect knows of its tasks and does not tell a sandbox. It needs Inspect's private names."""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import NamedTuple

from inspect_ai._util.registry import is_registry_object, registry_find, registry_info, registry_lookup
from inspect_ai.util import SandboxEnvironmentSpec

from .. import Policy
from .._host.packages import packages_of


class RunningTask(NamedTuple):
    """The task for which a sandbox is being made."""

    run_dir: str  # where Inspect looks for a config
    source_dir: str | None  # where its @task function is defined
    declared: SandboxEnvironmentSpec | None  # by the task
    chosen: SandboxEnvironmentSpec | None  # after --sandbox, and before a sample's own


def running_task() -> RunningTask | None:
    """None outside an eval, and under a release of Inspect that keeps this elsewhere."""
    try:
        from inspect_ai._eval.task.enqueue import creator_attempt
        from inspect_ai._eval.task.util import task_run_dir

        attempt = creator_attempt()
        if attempt is None or (options := attempt.record.options) is None:
            return None
        task, run_dir, chosen = options.task, task_run_dir(options.task, options.eval_wd), options.sandbox
    except (ImportError, AttributeError):
        return None
    file = _file_of(registry_lookup("task", registry_info(task).name)) if is_registry_object(task) else None
    return RunningTask(run_dir, file and os.path.dirname(file), task.sandbox, chosen)


def without_tasks(policy: Policy) -> Policy:
    """Keeps the packages that define tasks out of a jail, since they hold the answers.

    Every task that is loaded counts, since one task may wrap another.
    """
    files = map(_file_of, registry_find(lambda info: info.type == "task"))
    return policy._withholding(packages_of(frozenset(filter(None, files))))


def _file_of(function: object) -> str | None:
    with contextlib.suppress(TypeError, OSError):  # it was defined in no file, as in a notebook
        file = inspect.getfile(inspect.unwrap(function))  # type: ignore[arg-type]
        return os.path.abspath(file) if os.path.isfile(file) else None
    return None
