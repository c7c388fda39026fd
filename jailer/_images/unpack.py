"""Applying layers to a root folder.

Only this code writes to the tree while it is built, so a path that was checked stays as it was. Every path
given to the kernel is relative to the root, and all but its last part are real folders: `_resolve` follows
the image's links itself, as if the root were "/". The last part is never followed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tarfile

from .._base.descriptors import own
from .._base.errors import SetupError
from .._base.wording import show
from .bounds import MAX_DEPTH, MAX_LINKS_FOLLOWED, Budget
from .tar import TarReader

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_ROOT = "."

# The jail's user may not be the owner. No other mode bit, owner or extended attribute is kept.
_OPEN_MODE = 0o755
_PLAIN_MODE = 0o644
_MAX_TIME = 2**33
_FOLDER_STEPS = 8  # for making a folder that has no entry of its own


class Tree:
    """The root folder of an image while its layers are applied."""

    def __init__(self, path: str, budget: Budget) -> None:
        os.mkdir(path)
        os.chmod(path, _OPEN_MODE)
        self._descriptor = own(os.open, path, os.O_RDONLY | os.O_DIRECTORY)
        self._root = self._descriptor.number
        self._budget = budget
        self.size = 0  # bytes written to files
        # Hashes of paths take a fixed amount of memory, however long the paths are.
        self._in_layer: set[int] = set()
        self._all_new: set[int] = set()  # folders in which nothing of a lower layer is left
        self._left_out: set[int] = set()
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

    def ensure_folder(self, path: str) -> None:
        """Make a folder that no layer has. If a file is in the way, the jail that needs it will say so."""
        with contextlib.suppress(NotADirectoryError):
            self._resolve(path.split("/"), create=True)

    def _apply_entry(self, entry: tarfile.TarInfo, layer: TarReader) -> None:
        parts = _split(entry.name)
        if not parts:
            if not entry.isdir():
                raise SetupError(f"the entry {show(entry.name)} would replace the root folder")
            return
        *parents, name = parts
        if any(parent.startswith(_WHITEOUT) for parent in parents):
            return  # the bookkeeping of aufs, in old images
        if name.startswith(_WHITEOUT):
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
        if entry.isdir():
            if kind != stat.S_IFDIR:
                self._make_folder(path)
        elif entry.issym():
            if "\0" in entry.linkname:
                raise SetupError(f"the link {show(entry.name)} has a NUL in its target")
            os.symlink(entry.linkname, path, dir_fd=self._root)
        elif entry.isreg():
            self._write(path, entry, layer)
        elif entry.isdev():  # FIFOs too
            self._left_out.add(hash(path))
            return
        else:
            raise SetupError(f"the entry {show(entry.name)} has the unknown type {entry.type!r}")
        # Python compares a source file's time with the one in its cached bytecode.
        time = entry.mtime if 0 <= entry.mtime <= _MAX_TIME else 0
        os.utime(path, (time, time), dir_fd=self._root, follow_symlinks=False)

    def _write(self, path: str, entry: tarfile.TarInfo, layer: TarReader) -> None:
        if entry.sparse is not None:
            self._budget.add_holes(entry.size)  # they are not in the stream, which is counted as read
        # Always a new file: the old one may have hard links, which keep their content.
        with own(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PLAIN_MODE, dir_fd=self._root) as file:
            os.fchmod(file, _OPEN_MODE if entry.mode & 0o111 else _PLAIN_MODE)
            for offset, data in layer.content(entry):
                written = 0
                while written < len(data):
                    written += os.pwrite(file, data[written:], offset + written)
            if entry.sparse is not None:
                os.ftruncate(file, entry.size)
        self.size += entry.size

    def _hard_link(self, path: str, entry: tarfile.TarInfo) -> None:
        if kind := self._kind(path):
            if self._find(entry.linkname) == path:
                return
            self._remove(path, kind)
        # Looked up after the removal, which may have taken away a folder or link on the way to it.
        target = self._find(entry.linkname)
        if target is not None and self._kind(target) in (stat.S_IFREG, stat.S_IFLNK):
            os.link(target, path, src_dir_fd=self._root, dst_dir_fd=self._root, follow_symlinks=False)
        elif hash(target) not in self._left_out:
            raise SetupError(
                f"{show(entry.name)} is a hard link to {show(entry.linkname)}, which is no file in the image"
            )

    def _white_out(self, parents: list[str], name: str) -> None:
        hidden = name.removeprefix(_WHITEOUT)
        if hidden in ("", ".", ".."):
            raise SetupError(f"the whiteout {show('/'.join([*parents, name]))} names no file")
        if name == _OPAQUE:
            self._remove_older_in(self._enter_folder(parents))
        elif self._resolve(parents, create=False) is not None:
            self._remove_older(f"{self._enter_folder(parents)}/{hidden}")
        self._leave_folder()  # the way to it may have led through what is now gone

    def _remove_older(self, path: str) -> None:
        """A whiteout hides lower layers only, wherever it stands among the entries of its own."""
        kind = self._kind(path)
        if kind is not None and hash(path) not in self._in_layer:
            self._remove(path, kind)
        elif kind == stat.S_IFDIR:
            self._remove_older_in(path)

    def _remove_older_in(self, path: str) -> None:
        if hash(path) in self._all_new:
            return
        self._all_new.add(hash(path))
        with own(os.open, path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._root) as folder:
            before = os.fstat(folder)
            with os.scandir(folder) as children:
                for child in children:
                    self._remove_older(f"{path}/{child.name}")
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _remove(self, path: str, kind: int) -> None:
        if kind == stat.S_IFDIR:
            shutil.rmtree(path, dir_fd=self._root)
        else:
            os.unlink(path, dir_fd=self._root)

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
        parts = _split(name)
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
            kind = self._kind(path)
            if kind == stat.S_IFLNK:
                links += 1
                if links > MAX_LINKS_FOLLOWED:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.readlink(path, dir_fd=self._root)
                self._budget.effort.spend(1 + target.count("/"), "symbolic links")
                pending += target.split("/")[::-1]
                folder = _ROOT if target.startswith("/") else folder
                continue
            if kind != stat.S_IFDIR:
                if not create:
                    return None
                if kind is not None:
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
                self._budget.add_entry()
                self._budget.effort.spend(_FOLDER_STEPS, "folders that no entry lists")
                self._make_folder(path)
            folder = path
        return folder

    def _make_folder(self, path: str) -> None:
        if path.count("/") > MAX_DEPTH:
            raise SetupError(f"the folder {show(path)} is deeper than the limit of {MAX_DEPTH} levels")
        os.mkdir(path, dir_fd=self._root)
        os.chmod(path, _OPEN_MODE, dir_fd=self._root)  # whatever the umask

    def _kind(self, path: str) -> int | None:
        try:
            return stat.S_IFMT(os.lstat(path, dir_fd=self._root).st_mode)
        except FileNotFoundError:
            return None


def _split(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name:
        raise SetupError(f'a layer names {show(name)}, and a path in a layer may hold neither ".." nor NUL')
    if len(parts) > MAX_DEPTH + 1:
        raise SetupError(f"the path {show(name)} is deeper than the limit of {MAX_DEPTH} levels")
    return parts
