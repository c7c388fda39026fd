"""The build that a dev container asks for. The builder lies in a higher layer, so it is passed in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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

    def build(self, builder: Callable[..., str], own: Any) -> str:
        """The image's digest. `builder` is jailer.build, and `own` the caller's Policy."""
        hidden = {"hide": own.hide, "workspace": self.workspace} if own.hide else {}
        return builder(
            self.context,
            tag=self.tag,
            dockerfile=self.dockerfile,
            target=self.target,
            build_args=self.build_args,
            **{name: getattr(own, name) for name in _FOR_STEPS},
            **hidden,
        )
