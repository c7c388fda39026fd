"""The variables of a dev container. ${containerEnv:NAME} may be the image's, so it waits for the jail."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from .._base.errors import PolicyError
from .converters import environment
from .values import Origin

# It matches one that is never closed too, so that no text is scanned twice.
_VARIABLE = r"\$\{([^}\n]*+)(\}?)"
_MAX_EXPANDED = 1024 * 1024  # of all substitutions together, since one value can be used many times


class Expander:
    """Replaces ${KIND:NAME:DEFAULT} by what `value_of(kind, name, default)` gives, unless that is None."""

    def __init__(self, value_of: Callable[[str, str, str], str | None]) -> None:
        self._value_of = value_of
        self._expanded = 0

    def __call__(self, text: str) -> str:
        return re.sub(_VARIABLE, self._substitute, text)

    def _substitute(self, match: re.Match[str]) -> str:
        kind, name, default = [*match[1].split(":", 2), "", ""][:3]
        value = self._value_of(kind, name, default) if match[2] else None
        self._expanded += len(value or "")
        if self._expanded > _MAX_EXPANDED:
            raise PolicyError("its variables expand to more than 1M")
        return match[0] if value is None else value


def expand_env(env: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """`env`, with its references to the variables that the jail has without it."""
    expand = Expander(lambda kind, name, default: own.get(name, default) if kind == "containerEnv" else None)
    return dict(environment({name: expand(text) for name, text in env.items()}, Origin("env")))
