"""From a record's denials to the narrowest change of policy that lifts them.

The jailed code chose what to be denied, so no name or path from it may become a wildcard or a line of TOML.
"""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._base.errors import PolicyError
from .._base.units import GIB, KIB, MIB
from .._policy.limits import Limits, limits_of
from .._policy.network import WEB_PORTS, Rule, normalise_name
from .._policy.policy import Policy
from .display import Event
from .suggested_calls import widen
from .terminal import harmless

PROFILE_NAME = "suggested-seccomp.json"
_UNSEEN = (
    "a command that failed with no denial. A record does not show refused file access, a full tmp_size or "
    "disk in memory, open_files, stack, or hosts that a jail with no network at all tried to reach"
)
_MOST = 200  # of each kind of denial
_LIMIT_OF_STATUS = {"timeout": "timeout", "cpu_time": "cpu_time", "oom": "memory", "max_output": "max_output"}
_SIZES = ("memory", "stack", "file_size", "tmp_size", "disk", "max_output")


@dataclass
class Suggestion:
    """The changes to a policy that would allow what a record shows as denied."""

    fields: dict[str, object] = field(default_factory=dict)  # whole new values, as a policy file has them
    reasons: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # denials for which no change is offered
    profile: dict[str, Any] | None = None

    def change(self, name: str, value: object, reasons: list[str]) -> None:
        self.fields[name], self.reasons[name] = value, reasons

    def toml(self, record: str) -> str:
        if not self.fields and not self.notes:
            return "# Nothing was denied in this record.\n"
        rows = ["# The jailed code chose what to ask for: read each line before you put it in a policy."]
        for name, value in self.fields.items():
            reasons = self.reasons[name]
            if name == "seccomp":
                write = f"jailer suggest --seccomp {shlex.quote(record)} > {PROFILE_NAME}"
                reasons = [*reasons, f"write the profile with: {write}"]
            rows += ["", *map(_comment, reasons), f"{name} = {_toml(value)}"]
        if self.notes:
            rows += ["", "# No change is offered for:", *(_comment(f"- {note}") for note in self.notes)]
        return "\n".join(rows) + "\n"


def suggest(events: Iterable[Event]) -> Suggestion:
    denied = _Denied()
    for event in events:
        denied.add(event)
    suggestion = Suggestion()
    _raise_limits(denied, suggestion)
    _add_rules(denied, suggestion)
    if denied.calls:
        seccomp, has_root = denied.policy["seccomp"], denied.policy.get("allow_root") is True
        suggestion.profile, reasons, notes = widen(seccomp, list(denied.calls), has_root=has_root)
        suggestion.notes += notes
        if suggestion.profile is not None:
            suggestion.change("seccomp", PROFILE_NAME, reasons)
    if denied.too_many:
        suggestion.notes.append("further denials, of which there are too many to list")
    if denied.failed and not suggestion.fields and not suggestion.notes:
        suggestion.notes.append(_UNSEEN)
    return suggestion


class _Denied:
    """What a record says was denied, gathered in bounded memory."""

    def __init__(self) -> None:
        self.policy: dict[str, Any] = {}
        self.limits: dict[str, float] = {}  # the highest value of each that was not enough
        self.calls: dict[str, None] = {}
        self.requests: dict[tuple[str, str], Event] = {}
        self.most_output = 0
        self.too_many = self.failed = False
        self._running: dict[int, dict[str, Any]] = {}

    def usual_limits(self) -> dict[str, Any]:
        given = {name: self.policy[name] for name in (*Limits._fields, "storage") if name in self.policy}
        return limits_of(Policy.from_dict(given))._asdict()

    def add(self, event: Event) -> None:
        kind = event["event"]
        if kind == "start":
            self.policy = event["policy"]
        elif kind == "command":
            self._running[event["number"]] = event["limits"]
        elif kind == "denial" and event["kind"] == "limit":
            self._limit(event["target"], event["number"])
        elif kind == "denial" and event["kind"] == "syscall":
            self._keep(self.calls, event["target"], None)
        elif kind == "network" and not event["allowed"]:
            self._keep(self.requests, (event["target"], event["reason"]), event)
        elif kind == "finished":
            self._limit(_LIMIT_OF_STATUS.get(event["status"]), event["number"])
            self.failed |= event["exit_code"] != 0
            self._running.pop(event["number"], None)
            self.most_output = max([self.most_output, *(each["bytes"] for each in event["output"].values())])

    def _limit(self, name: str | None, number: int) -> None:
        if name is not None and name in Limits._fields:
            value = self._running.get(number, {}).get(name)
            value = value if isinstance(value, int | float) else self.usual_limits()[name]
            if value is not None:
                self.limits[name] = max(value, self.limits.get(name, 0))

    def _keep(self, table: dict[Any, Any], key: object, value: object) -> None:
        if key in table or len(table) < _MOST:
            table[key] = value
        else:
            self.too_many = True


