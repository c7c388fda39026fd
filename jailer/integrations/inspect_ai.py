"""Inspect AI's `sandbox="jailer"`: one jail for each sample. An entry point makes Inspect import this."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .. import DEFAULT, AsyncSandbox, Policy, PolicyError, SandboxClosedError, SetupError
from ._inspect_tasks import without_tasks
from ._tool_calls import CANNOT_RUN, MAX_CHARACTERS, clip, followed_by, remark, timeout_within

__all__ = ["JailerEnvironment"]

_THE_ONLY_USER = (None, "sandbox", "10001")


@sandboxenv(name="jailer")
class JailerEnvironment(SandboxEnvironment):
    """Its config is a policy file or the name of a built-in policy. `sandbox` is the sample's jail."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["jailer.toml"]

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _policy(config)  # a bad policy fails the task once, and not each of its samples

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await AsyncSandbox(policy=without_tasks(_policy(config))).__aenter__())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(JailerEnvironment).sandbox.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        limit = timeout_within(self.sandbox.policy, timeout)
        try:
            result = await self.sandbox.run(cmd, input=input, cwd=cwd, env=env or {}, **limit)
        except PolicyError as error:  # a model's NUL byte or missing folder must not end its sample
            return ExecResult(False, CANNOT_RUN, "", f"[jailer] {error}\n")
        except (SandboxClosedError, SetupError) as error:
            raise SandboxUnavailableError(str(error)) from error
        stderr = followed_by(result.stderr, remark(result))
        if not result.ok and self.sandbox.closed:
            raise SandboxUnavailableError(result.explain(fixed_policy=True))
        if result.exec_errno == errno.EACCES:
            raise PermissionError(errno.EACCES, result.explain(fixed_policy=True), cmd[0])
        if result.timed_out:
            output = clip(followed_by(result.stdout, stderr), MAX_CHARACTERS)
            raise SandboxTimeoutError(result.explain(fixed_policy=True), output, reason="command")
        if result.truncated:  # callers parse the output, and would not notice that its middle is missing
            output = clip(followed_by(result.stdout, stderr), MAX_CHARACTERS)
            raise OutputLimitExceededError(f"{self.sandbox.policy.max_output} bytes", output)
        return ExecResult(result.ok, result.exit_code, result.stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        data = contents.encode() if isinstance(contents, str) else contents
        with _file_errors(file):
            await self.sandbox.write_file(file, data)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        limits = SandboxEnvironmentLimits
        try:
            with _file_errors(file):
                data: bytes = await self.sandbox.read_file(
                    file, text=False, max_size=limits.MAX_READ_FILE_SIZE
                )
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data


def _policy(config: SandboxEnvironmentConfigType | None) -> Policy:
    """Where the policy is silent, Inspect's defaults hold, so that scores compare with other sandboxes'."""
    if not isinstance(config, str | None):
        raise PolicyError(f"the config must name a policy or its file, not be a {type(config).__name__}")
    policy = Policy() if config is None else Policy.load(config)
    if policy.timeout is DEFAULT:
        policy = policy.replace(timeout=None)
    if policy.max_output is DEFAULT:
        policy = policy.replace(max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
    return policy


def _check_user(user: str | None) -> None:
    if user not in _THE_ONLY_USER:
        raise SandboxUserUnsupportedError(f"a jail's only user is 'sandbox', so it cannot act as {user!r}")


@contextlib.contextmanager
def _file_errors(file: str) -> Iterator[None]:
    """Inspect shows a model only the kinds of error that it knows, and ends the sample on any other."""
    try:
        yield
    except SandboxClosedError as error:
        raise SandboxUnavailableError(str(error)) from error
    except PolicyError as error:  # no file can have that name
        raise FileNotFoundError(errno.ENOENT, str(error), file) from None
    except OSError as error:
        if error.errno == errno.EROFS:
            raise PermissionError(errno.EROFS, os.strerror(errno.EROFS), file) from None
        raise
