"""Turns the upper layer of an overlay into an OCI layer, and back.

The tree is a jail's, and may be changing. So each file is opened from its folder's descriptor without
following a link, and its header is made from what was opened.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tarfile
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from .._base.descriptors import own
from .._base.errors import SetupError
from .._base.wording import show
from .._host.as_owner import as_owner
from .._host.ids import IdMap
from .._host.layers import OPAQUE, is_whiteout
from . import metadata
from .blobs import read_layer
from .bounds import MAX_DEPTH, Budget
from .metadata import Metadata
from .stack import Stack
from .streams import CHUNK
from .tar_writer import TarWriter
from .unpack import OPAQUE_MARK, WHITEOUT, Tree

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_MAX_PATH = 4095
_REPLACED = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EINVAL)  # since it was listed


def pack(
    folder_fd: int,
    out_fd: int,
    *,
    ids: IdMap | None,
    lowers: Sequence[str] = (),
    leave_out: Iterable[str] = (),
    new_owner: tuple[int, int] = (0, 0),
) -> None:
    """Write a folder whose files have `ids` as a tar. With None, all is root's and the caller can read it.

    `lowers` are the paths of the layers beneath it, the topmost first. They and `new_owner` matter only
    with a single id. `leave_out` holds the jail's paths: "/tmp" is a folder, and "/tmp/*" only what is in it.
    """
    left_out = frozenset(f"./{path.strip('/')}" for path in leave_out)
    arguments = folder_fd, out_fd, ids, tuple(lowers), left_out, new_owner
    as_owner(_pack, *arguments, fds=[folder_fd, out_fd]) if ids else _pack(*arguments)


def unpack_layer(
    tar_fd: int, folder: str, *, ids: IdMap, lowers: Sequence[str] = (), lower_ids: IdMap | None = None
) -> None:
    """Unpack an untrusted tar, from the descriptor's position to its end, as an upper layer over `lowers`.

    Nothing else may write to `folder`, which is empty or missing. The caller deletes it after an error.
    `lower_ids` are the ids of the lower layers' files, if they are not `ids`.
    """
    arguments = tar_fd, folder, ids, tuple(lowers), lower_ids or ids
    _unpack(*arguments) if ids.is_single else as_owner(_unpack, *arguments, fds=[tar_fd])


def _unpack(tar_fd: int, folder: str, ids: IdMap, lowers: tuple[str, ...], lower_ids: IdMap) -> None:
    budget = Budget()
    budget.effort.earn(entries=len(lowers))
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            os.chown(folder, *ids.outside(0, 0))
            os.chmod(folder, 0o755)
        tree = Tree(folder, budget, ids, Stack(lowers, lower_ids, budget.effort), writable=True)
        with contextlib.closing(tree), open(tar_fd, "rb", buffering=0, closefd=False) as stream:
            read_layer(stream, None, None, budget, tree.apply)
    except OSError as error:
        raise SetupError(f"cannot unpack the layer: {error}") from error


def _pack(
    folder_fd: int,
    out_fd: int,
    ids: IdMap | None,
    lowers: tuple[str, ...],
    left_out: frozenset[str],
    new_owner: tuple[int, int],
) -> None:
    try:
        with open(out_fd, "wb", buffering=CHUNK, closefd=False) as out:
            packer = _Packer(out, ids, Stack(lowers, ids), left_out, new_owner)
            with own(os.open, ".", _OPEN, dir_fd=folder_fd) as folder:
                packer.add_children(folder, ".")
            packer.tar.finish()
    except OSError as error:
        raise SetupError(f"cannot write the layer: {error.strerror or error}") from error


class _Packer:
    """Walks a tree in the order of its names. Paths start with "./"."""

    def __init__(
        self,
        out: BinaryIO,
        ids: IdMap | None,
        below: Stack,
        left_out: frozenset[str],
        new_owner: tuple[int, int],
    ) -> None:
        self._budget = Budget()
        self.tar = TarWriter(out, self._budget)
        self._ids, self._below, self._left_out, self._new_owner = ids, below, left_out, new_owner
        self._first_names: dict[tuple[int, int], str] = {}

    def add_children(self, folder: int, path: str) -> None:
        if f"{path}/*" in self._left_out:
            return
        if path != "." and _is_opaque(folder):
            self._add_mark(f"{path}/{OPAQUE_MARK}")
        names = []
        with os.scandir(folder) as children:
            for child in children:
                self._budget.add_entry()
                names.append(child.name)
        for name in sorted(names, key=os.fsencode):
            if f"{path}/{name}" not in self._left_out:
                try:
                    self._add(folder, name, f"{path}/{name}")
                except OSError as error:
                    raise SetupError(
                        f"cannot store {show(f'{path}/{name}'[1:])}: {error.strerror}"
                    ) from error

    def _add(self, folder: int, name: str, path: str) -> None:
        with contextlib.ExitStack() as stack:
            try:
                status = os.lstat(name, dir_fd=folder)
                file, target = None, ""
                if stat.S_ISLNK(status.st_mode):
                    target = os.readlink(name, dir_fd=folder)
                elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                    file = stack.enter_context(own(os.open, name, _OPEN, dir_fd=folder))
                    status = os.fstat(file)
            except OSError as error:
                if error.errno in _REPLACED:
                    return
                raise
            if name.startswith(WHITEOUT):
                raise SetupError(f"cannot store {show(path[1:])}: in a layer, such a name means a deletion")
            if path.count("/") > MAX_DEPTH + (not stat.S_ISDIR(status.st_mode)):
                raise SetupError(f"cannot store {show(path[1:])}: it is over {MAX_DEPTH} folders deep")
            if len(os.fsencode(path)) > _MAX_PATH:
                raise SetupError(f"cannot store {show(path[1:])}: its path has over {_MAX_PATH} bytes")
            self._add_opened(path, status, file, target)

    def _add_opened(self, path: str, status: os.stat_result, file: int | None, target: str) -> None:
        kind, time = stat.S_IFMT(status.st_mode), status.st_mtime_ns
        if kind not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO):
            if is_whiteout(status) or self._below.look(path)[0]:  # a socket hides what it replaced
                folder, _, name = path.rpartition("/")
                self._add_mark(f"{folder}/{WHITEOUT}{name}")
            return
        meta = self._metadata(path, status, file)
        is_linked = kind != stat.S_IFDIR and status.st_nlink > 1
        first = self._first_names.setdefault((status.st_dev, status.st_ino), path) if is_linked else path
        if first != path:
            self.tar.add(path[2:], tarfile.LNKTYPE, meta, time, first[2:])
        elif file is None or kind == stat.S_IFIFO:
            self.tar.add(path[2:], tarfile.SYMTYPE if target else tarfile.FIFOTYPE, meta, time, target)
        elif kind == stat.S_IFDIR:
            self.tar.add(path[2:], tarfile.DIRTYPE, meta, time)
            self.add_children(file, path)
        else:
            self.tar.add_file(path[2:], meta, file, status)

    def _add_mark(self, path: str) -> None:
        self.tar.add(path[2:], tarfile.REGTYPE, Metadata(0, 0, 0, {}), 0)

    def _metadata(self, path: str, status: os.stat_result, file: int | None) -> Metadata:
        # The jail can write any note on its own files, so only those in the lower layers count.
        meta = metadata.read(-1 if file is None else file, status, self._ids, noted=False)
        if self._ids is None or not self._ids.is_single:
            return meta
        kind, place = self._below.look(path)
        if kind != stat.S_IFMT(status.st_mode):
            return meta._replace(uid=self._new_owner[0], gid=self._new_owner[1])
        lower, true = os.lstat(place), metadata.read_true(place, self._ids)
        if lower.st_mode != status.st_mode:
            return meta._replace(uid=true.uid, gid=true.gid)
        is_unwritten = (lower.st_size, lower.st_mtime_ns) == (status.st_size, status.st_mtime_ns)
        if is_unwritten and metadata.CAPABILITY in true.attributes:  # a write would have dropped it
            meta.attributes.setdefault(metadata.CAPABILITY, true.attributes[metadata.CAPABILITY])
        return true._replace(attributes=meta.attributes)


def _is_opaque(folder: int) -> bool:
    try:
        return os.getxattr(folder, OPAQUE) == b"y"
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return False
        raise
