"""Reads and writes a file as another user than the jail's own, with the jail's `sh`, `cat` and `tee`."""

from __future__ import annotations

import errno
import os
from typing import Any

from .. import AsyncSandbox, Result
from .._base.tasks import perform_async
from .._policy.formats.docker_flags import is_root

# A pipe or a device might never end.
_ONLY_REGULAR = """
if [ -d "$1" ]; then echo "Is a directory" >&2; exit 1; fi
if [ -e "$1" ] && [ ! -f "$1" ]; then echo "Invalid argument" >&2; exit 1; fi
"""
_READ = _ONLY_REGULAR + 'exec cat "$1"'
_WRITE = _ONLY_REGULAR + '{ [ -d "${1%/*}/" ] || mkdir -p "${1%/*}/"; } && exec tee "$1" >/dev/null'
# The user may be shut out of the working folder, and errors are recognised by their English words.
_ANYWHERE: dict[str, Any] = {"cwd": "/", "env": {"LC_ALL": "C"}}


async def read_as(box: AsyncSandbox, user: str, path: str, max_size: int) -> bytes:
    command, data = _command(box, _READ, path), bytearray()
    async with await box.spawn(command, user=user, **_ANYWHERE, text=False, stream=True) as process:
        while chunk := await process.stdout.read(1 << 20):
            data += chunk
            if len(data) > max_size:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
        _check(await process.wait(), path)
    return bytes(data)


async def write_as(box: AsyncSandbox, user: str, path: str, data: bytes) -> None:
    _check(await box.run(_command(box, _WRITE, path), user=user, **_ANYWHERE, input=data, text=False), path)


def _command(box: AsyncSandbox, script: str, path: str) -> list[str]:
    return ["/bin/sh", "-c", script, "sh", os.path.join(box.cwd, path)]


def _check(result: Result, path: str) -> None:
    if not result.ok:
        said = os.fsdecode(result.stderr).strip()
        number = next((each for each in errno.errorcode if said.endswith(os.strerror(each))), None)
        raise OSError(number or errno.EIO, os.strerror(number) if number else said or result.explain(), path)


async def require_mode(box: AsyncSandbox, path: str, bit: int) -> None:
    """Inspect expects a file's mode to stop its owner, which the kernel does not do for root."""
    if is_root(box.policy.user):
        mode = await perform_async(box._do(box._mode_as_owner, path))
        if mode is not None and not mode & bit:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
