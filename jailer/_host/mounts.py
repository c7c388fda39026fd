"""The caller's mount table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._base.paths import is_within
from . import pseudo

_ESCAPES = (("\\", "\\134"), (" ", "\\040"), ("\t", "\\011"), ("\n", "\\012"))


class HostMount(NamedTuple):
    """One line of /proc/self/mountinfo."""

    root: str  # the part of the filesystem that is mounted
    point: str
    kind: str
    options: list[str]  # of the filesystem


class MountTable:
    """The caller's mounts. They are read on first use, since most launches never need them."""

    def __init__(self) -> None:
        self._text: str | None = None

    def __iter__(self) -> Iterator[HostMount]:
        for line in self._read().split("\n")[:-1]:
            own, _, filesystem = line.partition(" - ")
            fields, (kind, _, options) = own.split(" "), filesystem.split(" ")[:3]
            yield HostMount(_unescape(fields[3]), _unescape(fields[4]), kind, options.split(","))

    def has_mounts_inside(self, folder: str) -> bool:
        inside = folder.rstrip("/") + "/"
        escaped = inside
        for character, code in _ESCAPES:
            escaped = escaped.replace(character, code)
        return f" {escaped}" in self._read() and any(
            mount.point.startswith(inside) and mount.point != folder for mount in self
        )

    def kind_at(self, path: str) -> str:
        """The type of the filesystem that holds a path with no link in it."""
        holding = [mount for mount in self if is_within(path, mount.point)]
        return max(reversed(holding), key=lambda mount: len(mount.point)).kind if holding else ""

    def _read(self) -> str:
        if self._text is None:
            self._text = pseudo.read("/proc/self/mountinfo")
        return self._text


def _unescape(path: str) -> str:
    for character, code in reversed(_ESCAPES):
        path = path.replace(code, character)
    return path