def _raise_limits(denied: _Denied, suggestion: Suggestion) -> None:
    usual = denied.usual_limits()
    wanted = {name: 2 * value or MIB for name, value in denied.limits.items()}
    for name, value in denied.limits.items():
        reasons = [f"the run reached {_spell(name, value)} and its need is unknown, so this is twice as much"]
        if value != usual[name]:
            reasons.append(f"the command had a {name} of its own: change it in that call")
        suggestion.change(name, _spell(name, wanted[name]), reasons)
    longest, kept = denied.most_output, usual["max_output"]
    if "max_output" not in wanted and kept is not None and longest > kept:
        size = _spell("max_output", math.ceil(longest / KIB) * KIB)
        suggestion.change("max_output", size, [f"a stream of {longest} bytes was truncated"])
    on_disk, weaker = denied.policy.get("storage") == "disk", denied.policy.get("allow_weaker", [])
    if on_disk and "disk" in wanted and "disk" not in weaker:
        weaker = [*Policy.from_dict({"allow_weaker": weaker}).allow_weaker, "disk"]
        suggestion.change("allow_weaker", weaker, ['with storage="disk", the size is only polled'])
    in_memory = max(wanted.get("tmp_size", 0), 0 if on_disk else wanted.get("disk", 0))
    if usual["memory"] is not None and in_memory >= wanted.get("memory", usual["memory"]):
        size = _spell("memory", in_memory + usual["memory"] // 2)
        suggestion.change("memory", size, ["files in the jail count as memory"])


def _spell(name: str, value: float) -> object:
    if name not in _SIZES:
        return int(value) if value == int(value) else value
    size = int(value)
    for unit, letter in ((GIB, "G"), (MIB, "M"), (KIB, "K")):
        if size and size % unit == 0:
            return f"{size // unit}{letter}"
    return size


def _add_rules(denied: _Denied, suggestion: Suggestion) -> None:
    rules: dict[Rule, str] = {}
    with_port = {event["host"] for event in denied.requests.values() if event["port"] and _rule(event)}
    for event in denied.requests.values():
        rule = _rule(event)
        if rule is None:
            suggestion.notes.append(f"{event['target']}: {event['reason']}; {event['hint']}")
        elif event["port"] is not None:
            rules[rule] = f"{event['target']} was refused"
        elif event["host"] not in with_port:
            rules[rule] = (
                f"{rule.host} was refused at its lookup, which names no port: this allows 80 and 443"
            )
    if rules:
        before = Policy.from_dict({"allow_hosts": denied.policy.get("allow_hosts", [])}).allow_hosts
        entries = [_entry(rule) for rule in dict.fromkeys([*before, *rules])]
        suggestion.change("allow_hosts", entries, list(rules.values()))


def _rule(event: Event) -> Rule | None:
    """The rule that allows just this, if it was refused only for want of one."""
    host, port, method, path = (event[name] for name in ("host", "port", "method", "path"))
    hint = event["hint"]
    if not (hint.startswith("add ") and hint.endswith(" to allow_hosts")) or normalise_name(host) != host:
        return None
    if method is not None and (", paths=[" not in hint or "*" in path or path.endswith("...")):
        return None
    try:
        return Rule(
            host,
            ports=None if port is None else [port],
            methods=None if method is None else [method],
            paths=None if method is None else [path],
        )
    except PolicyError:
        return None


def _entry(rule: Rule) -> object:
    if not rule._narrows and rule.ports == WEB_PORTS:
        return rule.host
    if not rule._narrows and len(rule.ports) == 1:
        return f"{rule.host}:{rule.ports[0]}"
    return rule._to_plain()


def _comment(text: str) -> str:
    return "# " + harmless(text).encode("ascii", "backslashreplace").decode()


def _toml(value: object, nested: bool = False) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item, True)}" for key, item in value.items()) + " }"
    if isinstance(value, list) and not nested:
        return "".join(["[\n", *(f"    {_toml(item, True)},\n" for item in value), "]"])
    return json.dumps(value, ensure_ascii=False)  # rules hold only printable text, which TOML spells alike
