"""The policy of a build's jails, and a session that passes on a command's output as it comes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from .._base.errors import PolicyError
from .._base.paths import is_within
from .._jail.jail import require
from .._jail.spec import CommandSpec, JailSpec
from .._policy.policy import Policy
from .._policy.values import DEFAULT
from .._sandbox.call import Call
from .._sandbox.request import Request
from .._sandbox.session import Session

OnOutput = Callable[[str, bytes], object]

# The Dockerfile decides the root and the user, and a build has no workspace.
_REPLACED: dict[str, Any] = {
    "image": None,
    "rootfs": None,
    "user": "root",
    "allow_root": True,
    "writable_root": True,
    "storage": "disk",
    "workspace": None,
    "workspace_mode": "auto",
    "ignore_changes": (),
    "gitignore": False,
    "venv": False,
    "toolchains": (),
}
# What a step can read or reach. A result is not reused under a policy that differs in these.
_ACCESS = ("env", "read_only", "writable", "seccomp", "allow_hosts", "resolve")


def refuse_unused(options: dict[str, Any]) -> None:
    """For fields that the caller gave for this very build, and that it would drop."""
    for name in sorted(options.keys() & _REPLACED):
        if (options[name] or None) != (_REPLACED[name] or None):
            raise PolicyError(
                f"{name} does not apply to a build: each step has the Dockerfile's image and user, "
                "a writable root on disk, and no workspace"
            )


def step_policy(policy: Policy) -> Policy:
    if policy.hide and policy.workspace:
        workspace = os.path.realpath(policy.workspace)
        for shared in (os.path.realpath(mount.src) for mount in (*policy.read_only, *policy.writable)):
            if is_within(shared, workspace) or is_within(workspace, shared):
                raise PolicyError(f"a build cannot keep hide for the shared path {shared}: do not share it")
    timeout = None if policy.timeout is DEFAULT else policy.timeout
    return policy.replace(**_REPLACED, hide=(), timeout=timeout)


def access_of(policy: Policy) -> list[object]:
    fields = policy.to_dict()
    return [*(fields[name] for name in _ACCESS), {name: each.hosts for name, each in policy.secrets.items()}]


@contextlib.contextmanager
def open_jail(spec: JailSpec, on_output: OnOutput) -> Iterator[Session]:
    require()
    session = _Session(spec, {})
    session.on_output = on_output
    try:
        session.open()
        yield session
    finally:
        session.close()


class _Call(Call):
    on_output: OnOutput

    def output(self, stream: str, data: bytes) -> None:
        super().output(stream, data)
        self.on_output(stream, data)


class _Session(Session):
    on_output: OnOutput

    def call(self, request: Request, spec: CommandSpec | None = None) -> Call:
        call = _Call(self.usable(), self.monitor, self.policy, request, spec or request.spec())
        call.on_output = self.on_output
        return call
