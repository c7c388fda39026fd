"""A request, joined with its jail's policy: what exactly is executed, where, and within which limits."""

from __future__ import annotations

import functools
import marshal
import os

from ..._base.errors import PolicyError
from ..._base.units import format_size
from ..._host.interpreter import calling_interpreter
from ..._sandbox.request import PYTHON_KINDS, Request, as_bytes
from ..setup.enforcement import mechanism
from ..wire.steps import Step, Steps, string_list
from .instance import Jail

RUNNER, AHEAD = "/etc/jailer/run.py", "/etc/jailer/ahead.py"
_LONGEST_ARGUMENT = 30_000  # characters; the kernel takes 128 KiB


@functools.cache
def source_of(name: str) -> bytes:
    """A program of ours that runs inside the jail."""
    with open(os.path.join(os.path.dirname(__file__), "../../_sandbox/in_jail", name), "rb") as file:
        return file.read()


def framed(message: object) -> bytes:
    """For the programs in inside/. Only this direction uses marshal: nothing from a jail is loaded so."""
    data = marshal.dumps(message, 4)  # type: ignore[arg-type]
    return len(data).to_bytes(8, "little") + data


class Invocation:
    def __init__(self, jail: Jail, request: Request) -> None:
        plan, overrides = jail.plan, request.overrides
        self._jail, self.request = jail, request
        self.cwd = os.path.join(plan.layout.cwd, request.cwd) if request.cwd else plan.layout.cwd
        self.environment = (
            plan.environment | dict(overrides["env"]) if "env" in overrides else plan.environment
        )
        self.limits, self.enforced = plan.limits, dict(plan.enforced)
        self.lower_memory: int | None = None
        if request.kind == "spawn":
            self.limits = self.limits._replace(timeout=None)
        if overrides:
            self._override({name: value for name, value in overrides.items() if name != "env"})

    def _override(self, limits: dict[str, int | None]) -> None:
        plan = self._jail.plan
        whole, memory = plan.limits.memory, limits.get("memory")
        if "memory" in limits and whole is not None and (memory is None or memory > whole):
            raise PolicyError(
                f"a command can only lower memory, and its sandbox has {format_size(whole)}: "
                "give the sandbox or pool more"
            )
        self.limits = self.limits._replace(**limits)
        for name in limits.keys() - {"timeout"}:
            may = name in plan.policy.allow_weaker
            how = "none" if limits[name] is None else mechanism(name, plan.parent, may_fall_back=may)
            self.enforced[name] = how
        if self.enforced["memory"].startswith("cgroup"):
            self.lower_memory = memory

    def shell(self, script: str) -> tuple[list[str], list[str]]:
        """(where to look, argv). The shell is named by the path that is found."""
        paths = ["/bin/bash", *self._on_path("bash"), "/bin/sh"]
        if len(script) <= _LONGEST_ARGUMENT:
            return paths, ["", "-c", script]
        parts = [script[at : at + _LONGEST_ARGUMENT] for at in range(0, len(script), _LONGEST_ARGUMENT)]
        joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
        return paths, ["", "-c", f'eval "set --; {joined}"', "sh", *parts]

    def python(self, *arguments: str) -> tuple[list[str], list[str]]:
        plan, executable = self._jail.plan, calling_interpreter().executable
        if plan.layout.rootfs or plan.policy.venv or executable is None:
            return [*self._on_path("python3"), *self._on_path("python")], ["", *arguments]
        return [executable], ["", *arguments]

    def script(self, path: str, *, apply_environment: bool = False) -> bytes:
        """What the runner reads from its input before the script does."""
        environment = self.environment if apply_environment else None
        return framed((path, as_bytes(self.request.command, "the code"), environment))

    def program(self) -> tuple[list[str], list[str]]:
        command = self.request.command
        if self.request.kind in PYTHON_KINDS:
            return self.python(AHEAD if self.request.kind == "ahead" else RUNNER)
        if isinstance(command, str):
            return self.shell(command)
        return [command[0]] if "/" in command[0] else self._on_path(command[0]), command

    def _on_path(self, name: str) -> list[str]:
        return [f"{folder or '.'}/{name}" for folder in self.environment["PATH"].split(":")]

    def steps(self, *, executes: bool) -> list[Step]:
        usual = not (self.request.cwd or self.request.overrides)
        steps, variables = (usual and self._jail.usual_command) or self.setting()
        if not executes:
            return steps
        paths, argv = self.program()
        last = Steps().about("run the command", "exec")
        return steps + last.do("EXEC", string_list(paths), string_list(argv), variables)

    def setting(self) -> tuple[list[Step], bytes]:
        """The steps before the exec, and the environment."""
        weak = frozenset([name for name, how in self.enforced.items() if how == "rlimit"])
        steps = [
            *_change_folder(self.cwd),
        ]
        if self.request.kind == "spawn" and self.request.cwd:  # which raises at once if there is none
            steps += Steps().about("say that the folder is there").do("SEND", 0, 0)
        steps += self._jail.confinement.last_steps(self.limits, weak)
        return steps, string_list([f"{name}={value}" for name, value in self.environment.items()])

    @property
    def name(self) -> str:
        command = self.request.command
        if self.request.kind in PYTHON_KINDS:
            return "python3"
        return "sh" if isinstance(command, str) else command[0]


@functools.lru_cache(maxsize=64)
def _change_folder(cwd: str) -> Steps:
    return Steps().about(f"cwd: enter {cwd} in the jail", "path").do("CHDIR", cwd)
