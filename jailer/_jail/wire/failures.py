"""Words a failed step: whose fault it is, and what to do."""

from __future__ import annotations

import errno
import os

from ..._base.errors import JailerError, PolicyError, SetupError, UnsupportedError
from ..._host.diagnosis import gather, remedy
from .steps import Step

_BAD_PATH = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.EACCES,
    errno.EINVAL,
    errno.ENAMETOOLONG,
)
_HINTS = {
    errno.EMFILE: "Each open sandbox holds a few descriptors: close some, or raise the limit (`ulimit -n`)",
    errno.EAGAIN: "No more processes can be started: the jail is at its `pids` limit, or this user is",
}


class StepError(Exception):
    """A step has failed. Whoever sent it catches this, and raises an error that the user can act on."""

    def __init__(self, step: Step, error: int) -> None:
        super().__init__(step.says, error)
        self.step, self.errno = step, error

    def public(self) -> JailerError:
        return failure(self.step.says, self.errno, self.step.layer)


def failure(says: str, error: int | None, layer: str = "") -> JailerError:
    error = error or errno.EIO
    message = f"{says}: {'a link is in the way' if error == errno.ELOOP else os.strerror(error).lower()}"
    if layer == "path" and error in _BAD_PATH:
        return PolicyError(message)
    if layer == "storage" and error == errno.EINVAL:
        return UnsupportedError(f"{message}. Set JAILER_STORAGE to a folder on ext4, xfs or btrfs")
    if error in _HINTS:
        return SetupError(f"{message}. {_HINTS[error]}")
    if layer and (advice := remedy(layer, error, gather())):
        return UnsupportedError(f"{message}. {advice}")
    return SetupError(message)
