"""Starts a jail in the quickest way that works, and falls back to plainer ways where the host refuses."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from .._base.errors import SetupError
from .._base.forks import after_fork
from .._host.cgroups.parent import forget_parent
from .instance import Instance
from .setup.layout import WorkspaceNeeds
from .setup.plan import ParentNamespace, Plan
from .setup.survey import Avoid
from .spec import JailSpec
from .wire.failures import StepError

if TYPE_CHECKING:
    from .launcher import Launcher

# For "cgroup" it is to look afresh: whoever manages the parent cgroup may have reset its controllers.
_HAS_ALTERNATIVE = ("overlay", "idmap", "scope", "cgroup")
# Steps of these kinds can fail in a prepared tree, and yet succeed among the host's mounts.
_MAY_BE_THE_TREES = ("tree", "userns", "namespaces", "proc", "cgroup")

_last_start = -math.inf


def start_jail(
    spec: JailSpec,
    needs: WorkspaceNeeds,
    namespace: ParentNamespace | None,
    hold: Callable[[Instance], Instance],
    *,
    raw_socket: bool,
) -> None:
    """`hold` is given each instance before it starts, so that its owner can close it whatever happens."""
    launcher = _lasting_launcher(spec.pooled)
    if launcher and not raw_socket and _repeat(launcher, spec, needs, namespace, hold):
        return
    avoid: Avoid = frozenset()
    use_tree = True
    while True:
        scope = launcher.scope if launcher else None
        plan = Plan(spec, needs, raw_socket=raw_socket, namespace=namespace, scope=scope, avoid=avoid)
        recipe = plan.recipe() if launcher else None
        tree = launcher.tree_for(recipe) if launcher and recipe and use_tree else None
        instance, program = hold(Instance(plan)), plan.program(tree)
        try:
            instance.start(program, launcher.socket if launcher else None)
            if launcher and (tree or not recipe) and not avoid:
                launcher.remember(plan, program, instance.steps)
            return
        except SetupError:  # no step failed: a process has ended, or could not be started
            if launcher is None:
                raise
            instance.close()
            launcher.drop()
            launcher = None
        except StepError as error:
            instance.close()
            _, _, layer, subject = error.step
            if layer == "cgroup":
                forget_parent()
            if layer in _HAS_ALTERNATIVE and (layer, subject) not in avoid:
                avoid |= {(layer, subject)}
            elif launcher and recipe and tree and layer in _MAY_BE_THE_TREES:
                launcher.forget_tree(recipe, error.errno)
                use_tree = False
            elif launcher and layer in ("handover", "cgroup"):
                launcher.drop()
                launcher = None
            else:
                raise error.public() from None


def _repeat(
    launcher: Launcher,
    spec: JailSpec,
    needs: WorkspaceNeeds,
    namespace: ParentNamespace | None,
    hold: Callable[[Instance], Instance],
) -> bool:
    """Start the jail as an earlier one was started. If that fails, a new plan will find out why."""
    for template in launcher.templates:
        if repeated := template.repeat(spec, needs, namespace):
            instance = hold(Instance(repeated[0]))
            try:
                instance.start(repeated[1], launcher.socket, template.commands)
                return True
            except (SetupError, StepError):
                instance.close()
                launcher.forget(template)
                return False
    return False


def _lasting_launcher(pooled: bool) -> Launcher | None:
    """A process that starts one jail never imports the launcher. One that starts them rarely gets none."""
    global _last_start
    before, _last_start = _last_start, time.monotonic()
    if before == -math.inf and not pooled:
        return None
    launcher = _launcher_module()
    found: Launcher | None = launcher.find(may_start=pooled or _last_start - before < launcher.IDLE_SECONDS)
    return found


@functools.cache
def _launcher_module() -> ModuleType:
    from . import launcher

    return launcher


@after_fork
def _forget_in_child() -> None:
    global _last_start
    _last_start = -math.inf
