"""Programs for init: lists of steps, each with its bytes and its words. native/wire.h has the format."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, Self, TypeAlias

from . import slots
from .native import ffi, lib

CWD = slots.NONE  # in place of a folder's slot

_P = ParamSpec("_P")
Argument: TypeAlias = int | str | bytes | None

_HEADER = struct.Struct("<Hh4s")
_WORD = struct.Struct("<q")
_NULL = _WORD.pack(-1)


class Step(NamedTuple):
    """One operation for init, with the words for its failure."""

    data: bytes
    says: str  # what it is part of, in words: "bind /data read-only"
    layer: str  # what its failure means; see failures.py
    subject: str  # the path that it is about, if any


class Steps(list[Step]):
    """A program that is being written. `about` names what the next steps do together, and `do` adds one."""

    _words = ("", "", "")

    def about(self, says: str, layer: str = "", subject: str = "") -> Self:
        self._words = (says, layer, subject)
        return self

    def do(
        self, operation: str, *arguments: Argument, keep: int = slots.NONE, tolerate: Iterable[int] = ()
    ) -> Self:
        number, signature = _operations()[operation]
        parts = [_HEADER.pack(number, keep, bytes(tolerate))]
        for kind, value in zip(signature, arguments, strict=True):
            if kind != "s":
                parts.append(_WORD.pack(value))
            elif value is None:
                parts.append(_NULL)
            else:
                assert not isinstance(value, int)
                text = os.fsencode(value) if isinstance(value, str) else value
                parts += (_WORD.pack(len(text)), text, bytes(8 - len(text) % 8))
        self.append(Step(b"".join(parts), *self._words))
        return self

    def write_setting(self, path: str, value: str, tolerate: Iterable[int] = ()) -> Self:
        return self.do("PUT", CWD, path, 0, 0, value, tolerate=tolerate)


def cached_steps(make: Callable[_P, Iterable[Step]]) -> Callable[_P, tuple[Step, ...]]:
    """Decorates a function whose steps depend on its arguments alone. They are kept as a tuple."""
    cached: Any = functools.lru_cache(maxsize=256)(lambda *given, **named: tuple(make(*given, **named)))
    return cached  # type: ignore[no-any-return]


def encode(steps: Iterable[Step]) -> bytes:
    body = b"".join([step[0] for step in steps])
    return _WORD.pack(len(body)) + body


class Program(NamedTuple):
    """Steps that are ready to send. They are kept beside their bytes, to name one that fails."""

    steps: Sequence[Step]
    data: bytes

    @classmethod
    def of(cls, steps: Sequence[Step]) -> Program:
        return cls(steps, encode(steps))


def in_words(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(step.says for step in steps))


def string_list(items: Iterable[str]) -> bytes:
    return os.fsencode("\0".join([*items, ""]))


@functools.cache
def _operations() -> dict[str, tuple[int, str]]:
    pairs = (entry.split(":") for entry in ffi.string(lib.jailer_operations()).decode().split())
    return {name: (number, signature) for number, (name, signature) in enumerate(pairs)}
