"""The layout of a snapshot file, and the checks on what one claims. docs/workspace.md describes it."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple, get_args

from .._policy.units import MIB
from .._policy.wording import show
from .cursor import MAX_ENTRIES, MAX_PATH, check_path, split
from .tree import PERMISSIONS, Kind, read_chunks

MAGIC = b"jailer snapshot\n"
VERSION = 1
HEADER = struct.Struct(">16sI")  # magic, version
INDEX_AT = struct.Struct(">Q")
CHECKSUM_SIZE = 32
MAX_INDEX = 512 * MIB
MAX_RECORDS = 4 * MAX_ENTRIES

_MAX_LINE = 64 * 1024
_MAX_KEY = 80
_SHAPES = [[tree, str, str, int, int, int, int, str, str] for tree in (str, type(None))]


class Record(NamedTuple):
    """One path. `tree` is a folder's name, or None for the workspace, whose records also have a `base`."""

    tree: str | None
    path: str
    kind: Kind
    mode: int
    mtime_ns: int
    size: int
    crc32: int
    target: str
    base: str


class Index(NamedTuple):
    workspace: str | None
    hide: tuple[str, ...]
    trees: dict[str | None, list[tuple[Record, int]]]  # each record with the offset of its content


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode("ascii") + b"\n"


def read_index(fd: int, start: int, end: int) -> Index:
    """Raises ValueError or TreeError with the reason. A right checksum does not prove who wrote a file."""
    if not HEADER.size <= start <= end <= start + MAX_INDEX:
        raise ValueError("its index is out of place or too large")
    lines = _lines(fd, start, end)
    match next(lines, None):
        case {"workspace": str() | None as workspace, "names": list() as names, **rest} if isinstance(
            hide := rest.get("hide", []), list
        ) and all(isinstance(text, str) for text in names + hide):
            index = Index(workspace, tuple(hide), {name: [] for name in names})
        case _:
            raise ValueError("its index has no heading")
    if index.workspace is not None:
        index.trees[None] = []

    kinds: dict[tuple[str | None, str], str] = {}
    offset = HEADER.size
    for fields in lines:
        record = _record(fields)
        if record.tree not in index.trees or len(kinds) >= MAX_RECORDS:
            raise ValueError(f"{show(record.path)} belongs to no folder, or is one entry too many")
        _check_place(record, kinds)
        index.trees[record.tree].append((record, offset))
        offset += record.size
    if offset != start:
        raise ValueError("its index does not match its content")
    return index


def _lines(fd: int, start: int, end: int) -> Iterator[object]:
    rest = b""
    for chunk in read_chunks(fd, end - start, start):
        *lines, rest = (rest + chunk).split(b"\n")
        if max(map(len, [*lines, rest])) > _MAX_LINE:
            raise ValueError("a line of its index is too long")
        try:
            yield from map(json.loads, lines)
        except RecursionError:
            raise ValueError("its index is nested too deeply") from None
    if rest:
        raise ValueError("its index ends in the middle of a line")


def _record(fields: object) -> Record:
    if not isinstance(fields, list) or list(map(type, fields)) not in _SHAPES:
        raise ValueError(f"{show(fields)} is not an entry")
    record = Record(*fields)
    check_path(record.path)
    target = os.fsencode(record.target)
    if (
        record.kind not in get_args(Kind)
        or not 0 <= record.mode <= PERMISSIONS
        or not -(2**63) <= record.mtime_ns < 2**63
        or record.size < 0
        or (record.size and record.kind != "file")
        or bool(target) != (record.kind == "link")
        or b"\0" in target
        or len(target) > MAX_PATH
        or len(record.base) > _MAX_KEY
        or (record.kind == "removed" and record.tree is not None)
    ):
        raise ValueError(f"the entry for {show(record.path)} is out of range")
    return record


def _check_place(record: Record, kinds: dict[tuple[str | None, str], str]) -> None:
    """Nothing may be written beneath a link, nor a path be given twice, or after what lies beneath it."""
    tree, path = record.tree, record.path
    if (tree, path) in kinds:
        raise ValueError(f"{show(path)} comes twice, or after its content")
    kinds[tree, path] = record.kind
    while path := split(path)[0]:
        # Only the workspace has folders that the snapshot need not mention: the host's.
        above = kinds.setdefault((tree, path), "folder" if tree is None else "missing")
        if above != "folder" and record.kind != "removed":
            raise ValueError(f"{show(record.path)} is not inside a folder")
