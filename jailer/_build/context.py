"""A folder of the host as a tree. It is untrusted, so the kernel is never left to follow a link in it."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable
from typing import IO

from .._base.descriptors import Descriptor, own
from .._base.errors import PolicyError
from .._base.paths import is_below, upwards
from .._base.wording import show
from .._policy.patterns import hide_patterns
from .._policy.policy import Policy
from .syntax import Patterns
from .trees import Node, join

IsHidden = Callable[[str, bool], bool]  # gets a path, and whether that is a folder

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_PATH_MAX = 4095


class Context(contextlib.AbstractContextManager["Context"]):
    """Every file belongs to root. What `ignored` matches is not there, and nor is what `is_hidden`."""

    def __init__(self, folder: str, ignored: Patterns | None = None, is_hidden: IsHidden | None = None) -> None:
        self._top, self._is_hidden = own(os.open, folder, _FOLDER), is_hidden
        self._ignored = ignored if ignored and ignored.patterns else None
        self._nodes: dict[str, Node | None] = {"": Node(stat.S_IFDIR | 0o755)}

    def __exit__(self, *exception: object) -> None:
        self._top.close()

    def node(self, path: str) -> Node | None:
        if path not in self._nodes:
            self._nodes[path] = self._look_at(path)
        return self._nodes[path]

    def is_unchanged(self) -> bool:
        """Whether each file that was looked at still has the same size, time and mode."""
        files = [(path, node) for path, node in self._nodes.items() if node and not node.is_folder]
        return all(self._look_at(path) == node for path, node in files)

    def _look_at(self, path: str) -> Node | None:
        if len(path) > _PATH_MAX:
            raise PolicyError(f"the path {show(path)} is too long")
        is_ignored = self._ignored is not None and self._ignored.matches(path)
        if is_ignored and not (self._ignored and self._ignored.may_match_under(path)):
            return None
        parent, _, name = path.rpartition("/")
        try:
            with self._folder(parent) as folder:
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(status.st_mode) else ""
        except (FileNotFoundError, NotADirectoryError):
            return None
        if self._is_hidden and self._is_hidden(path, stat.S_ISDIR(status.st_mode)):
            return None
        is_file = stat.S_ISREG(status.st_mode)
        identity = (status.st_dev, status.st_ino) if is_file and status.st_nlink > 1 else None
        node = Node(status.st_mode, 0, 0, status.st_size if is_file else 0, status.st_mtime, target, (), identity)
        # An ignored folder is there only to hold what a `!` pattern brings back.
        return node if not is_ignored or (node.is_folder and self.names(path)) else None

    def names(self, folder: str) -> list[str]:
        with self._folder(folder) as found, own(os.open, ".", os.O_RDONLY, dir_fd=found) as listing:
            names = sorted(os.listdir(listing))
        return [name for name in names if self.node(join(folder, name))]

    def open(self, path: str) -> IO[bytes]:
        parent, _, name = path.rpartition("/")
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        with self._folder(parent) as folder, own(os.open, name, flags, dir_fd=folder) as file:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise PolicyError(f"{show(path)} is not a regular file")
            return open(f"/proc/self/fd/{file}", "rb")

    def _folder(self, path: str) -> Descriptor:
        folder = own(os.open, ".", _FOLDER, dir_fd=self._top.number)
        for name in filter(None, path.split("/")):
            with folder as parent:
                folder = own(os.open, name, _FOLDER, dir_fd=parent)
        return folder


def hidden_by(policy: Policy, context: str) -> IsHidden | None:
    """The policy's `hide` patterns are relative to its workspace, or else to the context."""
    if not policy.hide:
        return None
    patterns, top = hide_patterns(policy.hide), os.path.realpath(policy.workspace or context)

    def is_hidden(path: str, is_folder: bool) -> bool:
        if not is_below(whole := os.path.join(context, path), top):
            return False
        path, *parents = upwards(os.path.relpath(whole, top))
        return patterns.match(path, is_folder) or any(patterns.match(parent, True) for parent in parents)

    return is_hidden
