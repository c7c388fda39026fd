"""Saving what a jail wrote, and starting another jail from it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple, Protocol

from .._base.wording import unknown
from .._policy.image_reference import DIGEST
from .baseline import Baseline
from .changes import Changes
from .container import SNAPSHOT, Container, Row, rows_of, write
from .container_index import CHANGE_RULES, FILE_RULES, FOLDER_RULES, GIT_START, Rules, Tree
from .content import Spool
from .cursor import Cursor
from .entries import Entry, read_chunks, read_tree, walk
from .resume import replay
from .state import Change, State

_MAX_ROOT_NAME = 4096
_LAYER_TREE, _LAYER_FILE = ".layer", "layer.tar"


class Root(NamedTuple):
    """What a jail had in place of the host's system folders."""

    name: str  # the policy's image or rootfs
    digest: str | None  # None for a rootfs


class Layer(NamedTuple):
    """What a jail wrote to its root, and those of `writable_root`, `allow_root` and `venv` that it needs."""

    tar: int  # a descriptor of an OCI layer
    fields: tuple[str, ...]


class SavedWorkspace(Protocol):
    """What a snapshot needs to know of a Workspace."""

    path: str
    hide: tuple[str, ...]
    ignore_changes: tuple[str, ...]
    gitignore: bool
    baseline: Baseline

    def jail_side(self, fd: int) -> AbstractContextManager[Cursor]: ...


def save(
    path: str | os.PathLike[str],
    *,
    workspace: SavedWorkspace | None,
    changes: Changes | None,
    folders: Mapping[str, int],
    copy: int | None = None,
    root: Root | None = None,
    layer: Layer | None = None,
    mount_points: Collection[tuple[str, str]] = (),
) -> None:
    """Write a snapshot. Whatever happens, `path` is afterwards as it was or the whole new file.

    `copy` is the jail's copy of the workspace, if it has one. `mount_points` are left out: each is the name
    of one of `folders`, and a path in it.
    """
    if changes is not None and workspace is None:
        raise ValueError("changes need the workspace that they were made in")
    heading: dict[str, object] = {"workspace": workspace.path if workspace else None, "names": list(folders)}
    if workspace:
        heading.update(
            hide=workspace.hide, ignore_changes=workspace.ignore_changes, gitignore=workspace.gitignore
        )
    if root:
        heading["root"] = root._asdict()
    linked = {}
    if workspace and changes is not None and copy is not None:
        with workspace.jail_side(copy) as jail:
            linked = _links_to_unchanged(jail, {change.path for change in changes._items})
    rows: Iterator[Row] = (
        row for row in _rows(changes, folders, linked) if (row[0], row[1].path) not in mount_points
    )
    if layer:
        heading["layer"] = layer.fields
        size = os.fstat(layer.tar).st_size
        tar = Entry(_LAYER_FILE, "file", 0o600, size=size, chunks=lambda: read_chunks(layer.tar, size))
        rows = chain(rows, [(_LAYER_TREE, tar, "")])
    write(path, SNAPSHOT, _layout, heading, rows)


def _rows(changes: Changes | None, folders: Mapping[str, int], linked: Mapping[str, str]) -> Iterator[Row]:
    if changes is not None:
        for tree, entry, base in rows_of(None, ((path, base, new) for path, base, _, new in changes._items)):
            if entry.kind == "file":
                entry = entry._replace(target=linked.get(entry.path, ""))
            yield tree, entry, base
        yield from rows_of(GIT_START, ((path, "", state) for path, state in changes._git_start.items()))
    for name, fd in folders.items():
        for entry in read_tree(fd, unlock=True, hardlinks=True):
            yield name, entry, ""


def _links_to_unchanged(jail: Cursor, changed: set[str]) -> dict[str, str]:
    """Maps each changed path that is a hard link to an unchanged file, and so takes no room, to that file."""
    files = ((path, status) for path, status in walk(jail) if stat.S_ISREG(status.st_mode))
    inodes = {path: (status.st_dev, status.st_ino) for path, status in files if status.st_nlink > 1}
    unchanged = {inode: path for path, inode in inodes.items() if path not in changed}
    return {
        path: unchanged[inode] for path, inode in inodes.items() if path in changed and inode in unchanged
    }


