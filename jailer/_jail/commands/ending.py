"""Says how a command ended, from its verdict or from init's record of its exit."""

from __future__ import annotations

import errno
import os
import signal

from ..._base.outcomes import Status
from ..wire.channel import Record

_SIGNALLED, _TIMED_OUT, _CANNOT_RUN, _NOT_FOUND, _SIGKILL = 128, 124, 126, 127, 9


def ending_of(
    verdict: Status | None, record: Record | None, *, cpu_rlimit: bool
) -> tuple[Status, int, int | None, int | None]:
    """The status, the exit code as a shell would give it, the signal, and the errno of a failed exec."""
    if verdict or record is None:
        code = _TIMED_OUT if verdict is Status.TIMEOUT else _SIGNALLED + _SIGKILL
        return verdict or Status.KILLED, code, _SIGKILL, None
    if record.error:
        return Status.EXITED, _NOT_FOUND if record.error == errno.ENOENT else _CANNOT_RUN, None, record.error
    code = os.waitstatus_to_exitcode(record.status)
    if code >= 0:
        return Status.EXITED, code, None, None
    out_of_time = cpu_rlimit and -code == signal.SIGXCPU
    return Status.CPU_TIME if out_of_time else Status.SIGNALED, _SIGNALLED - code, -code, None
