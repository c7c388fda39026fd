"""Makes the layer of a COPY, an ADD or a WORKDIR. It is a list of entries, and no path of it is the host's."""

from __future__ import annotations

import stat
import tarfile
import time
from collections.abc import Iterable
from typing import IO

from .._base.errors import PolicyError, SetupError
from .._base.wording import show
from .._images.bounds import Budget
from .._images.metadata import PAX_PREFIX
from .._images.streams import CHUNK
from .modes import changed_mode
from .sources import File
from .trees import Node, Nodes, join, resolve

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class Layer:
    """New files over those of `base`. They get `owner` and the change `chmod`, if those are given."""

    def __init__(self, base: Nodes, owner: tuple[int, int] | None = None, chmod: str | None = None) -> None:
        self._base, self._owner, self._chmod = base, owner, chmod
        self._files: dict[str, File] = {}
        self._budget = Budget()

    def node(self, path: str) -> Node | None:
        return self._files[path].node if path in self._files else self._base.node(path)

    def is_folder(self, path: str) -> bool:
        node = self.node(resolve(self, path))
        return node is not None and node.is_folder

    def make_folder(self, path: str, start: str = "") -> str:
        """Makes what is missing of a path, and returns it without links."""
        real, reached = resolve(self, path, start), ""
        for name in filter(None, real.split("/")):
            node = self.node(reached := join(reached, name))
            if node is not None and not node.is_folder:
                raise PolicyError(f"{show('/' + reached)} must be a folder, and the image has a file there")
            if reached not in self._files:  # other tools would reset a folder that the tar does not list
                new = Node(stat.S_IFDIR | 0o755, *(self._owner or (0, 0)), mtime=time.time())
                self._put(reached, File(node or new))
        return real

    def add_all(self, folder: str, files: Iterable[tuple[str, File]]) -> None:
        for path, file in files:
            self.add(path, file, folder)

    def add(self, path: str, file: File, start: str = "") -> None:
        """A link in the last place is replaced by a file, and followed for a folder."""
        node = file.node
        if stat.S_IFMT(node.mode) not in _TYPES:
            return  # a socket or a device
        parent, _, name = path.rpartition("/")
        path = join(self.make_folder(parent, start), name)
        former = self.node(path)
        if node.is_folder and former and not former.is_folder:
            self.make_folder(path)
            return
        if former and former.is_folder and not node.is_folder:
            raise PolicyError(f"{show('/' + path)} is a folder in the image, and a file cannot replace it")
        if self._owner:
            node = node._replace(uid=self._owner[0], gid=self._owner[1])
        if self._chmod and not stat.S_ISLNK(node.mode):
            rights = changed_mode(self._chmod, stat.S_IMODE(node.mode), node.is_folder)
            node = node._replace(mode=stat.S_IFMT(node.mode) | rights)
        self._put(path, file._replace(node=node))

    def _put(self, path: str, file: File) -> None:
        if path.rpartition("/")[2].startswith(".wh."):
            raise PolicyError(f"an image cannot hold {show('/' + path)}: that name marks a deleted file")
        self._budget.add_entry()
        self._files[path] = file

    def write(self, descriptor: int) -> None:
        first_names: dict[object, str] = {}
        with open(descriptor, "wb", closefd=False) as out:
            for path in sorted(self._files, key=lambda path: path.split("/")):
                node, opener = self._files[path]
                entry = _entry(path, node)
                if node.identity and (first := first_names.setdefault(node.identity, path)) != path:
                    entry.type, entry.linkname, entry.size = tarfile.LNKTYPE, first, 0
                self._budget.add_holes(entry.size)
                out.write(entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))
                if entry.size:
                    with opener() as content:
                        _copy(content, out, entry)
            out.write(bytes(2 * tarfile.BLOCKSIZE))


def _entry(path: str, node: Node) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path)
    entry.type, entry.mode = _TYPES[stat.S_IFMT(node.mode)], stat.S_IMODE(node.mode)
    entry.uid, entry.gid, entry.size, entry.linkname = node.uid, node.gid, node.size, node.target
    entry.mtime = max(int(node.mtime), 0)
    entry.pax_headers = {
        PAX_PREFIX + name: value.decode("utf-8", "surrogateescape") for name, value in node.attributes
    }
    return entry


def _copy(content: IO[bytes], out: IO[bytes], entry: tarfile.TarInfo) -> None:
    left = entry.size
    while left:
        if not (data := content.read(min(left, CHUNK))):
            raise SetupError(f"the source of {show('/' + entry.name)} changed while it was copied")
        left -= out.write(data)
    out.write(bytes(-entry.size % tarfile.BLOCKSIZE))
