"""Events in words. A record is untrusted: nothing from it can move a cursor or pass for a line of ours."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from .._base.units import format_size
from .terminal import harmless

Event: TypeAlias = Mapping[str, Any]

MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError)

_ENVELOPE = ("seq", "time", "sandbox", "event", "hash")
_HOW = ("added", "modified", "deleted")
_LONGEST_HEADLINE = 400
_QUOTE = " " * 13 + "| "


def headline(event: Event) -> str:
    """The event in one line."""
    try:
        text = _HEADLINES[event["event"]](event)
    except MISSHAPEN:  # an event of a later release, or one that was cut
        fields = {name: value for name, value in event.items() if name not in _ENVELOPE}
        text = f"{event.get('event')} {json.dumps(fields)}"
    return harmless(text if len(text) <= _LONGEST_HEADLINE else text[:_LONGEST_HEADLINE] + "...")


def lines(event: Event) -> Iterator[str]:
    """The headline after its time, then what the event quotes, each line behind a bar."""
    yield f"{_clock(event.get('time'))} {headline(event)}"
    try:
        quoted = _quoted(event).removesuffix("\n")
    except MISSHAPEN:
        return
    for line in quoted.split("\n") if quoted else ():
        yield _QUOTE + harmless(line.expandtabs())


def command_text(command: object) -> str:
    return shlex.join(command) if isinstance(command, list) else str(command)


def _quoted(event: Event) -> str:
    kind = event["event"]
    if kind == "start":
        from .._policy.policy import Policy

        usual = Policy().to_dict()
        changed = {name: value for name, value in event["policy"].items() if value != usual.get(name)}
        rows = [f"{name} = {json.dumps(value)}" for name, value in changed.items()]
        return "\n".join([*rows, f"enforced: {_pairs(event['enforced'])}"])
    if kind == "command":
        text = command_text(event["command"])
        return "" if _is_short(text) else text
    if kind == "changes":
        names = (*_HOW, "held_back", "not_in_diff")
        rows = [f"{name.replace('_', ' ')}: {harmless(path)}\n" for name in names for path in event[name]]
        for name, (old, new) in event.get("refs", {}).items():  # older records have none
            rows.append(harmless(f"ref: {name} {old or 'none'} -> {new or 'none'}") + "\n")
        return "".join([*rows, event["diff"]])
    return str(event["text"]) if kind == "output" else ""


def _clock(seconds: Any) -> str:
    try:
        return f"{time.strftime('%H:%M:%S', time.gmtime(seconds + 0))}.{int(seconds % 1 * 1000):03d}"
    except MISSHAPEN:
        return "??:??:??.???"


def _is_short(text: str) -> bool:
    return len(text) <= 200 and "\n" not in text


def _pairs(table: Mapping[str, object]) -> str:
    return "; ".join(f"{name}={value}" for name, value in table.items())


def _number(event: Event) -> str:
    return "" if event["number"] is None else f"#{event['number']} "


def _start(event: Event) -> str:
    day = time.strftime("%Y-%m-%d", time.gmtime(event["time"]))
    return f"sandbox {event['sandbox']} started on {day} (UTC) by uid {event['uid']}, pid {event['pid']}"


def _command(event: Event) -> str:
    text = command_text(event["command"])
    start = text if _is_short(text) else text.partition("\n")[0][:60] + " ..."
    who = f" as {event['user']}" if "user" in event else ""
    return f"{_number(event)}{event['kind']}{who} in {event['cwd']}: {start}"


def _output(event: Event) -> str:
    gap = f", after {event['omitted']} bytes that are left out" if event.get("omitted") else ""
    return f"{_number(event)}{event['stream']}{gap}"


def _network(event: Event) -> str:
    if not event["allowed"]:
        return f"network refused {event['target']}: {event['reason']}; {event['hint']}"
    request = f"{event['method']} {event['target']}{event['path'] or ''}"
    return f"network allowed {request if event['method'] else event['target']}"


def _omitted(event: Event) -> str:
    decisions = sum(row["count"] for row in event["network"])
    return f"counted and not listed: {decisions} network decisions, {event['denials']} denials"


def _finished(event: Event) -> str:
    text = f"{_number(event)}{event['status']}, exit code {event['exit_code']}, {event['seconds']:.3f} s"
    if event["cpu_seconds"] is not None:
        text += f", {event['cpu_seconds']:.3f} s of CPU"
    if event["peak_memory"] is not None:
        text += f", peak memory {format_size(event['peak_memory'])}"
    return text


_HEADLINES: dict[str, Callable[[Event], str]] = {
    "start": _start,
    "command": _command,
    "output": _output,
    "denial": lambda e: f"{_number(e)}denied {e['kind']} {e['target']}: {e['hint']}",
    "network": _network,
    "omitted": _omitted,
    "leak": lambda e: f"{_number(e)}leak: {e['kind']} in {e['where']}",
    "finished": _finished,
    "action": lambda e: f"action {e['name']} {_pairs(e['details'])}".rstrip(),
    "changes": lambda e: "changes: " + ", ".join(f"{e['counts'][how]} {how}" for how in _HOW),
    "end": lambda e: f"sandbox ended: {e['reason']}",
}
