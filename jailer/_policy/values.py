"""The small immutable values that a Policy is made of."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, TypeAlias, TypeVar

from .._base.errors import PolicyError
from .._base.exports import public
from .._base.wording import show
from .paths import host_path, jail_path

StrPath: TypeAlias = str | os.PathLike[str]
WorkspaceMode: TypeAlias = Literal["auto", "overlay", "copy", "rw", "ro"]
_Value = TypeVar("_Value")

# The grave risks, which a launch refuses unless allow_risks names them.
RISKS = (
    *("writable_home", "host_system", "daemon_socket", "credentials", "wildcard_secret"),
    *("any_host_proxy", "jailer_data"),
)


class Origin(NamedTuple):
    """Where a value was given, which a converter needs for its messages and for relative paths."""

    field: str
    folder: str | None = None  # where relative paths start; None is the working directory


class Withheld(NamedTuple):
    """Real paths of Python packages on the host, which a jail must not read."""

    installed: tuple[str, ...] = ()  # kept out of every folder that holds them
    # Such as a project's source: kept out of those folders that the policy does not name.
    related: tuple[str, ...] = ()


class Default(enum.Enum):
    """The type of DEFAULT. As an enum it stays one object through pickle and copy, and `is` narrows it."""

    DEFAULT = "default"

    def __repr__(self) -> str:
        return "jailer.DEFAULT"

    __str__ = __repr__


DEFAULT: Final = Default.DEFAULT


@public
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


class FrozenMapping(Mapping[str, _Value]):
    """A mapping that can be hashed and pickled, but not changed."""

    def __init__(self, entries: Mapping[str, _Value]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> _Value:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)

    def __setstate__(self, state: dict[str, dict[str, _Value]]) -> None:
        (self._entries,) = state.values()  # a pickled Environment has another name for the attribute


Environment = FrozenMapping  # pickles of version 0.1.0 use this name
