"""The build that a dev container asks for. The builder lies in a higher layer, so this only describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..limits import Limits

# What the steps take from the caller's policy. They get none of its files or variables.
_FOR_STEPS = (
    *Limits._fields,
    *("kill_on_max_output", "max_denials", "allow_weaker", "allow_risks", "seccomp", "audit"),
    *("allow_hosts", "resolve", "secrets"),
)


class ImageBuild(NamedTuple):
    """A Dockerfile and its context, at real paths that the dev container may read."""

    tag: str
    dockerfile: str
    context: str
    target: str | None
    build_args: Mapping[str, str]
    workspace: str  # where the caller's `hide` patterns start

    @property
    def arguments(self) -> dict[str, Any]:
        """What a build reads, as the keywords of jailer.build."""
        return {name: getattr(self, name) for name in ("context", "dockerfile", "target", "build_args")}

    def step_policy(self, own: Any) -> Any:
        """The Policy for the build, from the caller's."""
        hidden = {"hide": own.hide, "workspace": self.workspace} if own.hide else {}
        return type(own)(**{name: getattr(own, name) for name in _FOR_STEPS}, **hidden)
