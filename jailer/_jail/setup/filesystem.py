"""The steps that build a layout and make it the root.

Absolute paths are the host's or the staging area's; relative ones are in the new root.
"""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Iterable
from errno import EACCES, EEXIST, ENOENT
from typing import NamedTuple

from ..._host.identity import Identity
from ..._host.system import CPUS, proc_knobs
from ..spec import LAYER
from ..wire import linux, slots
from ..wire.steps import CWD, Step, Steps, cached_steps, encode
from .etc import machine_id
from .layout import Layout
from .places import MACHINE_ID, Attributes, Place, Source, is_tool, refuse_below_link, without_displaced
from .skeleton import DEVICES, skeleton
from .sources import TAME, open_sources, open_without_links
from .staging import STAGING, Staging, tmpfs

_ROOT, _SKELETON = f"{STAGING}/root", f"{STAGING}/skeleton"
_READ_ONLY = linux.MOUNT_ATTR_RDONLY | TAME  # MS_ and MOUNT_ATTR_ agree on these bits
_JAILS_OWN = ("tmp", "scratch", "overlay", "copy")
_SAYS = {
    "ro_bind": "bind {src} read-only",
    "ro_overlay": "overlay {src} read-only",
    "writable": "bind {src} writable",
    "cache": "bind a cache",
    "overlay": "overlay {src}, keeping changes in memory",
    "copy": "make room for a copy of {dst}",
    "tmp": "mount a private {dst}",
    "scratch": "mount a private {dst}",
    "link": "link {dst}",
    "folder": "make {dst}",
    "file": "write {dst}",
    "blank": "blank {dst}",
    "hidden": "hide {dst}",
}


class Base(NamedTuple):
    """The read-only part of a root, which does not change from one jail to the next."""

    program: bytes  # both lists of steps, encoded
    sources: tuple[Step, ...]  # these need the caller's rights
    steps: tuple[Step, ...]  # these fill an empty root, which is the current folder
    host_paths: tuple[str, ...]  # those that it binds, and that the host may replace

    def __hash__(self) -> int:
        return hash(self.program)


class Build(NamedTuple):
    """The steps that build a root. They run in this order, unless a prepared tree stands in for the base."""

    staging: tuple[Step, ...]
    empty_root: tuple[Step, ...]
    base: Base
    sources: tuple[tuple[Source, int], ...]  # those that are not the base's, and their slots
    finish: tuple[Step, ...]  # the cgroups are bound before these


def empty_root(folder: str) -> Steps:
    steps = Steps().about("create the root").do("MKDIR", CWD, folder, 0o755)
    return tmpfs(steps, folder, 16 << 20, TAME).do("CHDIR", folder)


@cached_steps
def prepared_root() -> Steps:
    """In place of an empty root and the base's steps."""
    steps = Steps().about("attach the prepared root", "tree").do("MKDIR", CWD, _ROOT, 0o755)
    steps.do("MOVE_MOUNT", slots.PREPARED_ROOT, "", CWD, _ROOT, linux.MOVE_MOUNT_F_EMPTY_PATH)
    return steps.do("CHDIR", _ROOT)


def own_machine_id(jail_id: str) -> Steps:
    """These follow the staging area's steps."""
    steps = Steps().about("give the jail a machine id of its own")
    return steps.do("PUT", CWD, STAGING + MACHINE_ID, os.O_CREAT | os.O_EXCL, 0o444, machine_id(jail_id))


def hold_folders(layout: Layout) -> Steps:
    """For init, after the pivot. From then on it trusts no path, and uses these."""
    steps = Steps().about("open the folders that init needs later")
    for path, slot in layout.held.items():
        steps.do("OPEN", CWD, path, os.O_PATH | os.O_CLOEXEC, 0, keep=slot)
    return steps


def pivot() -> Steps:
    steps = Steps().about("pivot into the new root, and detach the old one")
    return steps.do("PIVOT_ROOT", ".", ".").do("UMOUNT", ".", linux.MNT_DETACH).do("CHDIR", "/")


