"""The steps that make, in the staging area, the folders and overlays that a root's mounts come from.

The staging area is a tmpfs laid over the host's /proc, in the jail's own mount namespace. It holds the new
root, the two writable filesystems and the lower layers, and goes when the old root is detached.
"""

from __future__ import annotations

import itertools
import os
import stat

from ..._base.names import PRIVATE
from ..._base.units import format_size
from ..spec import CHANGES
from ..wire import linux, slots
from ..wire.steps import CWD, Steps
from .layout import Layout
from .places import RUN, Attributes, Place, Source
from .skeleton import set_attributes
from .sources import TAME

STAGING = "/proc"
DISK = f"{STAGING}/scratch"

_PAGE, _SPARE_INODES = 4096, 256


class Staging:
    """The base of the builder of a root."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._steps = layout, Steps()
        self._made: set[str] = set()
        self._sources: list[tuple[Source, int]] = []
        self._slots = iter(slots.SOURCES)
        self._folders = itertools.count()
        self._inherited_at = ""

    def _slot_of(self, source: Source) -> int:
        self._sources.append((source, next(self._slots)))
        return self._sources[-1][1]

    def _staging_area(self) -> Steps:
        (tmp, runnable), (disk, inodes) = self._layout.tmp, self._layout.disk
        steps = Steps().about(f"create {_amount(tmp)} for temporary files", "namespaces")
        room = tmp and tmp + _PAGE  # the machine id takes one
        tmpfs(steps, STAGING, room, TAME | (0 if runnable else linux.MS_NOEXEC))
        steps.do("MKDIR", CWD, STAGING + PRIVATE, 0o755).do("MKDIR", CWD, STAGING + RUN, 0o755)
        steps.about(f"create {_amount(disk)} for the workspace and home").do("MKDIR", CWD, DISK, 0o755)
        if self._layout.on_disk:
            steps.about("keep what the jail writes on disk")
            steps.do("MOVE_MOUNT", slots.STORAGE, "", CWD, DISK, linux.MOVE_MOUNT_F_EMPTY_PATH)
        else:
            tmpfs(steps, DISK, disk, TAME, inodes)
        return steps.do("OPEN", CWD, DISK, os.O_PATH | os.O_CLOEXEC, 0, keep=slots.SCRATCH)

    def _own_origin(self, place: Place) -> str:
        """Creates what a place that is not the host's is bound from."""
        steps = self._steps
        if place.kind in ("blank", "hidden"):
            path = f"{STAGING}/{place.kind}-{'folder' if place.is_folder else 'file'}"
            mode = 0 if place.kind == "hidden" else 0o555 if place.is_folder else 0o444
            if path not in self._made:
                self._made.add(path)
                if place.is_folder:
                    steps.do("MKDIR", CWD, path, mode)
                else:
                    steps.do("MKNOD", CWD, path, stat.S_IFREG | mode, 0)
            return path
        if place.original:
            return self._over_inherited(CHANGES, self._changes_folder(place.original.mode))
        if place.kind == "scratch":
            name = place.folder_name
            return self._over_inherited(
                name, self._own_folder(name, dict(self._layout.attributes).get(place.dst))
            )
        path = f"{STAGING}/{place.folder_name}"
        if place.dst != PRIVATE:  # which is made with the staging area
            steps.do("MKDIR", CWD, path, 0o755)
        steps.do("CHMOD", CWD, path, 0o1777)
        return path

    def _own_folder(self, name: str, attributes: Attributes | None) -> str:
        """One of those that `disk` limits. A fork's has the owner and mode that its origin's had."""
        path, inherited = f"{DISK}/{name}", self._layout.inherited
        self._steps.do("MKDIR", CWD, path, 0o755)
        if inherited and (origins := dict(inherited[1].attributes).get(name)):
            attributes = Attributes(*origins)
        if attributes:
            set_attributes(self._steps, self._layout, path, attributes)
        return path

    def _inherited(self, name: str) -> list[str]:
        """The layers beneath one of the jail's own folders. Jailer made every name on the way to them."""
        if self._layout.inherited is None:
            return []
        source, inherited = self._layout.inherited
        if (paths := inherited.paths(name)) and not self._inherited_at:
            self._inherited_at = self._lower(self._slot_of(source))
        return [self._inherited_at + path.removeprefix(inherited.top) for path in paths]

    def _over_inherited(self, name: str, folder: str) -> str:
        """The folder itself, or an overlay whose upper layer it is."""
        if not (lowers := self._inherited(name)):
            return folder
        point = self._new_folder()
        self._overlay(point, f"lowerdir={':'.join(lowers)}{self._upper(folder)}", noexec=False)
        return point

    def _changes_folder(self, mode: int) -> str:
        path = self._own_folder(CHANGES, Attributes(mode & 0o777 | 0o700, *self._layout.user or ()))
        self._steps.do("OPEN", CWD, path, os.O_RDONLY | os.O_CLOEXEC, 0, keep=slots.CHANGES)
        return path

    def _upper(self, folder: str) -> str:
        """Makes an upper layer's work folder. Nothing on disk outlives the jail, so it is never synced."""
        self._steps.do("MKDIR", CWD, f"{folder}.work", 0o700)
        return f",upperdir={folder},workdir={folder}.work" + (",volatile" if self._layout.on_disk else "")

    def _share_through_overlay(self, place: Place, tree: int, says: str) -> None:
        """Leaves the overlay in the slot that held its lower layer."""
        steps, source = self._steps, place.source
        assert source is not None
        lower, point = self._lower(tree), self._new_folder()
        if place.kind == "ro_overlay":  # without an upper layer, an overlay needs two lower ones
            options = f"lowerdir={lower}:{self._new_folder()}"
        else:
            upper = self._changes_folder(source.mode)
            for path, mode in self._layout.whiteouts:
                if mode is None:
                    steps.do("MKNOD", slots.CHANGES, path, stat.S_IFCHR, 0)
                else:
                    steps.do("MKDIR", slots.CHANGES, path, 0o700).do("CHMOD", slots.CHANGES, path, mode)
            options = f"lowerdir={':'.join([*self._inherited(CHANGES), lower])}{self._upper(upper)}"
        steps.about(says, "overlay", source.path)
        self._overlay(point, options, noexec=source.noexec)
        steps.about(says).do("OPEN_TREE", CWD, point, linux.OPEN_TREE_CLONE | os.O_CLOEXEC, keep=tree)

    def _new_folder(self) -> str:
        path = f"{STAGING}/layer-{next(self._folders)}"
        self._steps.do("MKDIR", CWD, path, 0o755)
        return path

    def _lower(self, tree: int) -> str:
        path = self._new_folder()
        self._steps.do("MOVE_MOUNT", tree, "", CWD, path, linux.MOVE_MOUNT_F_EMPTY_PATH)
        return path

    def _overlay(self, point: str, options: str, *, noexec: bool) -> None:
        flags = TAME | (linux.MS_NOEXEC if noexec else 0)
        self._steps.do("MOUNT", "overlay", point, "overlay", flags, f"{options},userxattr")


def tmpfs(steps: Steps, point: str, size: int | None, flags: int, inodes: int = 0) -> Steps:
    inodes = size // _PAGE + inodes + _SPARE_INODES if size else 0
    return steps.do("MOUNT", "tmpfs", point, "tmpfs", flags, f"mode=755,size={size or 0},nr_inodes={inodes}")


def _amount(size: int | None) -> str:
    return "unlimited room" if size is None else format_size(size)
