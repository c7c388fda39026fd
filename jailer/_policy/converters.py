"""Converts what a caller or a file gives for a field into the value that a Policy holds.

A converter takes the value and its `Origin`, and returns the normalised value or raises PolicyError. It
accepts its own output, and what `to_plain` makes of that.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from .._base.errors import PolicyError
from .._base.names import JAIL_ID, USER
from .._base.wording import prefix_errors, show, unknown
from .network import Rule, Secret
from .paths import host_path, system_string
from .profiles import name_or_path
from .values import DEFAULT, FrozenMapping, Mount, Origin

_MAX_ARG_STRLEN = 128 * 1024  # execve's limit on one NAME=value, with its NUL
_MAX_PATTERN, _MAX_USER_NAME = 4096, 256
_LIMIT_WORDS = {"default": DEFAULT, "none": None, "unlimited": None}

Converter: TypeAlias = Callable[[object, Origin], object]


def limit(parse: Callable[..., float], **bounds: float) -> Converter:
    """A number read by `parse`, None for no limit, or DEFAULT."""

    def convert(value: object, origin: Origin) -> object:
        if value is None or value is DEFAULT:
            return value
        if isinstance(value, str) and (word := value.strip().lower()) in _LIMIT_WORDS:
            return _LIMIT_WORDS[word]
        return parse(value, origin.field, **bounds)

    return convert


def flag(value: object, origin: Origin) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"{origin.field} must be true or false, not {show(value)}")
    return value


def one_of(*choices: str) -> Converter:
    def convert(value: object, origin: Origin) -> str:
        return _choose(value, origin.field, choices)

    return convert


def some_of(*choices: str) -> Converter:
    """A set of words, held in the order of `choices` so that equal sets make equal policies."""

    def convert(value: object, origin: Origin) -> tuple[str, ...]:
        chosen = {_choose(item, f"{origin.field} entry", choices) for item in _items(value, origin)}
        return tuple(choice for choice in choices if choice in chosen)

    return convert


def optional_path(value: object, origin: Origin) -> str | None:
    return None if value is None else host_path(value, origin.field, origin.folder)


def optional_image(value: object, origin: Origin) -> str | None:
    from .image_reference import check_reference

    return None if value is None else check_reference(value, origin)


def seccomp_profile(value: object, origin: Origin) -> str:
    if value is None:
        raise PolicyError('seccomp cannot be switched off: give "default", "strict" or a JSON file')
    return name_or_path(value, origin.field, origin.folder)


def user(value: object, origin: Origin) -> str:
    """USER or USER:GROUP, each a name or a number."""
    text = str(value) if type(value) is int and abs(value) < 2**32 else value
    parts = text.split(":") if isinstance(text, str) else []
    if not (0 < len(parts) <= 2 and all(map(_is_user_name, parts))):
        raise PolicyError(f'{origin.field} must be a name, a uid or "USER:GROUP", not {show(value)}')
    parts = [str(int(part)) if part.isdecimal() else part for part in parts]
    return USER if {USER, str(JAIL_ID)}.issuperset(parts) else ":".join(parts)


def _is_user_name(text: str) -> bool:
    is_plain = text.isascii() and text.isprintable() and not set(text) & set(" /,")
    return is_plain and 0 < len(text) <= _MAX_USER_NAME and not text.startswith(("-", "+"))


def patterns(value: object, origin: Origin) -> tuple[str, ...]:
    name = f"a pattern in {origin.field}"
    result = tuple(system_string(item, name, _MAX_PATTERN) for item in _items(value, origin))
    for pattern in result:
        if not pattern.strip() or "\n" in pattern or "\r" in pattern:
            raise PolicyError(f"{name} must be one line that is not blank, not {show(pattern)}")
        if origin.field == "ignore_changes":  # those of hide are read more loosely, when a jail starts
            from .patterns import check_pattern

            check_pattern(pattern, origin.field)
    return result


def mounts(value: object, origin: Origin) -> tuple[Mount, ...]:
    items = _items(value, origin)
    with prefix_errors(origin.field):
        return tuple(_mount(item, origin.folder) for item in items)


def environment(value: object, origin: Origin) -> FrozenMapping[str]:
    if not isinstance(value, Mapping):
        raise PolicyError(f"{origin.field} must map names to strings, not be a {type(value).__name__}")
    variables = {}
    for key, text in value.items():
        name = system_string(key, f"a name in {origin.field}", _MAX_ARG_STRLEN - 2)
        if not name or "=" in name or " " in name or not name.isprintable():
            start = "".join(name.partition("=")[:2])  # what follows a "=" may be a secret
            raise PolicyError(
                f"{origin.field}: {show(start)} is no variable name: "
                'a name is not empty and holds no "=", space or control character'
            )
        room = _MAX_ARG_STRLEN - len(os.fsencode(name)) - 2
        variables[name] = system_string(text, f"{origin.field}[{show(name)}]", room)
    return FrozenMapping(variables)


def to_plain(value: object) -> object:
    """A field's value in the types of JSON."""
    if value is DEFAULT:
        return DEFAULT.value
    if isinstance(value, Rule | Secret):
        return value._to_plain()
    if isinstance(value, Mount):
        return {"src": value.src, "dst": value.dst}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    return value


def _choose(value: object, what: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise unknown(what, value, choices)
    return choices[choices.index(value)]


def _items(value: object, origin: Origin) -> Iterable[object]:
    if isinstance(value, str | os.PathLike | Mount):
        raise PolicyError(f"{origin.field} must be a list: write [{show(value)}]")
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"{origin.field} must be a list, not {show(value)}")
    return value


def _mount(item: object, folder: str | None) -> Mount:
    if isinstance(item, Mount):
        return item
    if not isinstance(item, Mapping):
        return Mount(host_path(item, "an entry", folder))
    for key in item:
        if key not in ("src", "dst"):
            raise unknown("mount key", key, ("src", "dst"))
    if "src" not in item:
        raise PolicyError("a mount needs a src, the path on the host")
    return Mount(host_path(item["src"], "a mount's src", folder), item.get("dst"))
