"""Reads each of an eval's compose files, and gets its images, once for all the samples that share it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import anyio
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from .. import Policy
from .._base.wording import prefix_errors
from ._compose.images import Images
from ._compose.project import Project, of_dockerfile, read_project
from ._inspect_config import Choice, Source, choose

_GENERIC_IMAGE = "python:3.12-bookworm"  # what Inspect's Docker provider runs for a task with no file
_Used = dict[str, str | None]  # the variables that a file asked the sample for, and their values


class Setups:
    """What is kept from an eval's first sample until its end."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self.clear()

    def clear(self) -> None:
        self._seen: set[object] = set()
        self._forget()

    def _forget(self) -> None:
        """Built images are let go when `_images` is collected, since an abandoned build may still use it."""
        self._building = threading.Lock()
        self._warned: set[str] = set()
        self._projects: dict[Choice, list[tuple[_Used, Project]]] = {}
        self._images = Images()

    def has_seen(self, config: SandboxEnvironmentConfigType | None) -> bool:
        return isinstance(config, Source | None) and config in self._seen

    async def prepare(
        self, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]
    ) -> None:
        try:
            await self.get(config, metadata)
        except BaseException:
            self._forget()  # no task_cleanup may follow, and the next eval must read its files anew
            raise
        self._seen.add(config)

    async def get(
        self, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]
    ) -> Policy | Project:
        """A project, or the policy for one jail if no compose file is used."""
        choice = choose(config)
        if policy := self._alone(choice):
            return policy
        variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": v for key, v in metadata.items()}
        project = self._known(choice, variables) or await anyio.to_thread.run_sync(
            self._read, choice, variables, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
        self._note(choice.source, project.notes)
        return project

    def _alone(self, choice: Choice) -> Policy | None:
        policy = choice.policy
        if policy.image or policy.rootfs:
            self._note(choice.source, ["it is not used, since the policy names an image or a rootfs"])
        elif choice.source is None:
            return policy.replace(image=_GENERIC_IMAGE) if policy.writable_root else policy
        elif os.environ.get("JAILER_INSPECT_COMPOSE") == "0":
            self._note(choice.source, ["it is not used, since JAILER_INSPECT_COMPOSE is 0"])
        else:
            return None
        return policy

    def _note(self, source: Source | None, notes: list[str]) -> None:
        # Thousands of samples may each have a file of their own, with the same notes.
        key = "; ".join(notes)
        if source is not None and notes and key not in self._warned:
            self._warned.add(key)
            self._warn(f"{_name(source)}: {key}")

    def _known(self, choice: Choice, variables: Mapping[str, object]) -> Project | None:
        for used, project in self._projects.get(choice, ()):
            if all(_value(variables, name) == value for name, value in used.items()):
                return project
        return None

    def _read(self, choice: Choice, variables: Mapping[str, object]) -> Project:
        used: _Used = {}

        def lookup(name: str) -> str | None:
            return used.setdefault(name, _value(variables, name))

        with self._building, prefix_errors(_name(choice.source)):
            if project := self._known(choice, variables):
                return project
            project = read_project(_document(choice.source), list(choice.folders), choice.policy, lookup)
            project = self._images.complete(project)
            self._projects.setdefault(choice, []).append((used, project))
            return project


def _value(variables: Mapping[str, object], name: str) -> str | None:
    return str(variables[name]) if name in variables else None


def _name(source: Source | None) -> str:
    return source if isinstance(source, str) else "the task's ComposeConfig"


def _document(source: Source | None) -> str | dict[str, Any]:
    if isinstance(source, ComposeConfig):
        return source.model_dump(mode="json", by_alias=True, exclude_none=True)
    assert source is not None
    return of_dockerfile(source) if is_dockerfile(source) else source
