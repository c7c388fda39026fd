"""A sandbox backend for LangChain's deepagents."""

from __future__ import annotations

import errno

from deepagents.backends.protocol import (
    FILE_NOT_FOUND,
    INVALID_PATH,
    IS_DIRECTORY,
    PERMISSION_DENIED,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    ReadResult,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox

from .. import PolicyError, Sandbox, SandboxClosedError
from ._tool_calls import CANNOT_RUN, followed_by, remark, timeout_within

__all__ = ["JailerSandbox"]

_FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: FILE_NOT_FOUND,
    errno.EACCES: PERMISSION_DENIED,
    errno.EPERM: PERMISSION_DENIED,
    errno.EROFS: PERMISSION_DENIED,
    errno.EISDIR: IS_DIRECTORY,
    errno.ENOTDIR: INVALID_PATH,
    errno.ENAMETOOLONG: INVALID_PATH,
    errno.ELOOP: INVALID_PATH,
}


class JailerSandbox(BaseSandbox):
    """Gives an agent's `execute` and file tools a Sandbox, which the caller closes."""

    def __init__(self, sandbox: Sandbox) -> None:
        if not isinstance(sandbox, Sandbox):
            raise TypeError(f"JailerSandbox takes a jailer.Sandbox, not {type(sandbox).__name__}")
        self.sandbox = sandbox

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        # To deepagents, 0 may mean no timeout. That is not the model's to choose.
        limit = timeout_within(self.sandbox.policy, timeout or None)
        try:
            result = self.sandbox.run(command, merge_stderr=True, **limit)
        except PolicyError as error:
            return ExecuteResponse(f"[jailer] {error}\n", CANNOT_RUN)
        # Not clipped: the file tools parse this, and deepagents itself moves a long result to a file.
        return ExecuteResponse(followed_by(result.stdout, remark(result)), result.exit_code, result.truncated)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return super().read(_relocated(file_path), offset, limit)

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return await super().aread(_relocated(file_path), offset, limit)

    def write(self, file_path: str, content: str) -> WriteResult:
        return super().write(_relocated(file_path), content)

    async def awrite(self, file_path: str, content: str) -> WriteResult:
        return await super().awrite(_relocated(file_path), content)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, INVALID_PATH)
        try:
            self.sandbox.write_file(path, content)
        except (OSError, PolicyError, SandboxClosedError) as error:
            return FileUploadResponse(path, _code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error=INVALID_PATH)
        try:
            return FileDownloadResponse(path, self.sandbox.read_file(path, text=False))
        except (OSError, PolicyError, SandboxClosedError) as error:
            return FileDownloadResponse(path, error=_code(error))


def _relocated(path: str) -> str:
    """deepagents keeps long results at the root, which is read-only in most jails, and gives the model all of
    a result that it could not write. Some of its versions tell the model the old path."""
    return f"/tmp{path}" if path.startswith("/large_tool_results/") else path


def _code(error: Exception) -> str:
    if isinstance(error, OSError):
        return _FILE_ERRORS.get(error.errno, str(error))
    return INVALID_PATH if isinstance(error, PolicyError) else str(error)
