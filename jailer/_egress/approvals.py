"""Asks the caller's `on_denied` about refused hosts, one at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import TypeAlias

from .._base.errors import PolicyError
from .._policy.network import ANY_HOST, WEB_PORTS, Rule, name_matches
from .decision import Decision
from .loop import Workers, log

OnDenied: TypeAlias = Callable[[Decision], bool | str | Rule | None]

ANSWER_TIMEOUT = 60.0
MAX_WAITING = 16
MAX_QUESTIONS = 1024


class Approvals:
    """Asks `on_denied` about each refused target once, and allows what it approves."""

    def __init__(self, on_denied: OnDenied | None, allow: Callable[[Rule], None]) -> None:
        self._on_denied = on_denied
        self._allow = allow
        self._asked: dict[str, asyncio.Task[None]] = {}  # kept when done, so that a no is not asked again
        self._worker = Workers(1)

    async def ask(self, denial: Decision) -> None:
        """Return once the question is settled. A yes has changed the rules by then."""
        if self._on_denied is None:
            return
        if denial.target not in self._asked:
            waiting = sum(not task.done() for task in self._asked.values())
            if waiting >= MAX_WAITING or len(self._asked) >= MAX_QUESTIONS:
                return
            self._asked[denial.target] = asyncio.create_task(self._call_on_denied(self._on_denied, denial))
        await asyncio.wait((self._asked[denial.target],))

    def stop(self) -> None:
        """Ask no more, and ignore the answers that are still to come."""
        self._on_denied = None
        for task in self._asked.values():
            task.cancel()

    async def _call_on_denied(self, on_denied: OnDenied, denial: Decision) -> None:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT) as deadline:
                answer = await self._worker.run(lambda: on_denied(denial))
            if (rule := _rule(answer, denial)) is not None:
                self._allow(rule)
        except Exception:
            if not deadline.expired():
                log.exception("on_denied failed for %s, which counts as a no", denial.target)


def _rule(answer: object, denial: Decision) -> Rule | None:
    if answer is None or answer is False:
        return None
    if answer is True:
        return Rule(denial.host, ports=WEB_PORTS if denial.port is None else [denial.port])
    rule = Rule._parse(answer) if isinstance(answer, str) else answer
    if not isinstance(rule, Rule):
        if isinstance(answer, Coroutine):
            answer.close()
        raise TypeError(f"on_denied must return a bool, a host or a Rule, not a {type(answer).__name__}")
    if rule.host == ANY_HOST:
        raise PolicyError('on_denied cannot answer "*": return True, or a rule for this host')
    # A callback that hands back what was typed, such as "no", must not allow a host of that name.
    return rule if name_matches(rule.host, denial.host) else None
