"""Works out the stages that a target needs, with their steps and settings. Nothing here runs or writes.

No setting depends on what a step does, so a whole build is planned before its first step.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._base.errors import PolicyError
from .._base.wording import show, unknown
from .._images.store import open_stored
from .._policy.image_reference import parse_reference
from .instructions import copy_step, folder_step, run_step
from .settings import SETTERS, parse_trigger, set_variable
from .steps import Place, Stage
from .syntax import Expander, Instruction, Undecided, flags_of, parse

SettingsOf = Callable[[str], dict[str, Any] | None]  # of an image; None if it is not to be opened

_MAX_DEPTH, _MAX_PROBLEMS = 64, 20
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")  # they need no ARG
_MAY_BE_EMPTY = ("CMD", "ENTRYPOINT", "ONBUILD")


class _Section(NamedTuple):
    """A stage as it is written."""

    start: Instruction
    name: str | None
    body: list[Instruction]


def architecture() -> str:
    return _ARCHITECTURES.get(machine := os.uname().machine, machine)


def plan(
    name: str, text: str, target: str | None, build_args: Mapping[str, str], settings_of: SettingsOf
) -> list[Stage]:
    """Each stage comes after those that it needs, and the target is last. One error names every problem."""
    try:
        instructions, escape = parse(text)
    except PolicyError as error:
        raise PolicyError(f"{name}, {error}") from None
    planner = _Planner(escape, build_args, settings_of)
    planner.read(instructions, target)
    if planner.sections:
        planner.stage(planner.index_of_target(target))
    if problems := [f"{name}, line {line}: {why}" for line, why in sorted(planner.problems)]:
        more = [f"and {len(problems) - _MAX_PROBLEMS} more"] if len(problems) > _MAX_PROBLEMS else []
        raise PolicyError("\n".join(problems[:_MAX_PROBLEMS] + more))
    if not planner.stages:
        raise PolicyError(f"{name} has no FROM")
    return planner.stages


def _place(instruction: Instruction) -> Place:
    return Place(instruction.start_line, " ".join(instruction.original.split()))


class _Planner:
    def __init__(self, escape: str, build_args: Mapping[str, str], settings_of: SettingsOf) -> None:
        self._escape, self._build_args, self._settings_of = escape, build_args, settings_of
        self._globals: dict[str, str] = {}
        self._planned: dict[int, Stage] = {}
        self._open: list[int] = []
        self.sections: list[_Section] = []
        self.stages: list[Stage] = []
        self.problems: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def _at(self, instruction: Instruction) -> Iterator[None]:
        try:
            yield
        except Undecided:
            pass
        except PolicyError as error:
            self.problems.add((instruction.start_line, str(error)))

    def read(self, instructions: list[Instruction], target: str | None) -> None:
        """Sets the ARGs before the first FROM, and sorts the other instructions into sections."""
        platform = {"PLATFORM": f"linux/{architecture()}", "OS": "linux", "ARCH": architecture()}
        for side in ("BUILD", "TARGET"):
            for name, value in (platform | {"VARIANT": "", "OSVERSION": ""}).items():
                self._globals[side + name] = self._build_args.get(side + name, value)
        self._globals["TARGETSTAGE"] = target or "default"
        for instruction in instructions:
            with self._at(instruction):
                if instruction.name == "FROM":
                    self._begin(instruction)
                elif self.sections:
                    self.sections[-1].body.append(instruction)
                elif instruction.name == "ARG":
                    self._declare(instruction, self._globals, Expander(self._escape, self._globals))
                else:
                    raise PolicyError(f"{instruction.name} comes before the first FROM")

    def _begin(self, start: Instruction) -> None:
        name = start.args[2].lower() if len(start.args) == 3 and start.args[1].upper() == "AS" else None
        is_taken = name is not None and self._index_of(name) is not None
        self.sections.append(_Section(start, name, []))
        if name is None and len(start.args) != 1:
            raise PolicyError("FROM takes an image, and then perhaps AS and a name")
        if name is not None and not re.fullmatch(r"[a-z][a-z0-9_.-]*", name):
            raise PolicyError(f"{show(name)} is no name for a stage: start with a letter")
        if is_taken:
            raise PolicyError(f"two stages have the name {show(name)}")

    def _declare(self, instruction: Instruction, variables: dict[str, str], expand: Expander) -> None:
        flags_of(instruction)
        for word in instruction.args:
            name, equals, default = word.partition("=")
            if not name:
                raise PolicyError("ARG has a value with no name")
            if name in self._build_args:
                variables[name] = self._build_args[name]
            elif equals:
                variables[name] = expand.word(default)
            elif name in self._globals:
                variables[name] = self._globals[name]

    def _index_of(self, name: str) -> int | None:
        return next((index for index, each in enumerate(self.sections) if each.name == name.lower()), None)

    def index_of_target(self, target: str | None) -> int:
        index = self._index_of(target) if target else len(self.sections) - 1
        if index is not None:
            return index
        if names := [each.name for each in self.sections if each.name]:
            raise unknown("target", target, names)
        raise PolicyError(f"unknown target {show(target)}: no stage of the Dockerfile has a name")

    def stage(self, index: int) -> Stage:
        if index in self._planned:
            return self._planned[index]
        if index in self._open:
            raise PolicyError(f"the stage {self.sections[index].name or index} depends on itself")
        if len(self._open) >= _MAX_DEPTH:
            raise PolicyError(f"more than {_MAX_DEPTH} stages each depend on the next")
        self._open.append(index)
        start, _, body = self.sections[index]
        stage, triggers = Stage(_place(start), None, {}, {}, is_known=False), []
        with self._at(start):
            stage = self._start(start, index)
            triggers = [
                dataclasses.replace(parse_trigger(text), start_line=start.start_line)
                for text in stage.settings.pop("OnBuild", None) or ()
            ]
        has_cmd = False
        for instruction in (*triggers, *body):
            has_cmd |= instruction.name == "CMD"
            if instruction.name == "ENTRYPOINT" and not has_cmd:
                stage.settings.pop("Cmd", None)  # the base's was meant for the base's entry point
            with self._at(instruction):
                self._follow(instruction, stage)
        self._planned[self._open.pop()] = stage
        self.stages.append(stage)
        return stage

    def _start(self, start: Instruction, index: int) -> Stage:
        expand = Expander(self._escape, self._globals)
        for platform in map(expand.word, flags_of(start, ["platform"]).get("platform", ())):
            system, _, rest = platform.lower().partition("/")
            wanted = rest.partition("/")[0] or architecture()
            if platform and (system, _ARCHITECTURES.get(wanted, wanted)) != ("linux", architecture()):
                raise PolicyError(
                    f"FROM --platform={platform[:40]} is not supported on linux/{architecture()}"
                )
        if not (name := expand.word(start.args[0]) if start.args else ""):
            raise PolicyError("FROM names no image: is a build argument missing?")
        earlier = self._index_of(name)
        if earlier is not None and earlier < index:
            base = self.stage(earlier)
            settings, variables = copy.deepcopy(base.settings), dict(base.variables)
            return Stage(_place(start), base, settings, variables, base.is_known)
        stage = self._from_image(name, _place(start))
        if "PATH" not in stage.variables:
            set_variable(stage, "PATH", _PATH)
        stage.variables |= {key: value for key, value in self._build_args.items() if key.lower() in _PROXIES}
        return stage

    def _from_image(self, name: str, place: Place) -> Stage:
        if name == "scratch":
            return Stage(place, None, {}, {}, is_known=True)
        if not name.startswith(("/", ".", "~")):
            parse_reference(name, "an image's name")
        elif name.startswith("/") and (stored := open_stored(name)):
            stored.close()
        else:
            raise PolicyError(
                f"a Dockerfile cannot open the path {show(name)}. To build on a layout or an archive, "
                "store it with `jailer image pull`, and give its absolute path"
            )
        known = self._settings_of(name)
        settings = copy.deepcopy(known or {})
        variables = {key: value for key, _, value in (v.partition("=") for v in settings.get("Env") or ())}
        return Stage(place, name, settings, variables, is_known=known is not None)

    def _follow(self, instruction: Instruction, stage: Stage) -> None:
        name, place = instruction.name, _place(instruction)
        expand = Expander(self._escape, stage.variables, is_complete=stage.is_known)

        def find(source: str) -> Stage:
            if "$" in source:
                source = Expander(self._escape, self._globals).word(source)
            index = int(source) if re.fullmatch(r"[0-9]{1,9}", source) else self._index_of(source)
            if index is None:
                self.stages.append(self._from_image(source, Place(place.line, f"FROM {source}")))
                return self.stages[-1]
            if index >= len(self.sections):
                raise PolicyError(f"there is no stage {index}")
            return self.stage(index)

        if not instruction.args and name not in _MAY_BE_EMPTY:
            raise PolicyError(f"{name} needs an argument")
        if name == "ARG":
            self._declare(instruction, stage.variables, expand)
        elif name == "RUN":
            stage.steps.append(run_step(instruction, place, stage, expand, find))
        elif name in ("COPY", "ADD"):
            stage.steps.append(copy_step(instruction, place, stage, expand, find))
        elif name == "WORKDIR":
            stage.steps.append(folder_step(instruction, place, stage, expand))
        else:
            if name != "HEALTHCHECK":
                flags_of(instruction)
            SETTERS[name](instruction, stage, expand)
