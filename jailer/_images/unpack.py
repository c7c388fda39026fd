"""Applying layers to a folder, which may lie over the folders of lower layers as in overlayfs.

Only this code writes to the tree while it is built, so a path that was checked stays as it was. Every path
given to the kernel is relative to the root, and all but its last part are real folders: `_resolve` follows
the image's links itself, as if the root were "/". The last part is never followed.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tarfile

from .._base.descriptors import own
from .._base.errors import SetupError
from .._base.wording import show
from .._host.ids import IdMap
from .._host.layers import OPAQUE
from . import metadata
from .bounds import MAX_DEPTH, MAX_LINKS_FOLLOWED, Budget
from .stack import Stack
from .tar import TarReader

WHITEOUT = ".wh."
OPAQUE_MARK = ".wh..wh..opq"
_ROOT = "."
_HIDDEN = stat.S_IFCHR  # the only devices in a layer's folder are whiteouts

_FOLDER_STEPS = 8  # for making a folder that has no entry of its own


class Tree:
    """A folder while layers are applied to it. With nothing `below`, it becomes a whole root folder.

    What a `writable` tree holds may later be changed, so it shares no file with the layers below.
    """

    def __init__(
        self, path: str, budget: Budget, ids: IdMap | None, below: Stack, *, writable: bool = False
    ) -> None:
        self._descriptor = own(os.open, path, os.O_RDONLY | os.O_DIRECTORY)
        self._root = self._descriptor.number
        self._budget, self._ids, self._below, self._writable = budget, ids, below, writable
        # Hashes of paths take a fixed amount of memory, however long the paths are.
        self._in_layer: set[int] = set()
        self._all_new: set[int] = set()  # folders in which nothing of a lower layer is left
        self._left_out: set[int] = set()
        self._opaque: set[int] = set()
        # The folder of the last entry: as the layer spells it, where it is, and the time to give back to it.
        self._spelling: list[str] | None = None
        self._folder = _ROOT
        self._folder_time = 0

    def close(self) -> None:
        self._descriptor.close()

    def apply(self, layer: TarReader) -> None:
        self._in_layer.clear()
        self._all_new.clear()
        for entry in layer:
            self._budget.add_entry()
            try:
                self._apply_entry(entry, layer)
            except OSError as error:
                raise SetupError(f"cannot unpack {show(entry.name)}: {error.strerror or error}") from error
        self._leave_folder()

    def _apply_entry(self, entry: tarfile.TarInfo, layer: TarReader) -> None:
        parts = split_name(entry.name)
        if not parts:
            if not entry.isdir():
                raise SetupError(f"the entry {show(entry.name)} would replace the root folder")
            return
        *parents, name = parts
        if any(parent.startswith(WHITEOUT) for parent in parents):
            return  # the bookkeeping of aufs, in old images
        if name.startswith(WHITEOUT):
            self._white_out(parents, name)
            return

        path = f"{self._enter_folder(parents)}/{name}"
        self._in_layer.add(hash(path))
        if entry.islnk():
            self._hard_link(path, entry)
            return
        kind = self._kind(path)
        if kind is not None and not (kind == stat.S_IFDIR and entry.isdir()):
            self._remove(path, kind)
        meta = metadata.of_entry(entry)
        if entry.isdir():
            self._make_folder(path, meta, kind)
        elif entry.issym():
            if "\0" in entry.linkname:
                raise SetupError(f"the link {show(entry.name)} has a NUL in its target")
            os.symlink(entry.linkname, path, dir_fd=self._root)
            self._give_owner(path, meta)
        elif entry.isreg():
            self._write(path, entry, layer, meta)
        elif entry.isfifo() and self._ids:
            os.mkfifo(path, dir_fd=self._root)
            self._give_owner(path, meta)
            os.chmod(path, meta.mode & 0o777, dir_fd=self._root)
        elif entry.isdev():  # FIFOs too
            self._left_out.add(hash(path))
            self._hide(path)
            return
        else:
            raise SetupError(f"the entry {show(entry.name)} has the unknown type {entry.type!r}")
        # Python compares a source file's time with the one in its cached bytecode.
        time = metadata.time_of(entry)
        os.utime(path, ns=(time, time), dir_fd=self._root, follow_symlinks=False)

    def _give_owner(self, path: str, meta: metadata.Metadata) -> None:
        if self._ids:
            os.chown(path, *self._ids.outside(meta.uid, meta.gid), dir_fd=self._root, follow_symlinks=False)

    def _write(self, path: str, entry: tarfile.TarInfo, layer: TarReader, meta: metadata.Metadata) -> None:
        if entry.sparse is not None:
            self._budget.add_holes(entry.size)  # they are not in the stream, which is counted as read
        # Always a new file: the old one may have hard links, which keep their content.
        with own(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._root) as file:
            for offset, data in layer.content(entry):
                written = 0
                while written < len(data):
                    written += os.pwrite(file, data[written:], offset + written)
            if entry.sparse is not None:
                os.ftruncate(file, entry.size)
            metadata.write(file, meta, self._ids, is_folder=False)  # last, as a write drops capabilities

    def _hard_link(self, path: str, entry: tarfile.TarInfo) -> None:
        kind, place = self._look(path)
        if kind and self._find(entry.linkname) == path:  # to itself, which makes it a part of this layer
            if place != path and kind == stat.S_IFDIR:
                self._copy_folder_up(path, place)
            elif place != path and not self._writable:
                os.link(place, path, dst_dir_fd=self._root, follow_symlinks=False)
            return
        if kind:
            self._remove(path, self._kind(path))
            self._hide(path)
        # Looked up after the removal, which may have taken away a folder or link on the way to it.
        target = self._find(entry.linkname)
        kind, place = self._look(target) if target else (None, "")
        if kind in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO) and (place == target or not self._writable):
            self._remove(path, self._kind(path))
            os.link(place, path, src_dir_fd=self._root, dst_dir_fd=self._root, follow_symlinks=False)
        elif hash(target) not in self._left_out:
            link = f"{show(entry.name)} is a hard link to {show(entry.linkname)}"
            raise SetupError(f"{link}, which is no file in the {'layer' if self._writable else 'image'}")

    def _white_out(self, parents: list[str], name: str) -> None:
        hidden = name.removeprefix(WHITEOUT)
        if hidden in ("", ".", ".."):
            raise SetupError(f"the whiteout {show('/'.join([*parents, name]))} names no file")
        if name == OPAQUE_MARK:
            self._remove_older_in(self._enter_folder(parents))
        elif self._resolve(parents, create=False) is not None:
            self._remove_older(f"{self._enter_folder(parents)}/{hidden}")
        self._leave_folder()  # the way to it may have led through what is now gone

    def _remove_older(self, path: str) -> None:
        """A whiteout hides lower layers only, wherever it stands among the entries of its own."""
        kind = self._kind(path)
        if kind in (None, _HIDDEN) or hash(path) not in self._in_layer:
            self._remove(path, kind)
            self._hide(path)
        elif kind == stat.S_IFDIR:
            self._remove_older_in(path)

    def _remove_older_in(self, path: str) -> None:
        if hash(path) in self._all_new:
            return
        self._all_new.add(hash(path))
        with own(os.open, path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._root) as folder:
            before = os.fstat(folder)
            if path != _ROOT:
                self._make_opaque(path, folder)
            with os.scandir(folder) as children:
                for child in children:
                    if path != _ROOT or self._kind(f"{path}/{child.name}") != _HIDDEN:
                        self._remove_older(f"{path}/{child.name}")
            if path == _ROOT:  # overlayfs does not look for the mark on a layer's root
                for name in self._below.listing(path):
                    self._remove_older(f"{path}/{name}")
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _remove(self, path: str, kind: int | None) -> None:
        """From this folder alone."""
        if kind == stat.S_IFDIR:
            shutil.rmtree(path, dir_fd=self._root)
        elif kind is not None:
            os.unlink(path, dir_fd=self._root)

    def _hide(self, path: str) -> None:
        """Only if there is something to hide: overlayfs would list a whiteout in an unmerged folder."""
        if self._look_below(path)[0]:
            os.mknod(path, _HIDDEN, 0, dir_fd=self._root)

    def _make_opaque(self, path: str, folder: int) -> None:
        if self._look_below(path)[0] == stat.S_IFDIR:
            os.setxattr(folder, OPAQUE, b"y")
            self._opaque.add(hash(path))

    def _enter_folder(self, parts: list[str]) -> str:
        """The real path of the folder that the next entry goes into, made if it is missing."""
        if parts != self._spelling:
            self._leave_folder()
            folder = self._resolve(parts, create=True)
            assert folder is not None
            self._spelling, self._folder = parts, folder
            self._folder_time = os.stat(folder, dir_fd=self._root).st_mtime_ns
            while folder and hash(folder) not in self._in_layer:  # if it is, its parents are
                self._in_layer.add(hash(folder))
                folder = folder.rpartition("/")[0]
        return self._folder

    def _leave_folder(self) -> None:
        if self._spelling is not None:
            os.utime(self._folder, ns=(self._folder_time, self._folder_time), dir_fd=self._root)
            self._spelling = None

    def _find(self, name: str) -> str | None:
        parts = split_name(name)
        folder = self._resolve(parts[:-1], create=False)
        return f"{folder}/{parts[-1]}" if folder and parts else None

    def _resolve(self, parts: list[str], *, create: bool) -> str | None:
        """The path of a folder, free of links. None if there is none and `create` is false."""
        folder = _ROOT
        pending = parts[::-1]
        links = 0
        while pending:
            part = pending.pop()
            if part in ("", "."):
                continue
            if part == "..":
                folder = folder.rpartition("/")[0] or _ROOT
                continue
            path = f"{folder}/{part}"
            kind, place = self._look(path)
            if kind == stat.S_IFLNK:
                links += 1
                if links > MAX_LINKS_FOLLOWED:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.readlink(place, dir_fd=self._root)
                self._budget.effort.spend(1 + target.count("/"), "symbolic links")
                pending += target.split("/")[::-1]
                folder = _ROOT if target.startswith("/") else folder
                continue
            if kind != stat.S_IFDIR:
                if not create:
                    return None
                if kind is not None:
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
                self._imply_folder(path)
            elif create and place != path:
                self._copy_folder_up(path, place)
            folder = path
        return folder

    def _imply_folder(self, path: str, meta: metadata.Metadata = metadata.PLAIN_FOLDER) -> None:
        self._budget.add_entry()
        self._budget.effort.spend(_FOLDER_STEPS + len(meta.attributes), "folders that no entry lists")
        self._remove(path, kind := self._kind(path))
        self._make_folder(path, meta, kind)

    def _copy_folder_up(self, path: str, place: str) -> None:
        """overlayfs shows the topmost folder's owner, mode and time, so they must be the lower one's."""
        parent = path.rpartition("/")[0]
        status, parents = os.lstat(place), os.stat(parent, dir_fd=self._root)
        self._imply_folder(path, metadata.read(place, status, self._below.ids))
        for folder, time in ((path, status.st_mtime_ns), (parent, parents.st_mtime_ns)):
            os.utime(folder, ns=(time, time), dir_fd=self._root)

    def _make_folder(self, path: str, meta: metadata.Metadata, former: int | None) -> None:
        """`former` is the kind of what stood at the path in this tree. A folder is still there."""
        if path.count("/") > MAX_DEPTH:
            raise SetupError(f"the folder {show(path)} is deeper than the limit of {MAX_DEPTH} levels")
        if former != stat.S_IFDIR:
            os.mkdir(path, 0o700, dir_fd=self._root)
        with own(os.open, path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._root) as folder:
            if former == stat.S_IFDIR:
                metadata.clear(folder, self._ids)
            elif former is not None:
                self._make_opaque(path, folder)
            metadata.write(folder, meta, self._ids, is_folder=True)

    def _look(self, path: str) -> tuple[int | None, str]:
        """The kind of what overlayfs would show, and where it is: at `path`, or in a lower layer."""
        if (kind := self._kind(path)) is None:
            return self._look_below(path)
        return None if kind == _HIDDEN else kind, path

    def _look_below(self, path: str) -> tuple[int | None, str]:
        folder = path
        while self._opaque and (folder := folder.rpartition("/")[0]):
            if hash(folder) in self._opaque:
                return None, ""
        return self._below.look(path)

    def _kind(self, path: str) -> int | None:
        try:
            return stat.S_IFMT(os.lstat(path, dir_fd=self._root).st_mode)
        except FileNotFoundError:
            return None


def split_name(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name:
        raise SetupError(f'a layer names {show(name)}, and a path in a layer may hold neither ".." nor NUL')
    if len(parts) > MAX_DEPTH + 1:
        raise SetupError(f"the path {show(name)} is deeper than the limit of {MAX_DEPTH} levels")
    return parts
