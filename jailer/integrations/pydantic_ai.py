"""A workspace backend for Pydantic AI."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    Workspace,
    WorkspaceCommand,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from .. import AsyncSandbox, SandboxClosedError
from ._tool_calls import followed_by, remark, timeout_within

__all__ = ["JailerBackend"]

_MOVE = 'mkdir -p -- "$1" && mv -fT -- "$2" "$3"'


class _Commands:
    """A backend that only runs commands, from which Pydantic AI can derive file operations."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        if not isinstance(sandbox, AsyncSandbox):
            raise TypeError(f"JailerBackend takes a jailer.AsyncSandbox, not {type(sandbox).__name__}")
        self.sandbox = sandbox

    @property
    def ref(self) -> WorkspaceRef | None:
        try:
            return WorkspaceRef(provider="jailer", id=self.sandbox.id)
        except SandboxClosedError:  # it has not started
            return None

    async def working_dir(self) -> str:
        with _available():
            if self.ref is None or self.sandbox.closed:
                await self.sandbox.list_files("/")  # any use starts a new sandbox, and fails on an ended one
            return self.sandbox.cwd

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments needs shell=False")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
        line = command if isinstance(command, str) else list(command)
        limit = timeout_within(self.sandbox.policy, timeout)
        with _available():
            result = await self.sandbox.run(line, env=env or {}, **limit)
        if not result.ok and self.sandbox.closed:
            raise WorkspaceUnavailableError(result.explain(fixed_policy=True))
        stdout, stderr = result.stdout, followed_by(result.stderr, remark(result))
        if result.timed_out:
            raise WorkspaceTimeoutError(result.explain(fixed_policy=True), stdout=stdout, stderr=stderr)
        if result.truncated:
            kept = self.sandbox.policy.max_output
            if not isinstance(kept, int):  # jailer's default, which the longer stream has filled
                kept = max(len(result.stdout.encode()), len(result.stderr.encode()))
            raise WorkspaceOutputLimitError(
                result.explain(fixed_policy=True), limit=kept, stdout=stdout, stderr=stderr
            )
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)


class JailerBackend(_Commands):
    """Gives a run's `ctx.workspace` an AsyncSandbox, which the caller closes."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__(sandbox)
        self._by_shell = Workspace(_Commands(sandbox))

    async def read_bytes(self, path: str) -> bytes:
        with _available():
            data: bytes = await self.sandbox.read_file(path, text=False)
        return data

    async def write_bytes(self, path: str, data: bytes) -> None:
        with _available():
            await self.sandbox.write_file(path, data)

    async def move(self, src: str, dst: str) -> None:
        """Without this, Pydantic AI would copy the bytes, and lose modes and links."""
        result = await self.run(["sh", "-c", _MOVE, "sh", posixpath.dirname(dst), src, dst])
        if result.exit_code == 0:
            return
        for number in (errno.EACCES, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.ENOSPC):
            if f": {os.strerror(number)}\n" in result.stderr:
                raise OSError(number, os.strerror(number), src, None, dst)
        raise WorkspaceError(f"could not move {src!r} to {dst!r}: {result.stderr.strip()}")

    async def stat(self, path: str) -> FileEntry:
        return await self._by_shell.stat(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await self._by_shell.list_dir(path)

    async def make_dir(self, path: str) -> None:
        await self._by_shell.make_dir(path)

    async def remove(self, path: str) -> None:
        await self._by_shell.remove(path)

    async def exists(self, path: str) -> bool:
        return await self._by_shell.exists(path)

    async def realpath(self, path: str) -> str:
        return await self._by_shell.realpath(path)


@contextlib.contextmanager
def _available() -> Iterator[None]:
    try:
        yield
    except SandboxClosedError as error:
        raise WorkspaceUnavailableError(str(error)) from error
