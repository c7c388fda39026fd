"""A sandbox that is used once: `run`, `run_python` and their async twins."""

from __future__ import annotations

from typing import Any, Unpack

from .._base.tasks import Task, blocking, perform, perform_async
from .._jail.wire import native
from .._policy.options import PolicyOptions, make_policy
from .._policy.policy import Policy
from .._policy.values import StrPath
from .request import CallOptions, CommandLine, Hooks, Kind, Request, take_call_options, take_hooks
from .result import Result
from .session import Session


class Options(CallOptions, PolicyOptions, Hooks, total=False):
    pass


def run(
    command: CommandLine, *, policy: Policy | StrPath | None = None, **options: Unpack[Options]
) -> Result:
    """Run a command in a fresh jail, and leave nothing of it behind.

    A list is argv; a string goes to bash, or to sh where there is none. Besides `input`, `cwd`, `text`,
    `merge_stderr`, `check`, `files` and `collect`, the options are Policy fields, laid over `policy`.
    What the program does is in the Result; what jailer cannot do raises a JailerError.
    """
    return perform(_once("run", command, policy, dict(options)))


def run_python(code: str, *, policy: Policy | StrPath | None = None, **options: Unpack[Options]) -> Result:
    """Run Python source in a fresh jail, as `python script.py` would. The options are those of `run`."""
    return perform(_once("python", code, policy, dict(options)))


async def arun(
    command: CommandLine, *, policy: Policy | StrPath | None = None, **options: Unpack[Options]
) -> Result:
    """`run`, for asyncio. Cancelling it ends the jail."""
    return await perform_async(_once("run", command, policy, dict(options)))


async def arun_python(
    code: str, *, policy: Policy | StrPath | None = None, **options: Unpack[Options]
) -> Result:
    """`run_python`, for asyncio. Cancelling it ends the jail."""
    return await perform_async(_once("python", code, policy, dict(options)))


def _once(
    kind: Kind, command: object, policy: Policy | StrPath | None, options: dict[str, Any]
) -> Task[Result]:
    request = Request(kind, command, take_call_options(options))
    hooks = take_hooks(options)
    session = Session(make_policy(policy, options), hooks, lasting=False)
    native.require()
    result = None
    try:
        yield from blocking(session.open)
        result = yield from session.run(request)
    finally:
        yield from blocking(session.close, "closed", result and result.changes)
    return result
