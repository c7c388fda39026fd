"""Policy fields as keyword arguments: their types, and how they are laid over a policy."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias, TypedDict

from .._base.errors import PolicyError
from .._base.wording import show
from .network import Rule, Secret
from .policy import Policy
from .values import Default, Mount, StrPath, WorkspaceMode

if TYPE_CHECKING:
    from datetime import timedelta  # slow to import

Size: TypeAlias = int | str | Default | None
Count: TypeAlias = int | str | Default | None
Seconds: TypeAlias = "float | str | timedelta | Default | None"


class PolicyOptions(TypedDict, total=False):
    """Every field of Policy, with the types that it accepts."""

    memory: Size
    cpus: float | str | Default | None
    pids: Count
    timeout: Seconds
    cpu_time: Seconds
    open_files: Count
    stack: Size
    file_size: Size
    tmp_size: Size
    tmp_exec: bool
    disk: Size
    max_output: Size
    kill_on_max_output: bool
    env: Mapping[str, str]
    read_only: Iterable[StrPath | Mount]
    writable: Iterable[StrPath | Mount]
    workspace: StrPath | None
    workspace_mode: WorkspaceMode
    hide: Iterable[str]
    ignore_changes: Iterable[str]
    gitignore: bool
    venv: bool
    rootfs: StrPath | None
    image: StrPath | None
    toolchains: Iterable[str]
    seccomp: StrPath
    allow_hosts: Iterable[str | Rule]
    resolve: Mapping[str, str]
    secrets: Mapping[str, Secret]
    audit: StrPath | None
    max_denials: Count
    allow_risks: Iterable[str]
    allow_weaker: Iterable[str]


_DEFAULT_POLICY = Policy()


def make_policy(policy: Policy | str | os.PathLike[str] | None, options: Mapping[str, object]) -> Policy:
    """The policy of one call: `options` laid over a Policy, a built-in name, a TOML file or the default."""
    if policy is None:
        policy = _DEFAULT_POLICY
    elif not isinstance(policy, Policy):
        if not isinstance(policy, str | os.PathLike):
            hint = ": Policy.from_dict() reads a mapping" if isinstance(policy, Mapping) else ""
            raise PolicyError(
                f"policy must be a Policy, a built-in name or a path, not {show(type(policy).__name__)}{hint}"
            )
        policy = Policy.load(policy)
    return policy._overlay(options) if options else policy
