"""Ties a snapshot to the image or rootfs that its jail had.

A snapshot is untrusted, so the name in it is only compared and shown. It is never opened or pulled.
"""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Iterator

from .._base.errors import PolicyError
from .._host.ids import IdMap
from .._images.folders import Image
from .._images.names import canonical
from .._images.pull import keep_image
from .._images.store import open_image, open_stored
from .._jail.spec import JailSpec
from .._jail.state import Holder, State
from .._policy.image_reference import parse_reference
from .._policy.policy import Policy
from .._workspace.snapshot import Root, Snapshot


class SavedLayer:
    """The layer in a snapshot. It is unpacked once for all the jails that start from it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._holder, self._lock = snapshot, Holder(), _thread.RLock()
        self._states: dict[IdMap | None, State] = {}

    def state_for(self, spec: JailSpec) -> State:
        from .._jail.state_layer import read_layer

        with self._lock:
            if spec.ids not in self._states:
                self._states[spec.ids] = read_layer(self._snapshot.layer(), spec, self._holder)
            return self._states[spec.ids]

    def add_to(self, spec: JailSpec) -> JailSpec:
        return spec._replace(inherited=self.state_for(spec).files)

    def close(self) -> None:
        self._holder.close()


@contextlib.contextmanager
def saving_root(policy: Policy, image: Image | None, resumed_on: Root | None) -> Iterator[Root | None]:
    """The root for the block to write in a snapshot. Once that is written, the store keeps its image."""
    if image is None:
        yield Root(policy.rootfs, None) if policy.rootfs else None
        return
    assert policy.image is not None
    is_pinned = resumed_on is not None and policy.image == resumed_on.digest
    yield resumed_on if is_pinned else Root(canonical(policy.image), image.digest)
    keep_image(image)


@contextlib.contextmanager
def on_root(policy: Policy, root: Root) -> Iterator[Policy]:
    """The policy with the snapshot's image, which stays open for the block, unless it names another root."""
    if policy.rootfs or (policy.image and (root.digest is None or canonical(policy.image) != root.name)):
        yield policy
    elif root.digest is None:
        raise PolicyError(
            f"the snapshot's sandbox had a rootfs, which a snapshot cannot share by itself: "
            f"if you trust the file, pass rootfs={root.name!r}"
        )
    else:
        with open_stored(root.digest) or _open_by_name(policy.image, root) as image:
            yield policy.replace(image=image.digest)


def _open_by_name(name: str | None, root: Root) -> Image:
    """`name` is the caller's own, so it may be pulled."""
    if name is None:
        raise PolicyError(
            f"the snapshot's sandbox had the image {root.digest}, which the store does not keep, and a "
            f"snapshot starts no pull: if you trust the file, pass image={_pinned(root)!r}"
        )
    with contextlib.ExitStack() as on_failure:
        image = on_failure.enter_context(open_image(name))
        if image.digest != root.digest:
            remedy = "put that image back" if name.startswith("/") else f"pass image={_pinned(root)!r}"
            raise PolicyError(
                f"{name} is now {image.digest}, and the snapshot's sandbox had {root.digest}: {remedy}. "
                "To resume on the new image, give it by another name"
            )
        keep_image(image)
        on_failure.pop_all()
    return image


def _pinned(root: Root) -> str:
    """The name that is likeliest to bring the image back."""
    with contextlib.suppress(PolicyError):
        return str(parse_reference(root.name)._replace(version=root.digest or ""))
    return root.name
