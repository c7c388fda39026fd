"""Turns what a jail wrote to its root into an OCI layer, for a commit or a snapshot, and back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence

from .._base.descriptors import Descriptor, own
from .._base.errors import PolicyError, SetupError
from .._base.names import ACCOUNTS, PRIVATE
from .._base.paths import is_within, upwards
from .._base.units import MIB, format_size
from .._base.wording import show
from .._host import layers
from .._host.layer_copy import copy_layers
from .._host.storage import storage_top
from .._host.trees import tree_size
from .._images.pack import pack, unpack_layer
from .._policy.limits import limits_of
from .._workspace.cursor import Cursor
from .._workspace.replace import write_chunks
from .instance import Instance
from .setup.etc import generated_files
from .spec import LAYER, Inherited, JailSpec
from .state import Holder, State, open_own_folder, opened, own_ids

_NEVER_KEPT = ("/dev", "/proc", "/sys", PRIVATE, "/etc/jailer")
_NOT_COMMITTED = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")


def write_layer(jail: Instance, beneath: State | None, out: int, *, for_image: bool) -> None:
    """Write the layer of a paused jail, joined with those that it inherited, as a tar."""
    spec, ids = jail.plan.spec, own_ids(jail)
    with contextlib.ExitStack() as stack:
        layer = stack.enter_context(open_own_folder(jail, LAYER))
        if beneath and (paths := beneath.files.paths(LAYER)):
            holder = stack.enter_context(contextlib.closing(Holder()))
            folder, lowers = holder.new_folder(), stack.enter_context(opened(paths))
            try:
                copy_layers([layer, *lowers], folder.handle.number, LAYER, ids=(ids, beneath.files.ids))
            except OSError as error:
                raise SetupError(f"copy the jail's files to {beneath.files.top}: {error.strerror}") from error
            ids, (layer,) = beneath.files.ids, stack.enter_context(opened([f"{folder.path}/{LAYER}"]))
        pack(
            layer,
            out,
            ids=ids,
            lowers=[*(beneath.noted if beneath else ()), *spec.root_folders],
            leave_out=_not_of_the_image(jail, layer) if for_image else _NEVER_KEPT,
            new_owner=(spec.account.uid, spec.account.gid),
        )


def _not_of_the_image(jail: Instance, layer: int) -> set[str]:
    """What jailer adds to a root, with the folders that were made up for it and hold nothing else."""
    spec, places = jail.plan.spec, jail.plan.layout.places
    added = {*_NEVER_KEPT, *_NOT_COMMITTED, *(place.dst for place in places if place.kind != "folder")}
    if not spec.policy.allow_root:
        added.update(generated_files())
    else:
        added = added.difference(ACCOUNTS).union(() if spec.bare else ["/etc/gitconfig"])
    folders = {folder for place in places for folder in upwards(place.dst)} - added - {"", "/"}
    with Cursor(layer, unlock=True) as cursor:
        for folder in sorted(folders, reverse=True):
            if not layers.find(spec.root_folders, folder) and _holds_only(cursor, folder, added):
                added.add(folder)
    return added


def _holds_only(layer: Cursor, folder: str, paths: set[str]) -> bool:
    try:
        layer.folder(folder[1:])
        return paths.issuperset(f"{folder}/{name}" for name in layer.names(folder[1:]))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False


def read_layer(tar: Iterable[bytes], spec: JailSpec, holder: Holder) -> State:
    """Unpack a snapshot's layer for jails of this spec."""
    assert spec.ids is not None
    folder = holder.new_folder()
    path, top = f"{folder.path}/{LAYER}", folder.handle.number
    try:
        with _nameless_file(folder.path) as file:
            write_chunks(file, tar)
            os.lseek(file, 0, os.SEEK_SET)
            unpack_layer(file, path, ids=spec.ids, lowers=spec.root_folders if spec.layers else ())
        size = tree_size(top)
    except (OSError, RecursionError, SetupError) as error:
        raise SetupError(f"resume the snapshot's root: {error}") from error
    # Folders take room on disk and none in memory, so a jail that was full may come back a little larger.
    if (disk := limits_of(spec.policy).disk) and size > disk + disk // 16 + MIB:
        raise SetupError(
            f"the snapshot's root takes {format_size(size)}, which is more than disk={format_size(disk)}"
        )
    return State(Inherited(storage_top(), spec.ids, ((LAYER, (path,)),), (), size), (folder,), (path,))


def _nameless_file(folder: str) -> Descriptor:
    file = own(os.open, f"{folder}/tar", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(f"{folder}/tar")
    return file


def refuse_beyond(layer: str, homes: Sequence[str]) -> None:
    """A snapshot may not change more of a root than its new jail could."""
    above = {folder.rstrip("/") for home in homes for folder in upwards(home)}.difference(homes)
    pending = [""]
    for folder in pending:  # it grows
        try:
            is_plain = not (os.path.islink(layer + folder) or layers.is_opaque(layer + folder))
            inside = [f"{folder}/{name}" for name in os.listdir(layer + folder)] if is_plain else None
        except OSError:
            inside = None
        outside = [path for path in inside or () if not any(is_within(path, home) for home in homes)]
        pending += above.intersection(outside)
        if beyond := [folder] if inside is None else sorted(set(outside) - above):
            raise PolicyError(
                f"the snapshot changes {show(beyond[0] or '/')}, where this sandbox cannot write: "
                "give it the user that its sandbox had or, if you trust the file, writable_root=True"
            )
