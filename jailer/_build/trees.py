"""What COPY reads from: a context or an image. A link is followed as if that tree were the root."""

from __future__ import annotations

import fnmatch
import re
import stat
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

from .._base.errors import PolicyError
from .._base.wording import show

_MAX_LINKS = 40


class Node(NamedTuple):
    """A file of any type, without its name and content."""

    mode: int  # with the type's bits
    uid: int = 0
    gid: int = 0
    size: int = 0
    mtime: float = 0
    target: str = ""  # of a symbolic link
    attributes: tuple[tuple[str, bytes], ...] = ()
    identity: object = None  # the same for the hard links of one file

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Nodes(Protocol):
    def node(self, path: str) -> Node | None:
        """A path has no slash at either end and leads through no link. The root is the empty path."""


class Tree(Nodes, Protocol):
    def names(self, folder: str) -> list[str]: ...
    def open(self, path: str) -> IO[bytes]: ...


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def resolve(tree: Nodes, path: str, start: str = "") -> str:
    """The path with every link followed and no `..`. It need not exist, and it never leaves the tree."""
    reached, ahead, links = start, path.split("/")[::-1], 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            reached = reached.rpartition("/")[0]
        elif name not in ("", "."):
            node = tree.node(join(reached, name))
            if node is None or not stat.S_ISLNK(node.mode):
                reached = join(reached, name)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise PolicyError(f"{show(path)} leads through too many links")
            ahead += node.target.split("/")[::-1]
            reached = "" if node.target.startswith("/") else reached
    return reached


def walk(tree: Tree, folder: str) -> Iterator[tuple[str, Node]]:
    """All beneath a folder, by relative path: in order, each folder first, and following no link."""
    ahead = tree.names(folder)[::-1]
    while ahead:
        path = ahead.pop()
        if (node := tree.node(join(folder, path))) is not None:
            yield path, node
            if node.is_folder:
                ahead += [f"{path}/{name}" for name in reversed(tree.names(join(folder, path)))]


def has_wildcard(pattern: str) -> bool:
    return re.search(r"[*?[]", re.sub(r"\\.", "", pattern)) is not None


def glob(tree: Tree, pattern: str, *, any_depth: bool) -> list[str]:
    """The paths that match, with their links not yet followed. `any_depth` lets `**` match many folders."""
    found = [""]
    for part in pattern.split("/"):
        folders = [(path, real) for path in found if _is_folder(tree, real := resolve(tree, path))]
        if part == "**" and any_depth:
            below = [join(path, each) for path, real in folders for each, _ in walk(tree, real)]
            found = sorted({*(path for path, _ in folders), *below})
            continue
        # Go writes [^a] and \* where Python writes [!a] and [*].
        wanted = re.sub(r"\\(.)|\[\^", lambda match: _literal(match[1]) if match[1] else "[!", part)
        found = [
            join(path, name) for path, real in folders for name in fnmatch.filter(tree.names(real), wanted)
        ]
    return found


def _literal(character: str) -> str:
    return f"[{character}]" if character in "*?[" else character


def _is_folder(tree: Tree, path: str) -> bool:
    node = tree.node(path)
    return node is not None and node.is_folder
