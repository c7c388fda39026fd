"""A seccomp profile that allows the calls which a run was refused, and no others."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from .._base.errors import PolicyError
from .._policy.formats.documents import parse_json, read_file
from .._policy.profiles import BUILT_IN, profile_path
from .._policy.seccomp.calls import PRIVILEGED, call_numbers, native_arch
from .._policy.seccomp.docker import Host, read_profile
from .._policy.seccomp.guard import guard_rules
from .._policy.seccomp.rules import Profile, lets_through


def widen(
    seccomp: str, calls: Iterable[str], *, has_root: bool
) -> tuple[dict[str, Any] | None, list[str], list[str]]:
    """(the new profile if any call can be allowed, the reasons for it, the calls that cannot and why)"""
    path = profile_path("seccomp", f"{seccomp}.json") if seccomp in BUILT_IN else seccomp
    try:
        document: Any = parse_json(read_file(path))
        profile = read_profile(document, Host(native_arch(), os.uname().release))
    except PolicyError as error:
        return None, [], [f"{', '.join(calls)}: the run's seccomp profile {path} {error}"]
    allowed, reasons, notes = [], [], []
    for call in calls:
        if obstacle := _obstacle(call, profile, has_root):
            notes.append(f"{call}: {obstacle}")
            continue
        allowed.append(call)
        partly = any(rule.call == call and rule.conditions for rule in profile.rules)
        caution = "; the record has no arguments, so this allows it with any" if partly else ""
        reasons.append(f"the system call {call} was refused{caution}")
    if allowed and has_root and seccomp == "default":  # which allows it to root only under its own name
        allowed.append("chroot")
    return _allowing(document, profile, allowed) if allowed else None, reasons, notes


def _obstacle(call: str, profile: Profile, has_root: bool) -> str | None:
    if call not in call_numbers(native_arch()):
        return "this machine has no such call"
    if call == "chroot":
        return None if has_root else 'it needs root, which user="root" gives'
    if call in PRIVILEGED:
        return "it needs a capability on the host, which a jail never has"
    guard = [rule for rule in guard_rules(host_writable=True) if rule.call == call]
    if any(not rule.conditions for rule in guard) or (guard and _always_allows(profile, call)):
        return "the guard refuses it under every profile"
    return None


def _always_allows(profile: Profile, call: str) -> bool:
    rules = [rule for rule in profile.rules if rule.call == call]
    covered = lets_through(profile.default_action) or any(not rule.conditions for rule in rules)
    return covered and all(lets_through(rule.action) for rule in rules)


def _allowing(document: dict[str, Any], profile: Profile, calls: list[str]) -> dict[str, Any]:
    """The strictest rule wins, so each call is first taken out of those that name it."""
    rules = []
    for rule in document.get("syscalls") or []:
        names = rule.get("names") or [rule.get("name")]
        if kept := [name for name in names if name and name.strip().lower() not in calls]:
            rules.append({key: value for key, value in rule.items() if key != "name"} | {"names": kept})
    if not lets_through(profile.default_action):
        rules.append({"comment": "Added by jailer suggest.", "action": "SCMP_ACT_ALLOW", "names": calls})
    return document | {"syscalls": rules}
