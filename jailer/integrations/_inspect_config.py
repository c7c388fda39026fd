"""Finds the caller's policy and the task's compose file, though Inspect has one slot for a config."""

from __future__ import annotations

import os
from typing import NamedTuple

from inspect_ai.util import (
    ComposeConfig,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxEnvironmentSpec,
    is_compose_yaml,
    is_dockerfile,
)

from .. import DEFAULT, Policy, PolicyError
from ._inspect_tasks import RunningTask, running_task

_POLICY_FILE = "jailer.toml"
_DOCKER_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
CONFIG_FILES = (_POLICY_FILE, *_DOCKER_FILES)

Source = str | ComposeConfig


class Choice(NamedTuple):
    """What a sample's sandbox is made from."""

    policy: Policy
    source: Source | None
    folders: tuple[str, ...]  # the task's own. The paths of a ComposeConfig start from the first


def choose(config: SandboxEnvironmentConfigType | None) -> Choice:
    if not isinstance(config, str | ComposeConfig | None):
        kind = type(config).__name__
        raise PolicyError(f"the config must name a policy, a compose file or a Dockerfile, not be a {kind}")
    is_file = isinstance(config, str) and os.path.isfile(config)
    alone = os.path.dirname(os.path.abspath(str(config))) if is_file else os.getcwd()
    task = running_task() or RunningTask(alone, None, None, None)
    configs = [config, task.chosen and task.chosen.config, _declared(task.declared)]
    source = _source(configs, task)
    folder = os.path.dirname(source) if isinstance(source, str) else task.source_dir or task.run_dir
    return Choice(_policy(configs, task), source, (folder, task.source_dir or folder))


def _declared(spec: SandboxEnvironmentSpec | None) -> object:
    """The task's own config, unless it is in another provider's format."""
    if spec is None:
        return None
    is_known = spec.type in ("jailer", "docker") or is_compose_yaml(spec.config) or is_dockerfile(spec.config)
    return spec.config if is_known or isinstance(spec.config, ComposeConfig) else None


def _is_source(config: object) -> bool:
    if not isinstance(config, str):
        return isinstance(config, ComposeConfig)
    return config.endswith((".yaml", ".yml")) or (is_dockerfile(config) and not config.endswith(".toml"))


def _source(configs: list[object], task: RunningTask) -> Source | None:
    paths = (os.path.join(task.run_dir, name) for name in _DOCKER_FILES)
    beside = next(filter(os.path.isfile, paths), None)
    for config in filter(_is_source, configs):
        if isinstance(config, ComposeConfig):
            return config
        path = os.path.join(task.run_dir, str(config))
        # Under --sandbox jailer, Inspect passes the file beside the task even if the task names another.
        if path != beside:
            return path if os.path.exists(path) else os.path.abspath(str(config))
    return beside


def _policy(configs: list[object], task: RunningTask) -> Policy:
    """Where the policy is silent, Inspect's defaults hold, so that scores compare with other sandboxes'."""
    beside = os.path.join(task.run_dir, _POLICY_FILE)
    named = [
        each for each in configs[:2] if isinstance(each, str) and not _is_source(each) and each != beside
    ]
    named += filter(None, [os.environ.get("JAILER_INSPECT_POLICY")])
    named += filter(os.path.isfile, [beside])
    policy = Policy.load(named[0]) if named else Policy()
    if policy.timeout is DEFAULT:
        policy = policy.replace(timeout=None)
    if policy.max_output is DEFAULT:
        policy = policy.replace(max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
    return policy
