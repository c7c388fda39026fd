"""Inspect AI's `sandbox="jailer"`: each sample gets its own jails. An entry point makes Inspect load it."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import stat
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

from .. import AsyncSandbox, Policy, PolicyError, SandboxClosedError, SetupError, UnsupportedError
from ._compose import running
from ._compose.service import USE_MACHINE
from ._inspect_config import CONFIG_FILES
from ._inspect_files import read_as, require_mode, write_as
from ._inspect_setups import Setups
from ._inspect_tasks import without_tasks
from ._tool_calls import CANNOT_RUN, MAX_CHARACTERS, clip, followed_by, remark, timeout_within

__all__ = ["JailerEnvironment"]

_logger = logging.getLogger(__name__)
_setups = Setups(_logger.warning)


@sandboxenv(name="jailer")
class JailerEnvironment(SandboxEnvironment):
    """Its config is a policy, a compose file, a Dockerfile or a ComposeConfig. `sandbox` is its jail."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._folder: str | None = None  # the working folder, where that is not the jail's

    @classmethod
    def config_files(cls) -> list[str]:
        return list(CONFIG_FILES)

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    async def task_init_environment(
        cls, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, str]:
        # Inspect calls this for each sample before any runs. Unlike task_init, it runs in the task's context
        # and gets the metadata, so images are built here, and a bad file fails the task once.
        await _setups.prepare(config, metadata)
        return {}

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if not _setups.has_seen(config):
            await _setups.prepare(config, {})

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        _setups.clear()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        setup = await _setups.get(config, metadata)
        if isinstance(setup, Policy):
            return {"default": cls(await AsyncSandbox(policy=without_tasks(setup)).__aenter__())}
        services = await running.start(setup, without_tasks)
        return {name: _ServiceEnvironment(service) for name, service in services.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        jails = {name: environment.as_type(JailerEnvironment) for name, environment in environments.items()}
        try:
            for name, jail in jails.items():
                if isinstance(jail, _ServiceEnvironment) and (failure := jail.failure()):
                    _logger.warning(f"service {name!r}: its command failed during the sample. {failure}")
        finally:
            await running.close(jail.sandbox for jail in jails.values())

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
        limit = timeout_within(self.sandbox.policy, timeout)
        try:
            with self._acting_as(user) as other:
                folder = self._path(cwd) if cwd else self._folder
                result = await self.sandbox.run(
                    cmd, input=input, cwd=folder, env=env or {}, user=other, **limit
                )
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
        data = contents.encode() if isinstance(contents, str) else contents
        with _file_errors(file), self._acting_as(user) as other:
            if user is None:
                await require_mode(self.sandbox, self._path(file), stat.S_IWUSR)
            if other:
                await write_as(self.sandbox, other, self._path(file), data)
            else:
                await self.sandbox.write_file(self._path(file), data)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limits = SandboxEnvironmentLimits
        path, max_size = self._path(file), limits.MAX_READ_FILE_SIZE
        try:
            with _file_errors(file), self._acting_as(user) as other:
                if user is None:
                    await require_mode(self.sandbox, path, stat.S_IRUSR)
                if other:
                    data = await read_as(self.sandbox, other, path, max_size)
                else:
                    data = await self.sandbox.read_file(path, text=False, max_size=max_size)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data

    def _path(self, path: str) -> str:
        return os.path.join(self._folder, path) if self._folder and path else path

    @contextlib.contextmanager
    def _acting_as(self, user: str | None) -> Iterator[str | None]:
        """Yields None for the jail's own user."""
        policy = self.sandbox.policy
        try:
            wanted = policy.user if user is None else Policy(user=user).user
        except PolicyError as error:
            raise SandboxUserUnsupportedError(str(error)) from None
        if wanted == policy.user:
            yield None
            return
        if not policy.allow_root:
            raise SandboxUserUnsupportedError(
                f"the jail's only user is 'sandbox', so it cannot act as {user!r}: {USE_MACHINE}"
            )
        try:
            yield wanted
        except (PolicyError, UnsupportedError) as error:
            if not str(error).startswith("user:"):
                raise
            raise SandboxUserUnsupportedError(str(error)) from error


class _ServiceEnvironment(JailerEnvironment):
    """The jail of one service of a compose file."""

    def __init__(self, service: running.Running) -> None:
        super().__init__(service.box)
        self._folder = service.service.working_dir
        self.failure = service.failure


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
