"""Copies what a jail has written into a state that its forks inherit."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import TYPE_CHECKING

from .._base.errors import SetupError, UnsupportedError
from .._host.as_owner import as_owner
from .._host.ids import IdMap
from .._host.kernel import tmpfs_keeps_attributes
from .._host.layer_copy import copy_layers
from .._host.storage import storage_top
from .._host.stored_ids import stored_ids
from .instance import Instance
from .setup.layout import refuse_shared_storage
from .setup.survey import NO_ATTRIBUTES
from .spec import CHANGES, Inherited
from .state import Holder, State, open_own_folder, opened, own_ids

if TYPE_CHECKING:
    from .workspace import JailWorkspace

MAX_LAYERS = 8  # each slows every lookup of a missing name


class Frozen:
    """The state that one jail's forks inherit. `close` may be begun again from any point."""

    def __init__(self) -> None:
        self._holder = Holder()
        self._current: tuple[int | None, State] | None = None

    def state_at(self, writes: int) -> State | None:
        """None if the jail may have written since the state was copied."""
        return self._current[1] if self._current and self._current[0] == writes else None

    def renew(
        self, jail: Instance, before: State | None, workspace: JailWorkspace, writes: int | None
    ) -> State:
        """`writes` is None if the jail has processes, which may write at any time."""
        self._current = None
        self._holder.close()
        try:
            untouched = workspace.untouched()
            state = _freeze(jail, before, self._holder)
            with opened(state.files.paths(CHANGES)) as layers:
                state = state._replace(stamps=workspace.stamps_in(layers, untouched))
        except BaseException:
            self._holder.close()
            raise
        self._current = writes, state
        return state

    def close(self) -> None:
        self._holder.close()


def _freeze(jail: Instance, before: State | None, holder: Holder) -> State:
    """Copy what a paused jail has written. `before` is what it inherited, which the copy lies above."""
    plan = jail.plan
    if plan.policy.storage == "memory" and not tmpfs_keeps_attributes():
        raise UnsupportedError(f'fork(): {NO_ATTRIBUTES}. Give the sandbox storage="disk"')
    top = storage_top()
    refuse_shared_storage(top, plan.layout.places)
    old = before.files if before else Inherited(top, plan.spec.ids or stored_ids(several=False))
    flatten = any(len(paths) >= MAX_LAYERS for _, paths in old.layers)
    folder, ids = holder.new_folder(), own_ids(jail)
    with contextlib.ExitStack() as stack:
        jobs, tops = [], []
        for name, is_complete in plan.layout.own_folders.items():
            upper = stack.enter_context(open_own_folder(jail, name))
            lowers = stack.enter_context(opened(old.paths(name) if flatten else ()))
            jobs.append((name, [upper, *lowers], is_complete and (flatten or not old.paths(name))))
            status = os.fstat(upper)
            tops.append((name, (stat.S_IMODE(status.st_mode), *ids.inside(status.st_uid, status.st_gid))))
        fds = [folder.handle.number, *(fd for _, layers, _ in jobs for fd in layers)]
        try:
            sizes = as_owner(_copy_each, jobs, fds[0], (ids, old.ids), fds=fds)
        except OSError as error:
            raise SetupError(f"copy the jail's files to {top}: {error.strerror}") from error
    layers = {} if flatten else dict(old.layers)
    layers |= {name: (f"{folder.path}/{name}", *layers.get(name, ())) for name in sizes}
    size = sum(sizes.values()) + (0 if flatten else old.size)
    files = Inherited(old.top, old.ids, tuple(layers.items()), tuple(tops), size)
    noted = before.noted if before else ()
    used = {os.path.dirname(path) for paths in (noted, *layers.values()) for path in paths}
    candidates = (folder, *(before.folders if before else ()))
    return State(files, tuple(each for each in candidates if each.path in used), noted)


def _copy_each(jobs: list[tuple[str, list[int], bool]], to: int, ids: tuple[IdMap, IdMap]) -> dict[str, int]:
    """The size of each copy. An empty folder gets none, and so needs no overlay in a fork."""
    return {
        name: copy_layers(layers, to, name, complete=is_complete, ids=ids)
        for name, layers, is_complete in jobs
        if len(layers) > 1 or os.listdir(f"/proc/self/fd/{layers[0]}")
    }
