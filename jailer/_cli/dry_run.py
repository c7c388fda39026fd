"""jailer run --dry-run: the plan that a run would follow, in the words of its own steps."""

from __future__ import annotations

import contextlib
import os
import shlex

from .._base.units import format_size
from .._jail.commands.worker import Confinement
from .._jail.setup.plan import Plan
from .._jail.wire.steps import in_words
from .._policy.policy import Policy
from .._policy.profiles import profile_path
from .._policy.values import DEFAULT
from .._sandbox.resolve import Furnishing
from .messages import harmless, print_json

_SIZES = ("memory", "stack", "file_size", "tmp_size", "disk", "max_output")
_TIMES = ("timeout", "cpu_time")


def show_plan(policy: Policy, command: list[str], *, cwd: str | None, as_json: bool) -> None:
    if policy.audit is not None:
        from .._audit.folder import check_folder

        check_folder(policy, policy.audit)
    # Opening an image may pull it, so a folder of jailer's own stands in for its root.
    stand_in = os.path.realpath(profile_path("apparmor"))
    with contextlib.closing(Furnishing(policy.replace(image=None))) as furnishing:
        extras = furnishing.prepare(None, lambda decision: None)
        plan = Plan(policy, extras._replace(rootfs=stand_in) if policy.image else extras, lasting=True)
        jail = in_words(plan.steps())
    if policy.image:
        jail = [line.replace(stand_in, f"the image {policy.image}") for line in jail]
    sections = {
        "jail": [*jail, *_furnishings(plan)],
        "command": _command(plan, command, cwd),
        "limits": _limits(plan, streaming=not as_json),
    }
    if as_json:
        print_json({**sections})
        return
    for title, lines in sections.items():
        print(f"{title}:", *(f"  {harmless(line)}" for line in lines), sep="\n")


def _furnishings(plan: Plan) -> list[str]:
    policy = plan.policy
    lines = [f"hide {pattern} in the workspace" for pattern in policy.hide]
    lines += [f"leave {pattern} out of the changes" for pattern in policy.ignore_changes]
    lines += ["leave untracked paths that git ignores out of the changes"] * policy.gitignore
    lines += ["give git the caller's name and e-mail address"] * ("git" in policy.toolchains)
    lines += ["create a venv"] * policy.venv
    lines += [f"let it reach {rule!r}" for rule in policy.allow_hosts] or ["let it reach no host"]
    lines += [f"resolve {name} to {address}" for name, address in policy.resolve.items()]
    lines += [f"send {name} to {', '.join(secret.hosts)} only" for name, secret in policy.secrets.items()]
    return lines + [f"write a record to {policy.audit}"] * (policy.audit is not None)


def _command(plan: Plan, command: list[str], cwd: str | None) -> list[str]:
    confinement = Confinement(plan, reporting=True)
    weak = frozenset(name for name, how in plan.enforced.items() if how == "rlimit")
    folder = os.path.join(plan.layout.cwd, cwd) if cwd else plan.layout.cwd
    from_image = plan.policy.image is not None
    may_differ = from_image and not plan.policy.workspace and not os.path.isabs(cwd or "")
    return [
        *in_words(confinement.taking_a_worker(0)),
        f"enter {folder}" + ", unless the image has a WorkingDir" * may_differ,
        *in_words(confinement.last_steps(plan.limits, weak)),
        # A value may be a credential.
        f"set the variables {', '.join(plan.environment)}" + ", and the image's" * from_image,
        f"run {shlex.join(command)}",
    ]


def _limits(plan: Plan, *, streaming: bool) -> list[str]:
    limits = plan.limits._asdict()
    if streaming and plan.policy.max_output is DEFAULT and not plan.policy.kill_on_max_output:
        limits["max_output"] = None
    lines = []
    for name, value in limits.items():
        if value is None:
            lines.append(f"{name}: none")
            continue
        amount = format_size(value) if name in _SIZES else f"{value:.10g}" + " s" * (name in _TIMES)
        how = f" (enforced by: {plan.enforced[name]})" if name in plan.enforced else ""
        lines.append(f"{name}: {amount}{how}")
    return lines
