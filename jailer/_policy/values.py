"""The small immutable values that a Policy is made of."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

from .._base.errors import PolicyError
from .._base.wording import show
from .paths import host_path, jail_path

StrPath: TypeAlias = str | os.PathLike[str]
WorkspaceMode: TypeAlias = Literal["auto", "overlay", "copy", "rw", "ro"]


class Default(enum.Enum):
    """The type of DEFAULT. As an enum it stays one object through pickle and copy, and `is` narrows it."""

    DEFAULT = "default"

    def __repr__(self) -> str:
        return "jailer.DEFAULT"

    __str__ = __repr__


DEFAULT: Final = Default.DEFAULT


@dataclass(frozen=True, init=False)
class Mount:
    """The host path `src`, seen in the jail at `dst`, which defaults to the same path."""

    src: str
    dst: str

    def __init__(self, src: StrPath, dst: StrPath | None = None) -> None:
        source = host_path(src, "a mount's src")
        object.__setattr__(self, "src", source)
        object.__setattr__(self, "dst", jail_path(source if dst is None else dst, "a mount's dst"))

    @classmethod
    def _parse(cls, text: str) -> Mount:
        """Read the command line's spelling: SRC, or SRC:DST."""
        if text.count(":") > 1:
            raise PolicyError(
                f"a mount is SRC or SRC:DST, with no options after it, not {show(text)}; "
                "name a path that holds a colon in a policy file"
            )
        return cls(*text.split(":"))


class Environment(Mapping[str, str]):
    """Variables that can be hashed and pickled, but not changed."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = dict(variables)

    def __getitem__(self, name: str) -> str:
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __hash__(self) -> int:
        return hash(frozenset(self._variables.items()))

    def __repr__(self) -> str:
        return repr(self._variables)
