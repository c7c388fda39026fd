"""Joins a jail to the host's workspace: fills the jail, and reads what it has changed."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from .._base.descriptors import Descriptor, own
from .._base.errors import PolicyError
from .._base.names import HOME, VENV, WORKSPACE
from .._policy.values import StrPath
from .instance import Instance
from .setup.layout import WorkspaceNeeds
from .setup.places import ROOTS_HOME
from .spec import JailSpec, WorkspaceView
from .wire import slots
from .wire.steps import Steps

if TYPE_CHECKING:
    from .._workspace.baseline import Stamps
    from .._workspace.changes import Changes
    from .._workspace.snapshot import Layer, Root, Snapshot
    from .._workspace.workspace import Workspace
    from .workspace_files import LentFiles

_SAVED = {"home": HOME, "venv": VENV, "workspace": WORKSPACE, "root": ROOTS_HOME}


class JailWorkspace:
    """What one jail writes and may hand back. It imports `_workspace` only for a policy that needs it."""

    _jail: Instance  # from `attach` on

    def __init__(self) -> None:
        self.view: WorkspaceView | None = None
        self._host: Workspace | None = None
        self._changes = Descriptor()  # the copy, or the overlay's upper layer
        self._needs = WorkspaceNeeds()
        self._is_fork = False  # its overlay or copy starts with its origin's changes
        self._lowers: list[Descriptor] = []  # which lie in these
        self.lock = _thread.RLock()

    def inherit(self, origin: JailWorkspace, layers: Sequence[str], stamps: Stamps) -> None:
        """Call this before `prepare`, with the origin's lock."""
        if origin._host and origin._changes and origin.view:
            self._is_fork = True
            self._lowers = [own(os.open, path, os.O_PATH | os.O_DIRECTORY) for path in layers]
            self._host = origin._host.fork([lower.number for lower in self._lowers], stamps)
            self._needs = origin._needs._replace(mode=origin.view.mode)

    def untouched(self) -> set[str]:
        return self._host.untouched(self._changes.number) if self._host and self._changes else set()

    def stamps_in(self, layers: Sequence[int], untouched: set[str]) -> Stamps:
        return self._host.stamps_in(layers, untouched) if self._host else {}

    def prepare(self, spec: JailSpec) -> tuple[JailSpec, WorkspaceNeeds]:
        """Call this before the jail starts. Returns the spec with what git needs in the jail."""
        policy, needs = spec.policy, WorkspaceNeeds()
        is_live = policy.workspace_mode in ("rw", "ro")
        if self._is_fork and (host := self._host):
            whiteouts = tuple(host.hide_new_matches()) if self._needs.mode == "overlay" else ()
            needs = self._needs._replace(hidden=tuple(host.hidden()), whiteouts=whiteouts)
            spec = spec._replace(shared=(*spec.shared, *host.git.shared))
        elif policy.workspace and (policy.hide or not is_live):
            from .._workspace.workspace import Workspace

            inside = os.path.join(policy.workspace, "")
            mounts = (mount.dst for mount in (*policy.read_only, *policy.writable))
            covered = [dst.removeprefix(inside) for dst in mounts if dst.startswith(inside)]
            host = Workspace(policy.workspace, policy.hide, policy.ignore_changes, policy.gitignore, covered)
            self._host, needs = host, WorkspaceNeeds(tuple(host.hidden()), functools.cache(host.measure))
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
        self._needs = needs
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
            self._host.has_other_users = self._has_other_users
            if kind == "overlay":
                self._host.mounted()

    @property
    def _has_other_users(self) -> bool:
        """Whether there can be files that the caller cannot read."""
        identity = self._jail.plan.identity
        return identity.ids is not None and not identity.changed

    def fill(self, snapshot: Snapshot | None) -> None:
        """Call this before any command runs."""
        if self._host and self._changes and not self._is_fork:
            if self.view and self.view.mode == "copy":
                from .write_steps import batches

                # Init writes the copy, so that it is not charged to the jail's memory.
                for steps in batches(self._host.copy(), folder=slots.CHANGES):
                    self._jail.ask(steps.do("SEND", 0, 0))
                self._host.copied(self._changes.number)
            self._host.git.generate(self._files())
            if snapshot and snapshot.workspace:
                self._host.resume(snapshot, self._changes.number, self._files())
        for name in snapshot.names if snapshot else ():
            assert snapshot is not None
            self._restore(snapshot, name)

    def _restore(self, snapshot: Snapshot, name: str) -> None:
        from .files import Files
        from .workspace_files import lent_to_user

        if name not in _SAVED:
            raise PolicyError(f"the snapshot holds a folder that this jailer does not know: {name!r}")
        plan, folder = self._jail.plan, _SAVED[name]
        if folder == ROOTS_HOME and not plan.policy.allow_root:
            if any(entry.kind != "folder" for entry in snapshot.entries(name)):
                raise PolicyError(
                    f"the snapshot has files in {folder}, and cannot give its sandbox a root by itself: "
                    'if you trust the file, pass user="root" or allow_root=True'
                )
            return
        is_mount = any(place[:2] == (folder, "scratch") for place in plan.layout.places)
        with lent_to_user(self._jail, folder) if is_mount else contextlib.nullcontext():
            Files(self._jail).put(snapshot.entries(name), folder)

    def _files(self) -> LentFiles:
        from .workspace_files import LentFiles

        return LentFiles(self._jail)

    @property
    def has_changes(self) -> bool:
        """Whether what the jail writes is kept apart from the host's folder."""
        return bool(self._changes)

    def changes(self, *, with_ignored: bool = False) -> Changes | None:
        with self.lock:
            if self._host is None or not self._changes:
                return None
            return self._host.changes(self._changes.number, with_ignored=with_ignored)

    def apply(self, paths: Iterable[StrPath] | None) -> None:
        with self.lock:
            host, copy = self._copy_or_refuse("apply()")
            host.changes(copy)._apply(paths, stacklevel=5)

    def sync(self) -> None:
        with self.lock:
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

    def save(self, path: StrPath, root: Root | None = None, layer: Layer | None = None) -> None:
        from .._workspace.snapshot import save

        changes = self.changes(with_ignored=True)
        places = self._jail.plan.layout.places
        scratch = {place.dst: place.folder_name for place in places if place.kind == "scratch"}
        mounts = [place.dst for place in places if place.kind not in ("link", "folder")]
        with contextlib.ExitStack() as stack:
            folders, inside = {}, set()
            for name, folder in _SAVED.items():
                if folder in scratch:
                    folders[name] = self._open_to_save(scratch[folder], stack)
                    inside |= {
                        (name, dst[len(folder) + 1 :]) for dst in mounts if dst.startswith(f"{folder}/")
                    }
            host = None if changes is None else self._host
            copy = self._changes.number if host and host.baseline.is_copy else None
            save(
                path,
                workspace=host,
                changes=changes,
                folders=folders,
                copy=copy,
                root=root,
                layer=layer,
                mount_points=inside,
            )

    def _open_to_save(self, name: str, stack: contextlib.ExitStack) -> int:
        """One of the jail's own folders, without what is mounted in it."""
        from .._workspace.layered import copy_for_caller, readable
        from .state import open_own_folder, opened

        inherited = self._jail.plan.spec.inherited
        layers = [stack.enter_context(open_own_folder(self._jail, name))]
        if lowers := stack.enter_context(opened(inherited.paths(name) if inherited else ())):
            return stack.enter_context(copy_for_caller([*layers, *lowers], complete=True))
        return stack.enter_context(readable(layers, complete=True))[0] if self._has_other_users else layers[0]

    def close(self) -> None:
        with self.lock:
            for descriptor in (self._changes, *self._lowers):
                descriptor.close()
            self._needs = WorkspaceNeeds()
            if self._host:
                self._host.released()
            self._host = None
