"""Carries out a RUN in a jail, and makes an image of what it left."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping

from .._base.descriptors import own
from .._base.errors import PolicyError
from .._base.names import PRIVATE
from .._base.tasks import perform
from .._base.wording import show
from .._host.identity import roots_ids
from .._host.ids import IdMap
from .._host.stored_ids import stored_ids
from .._images.derive import cache_folder
from .._images.folders import Image
from .._images.pack import unpack_layer
from .._images.staging import work_folder
from .._jail.spec import JailSpec
from .._policy.policy import Policy
from .._sandbox.request import make_request
from .failure import StepError
from .image_files import ImageFiles
from .jails import open_jail
from .layer import Layer
from .progress import Progress
from .sources import File, Source
from .steps import Run, RunMount
from .trees import Node, resolve

_SCRIPT = f"{PRIVATE}/here-document"


def run(
    step: Run, image: Image, binds: Mapping[str, Source], policy: Policy, progress: Progress, where: str
) -> Image:
    """`binds` has the source of each bind mount, by its target."""
    # As for any jail, an ordinary caller who shares a writable folder has one id.
    ids = stored_ids(several=bool(roots_ids()) or not policy.writable)
    policy = policy.replace(image=image.digest, user=step.user if ids.is_single else "root")
    # The jail has the image's own variables already, and the caller's come before the Dockerfile's.
    settled = {*policy.env, *policy.secrets}
    env = {name: value for name, value in step.env if name not in settled and image.env.get(name) != value}
    options = {"env": env, "cwd": step.cwd, "merge_stderr": True, "user": None if ids.is_single else step.user}
    argv = list(step.argv)
    if step.script is not None:
        argv.append(_SCRIPT)
        options["files"] = {_SCRIPT: step.script}
    request = make_request("run", argv, options)
    with contextlib.ExitStack() as held:
        spec = JailSpec(policy, lasting=True, bare=True, caches=_mounts(step, image, binds, ids, held))
        with open_jail(spec, lambda stream, data: progress.output(data)) as session:
            result = perform(session.run(request))
            if not result.ok:
                raise StepError(result, where)
            session.jail.clear()  # what the command left running could still write
            return session.commit(image.config, step.place.text)


def _mounts(
    step: Run, image: Image, binds: Mapping[str, Source], ids: IdMap, held: contextlib.ExitStack
) -> tuple[tuple[str, str], ...]:
    """Each is a path in the store, and its place in the jail."""
    if not step.mounts:
        return ()
    files, caches, found = ImageFiles(image), dict[object, str](), []
    # Two builds take their locks in the same order, and each takes a cache's lock once.
    for mount in sorted(step.mounts, key=lambda each: (each.source, each.owner, each.mode, -each.is_exclusive)):
        if mount.kind != "cache":
            path = _disposable(binds.get(mount.target), mount, ids, held.enter_context(work_folder(image.folders)))
        elif not (path := caches.get(key := (mount.source, mount.owner, mount.mode), "")):
            cache = cache_folder(mount.source, ids, owner=mount.owner, mode=mount.mode, exclusive=mount.is_exclusive)
            path = caches[key] = held.enter_context(cache)
        place = resolve(files, mount.target)
        if place.partition("/")[0] in ("", "proc", "sys", "dev"):
            raise PolicyError(f"nothing can be mounted at {show('/' + place)}")
        found.append((path, f"/{place}"))
    return tuple(found)


def _disposable(source: Source | None, mount: RunMount, ids: IdMap, work: str) -> str:
    """A copy of a bind mount's source, or an empty folder."""
    source = source or Source("", File(Node(stat.S_IFDIR | mount.mode)))
    layer = Layer(ImageFiles(None))
    layer.add("content", source.file)
    layer.add_all("content", source.children)
    with own(os.open, f"{work}/tar", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) as tar:
        layer.write(tar)
        os.lseek(tar, 0, os.SEEK_SET)
        unpack_layer(tar, f"{work}/files", ids=ids)
    os.unlink(f"{work}/tar")
    return f"{work}/files/content"
