"""The index of a snapshot or a changes file, and the checks on what it claims."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._base.units import MIB, format_size
from .._base.wording import show
from .cursor import MAX_ENTRIES, MAX_PATH, check_path, parents
from .entries import MAX_UNSTORED, PERMISSIONS, Kind, least_storage, read_chunks

MAX_INDEX = 512 * MIB
MAX_RECORDS = 4 * MAX_ENTRIES

_MAX_HEADING = 16 * MIB
_MAX_LINE = 64 * 1024
_FIELDS = [str, str, int, int, int, int, str, str]  # those between `tree` and `stored`
_BASE = re.compile(r"[?!]?|(file|folder|link|other):[0-7]{1,3}:([0-9a-f]{40})?")

Tree = str | None  # None is the workspace's changes
GIT_START = ".git"  # the tree of git's files as the jail found them


class Rules(NamedTuple):
    """The kinds of record that a tree may hold, and whether it has a record for each of its folders."""

    kinds: tuple[Kind, ...]
    whole: bool = False


FOLDER_RULES = Rules(("file", "hardlink", "folder", "link"), whole=True)
CHANGE_RULES = Rules(("file", "hardlink", "folder", "link", "removed"))
FILE_RULES = Rules(("file", "hardlink"))

# Checks a file's heading, and returns the trees that the file may hold.
Layout = Callable[[dict[str, Any]], Mapping[Tree, Rules]]


class Record(NamedTuple):
    """One path. `stored` is the length of its packed content, and None where content is stored as it is."""

    tree: Tree
    path: str
    kind: Kind
    mode: int
    mtime_ns: int
    size: int
    crc32: int
    target: str
    base: str
    stored: int | None = None

    @property
    def length(self) -> int:
        return self.size if self.stored is None else self.stored


class Stored(NamedTuple):
    """A record, the record that has its content (another one, for a hard link), and where that begins."""

    record: Record
    source: Record
    offset: int


class Index(NamedTuple):
    """A file's heading, and the records of each tree."""

    heading: dict[str, Any]
    trees: dict[Tree, list[Stored]]


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode("ascii") + b"\n"


def read_index(fd: int, data: range, end: int, layout: Layout, *, packed: bool) -> Index:
    """Raises ValueError or TreeError with the reason. A right checksum does not prove who wrote a file."""
    if not data.start <= data.stop <= end <= data.stop + MAX_INDEX:
        raise ValueError("its index is out of place or too large")
    lines = _lines(fd, data.stop, end)
    if not isinstance(heading := next(lines, None), dict):
        raise ValueError("its index has no heading")
    rules = layout(heading)
    index = Index(heading, {tree: [] for tree in rules})
    places = _Places()
    files: dict[tuple[Tree, str], Stored] = {}
    offset, total = data.start, 0
    for fields in lines:
        record = _record(fields, packed)
        if record.tree not in rules or record.kind not in rules[record.tree].kinds:
            raise ValueError(f"{show(record.path)} belongs to no folder, or is of the wrong kind")
        places.add(record, rules[record.tree].whole)
        item = Stored(record, record, offset)
        if record.kind == "file":
            files[record.tree, record.path] = item
        elif record.kind == "hardlink":
            if (record.tree, record.target) not in files:
                raise ValueError(f"{show(record.path)} is a hard link to no earlier file")
            item = files[record.tree, record.target]._replace(record=record)
        index.trees[record.tree].append(item)
        offset += record.length
        total += item.source.size
    if len(data) < least_storage(total):
        raise ValueError(f"its files would be larger than twice its data plus {format_size(MAX_UNSTORED)}")
    if max(offset, data.start + least_storage(total)) != data.stop:
        raise ValueError("its index does not match its content")
    return index


def _lines(fd: int, start: int, end: int) -> Iterator[object]:
    rest, limit = b"", _MAX_HEADING
    for chunk in read_chunks(fd, end - start, start):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if len(line) > limit:
                raise ValueError("a line of its index is too long")
            try:
                yield json.loads(line)
            except RecursionError:
                raise ValueError("its index is nested too deeply") from None
            limit = _MAX_LINE
        if len(rest) > limit:
            raise ValueError("a line of its index is too long")
    if rest:
        raise ValueError("its index ends in the middle of a line")


def _record(fields: object, packed: bool) -> Record:
    if not (
        isinstance(fields, list)
        and list(map(type, fields[1:])) == ([*_FIELDS, int] if packed else _FIELDS)
        and isinstance(fields[0], str | None)
    ):
        raise ValueError(f"{show(fields)} is not an entry")
    record = Record(*fields)
    check_path(record.path)
    if record.kind == "file" and record.target:
        check_path(record.target)
    target = os.fsencode(record.target)
    if (
        not 0 <= record.mode <= PERMISSIONS
        or not -(2**63) <= record.mtime_ns // 10**9 < 2**63
        or min(record.size, record.length) < 0
        or bool(record.size) != bool(record.length)
        or (record.size and record.kind != "file")
        or (record.kind != "file" and bool(target) != (record.kind in ("link", "hardlink")))
        or b"\0" in target
        or len(target) > MAX_PATH
        or not _BASE.fullmatch(record.base)
    ):
        raise ValueError(f"the entry for {show(record.path)} is out of range")
    return record


class _Places:
    """Refuses a path that is beneath a link or a file, that is given twice, or that follows its content."""

    def __init__(self) -> None:
        self._is_folder: dict[tuple[Tree, str], bool] = {}
        self._path_bytes = 0

    def add(self, record: Record, whole: bool) -> None:
        tree, known = record.tree, self._is_folder
        if (tree, record.path) in known:
            raise ValueError(f"{show(record.path)} comes twice, or after its content")
        in_folder, implied = True, []
        for parent in parents(record.path):
            if (tree, parent) in known:
                in_folder = known[tree, parent]
                break
            implied.append(parent)
        if (whole and implied) or not (in_folder or record.kind == "removed"):
            raise ValueError(f"{show(record.path)} is not inside a folder")
        known.update(((tree, parent), in_folder) for parent in implied)
        known[tree, record.path] = record.kind == "folder"
        self._path_bytes += sum(map(len, implied))
        if len(known) > MAX_RECORDS or self._path_bytes > MAX_INDEX:
            raise ValueError(f"with {show(record.path)} it has too many paths")
