"""Hears all that happens in one jail, keeps its audit record, and kills it when it must not run on."""

from __future__ import annotations

import contextlib
import enum
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._base.errors import JailerError, SetupError
from .._base.interrupts import uninterrupted
from .._base.outcomes import Denial
from .._base.units import format_size
from .._jail.jail import Jail
from .._policy.limits import limits_of
from .._policy.policy import Policy

if TYPE_CHECKING:
    from .._audit.recorder import Recorder
    from .._egress.decision import Decision
    from .._workspace.changes import Changes


class Ending(enum.StrEnum):
    """Why a jail ended, as its audit record says it."""

    CLOSED = "closed"
    FAILED = "failed"
    KILLED = "killed"
    MAX_DENIALS = "max_denials"


class Monitor:
    """Its methods are called from whichever thread drives a command, and from the broker's."""

    def __init__(self, policy: Policy, jail: Jail) -> None:
        self._policy, self._jail = policy, jail
        self.recorder: Recorder | None = None  # from `begin` on, if anything is to be recorded
        self._prepared: Recorder | None = None
        self.killed_because, self._ending = "", Ending.CLOSED
        self._failure: JailerError | None = None
        self._denials = itertools.count(1)
        self._listeners: set[Callable[[Denial], object]] = set()

    def prepare(self, hooks: Mapping[str, Any]) -> None:
        if self._policy.audit or "on_event" in hooks or _is_logged():
            from .._audit.recorder import Recorder

            self._prepared = Recorder(
                self._policy,
                on_event=hooks.get("on_event"),
                secret_values=self._jail.network.secret_values,
                on_failure=self._fail,
            )

    @property
    def will_record(self) -> bool:
        return self._prepared is not None

    def begin(self, enforced: dict[str, str], workspace_mode: str | None, image_digest: str | None) -> None:
        def start(recorder: Recorder) -> None:
            self.recorder = recorder
            recorder.started(
                self._jail.id, enforced, workspace_mode=workspace_mode, image_digest=image_digest
            )

        if self._prepared:
            uninterrupted(start, self._prepared)

    def end(self, changes: Changes | None) -> None:
        if self.recorder:
            known = self._failure
            self.recorder.ended(self._ending.value, changes)
            if self._failure and not known:  # the record's last lines could not be written
                raise self._failure

    def kill(self, because: str, ending: Ending = Ending.KILLED) -> None:
        """Kill the jail without waiting. The first reason stands."""
        if not self.killed_because:
            self.killed_because, self._ending = because, ending
        self._jail.kill()

    def raise_failure(self) -> None:
        """Raise if the record could not be written."""
        if self._failure:
            raise self._failure

    def _fail(self, error: JailerError) -> None:
        self._failure = self._failure or error
        self.kill(str(error))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """If what is recorded in this block cannot be written, the commands that run already stop too."""
        try:
            yield
        except SetupError as error:
            self._fail(error)
            raise

    def note(self, action: str, **details: Any) -> None:
        if self.recorder:
            with self.recording():
                self.recorder.action(action, **details)

    def count_denial(self) -> None:
        limit = self._policy.max_denials
        if isinstance(limit, int) and next(self._denials) >= limit:
            self.kill(f"its sandbox reached max_denials={limit}", Ending.MAX_DENIALS)

    # A connection or a file does not say which command made it, so each running command hears of its denial.

    def subscribe(self, listener: Callable[[Denial], object]) -> None:
        self._listeners.add(listener)

    def unsubscribe(self, listener: Callable[[Denial], object]) -> None:
        self._listeners.discard(listener)

    def decided(self, decision: Decision) -> None:
        if self.recorder:
            self.recorder.network(decision)
        if not decision.allowed:
            for listener in list(self._listeners):
                listener(Denial("network", decision.target, decision.hint))
            self.count_denial()

    def disk_is_full(self, must_end: bool) -> None:
        limit = format_size(limits_of(self._policy).disk or 0)
        hint = f"the jail's files passed {limit}, so its processes were killed; delete some, or raise disk"
        if self.recorder:
            self.recorder.denial(None, "limit", "disk", hint)
        for listener in list(self._listeners):
            listener(Denial("limit", "disk", hint))
        if must_end:
            self.kill(f"its sandbox's files went far or again past disk={limit}, or could not be measured")
        self.count_denial()


def _is_logged() -> bool:
    logging = sys.modules.get("logging")  # a program that never imported it has no handler
    return logging is not None and bool(logging.getLogger("jailer").isEnabledFor(logging.INFO))