@functools.lru_cache(maxsize=32)
def build(layout: Layout, cgroup_points: tuple[str, ...]) -> Build:
    return _Builder(layout).build(cgroup_points)


class _Builder(Staging):
    """Turns one layout into steps."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._places = without_displaced(layout.places)
        self._mounted: dict[str, Place] = {}
        self._pinned: dict[str, list[str]] = {}
        for dst, folder in layout.pinned:
            self._pinned.setdefault(dst, []).append(folder)

    def build(self, cgroup_points: tuple[str, ...]) -> Build:
        nested = list(self._with_containers())
        staging = tuple(self._staging_area())
        outermost = [place for place, container in nested if container is None]
        base = self._base(outermost, cgroup_points)
        # All jails draw on one pool of terminals.
        options, flags = "newinstance,ptmxmode=0666,mode=0620,max=256", linux.MS_NOSUID | linux.MS_NOEXEC
        self._steps.about("fill /dev").do("MOUNT", "devpts", "dev/pts", "devpts", flags, options)
        self._proc()
        for place, container in nested:
            if place.kind != "system" and (
                container or not (place.kind in ("file", "link") or is_tool(place))
            ):
                self._place(place, container)
                if place.dst in self._pinned:
                    self._pin(place, self._pinned[place.dst])
        root = empty_root(_SKELETON if self._layout.rootfs else _ROOT)
        return Build(
            staging,
            tuple(root),
            base,
            tuple(self._sources),
            (*self._steps, *pivot(), *hold_folders(self._layout)),
        )

    def _base(self, outermost: list[Place], cgroup_points: tuple[str, ...]) -> Base:
        self._steps += skeleton(self._layout, outermost, cgroup_points)
        self._system()
        rootfs, self._sources = self._sources, []  # which root may have to map for each jail
        for place in filter(is_tool, outermost):
            self._place(place, None)
        self._seal_and_add_devices()
        self._unseal()
        paths = [place.dst for place in self._places if place.kind == "system"]
        paths += [*(source.path for source, _ in self._sources), "/dev/null"]
        sources, steps = tuple(open_sources(self._sources, Identity(0, 0))), tuple(self._steps)
        self._sources, self._steps = rootfs, Steps()
        return Base(encode([*sources, *steps]), sources, steps, tuple(paths))

    def _with_containers(self) -> Iterable[tuple[Place, Place | None]]:
        """Each place, and the mount that it lies in."""
        links = [place for place in self._places if place.kind == "link"]
        for place in self._places:
            folder = place.dst
            while folder and folder not in self._mounted:
                folder = folder.rpartition("/")[0]
            if not folder:
                refuse_below_link(place, links)
            yield place, self._mounted.get(folder)
            if place.is_folder and place.kind != "folder":
                self._mounted[place.dst] = place

    def _image(self, rootfs: Source) -> None:
        """The skeleton is the topmost lower layer, so no link of another lies on the way to a mount."""
        steps, layers, layer = self._steps, self._layout.layers, self._layout.layer
        how = "beneath a writable layer" if layer and layer.writable else "read-only"
        steps.about(says := f"use {rootfs.path} as the root, {how}").do("MKDIR", CWD, _ROOT, 0o755)
        top = self._lower(self._slot_of(rootfs))
        # The options must fit in a page, so each layer gets a short name.
        steps.do("CHDIR", STAGING)
        lowers = [top] if layers is None else [*map(str, range(len(layers)))] or [self._new_folder()]
        for name, link in zip(layers or (), lowers, strict=False):
            steps.do("SYMLINK", f"{top}/{name}", CWD, link)
        options = f"lowerdir={':'.join([_SKELETON, *self._inherited(LAYER), *lowers])}"
        if layer:
            options += self._upper(self._own_folder(LAYER, Attributes()))
        steps.about(says, "storage" if layer and self._layout.on_disk else "")
        self._overlay(_ROOT, options, noexec=rootfs.noexec)
        steps.do("CHDIR", _ROOT)
        for home, slot in zip(layer.homes if layer else (), slots.HOMES, strict=False):
            steps.do("OPEN_TREE", CWD, home[1:], linux.OPEN_TREE_CLONE | os.O_CLOEXEC, keep=slot)

    def _unseal(self) -> None:
        """Only the root's own mount becomes writable again, and none of those on it."""
        steps, layer, rootfs = self._steps, self._layout.layer, self._layout.rootfs
        if layer and layer.writable:
            flags = (
                linux.MS_REMOUNT | linux.MS_BIND | TAME | (linux.MS_NOEXEC if rootfs and rootfs.noexec else 0)
            )
            steps.about("make the root's own layer writable").do("MOUNT", None, ".", None, flags, None)
        for home, slot in zip(layer.homes if layer else (), slots.HOMES, strict=False):
            steps.about(f"make {home} writable")
            self._attach(slot, home)

    def _system(self) -> None:
        steps = self._steps
        if self._layout.rootfs:
            self._image(self._layout.rootfs)
        for place in self._places:
            if place.kind == "system":
                in_etc = place.dst.startswith("/etc/")
                steps.about(f"bind {'parts of /etc' if in_etc else place.dst} read-only")
                flags = linux.MS_BIND | linux.MS_REC
                tolerate = [ENOENT, EACCES] if place.optional else [ENOENT] if in_etc else []
                steps.do("MOUNT", place.dst, place.dst[1:], None, flags, None, tolerate=tolerate)
            if place.dst == CPUS:  # dev/pts is still empty, and covers the list of the host's mitigations
                point = f"{CPUS[1:]}/vulnerabilities"
                steps.do("MOUNT", "dev/pts", point, None, linux.MS_BIND, None, tolerate=[ENOENT])

    def _seal_and_add_devices(self) -> None:
        steps = self._steps.about("make the root read-only")
        steps.do("MOUNT_ATTR", CWD, ".", linux.AT_RECURSIVE, _READ_ONLY, 0, slots.NONE)
        steps.about("fill /dev")
        for name in DEVICES:
            steps.do("MOUNT", f"/dev/{name}", f"dev/{name}", None, linux.MS_BIND, None)
        steps.about("make the root read-only")  # again, for these, which must stay devices
        steps.do("MOUNT_ATTR", CWD, ".", linux.AT_RECURSIVE, _READ_ONLY & ~linux.MS_NODEV, 0, slots.NONE)

    def _proc(self) -> None:
        steps = self._steps.about("mount a fresh /proc", "proc")
        steps.do("MOUNT", "proc", "proc", "proc", TAME | linux.MS_NOEXEC, None)
        steps.about("make the kernel's knobs in /proc read-only, or mask them")
        read_only, masked = proc_knobs()
        for name in read_only:
            steps.do("MOUNT", f"proc/{name}", f"proc/{name}", None, linux.MS_BIND, None)
            steps.do("MOUNT_ATTR", CWD, f"proc/{name}", 0, _READ_ONLY, 0, slots.NONE)
        for name in masked:
            steps.do("MOUNT", "dev/null", f"proc/{name}", None, linux.MS_BIND, None)

    def _place(self, place: Place, container: Place | None) -> None:
        source, kind = place.source, place.kind
        says = _SAYS[kind].format(src=source and source.path, dst=place.dst)
        says = says.replace("changes in memory", "changes on disk") if self._layout.on_disk else says
        says += f" at {place.dst}" if source and source.path != place.dst else ""
        steps = self._steps
        if container and container.kind in _JAILS_OWN and kind not in ("blank", "hidden"):
            steps.about(says, "path")
            self._make_way(place, container)
        if kind in ("file", "link", "folder"):
            return
        steps.about(says)
        tree = self._slot_of(source) if source else slots.SPARE
        attributes = _READ_ONLY if kind in ("ro_bind", "ro_overlay", "blank", "hidden") else 0
        if place.original and place.original.noexec:
            attributes = linux.MOUNT_ATTR_NOEXEC
        if kind in ("ro_overlay", "overlay"):
            self._share_through_overlay(place, tree, says)
        elif not source:
            origin = self._own_origin(place)
            if container is None:  # no link can be in the way, and a plain bind is cheaper
                steps.do("MOUNT", origin, place.dst[1:], None, linux.MS_BIND, None)
                if attributes:
                    steps.do("MOUNT_ATTR", CWD, place.dst[1:], 0, attributes, 0, slots.NONE)
                return
            steps.do("OPEN_TREE", CWD, origin, linux.OPEN_TREE_CLONE | os.O_CLOEXEC, keep=tree)
        if attributes:
            steps.do(
                "MOUNT_ATTR", tree, "", linux.AT_EMPTY_PATH | linux.AT_RECURSIVE, attributes, 0, slots.NONE
            )
        if container and container.kind not in _JAILS_OWN:
            says += f" (inside {container.dst}, where it must exist already)"
        steps.about(says, "path")
        self._attach(tree, place.dst)

    def _attach(self, tree: int, dst: str) -> None:
        open_without_links(self._steps, CWD, dst[1:], slots.MOUNT_POINT)
        self._steps.do(
            "MOVE_MOUNT",
            tree,
            "",
            slots.MOUNT_POINT,
            "",
            linux.MOVE_MOUNT_F_EMPTY_PATH | linux.MOVE_MOUNT_T_EMPTY_PATH,
        )

    def _pin(self, place: Place, folders: list[str]) -> None:
        """Makes the folders mount points, and then covers the place with a copy in which they are not.

        The kernel refuses to rename a folder that is a mount point anywhere in the namespace. A mount point
        that the jail could see would also make each rename into or out of the folder fail with EXDEV.
        """
        steps, clone = self._steps, linux.OPEN_TREE_CLONE | os.O_CLOEXEC
        says = f"keep the folders above what is hidden or read-only in {place.dst} from being renamed"
        steps.about(says, "path")
        origin = self._own_origin(Place("", "hidden"))
        open_without_links(steps, CWD, place.dst[1:], slots.MOUNT_POINT)
        steps.do(
            "OPEN_TREE",
            slots.MOUNT_POINT,
            "",
            clone | linux.AT_EMPTY_PATH | linux.AT_RECURSIVE,
            keep=slots.UNPINNED,
        )
        for folder in folders:
            if place.kind in _JAILS_OWN:
                steps.about(f"make the way to a mount point in {folder}", "path")
                self._make_way(Place(folder, "folder"), place)
            else:
                steps.about(f"keep {folder} from being renamed (it must exist already)", "path")
                open_without_links(steps, CWD, f"{folder[1:]}/.", slots.MOUNT_POINT)
            steps.do("OPEN_TREE", CWD, origin, clone, keep=slots.SPARE)
            self._attach(slots.SPARE, folder)
        steps.about(says, "path")
        self._attach(slots.UNPINNED, place.dst)

    def _make_way(self, place: Place, container: Place) -> None:
        """One name at a time, because a link in a workspace could still lead to the host's tree."""
        steps, names = self._steps, place.dst.removeprefix(container.dst).split("/")[1:]
        open_without_links(steps, CWD, container.dst[1:], slots.MOUNT_POINT)
        for name in names if place.is_folder else names[:-1]:
            steps.do("MKDIR", slots.MOUNT_POINT, name, 0o755, tolerate=[EEXIST])
            open_without_links(steps, slots.MOUNT_POINT, name, slots.MOUNT_POINT)
        if place.kind == "link":
            steps.do("SYMLINK", place.content, slots.MOUNT_POINT, names[-1], tolerate=[EEXIST])
        elif not place.is_folder:
            steps.do("MKNOD", slots.MOUNT_POINT, names[-1], stat.S_IFREG | 0o644, 0, tolerate=[EEXIST])
