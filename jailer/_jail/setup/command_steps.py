"""The steps that each command goes through: first as a worker that waits, and then up to its exec."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping

from ..._base.errors import PolicyError
from ..._base.units import format_size
from ..._host import pseudo
from ..._host.interpreter import calling_interpreter
from ..._policy.profiles import BUILT_IN
from ..spec import CommandSpec, Terms
from ..wire import linux, slots
from ..wire.steps import CWD, Step, Steps, cached_steps, encode, string_list
from . import confinement
from .enforcement import mechanism
from .plan import Plan

# (the audit architecture, sendmsg's number)
_SENDMSG = {"x86_64": (0xC000_003E, 46), "aarch64": (0xC000_00B7, 211)}
_FEWEST_FILES_FOR_A_LISTENER = 16
_LONGEST_ARGUMENT = 30_000  # characters; the kernel takes 128 KiB


class CommandSteps:
    """Works out the steps for the commands of one jail, and keeps those that are the same each time."""

    def __init__(self, plan: Plan, listeners_work: Callable[[], bool]) -> None:
        self._plan, self._listeners_work = plan, listeners_work
        self._usual = Terms(plan.layout.cwd, plan.environment, plan.limits, plan.limited_by)
        self._usual_setting: tuple[list[Step], bytes] | None = None
        self._new_worker: tuple[list[Step], bytes] | None = None

    def terms(self, spec: CommandSpec) -> Terms:
        if not (spec.cwd or spec.env or spec.limits):
            return self._usual
        plan, limits, limited_by = self._plan, dict(spec.limits), dict(self._plan.limited_by)
        whole, memory = plan.limits.memory, limits.get("memory")
        if "memory" in limits and whole is not None and (memory is None or memory > whole):
            raise PolicyError(
                f"a command can only lower memory, and its sandbox has {format_size(whole)}: "
                "give the sandbox or pool more"
            )
        for name in limits.keys() & limited_by.keys():
            may = name in plan.policy.allow_weaker
            limited_by[name] = (
                "none" if limits[name] is None else mechanism(name, plan.parent, may_fall_back=may)
            )
        cwd = os.path.join(plan.layout.cwd, spec.cwd) if spec.cwd else plan.layout.cwd
        return Terms(cwd, plan.environment | dict(spec.env), plan.limits._replace(**limits), limited_by)

    # Until the worker waits.

    def new_worker(self, join_files: int) -> tuple[list[Step], bytes]:
        """For init, as steps and encoded. The cgroup's join files come from slot 1 on, and then two pipes."""
        if self._new_worker is None:
            group = self._plan.group
            fork = _fork(group.version if group else 0, join_files, self._plan.has_subreaper)
            steps = [*fork, *_usual_streams(join_files + 1), *self.confine_and_wait()]
            self._new_worker = steps, encode(steps)
        return self._new_worker

    def confine_and_wait(self) -> list[Step]:
        # A built-in filter is known to allow what a worker does while it waits. A user's is loaded last.
        early = self._filter if self._plan.policy.seccomp in BUILT_IN else ()
        return [*_new_session(), *early, *_await_command()]

    @functools.cached_property
    def _filter(self) -> tuple[Step, ...]:
        plan, reporting = self._plan, self._listeners_work()
        if plan.policy.seccomp not in BUILT_IN:
            from ..._policy.seccomp.bpf import always_allows

            reporting &= always_allows(plan.filter, *_SENDMSG[os.uname().machine])
            reporting &= (plan.limits.open_files or 1 << 20) >= _FEWEST_FILES_FOR_A_LISTENER
        return confinement.load_filter(plan.filter, plan.policy.seccomp, reporting=reporting)

    # From there to the exec.

    def execute(self, spec: CommandSpec, terms: Terms) -> list[Step]:
        if terms is self._usual:
            steps, variables = self._usual_setting = self._usual_setting or self._setting(spec, terms)
        else:
            steps, variables = self._setting(spec, terms)
        if spec.forked:
            return steps
        paths, argv = self.program(spec, terms.environment)
        last = Steps().about("run the command", "exec")
        return steps + last.do("EXEC", string_list(paths), string_list(argv), variables)

    def _setting(self, spec: CommandSpec, terms: Terms) -> tuple[list[Step], bytes]:
        steps = [*_change_folder(terms.cwd, confirm=bool(spec.cwd)), *self.limit(terms)]
        return steps, string_list([f"{name}={value}" for name, value in terms.environment.items()])

    def limit(self, terms: Terms) -> list[Step]:
        plan = self._plan
        weak = frozenset([name for name, how in terms.limited_by.items() if how == "rlimit"])
        late = () if plan.policy.seccomp in BUILT_IN else self._filter
        return [*confinement.rlimits(terms.limits, weak, 1 + plan.has_subreaper, plan.ceilings), *late]

    def program(self, spec: CommandSpec, environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """The paths to try, and the argv. An empty argv[0] becomes the path that is found."""

        def on_path(name: str) -> list[str]:
            return [f"{folder or '.'}/{name}" for folder in environment["PATH"].split(":")]

        program = spec.program
        if isinstance(program, str):
            return ["/bin/bash", *on_path("bash"), "/bin/sh"], ["", "-c", *_shell_arguments(program)]
        if not spec.python:
            return [program[0]] if "/" in program[0] else on_path(program[0]), [*program]
        executable = calling_interpreter().executable
        if self._plan.layout.rootfs or self._plan.policy.venv or executable is None:
            return [*on_path("python3"), *on_path("python")], ["", *program]
        return [executable], ["", *program]


def _shell_arguments(script: str) -> list[str]:
    if len(script) <= _LONGEST_ARGUMENT:
        return [script]
    parts = [script[at : at + _LONGEST_ARGUMENT] for at in range(0, len(script), _LONGEST_ARGUMENT)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    return [f'eval "set --; {joined}"', "sh", *parts]


@cached_steps
def _fork(version: int, join_files: int, subreaper: bool) -> Steps:
    steps = Steps().about("start the command's process" + (" in its cgroup" if version else ""))
    if version == 2:
        steps.do("FORK", linux.CLONE_NEWCGROUP, 1)
        steps += confinement.set_capabilities(0)
        return steps
    steps.do("FORK", 0, slots.NONE)
    if subreaper:
        steps.do("KEEP_TREE")
    for slot in range(1, join_files + 1):
        steps.do("WRITE", slot, "0")
    return steps


@cached_steps
def _usual_streams(slot: int) -> Steps:
    steps = Steps().about("connect the standard streams").do("DUP", slot, 1, 0).do("DUP", slot + 1, 2, 0)
    # The jail's own /dev/null, which /dev/stdin can open again.
    return steps.do("OPEN", CWD, "/dev/null", os.O_RDONLY | os.O_CLOEXEC, 0, keep=slot).do("DUP", slot, 0, 0)


@cached_steps
def _new_session() -> Steps:
    return Steps().about("start a session with no terminal").do("SETSID")


@cached_steps
def _await_command() -> Steps:
    return Steps().about("close every descriptor, and receive the command").do("AWAIT")


@cached_steps
def _change_folder(cwd: str, *, confirm: bool) -> Steps:
    steps = Steps().about(f"cwd: enter {cwd} in the jail", "path").do("CHDIR", cwd)
    return steps.about("say that the folder is there").do("SEND", 0, 0) if confirm else steps


def listener_probe() -> Steps | None:
    """Steps that fail if seccomp listeners cannot be had: only one filter of a process may have one."""
    if not pseudo.field(pseudo.read_or("/proc/self/status"), "Seccomp:"):
        return None
    allow_all = b"\x06\0\0\0\0\0\xff\x7f"
    steps = Steps().about("try a seccomp listener").do("FORK", 0, slots.NONE)
    return steps.do("SECCOMP", allow_all, linux.SECCOMP_FILTER_FLAG_NEW_LISTENER).do("SEND", 0, 0)
