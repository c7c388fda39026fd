"""Unpacking the layers of one view of an image, but for those that the store has already."""

from __future__ import annotations

import contextlib
import json
import os
import stat

from .._base.errors import UnsupportedError
from .._base.locations import STORE_VARIABLE
from .._host.as_owner import as_owner
from .._host.ids import IdMap
from .._host.layers import OPAQUE
from .blobs import MERGED, blob_folder, chain_names, charge, open_data, read_layer, stored_layer
from .bounds import Budget
from .stack import Stack
from .staging import errors_about, sync_filesystem, work_folder
from .store_layout import Folders, view_name
from .tar import TarReader
from .unpack import Tree

MAX_STACKED = 128  # the names of more layers would not fit in overlayfs's options


class Unpacking:
    """The layers that a view lacks, while they are made in a work folder. The lowest has the number 0."""

    def __init__(self, folders: Folders, diff_ids: list[str], ids: IdMap | None, work: str) -> None:
        self._folders, self._diff_ids, self._ids, self._work = folders, diff_ids, ids, work
        self._top = f"{folders.views}/{view_name(ids)}"
        self._names = chain_names(diff_ids)
        has_attributes, has_whiteouts = _abilities(work)
        if ids and ids.is_single and not has_attributes:
            raise UnsupportedError(
                f"the filesystem of the image store {folders.top} has no extended attributes, in which a "
                f"jail with one id keeps the true owners of files: "
                f"set {STORE_VARIABLE} to a folder on a local disk"
            )
        self._is_merged = len(diff_ids) > MAX_STACKED or not (has_attributes and has_whiteouts)
        if self._is_merged:
            self._names = [name + MERGED for name in self._names[-1:]] * len(diff_ids)
        self._places = [f"{self._top}/{name}" for name in self._names]
        self.missing = [number for number, place in enumerate(self._places) if not os.path.isdir(place)]
        for number in self.missing:
            self._places[number] = f"{work}/{self._names[number]}"

    def apply(self, number: int, budget: Budget, layer: TarReader) -> None:
        place = self._places[number]
        _make_open_folder(place)
        lowers = [] if self._is_merged else self._places[:number][::-1]
        budget.effort.earn(entries=len(lowers))
        below = Stack(lowers, self._ids, budget.effort)
        with contextlib.closing(Tree(place, budget, self._ids, below)) as tree:
            tree.apply(layer)

    def apply_stored(self, number: int, budget: Budget) -> None:
        """Unpack a layer from its blob if it is missing, or else count it."""
        layer = stored_layer(self._folders, self._diff_ids[number])
        if number not in self.missing:
            charge(budget, layer)
            return
        with open_data(blob_folder(self._folders.blobs, layer.diff_id), layer) as blob:
            read_layer(blob, layer.digest, layer.diff_id, budget, lambda tar: self.apply(number, budget, tar))

    def apply_all(self) -> None:
        budget = Budget()
        for number in range(len(self._diff_ids)):
            with errors_about(f"layer {number + 1} of {len(self._diff_ids)}"):
                self.apply_stored(number, budget)

    def publish(self, image_folder: str) -> tuple[str, ...]:
        """Call it with the store locked. Returns the view's layers, which the image's folder then records."""
        _make_open_folder(self._top)
        for number in self.missing:
            # Another image may have brought the layer meanwhile. If that is empty, a rename would replace it.
            if not os.path.isdir(final := f"{self._top}/{self._names[number]}"):
                os.rename(self._places[number], final)
        layers = tuple(dict.fromkeys(reversed(self._names)))
        with open(f"{self._work}/view", "w") as file:
            json.dump(layers, file)
        os.rename(f"{self._work}/view", f"{image_folder}/view-{view_name(self._ids)}")
        return layers


def make_view(folders: Folders, image_id: str, diff_ids: list[str], ids: IdMap | None) -> tuple[str, ...]:
    """For an image that the caller holds open, which keeps its layers from being swept."""
    with errors_about(f"unpack the image {image_id[:12]}"):
        folders.prepare()
        with work_folder(folders, f"{image_id}-{view_name(ids)}") as work:
            unpacking = Unpacking(folders, diff_ids, ids, work)
            if unpacking.missing:
                unpacking.apply_all() if ids is None or ids.is_single else as_owner(unpacking.apply_all)
                sync_filesystem(work)
            return folders.while_locked(unpacking.publish, f"{folders.images}/{image_id}")


def _make_open_folder(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
    os.chmod(path, 0o755)  # whatever the umask


def _abilities(work: str) -> tuple[bool, bool]:
    """Whether the filesystem takes user attributes, and overlayfs's marks. An overlay has only the first."""
    os.mkdir(probe := f"{work}/probe")
    has_attributes = has_whiteouts = False
    with contextlib.suppress(OSError):
        os.setxattr(probe, "user.jailer.probe", b"y")
        has_attributes = True
        os.setxattr(probe, OPAQUE, b"y")
        os.mknod(f"{probe}/whiteout", stat.S_IFCHR, 0)
        has_whiteouts = True
    return has_attributes, has_whiteouts
