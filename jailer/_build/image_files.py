"""An image as a tree, and the users that it knows."""

from __future__ import annotations

import re
import stat
from typing import IO

from .._base.errors import PolicyError
from .._base.wording import show
from .._host.accounts import MAX_SIZE, find_account
from .._images.folders import Image
from .._images.reading import ImageTree
from .trees import Node, resolve


class ImageFiles:
    """None is the empty image."""

    def __init__(self, image: Image | None) -> None:
        self._tree = ImageTree(image)

    def node(self, path: str) -> Node | None:
        try:
            entry = self._tree.entry(f"/{path}")
        except NotADirectoryError:
            return None
        if entry is None:
            return None
        identity = entry.inode if stat.S_ISREG(entry.mode) else None
        attributes, time = tuple(sorted(entry.attributes.items())), entry.mtime_ns / 1e9
        return Node(entry.mode, entry.uid, entry.gid, entry.size, time, entry.target, attributes, identity)

    def names(self, folder: str) -> list[str]:
        return self._tree.listdir(f"/{folder}")

    def open(self, path: str) -> IO[bytes]:
        return self._tree.open(f"/{path}")

    def owner(self, text: str) -> tuple[int, int]:
        """The ids for USER[:GROUP]. As in BuildKit, a lone number is the group's too."""
        user, _, group = text.partition(":")
        uid, gid = (int(part) if re.fullmatch(r"[0-9]{1,9}", part) else None for part in (user or "0", group))
        if uid is not None and (gid is not None or not group):
            return uid, uid if gid is None else gid
        try:
            account = find_account(f"{user or 0}:{group}", self._read("etc/passwd"), self._read("etc/group"))
        except PolicyError as error:
            reason = str(error).removeprefix("user: ").replace("the jail's", "the image's")
            raise PolicyError(f"cannot give files to {show(text)}: {reason}") from None
        return account.uid, account.gid

    def _read(self, path: str) -> bytes:
        node = self.node(real := resolve(self, path))
        if node is None or not stat.S_ISREG(node.mode):
            return b""
        with self.open(real) as file:
            return file.read(MAX_SIZE)
