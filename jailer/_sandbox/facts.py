"""What `Result.explain` works from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.names import HOME, JAIL_ID
from .._base.outcomes import Denial, Status
from .._policy.limits import Limits


class Context(NamedTuple):
    """What a Result keeps about its command, beyond the public fields.

    A pickle holds these by position, so a new field goes last and has a default.
    """

    program: str
    limits: Limits
    on_overlay: bool = False
    tmp_exec: bool = True
    killed_because: str = ""
    workspace: str = ""
    workspace_is_live: bool = False  # in "rw" and "ro" mode
    hide: tuple[str, ...] = ()
    whiteouts: tuple[tuple[str, int | None], ...] = ()  # as in Layout
    cwd: str = ""
    jail_started_ns: int = 0
    workspace_is_read_only: bool = False
    own_root: bool = False  # an image or a rootfs
    venv: bool = False
    caller_packages: bool = True
    toolchains: tuple[str, ...] = ()
    path: str = ""  # the command's PATH
    # Only after a failure:
    shared: tuple[str, ...] = ()  # the places of the jail's tree, but for those that start empty
    entered: str = ""  # the folder of the first `cd` in a shell's script
    changes_user: bool = False  # the command names su or its like
    # Of a jail with root or a writable system:
    allow_root: bool = False
    writable_root: bool = False
    on_disk: bool = False
    tmp_in_root: bool = False  # /tmp is a plain folder of the writable root
    uid: int = JAIL_ID
    home: str = HOME
    read_only: tuple[str, ...] = ()  # the places of the policy's read_only


class Facts(NamedTuple):
    """A Result's context, and those of its fields that an explanation needs."""

    context: Context
    ok: bool
    status: Status
    exit_code: int
    signal: int | None
    exec_errno: int | None
    stdout: Any
    stderr: Any
    truncated: bool
    state_lost: bool
    denials: list[Denial]
    enforced: Mapping[str, str]


def as_text(output: str | bytes) -> str:
    return output if isinstance(output, str) else output.decode("utf-8", "replace")
