"""OpenTelemetry spans for sandboxes and their commands: `jailer.run(..., on_event=Spans())`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any

from .._base.wording import install_hint

try:
    from opentelemetry import trace
except ImportError as error:
    raise ImportError(f"spans need OpenTelemetry: {install_hint('otel')}") from error

__all__ = ["Spans"]

_LONGEST = 1024
_SPAN_EVENTS = {
    "denial": ("kind", "target", "hint"),
    "network": ("allowed", "target", "reason", "method", "path"),
    "leak": ("kind", "where"),
    "action": ("name",),
    "changes": ("counts",),
}


class Spans:
    """An `on_event` handler. One serves any number of sandboxes.

    Each sandbox is a span under the one that was current when it opened, and each command a span under that.
    Output, variables and diffs are never exported.
    """

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("jailer", tracer_provider=tracer_provider)
        # By sandbox, then by command; None is the sandbox's own. One sandbox's events come from one thread.
        self._open: dict[str, dict[int | None, trace.Span]] = {}

    def __call__(self, event: Mapping[str, Any]) -> None:
        kind, at = event["event"], int(event["time"] * 1e6) * 1000
        if kind == "start":
            attributes = _attributes(event, "sandbox", "workspace_mode", "image_digest", "enforced")
            span = self._tracer.start_span("jailer.sandbox", attributes=attributes, start_time=at)
            self._open[event["sandbox"]] = {None: span}
            return
        spans = self._open[event["sandbox"]]
        if kind == "command":
            attributes = _attributes(event, "sandbox", "number", "command", "cwd", "user")
            parent = trace.set_span_in_context(spans[None])
            spans[event["number"]] = self._tracer.start_span(
                f"jailer.{event['kind']}", parent, attributes=attributes, start_time=at
            )
        elif kind == "finished" and event["number"] in spans:
            span = spans.pop(event["number"])
            span.set_attributes(_attributes(event, "status", "exit_code", "cpu_seconds", "peak_memory"))
            if (event["status"], event["exit_code"]) != ("exited", 0):
                span.set_status(trace.StatusCode.ERROR, f"{event['status']}, exit code {event['exit_code']}")
            span.end(at)
        elif kind == "end":
            spans[None].set_attributes(_attributes(event, "reason", "hash"))
            for span in reversed(self._open.pop(event["sandbox"]).values()):
                span.end(at)
        elif kind in _SPAN_EVENTS:
            span = spans.get(event.get("number"), spans[None])
            span.add_event(f"jailer.{kind}", _attributes(event, *_SPAN_EVENTS[kind]), at)


def _attributes(event: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {f"jailer.{name}": _value(event[name]) for name in names if event.get(name) is not None}


def _value(value: object) -> object:
    if isinstance(value, list | dict):
        value = shlex.join(value) if isinstance(value, list) else json.dumps(value)
    # Exporters need valid UTF-8, and an argument may hold any bytes.
    return value[:_LONGEST].encode("utf-8", "replace").decode() if isinstance(value, str) else value
