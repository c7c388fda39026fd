"""Lets a plan be worked out and encoded once, and then used for every jail of the same spec."""

from __future__ import annotations

import struct

from ..._host.identity import Identity
from ..._policy.profiles import BUILT_IN
from ..spec import JailSpec
from ..wire.steps import Program
from .command_steps import CommandSteps
from .layout import WorkspaceNeeds
from .plan import ParentNamespace, Plan


class Template:
    """The plan of a jail that has started. It holds only while the caller's state is that of its launcher."""

    def __init__(self, plan: Plan, program: Program, commands: CommandSteps) -> None:
        self._plan, self._program, self.commands = plan, program, commands
        self.spec = plan.spec

    @staticmethod
    def suits(plan: Plan) -> bool:
        """A broker's jail has its own secrets, a user's filter may be edited, and a copy's size changes."""
        is_copy = plan.layout.workspace is not None and plan.layout.workspace.kind == "copy"
        return not (plan.raw_socket or is_copy) and plan.policy.seccomp in BUILT_IN

    def repeat(
        self, spec: JailSpec, needs: WorkspaceNeeds, namespace: ParentNamespace | None
    ) -> tuple[Plan, Program] | None:
        """For a new jail, with a new id and user. None if its spec or the host's files differ."""
        first = self._plan
        plan = first.repeat(spec, needs, namespace)
        if plan is None:
            return None
        # Each replacement is as long as what it replaces, so the steps stay well formed.
        data = self._program.data.replace(first.id.encode(), plan.id.encode())
        if plan.identity != first.identity:
            for old, new in zip(_spellings(first.identity), _spellings(plan.identity), strict=True):
                assert len(old) == len(new)
                data = data.replace(old, new)
        return plan, self._program._replace(data=data)


def _spellings(identity: Identity) -> list[bytes]:
    """How steps name the ids that root gives a jail: in an id map, and in CHOWN."""
    uid, gid, _, _, ids = identity
    whole = [b" %d %d\0" % ids.uids[0][1:]] if ids else []
    return [b" %d 1\0" % uid, b" %d 1\0" % gid, struct.pack("<qq", uid, gid), *whole]
