"""Joins a jail to the host's workspace: fills the jail, and reads what it has changed."""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._base.descriptors import Descriptor, own
from .._base.errors import PolicyError
from .._base.names import HOME, VENV, WORKSPACE
from .._policy.values import StrPath
from .instance import Instance
from .setup.layout import WorkspaceNeeds
from .spec import JailSpec, WorkspaceView
from .wire import slots
from .wire.steps import Steps

if TYPE_CHECKING:
    from .._workspace.changes import Changes
    from .._workspace.snapshot import Root, Snapshot
    from .._workspace.workspace import Workspace
    from .files import WorkspaceFiles

_SAVED = {"home": HOME, "venv": VENV, "workspace": WORKSPACE}


class JailWorkspace:
    """What one jail writes and may hand back. It imports `_workspace` only for a policy that needs it."""

    _jail: Instance  # from `attach` on

    def __init__(self) -> None:
        self.view: WorkspaceView | None = None
        self._host: Workspace | None = None
        self._changes = Descriptor()  # the copy, or the overlay's upper layer
        self._lock = _thread.RLock()

    def prepare(self, spec: JailSpec) -> tuple[JailSpec, WorkspaceNeeds]:
        """Call this before the jail starts. Returns the spec with what git needs in the jail."""
        policy, needs = spec.policy, WorkspaceNeeds()
        is_live = policy.workspace_mode in ("rw", "ro")
        if policy.workspace and (policy.hide or not is_live):
            from .._workspace.workspace import Workspace

            inside = os.path.join(policy.workspace, "")
            mounts = (mount.dst for mount in (*policy.read_only, *policy.writable))
            covered = [dst.removeprefix(inside) for dst in mounts if dst.startswith(inside)]
            host = Workspace(policy.workspace, policy.hide, policy.ignore_changes, policy.gitignore, covered)
            self._host, needs = host, WorkspaceNeeds(tuple(host.hidden()), host.measure)
            if not is_live:
                host.note_repositories()
                needs = needs._replace(generated=host.git.room())
                spec = spec._replace(shared=(*spec.shared, *host.git.shared))
        if policy.workspace or "git" in policy.toolchains:
            from .._workspace.git.user_settings import files_for_jail

            hidden = needs.hidden if is_live else ()  # on an overlay or a copy, git never sees them
            files = files_for_jail(policy.workspace, identity="git" in policy.toolchains, hidden=hidden)
            where = ("GIT_CONFIG_SYSTEM", "/etc/gitconfig")  # a git under another prefix looks elsewhere
            spec = spec._replace(files=(*spec.files, *files.items()), environment=(*spec.environment, where))
        return spec, needs

    def attach(self, jail: Instance) -> None:
        self._jail, layout = jail, jail.plan.layout
        if layout.workspace is None:
            return
        kind = layout.workspace.kind
        mode = kind if kind in ("overlay", "copy") else jail.plan.policy.workspace_mode
        self.view = WorkspaceView(layout.workspace.dst, mode, layout.whiteouts, layout.made_at_ns)
        if self._host and kind in ("overlay", "copy"):
            # Held from the start, so that the changes can be read even if the jail is killed.
            (sent,) = jail.ask(Steps().about("open the workspace's changes").do("SEND", slots.CHANGES, 1))
            self._changes = own(os.dup, sent.number)  # which, unlike a channel, a fork can still read
            if kind == "overlay":
                self._host.mounted()

    def fill(self, snapshot: Snapshot | None) -> None:
        """Call this before any command runs."""
        if self._host and self._changes:
            if self.view and self.view.mode == "copy":
                from .write_steps import batches

                # Init writes the copy, so that it is not charged to the jail's memory.
                for steps in batches(self._host.copy(), folder=slots.CHANGES):
                    self._jail.ask(steps.do("SEND", 0, 0))
                self._host.copied(self._changes.number)
            self._host.git.generate(self._files())
            if snapshot and snapshot.workspace:
                self._host.resume(snapshot, self._changes.number, self._files())
        if snapshot:
            from .files import Files

            for name in snapshot.names:
                if name not in _SAVED:
                    raise PolicyError(f"the snapshot holds a folder that this jailer does not know: {name!r}")
                Files(self._jail).put(snapshot.entries(name), _SAVED[name])

    def _files(self) -> WorkspaceFiles:
        from .files import WorkspaceFiles

        return WorkspaceFiles(self._jail)

    @property
    def has_changes(self) -> bool:
        """Whether what the jail writes is kept apart from the host's folder."""
        return bool(self._changes)

    def changes(self, *, with_ignored: bool = False) -> Changes | None:
        with self._lock:
            if self._host is None or not self._changes:
                return None
            return self._host.changes(self._changes.number, with_ignored=with_ignored)

    def apply(self, paths: Iterable[StrPath] | None) -> None:
        with self._lock:
            host, copy = self._copy_or_refuse("apply()")
            host.changes(copy)._apply(paths, stacklevel=5)

    def sync(self) -> None:
        with self._lock:
            host, copy = self._copy_or_refuse("sync()")
            host.sync(copy, self._files())

    def _copy_or_refuse(self, call: str) -> tuple[Workspace, int]:
        if self._host is None or not self._changes:
            raise PolicyError(f'{call} needs a workspace, with workspace_mode="copy"')
        if not self._host.baseline.is_copy:
            raise PolicyError(
                f'{call} needs workspace_mode="copy", because the kernel leaves changes beneath an overlay '
                "undefined. On an overlay, take changes(), close the sandbox, and apply those"
            )
        return self._host, self._changes.number

    def save(self, path: StrPath, root: Root | None = None) -> None:
        from .._workspace.snapshot import save

        changes = self.changes(with_ignored=True)
        scratch = {place.dst for place in self._jail.plan.layout.places if place.kind == "scratch"}
        with contextlib.ExitStack() as stack:
            folders = {}
            for name, folder in _SAVED.items():
                if folder in scratch:
                    folders[name] = stack.enter_context(self._jail.open_folder(folder))
            host = None if changes is None else self._host
            copy = self._changes.number if host and host.baseline.is_copy else None
            save(path, workspace=host, changes=changes, folders=folders, copy=copy, root=root)

    def close(self) -> None:
        with self._lock:
            self._changes.close()
            if self._host:
                self._host.released()
            self._host = None