def _layout(heading: dict[str, Any]) -> dict[Tree, Rules]:
    lists = [heading.get("names"), *(heading.get(key, []) for key in ("hide", "ignore_changes", "layer"))]
    if not (
        isinstance(heading.get("workspace", 0), str | None)
        and isinstance(heading.get("gitignore", False), bool)
        and all(isinstance(texts, list) and all(isinstance(text, str) for text in texts) for texts in lists)
        and {GIT_START, _LAYER_TREE}.isdisjoint(heading["names"])
        and ("layer" not in heading or ("root" in heading and _is_layer(heading["layer"])))
        and ("root" not in heading or _is_root(heading["root"]))
    ):
        raise ValueError("the heading of its index is malformed")
    rules: dict[Tree, Rules] = dict.fromkeys(heading["names"], FOLDER_RULES)
    if heading["workspace"] is not None:
        rules.update({None: CHANGE_RULES, GIT_START: FILE_RULES})
    if "layer" in heading:
        rules[_LAYER_TREE] = Rules(("file",))
    return rules


def _is_layer(fields: list[str]) -> bool:
    return bool(fields) and {"writable_root", "allow_root", "venv"}.issuperset(fields)


def _is_root(value: object) -> bool:
    if not isinstance(value, dict) or value.keys() != set(Root._fields):
        return False
    name, digest = Root(**value)
    is_digest = isinstance(digest, str) and re.fullmatch(DIGEST, digest) is not None
    return isinstance(name, str) and 0 < len(name) <= _MAX_ROOT_NAME and (digest is None or is_digest)


class Snapshot(Container):
    """An open snapshot file, checked from end to end. Any number of threads may replay it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, SNAPSHOT, _layout)
        heading = self._index.heading
        self.workspace: str | None = heading["workspace"]  # the host folder that it was taken on
        self.hide: tuple[str, ...] = tuple(heading.get("hide", ()))  # must stay hidden from the next jail
        self.ignore_changes: tuple[str, ...] = tuple(heading.get("ignore_changes", ()))
        self.gitignore = bool(heading.get("gitignore"))
        self.root = Root(**heading["root"]) if "root" in heading else None
        self.names: tuple[str, ...] = tuple(dict.fromkeys(heading["names"]))
        self.layer_fields: tuple[str, ...] = tuple(heading.get("layer", ()))  # empty if it has no layer
        self.has_venv = "venv" in (*self.names, *self.layer_fields)
        if self.layer_fields and [item.record.path for item in self.records(_LAYER_TREE)] != [_LAYER_FILE]:
            self.close()
            raise self._refusal("is damaged: it does not hold exactly one layer")

    def layer(self) -> Iterator[bytes]:
        """The tar of what the jail wrote to its root."""
        return next(self.entries_of(self.records(_LAYER_TREE))).chunks()

    def entries(self, name: str) -> Iterator[Entry]:
        """The content of one of the folders in `names`."""
        if name not in self.names:
            raise unknown(f"folder in {self._name}:", name, self.names)
        return self.entries_of(self.records(name))

    def folders(self) -> set[str]:
        """The paths of the folders among the workspace's changes."""
        return {item.record.path for item in self.records(None) if item.record.kind == "folder"}

    def git_start(self, spool: Spool) -> dict[str, State]:
        """Git's files as the first jail found them. Version 1 has none."""
        return self.files(GIT_START, spool)

    def saved_changes(self, spool: Spool, keep: Callable[[str], bool] = bool) -> list[Change]:
        """The workspace's changes whose paths `keep` accepts, without their old side."""
        states = self.states_of(self.records(None, keep), spool)
        return [Change(record.path, record.base, None, state) for record, state in states]

    def resume(self, workspace: SavedWorkspace, keep: Callable[[str], bool] = bool) -> Iterator[Entry]:
        """What to replay over the workspace, once its overlay or copy is in place.

        Only the paths that `keep` accepts take part. From now on their changes are judged against what the
        first jail saw of the host.
        """
        records = self.records(None, keep)
        workspace.baseline.resume({item.record.path: item.record.base for item in records})
        return replay(workspace.baseline, list(self.entries_of(records)))
