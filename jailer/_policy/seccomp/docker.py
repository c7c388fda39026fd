"""Docker's JSON format for seccomp profiles, read for one host and a process with no capabilities."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._base.errors import PolicyError
from ..._base.wording import prefix_errors, show, unknown
from . import rules as actions
from .calls import ARCH_ALIASES
from .rules import Condition, Op, Profile, Rule

_ACTIONS = {
    "SCMP_ACT_ALLOW": actions.ALLOW,
    "SCMP_ACT_LOG": actions.LOG,
    "SCMP_ACT_ERRNO": actions.ERRNO,
    "SCMP_ACT_TRAP": actions.TRAP,
    "SCMP_ACT_KILL": actions.KILL_THREAD,
    "SCMP_ACT_KILL_THREAD": actions.KILL_THREAD,
    "SCMP_ACT_KILL_PROCESS": actions.KILL_PROCESS,
}
_OPS = {f"SCMP_CMP_{op.name}": op for op in Op}
_MAX_ERRNO = 4093  # libseccomp stops at 4094, which the compiler keeps for itself
_MAX_RULES = 10_000

# Foreign ABIs are always refused, and flags and listeners are for whoever loads the filter.
_IGNORED_KEYS = ("architectures", "archMap", "flags", "listenerPath", "listenerMetadata", "$schema")
_PROFILE_KEYS = ("defaultAction", "defaultErrnoRet", "defaultErrno", "syscalls", *_IGNORED_KEYS)
_RULE_KEYS = ("names", "name", "action", "errnoRet", "errno", "args", "includes", "excludes")
_CONDITION_KEYS = ("index", "op", "value", "valueTwo")
_SCOPE_KEYS = ("arches", "caps", "minKernel")


class Host(NamedTuple):
    """What `includes` and `excludes` are tested against."""

    arch: str  # in Docker's spelling: "amd64" or "arm64"
    kernel: str  # as `uname -r` gives it


def read_profile(document: object, host: Host) -> Profile:
    """The rules of a parsed file that apply on `host`."""
    profile = _object(document, "the profile", _PROFILE_KEYS)
    default_action = _action(profile, "defaultAction", "defaultErrnoRet", "defaultErrno")
    rules: list[Rule] = []
    for position, entry in enumerate(_list(profile, "syscalls")):
        with prefix_errors(f"syscalls[{position}]"):
            for rule in _rules(entry, host):
                rules.append(rule)
                if len(rules) > _MAX_RULES:
                    raise PolicyError(f"the profile has more than {_MAX_RULES} rules")
    return Profile(default_action, tuple(dict.fromkeys(rules)))


def _rules(value: object, host: Host) -> Iterator[Rule]:
    entry = _object(value, "a rule", _RULE_KEYS)
    if ("name" in entry) == ("names" in entry):
        raise PolicyError('a rule needs either "names" or "name"')
    calls = _strings(entry, "names") if "names" in entry else [_string(entry["name"], "name")]
    action = _action(entry, "action", "errnoRet", "errno")
    conditions = tuple(_condition(item) for item in _list(entry, "args"))
    if not all(_scope_tests(entry, "includes", host)) or any(_scope_tests(entry, "excludes", host)):
        return
    # As in runc, a rule that tests one argument twice matches when any one of its conditions holds.
    repeats = len({condition.argument for condition in conditions}) < len(conditions)
    alternatives = [(condition,) for condition in conditions] if repeats else [conditions]
    for call in map(_call, calls):
        for alternative in alternatives:
            yield Rule(call, action, alternative)


def _call(name: str) -> str:
    """Unknown calls are skipped, so a typo such as "mount, umount2" would silently refuse nothing."""
    if not re.fullmatch(r"\w+", name.strip(), re.ASCII):
        raise PolicyError(f"{show(name)} cannot be the name of a system call")
    return name.strip().lower()


def _action(entry: Mapping[str, Any], key: str, number_key: str, name_key: str) -> int:
    name = _string(_required(entry, key), key)
    if name in ("SCMP_ACT_NOTIFY", "SCMP_ACT_TRACE"):
        raise PolicyError(f"{name} needs a supervisor, which a jail does not have: use SCMP_ACT_ERRNO")
    if name not in _ACTIONS:
        raise unknown(key, name, _ACTIONS)
    if _ACTIONS[name] != actions.ERRNO:
        return _ACTIONS[name]
    number = entry.get(number_key, errno.EPERM)
    if entry.get(name_key):  # podman's spelling, which takes precedence there too
        number = _errno_named(_string(entry[name_key], name_key))
    return actions.ERRNO | _number(number, number_key, _MAX_ERRNO)


def _errno_named(name: str) -> int:
    if re.fullmatch("[0-9]{1,4}", name):
        return int(name)
    numbers: dict[str, int] = {key: value for key, value in vars(errno).items() if key.startswith("E")}
    if name not in numbers:
        raise unknown("errno", name, numbers)
    return numbers[name]


def _condition(value: object) -> Condition:
    entry = _object(value, "an argument condition", _CONDITION_KEYS)
    name = _string(_required(entry, "op"), "op")
    if name not in _OPS:
        raise unknown("op", name, _OPS)
    index = _number(_required(entry, "index"), "index", 5)
    first, second = (_number(entry.get(key, 0), key, 2**64 - 1) for key in ("value", "valueTwo"))
    # libseccomp masks valueTwo as well as the argument.
    return Condition(index, _OPS[name], first, first & second if _OPS[name] is Op.MASKED_EQ else 0)


def _scope_tests(entry: Mapping[str, Any], key: str, host: Host) -> list[bool]:
    """For each test under `includes` or `excludes`, whether it holds."""
    scope = _object(entry.get(key, {}), key, _SCOPE_KEYS)
    results = []
    if arches := _strings(scope, "arches"):
        names = (arch.lower().removeprefix("scmp_arch_") for arch in arches)
        results.append(any(ARCH_ALIASES.get(name, name) == host.arch for name in names))
    if _strings(scope, "caps"):
        results.append(False)
    if minimum := _string(scope.get("minKernel", ""), "minKernel"):
        results.append(_version(host.kernel) >= _version(minimum))
    return results


def _version(text: str) -> tuple[int, int]:
    match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", text)
    if match is None:
        raise PolicyError(f'minKernel must be a version such as "5.15", not {show(text)}')
    return int(match[1]), int(match[2])


def _object(value: object, what: str, keys: tuple[str, ...]) -> dict[str, Any]:
    """An object with known keys only. Go writes null for what is absent, so nulls are dropped."""
    if not isinstance(value, dict):
        raise PolicyError(f"{what} must be an object, not {show(value)}")
    for key in value:
        if key not in keys and key != "comment":
            raise unknown("key", key, (*keys, "comment"))
    return {key: item for key, item in value.items() if item is not None}


def _required(entry: Mapping[str, Any], key: str) -> object:
    if key not in entry:
        raise PolicyError(f'"{key}" is missing')
    return entry[key]


def _list(entry: Mapping[str, Any], key: str) -> list[object]:
    value = entry.get(key, [])
    if not isinstance(value, list):
        raise PolicyError(f"{key} must be a list, not {show(value)}")
    return value


def _strings(entry: Mapping[str, Any], key: str) -> list[str]:
    return [_string(item, f"an entry of {key}") for item in _list(entry, key)]


def _string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise PolicyError(f"{what} must be a string, not {show(value)}")
    return value


def _number(value: object, what: str, maximum: int) -> int:
    if type(value) is not int or not 0 <= value <= maximum:
        raise PolicyError(f"{what} must be a whole number from 0 to {maximum}, not {show(value)}")
    return value
