"""Programs for init: lists of steps, each with its bytes and its words. native/wire.h has the format."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple, Self, TypeAlias

from .native import ffi, lib

NO_SLOT = CWD = -1
# Slots that last as long as init does.
SLOT_LANDLOCK, SLOT_CHANGES, SLOT_FREEZER, SLOT_RAW_SOCKET = 240, 241, 242, 243

Argument: TypeAlias = int | str | bytes | None

_HEADER = struct.Struct("<Hh4s")
_WORD = struct.Struct("<q")
_NULL = _WORD.pack(-1)


class Step(NamedTuple):
    data: bytes
    says: str  # what it is part of, in words: "bind /data read-only"
    layer: str  # what its failure means; see failures.py
    subject: str  # the path that it is about, if any


class Steps(list[Step]):
    """`about` names what the following steps do together; `do` adds one."""

    _words = ("", "", "")

    def about(self, says: str, layer: str = "", subject: str = "") -> Self:
        self._words = (says, layer, subject)
        return self

    def do(
        self, operation: str, *arguments: Argument, keep: int = NO_SLOT, tolerate: Iterable[int] = ()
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


def encode(steps: Iterable[Step]) -> bytes:
    body = b"".join([step[0] for step in steps])
    return _WORD.pack(len(body)) + body


def in_words(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(step.says for step in steps))


def string_list(items: Iterable[str]) -> bytes:
    return os.fsencode("".join([item + "\0" for item in items]))


@functools.cache
def _operations() -> dict[str, tuple[int, str]]:
    pairs = (entry.split(":") for entry in ffi.string(lib.jailer_operations()).decode().split())
    return {name: (number, signature) for number, (name, signature) in enumerate(pairs)}
