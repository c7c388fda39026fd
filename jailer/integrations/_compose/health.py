"""A service's health check: its settings, and the wait for its first success."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import anyio

from ... import AsyncSandbox, PolicyError, SetupError
from ..._base.wording import prefix_errors, show
from .._tool_calls import clip, timeout_within
from . import values

_DURATIONS = {"interval": "Interval", "timeout": "Timeout", "start_period": "StartPeriod"}


class Health(NamedTuple):
    """Docker's settings, with its defaults."""

    test: tuple[str, ...] = ()  # empty if there is no check
    interval: float = 30
    timeout: float = 30
    start_period: float = 0
    retries: int = 3


def read_health(value: object) -> dict[str, Any]:
    """The fields of Health that a `healthcheck` sets. As in Docker, 0 sets nothing."""
    given = values.mapping(value, [*Health._fields, "start_interval", "disable"])
    fields: dict[str, Any] = {}
    for key in given.keys() & {*_DURATIONS, "retries"}:
        with prefix_errors(key):
            if (number := (values.count if key == "retries" else values.seconds)(given[key])) > 0:
                fields[key] = number
    if values.flag(given.get("disable")):
        fields["test"] = ()
    elif test := given.get("test"):
        fields["test"] = _command(["CMD-SHELL", test] if isinstance(test, str) else test)
    return fields


def health_of_image(check: Mapping[str, Any]) -> Health:
    numbers = {name: check.get(key) for name, key in (_DURATIONS | {"retries": "Retries"}).items()}
    given = {name: f"{n}ns" if name in _DURATIONS else n for name, n in numbers.items() if n}
    return Health(**read_health(given | {"test": check.get("Test")}))


async def until_healthy(
    box: AsyncSandbox, health: Health, cwd: str | None, failure: Callable[[], object]
) -> None:
    """Checks more often than `interval`, so as not to idle, and gives up when Docker would.

    It also returns once the service's command has a `failure`, which is then the better thing to report.
    """
    deadline = time.monotonic() + health.start_period + health.retries * health.interval
    pause = 0.02
    for attempt in itertools.count(1):
        is_last = attempt >= health.retries and time.monotonic() >= deadline
        result = await box.run(health.test, cwd=cwd, **timeout_within(box.policy, health.timeout))
        if result.ok or failure():
            return
        if is_last:
            output = clip(result.stdout + result.stderr, 2000)
            raise SetupError(f"it did not become healthy. {result.explain()}\n{output}".rstrip())
        await anyio.sleep(pause := min(pause * 1.5, health.interval, 1))


def _command(test: object) -> tuple[str, ...]:
    kind, *rest = values.strings(test)
    if kind == "NONE":
        return ()
    if kind not in ("CMD", "CMD-SHELL") or not rest:
        raise PolicyError(f"the test must be NONE, or CMD or CMD-SHELL and a command, not {show(test)}")
    return tuple(rest) if kind == "CMD" else ("/bin/sh", "-c", *rest)
