"""Compose's interpolation, and its files of variables. The caller's environment is never a source."""

from __future__ import annotations

import io
import re
from collections.abc import Callable

from dotenv.parser import parse_stream

from ..._base.errors import PolicyError
from ..._base.wording import show

Lookup = Callable[[str], str | None]
Note = Callable[[str], object]

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:(\$)|({_NAME})|\{{(?:({_NAME})(\}}|:?[-?+]))?)")
_MAX_LENGTH = 1 << 20  # of one value, since each line of a file of variables can double the one before


def interpolate(template: str, lookup: Lookup, note: Note) -> str:
    """Replaces $NAME, ${NAME}, ${NAME:-DEFAULT}, ${NAME:+OTHER}, ${NAME:?ERROR} and $$."""
    result, at = "", 0
    while match := _REFERENCE.search(template, at):
        result += template[at : match.start()]
        at = match.end()
        dollar, bare, braced, operator = match.groups()
        if dollar:
            result += "$"
        elif bare or operator == "}":
            result += required(bare or braced, lookup, note) or ""
        elif braced:
            end = _closing_brace(template, at)
            result += _choose(braced, operator, template[at:end], lookup, note)
            at = end + 1
        else:
            raise PolicyError(f"{show(template)} has a malformed variable: for a dollar sign, write $$")
        if len(result) > _MAX_LENGTH:
            raise PolicyError("a value expands to more than 1M")
    return result + template[at:]


def required(name: str, lookup: Lookup, note: Note) -> str | None:
    """The value of a variable for which the file has no default."""
    if (value := lookup(name)) is None:
        note(_unset(name))
    return value


def read_variables(content: str, lookup: Lookup, note: Note) -> dict[str, str]:
    """The variables of a .env file. A value may use the lines before it, unless it is in single quotes."""
    found: dict[str, str] = {}

    def known(name: str) -> str | None:
        value = lookup(name)
        return found.get(name) if value is None else value

    for line in parse_stream(io.StringIO(content)):
        if line.error:  # its text may be a secret
            raise PolicyError(f"line {line.original.line} is not NAME=VALUE")
        if line.key is None:
            continue
        if line.value is None:
            value = required(line.key, known, note)
        elif line.original.string.partition("=")[2].lstrip().startswith("'"):
            value = line.value
        else:
            value = interpolate(line.value, known, note)
        if value is not None:
            found[line.key] = value
    return found


def _choose(name: str, operator: str, argument: str, lookup: Lookup, note: Note) -> str:
    value = lookup(name)
    is_set = bool(value) if operator.startswith(":") else value is not None
    if operator.endswith("+"):
        return interpolate(argument, lookup, note) if is_set else ""
    if is_set:
        return value or ""
    if operator.endswith("?"):
        raise PolicyError(f"{_unset(name)}: {show(argument)}")
    return interpolate(argument, lookup, note)


def _closing_brace(template: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(template, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise PolicyError(f"{show(template)} has a variable with no closing brace")


def _unset(name: str) -> str:
    return f"the variable {name} has no value (the caller's are not read: give it in the policy's env)"
