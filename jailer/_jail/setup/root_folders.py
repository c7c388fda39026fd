"""The folders that a jail adds to its image, and the owners and modes of those that cover the image's own."""

from __future__ import annotations

import functools
import stat
from typing import NamedTuple

from ..._base.names import HOME, JAIL_ID, VENV, WORKSPACE, Account
from ..._base.paths import is_within, upwards
from ..._host import layers
from ..._host.ids import IdMap
from ..spec import JailSpec
from .places import ROOTS_HOME, TMP_FOLDERS, Attributes, Place

_KERNELS = ("/proc", "/dev", "/sys")


class Layer(NamedTuple):
    """The upper layer of a root. Unless all of it is writable, only the homes are."""

    writable: bool
    homes: tuple[str, ...] = ()


class Folders(NamedTuple):
    """What the image's content decides about a layout."""

    added: tuple[Place, ...]
    layer: Layer | None
    attributes: tuple[tuple[str, Attributes], ...]


def own_attributes(user: Account) -> dict[str, Attributes]:
    """Those of the folders that a jail makes for its users. The caller's Python may lie in /root."""
    users = Attributes(0o755, user.uid, user.gid)
    return {
        **dict.fromkeys(TMP_FOLDERS, Attributes(0o1777)),
        HOME: Attributes(0o755, JAIL_ID, JAIL_ID),
        **dict.fromkeys((WORKSPACE, VENV, user.home), users),
        ROOTS_HOME: Attributes(0o711),
    }


def root_folders(spec: JailSpec, places: list[Place], cwd: str, ids: IdMap | None) -> Folders:
    """`ids` are those of the image's files, if the jail sees more than one owner."""
    policy, user = spec.policy, spec.account
    wanted = [cwd]
    if policy.writable_root and not spec.bare:
        wanted += [*TMP_FOLDERS, HOME, WORKSPACE, *([VENV] if policy.venv else [])]
    homes = (*{user.home, ROOTS_HOME} - {"/"},) if policy.allow_root and not spec.bare else ()
    layer = Layer(policy.writable_root) if policy.writable_root or policy.allow_root else None
    taken = tuple((place.dst, place.kind in ("tmp", "scratch")) for place in places)
    # An image's layers never change, and a root folder may.
    look = _look.__wrapped__ if spec.layers is None else _look
    return look(
        spec.root_folders, spec.inherited_layers, (ids, spec.ids), user, taken, tuple(wanted), homes, layer
    )


@functools.lru_cache(maxsize=32)
def _look(
    root: tuple[str, ...],
    inherited: tuple[str, ...],
    ids_of: tuple[IdMap | None, IdMap | None],  # the root's files, and the inherited ones
    user: Account,
    places: tuple[tuple[str, bool], ...],  # each with whether it starts empty
    wanted: tuple[str, ...],
    homes: tuple[str, ...],
    layer: Layer | None,
) -> Folders:
    stack = (*inherited, *root)
    own, writable, taken = own_attributes(user), [], dict(places)
    added: dict[str, Attributes] = {}
    for path in (*wanted, *sorted(homes)):
        real = layers.resolve(stack, path)
        if real is None or real == "/" or real in taken:
            continue
        if above := next((folder for folder in upwards(real) if folder in (*taken, *_KERNELS)), None):
            added |= {real: Attributes()} if taken.get(above) else {}
            continue
        found = layers.find(stack, real)
        if found and not stat.S_ISDIR(found[1].st_mode):
            continue
        if path in homes and layer and not layer.writable:
            writable.append(real)
        if found is None or real in writable:
            added[real] = own.get(path, Attributes(0o755, user.uid, user.gid))
    made = tuple(Place(path, "folder") for path in added)
    if layer is None:
        return Folders(made, None, ())
    attributes = own | added
    for path in {folder for dst in (*taken, *added) for folder in upwards(dst)}.difference(taken):
        if (found := layers.find(stack, path)) and stat.S_ISDIR((status := found[1]).st_mode):
            ids = ids_of[found[0].startswith(inherited)]
            owner = (
                ids.inside(status.st_uid, status.st_gid)
                if ids and not ids.is_single
                else (user.uid, user.gid)
            )
            is_on_the_way = user.uid and any(is_within(dst, path) for dst in taken)  # to a mount of its own
            attributes[path] = Attributes(
                stat.S_IMODE(status.st_mode) | (0o111 if is_on_the_way else 0), *owner
            )
    return Folders(made, layer._replace(homes=tuple(dict.fromkeys(writable))), (*sorted(attributes.items()),))
