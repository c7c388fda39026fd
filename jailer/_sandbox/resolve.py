"""Turns a policy into the spec of a jail. A feature is imported only if the policy asks for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._base.errors import PolicyError
from .._base.names import USER
from .._jail.spec import JailSpec
from .._policy.paths import host_path
from .._policy.policy import Policy
from .._policy.values import StrPath
from .scripts import installed

if TYPE_CHECKING:
    from .._images.folders import Image
    from .._workspace.snapshot import Snapshot
    from .snapshot_root import SavedLayer


class Resumed(NamedTuple):
    """An open snapshot, from which any number of jails may start."""

    snapshot: Snapshot
    layer: SavedLayer | None = None


def refuse_risks(policy: Policy) -> None:
    if policy.workspace or policy.read_only or policy.writable or policy.secrets or policy.rootfs:
        from .._policy.risks import refuse_grave_risks

        refuse_grave_risks(policy)


def resolve(
    spec: JailSpec, held: contextlib.ExitStack, inherit: Callable[[JailSpec], JailSpec] = lambda spec: spec
) -> tuple[JailSpec, Image | None]:
    """The spec with its image and toolchains, and the image, which `held` keeps open."""
    policy, image = spec.policy, None
    has_layer = policy.allow_root or policy.writable_root
    refuse_risks(policy)
    if policy.hide and not policy.workspace:
        raise PolicyError("hide names paths in the workspace, and there is no workspace")
    if policy.writable_root and not (policy.image or policy.rootfs):
        raise PolicyError(
            "writable_root lays a layer over an image or a rootfs, and the policy names neither"
        )
    if not spec.bare:
        spec = spec._replace(files=installed("run.py") + spec.files)
    if policy.image:
        from .._images.store import open_image

        image = held.enter_context(open_image(policy.image, flat=not has_layer))
        variables = tuple(item for item in image.env.items() if item[0] != "HOME" or policy.user != USER)
        spec = spec._replace(
            working_dir=image.working_dir or ("/" if spec.bare else None), environment=variables
        )
    if has_layer:
        from .users import with_users

        spec = with_users(spec, image, inherit)
    elif image:
        top, layers = image.view(None)
        spec = spec._replace(rootfs=top, layers=layers)
    if policy.toolchains or policy.workspace:
        from .tools import with_tools

        spec = with_tools(spec)
    return spec, image


@contextlib.contextmanager
def open_snapshot(policy: Policy, path: StrPath | None) -> Iterator[tuple[Policy, Resumed | None]]:
    """The snapshot, and the policy with what the snapshot's sandbox had and it does not name."""
    if path is None:
        yield policy, None
        return
    from .._workspace.snapshot import Snapshot

    with Snapshot(host_path(path, "snapshot")) as snapshot:
        policy = _resumed(policy, snapshot)
        if snapshot.root is None:
            yield policy, Resumed(snapshot)
            return
        from .snapshot_root import SavedLayer, on_root

        with on_root(policy, snapshot.root) as policy, contextlib.closing(SavedLayer(snapshot)) as layer:
            yield policy, Resumed(snapshot, layer if snapshot.layer_fields else None)


def _resumed(policy: Policy, snapshot: Snapshot) -> Policy:
    if policy.workspace and "workspace" in snapshot.names:
        raise PolicyError("the snapshot's sandbox had no host workspace, so it cannot be resumed with one")
    if snapshot.workspace and policy.workspace_mode in ("rw", "ro"):
        raise PolicyError(
            f"a snapshot's changes need an overlay or a copy, not workspace_mode={policy.workspace_mode!r}"
        )
    if "writable_root" in snapshot.layer_fields and not policy.writable_root:
        raise PolicyError(
            "the snapshot's sandbox had a writable root, which a snapshot cannot grant by itself: "
            'if you trust the file, pass writable_root=True, or policy="machine" for the user root too'
        )
    if snapshot.layer_fields and not (policy.writable_root or policy.allow_root):
        raise PolicyError(
            "the snapshot's sandbox had a root user, which a snapshot cannot grant by itself: "
            "if you trust the file, pass the user that it had, or allow_root=True"
        )
    return policy.replace(
        workspace=policy.workspace or snapshot.workspace,
        hide=dict.fromkeys([*policy.hide, *snapshot.hide]).keys(),
        ignore_changes=policy.ignore_changes or snapshot.ignore_changes,
        gitignore=policy.gitignore or snapshot.gitignore,
        venv=policy.venv or snapshot.has_venv,
    )
