"""What a jail needs beyond its policy: an image, toolchains, a workspace, a venv, a snapshot, a broker.

Each feature is imported only when a policy asks for it, so that a plain run pays for none.
"""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .._base.errors import PolicyError, SetupError
from .._base.names import HOME, VENV, WORKSPACE
from .._jail.commands.instance import Jail
from .._jail.commands.invocation import RUNNER, source_of
from .._jail.commands.kill import open_folder
from .._jail.setup.layout import Extras
from .._jail.wire.failures import StepError
from .._jail.wire.steps import SLOT_CHANGES, SLOT_RAW_SOCKET, Steps
from .._policy.paths import host_path
from .._policy.policy import Policy
from .._policy.values import StrPath

if TYPE_CHECKING:
    import socket
    from collections.abc import Sequence

    from .._egress.broker import Broker
    from .._egress.decision import Decision
    from .._workspace.changes import Changes
    from .._workspace.entries import Entry
    from .._workspace.snapshot import Snapshot
    from .._workspace.workspace import Workspace
    from .session import Session

_SAVED = {"home": HOME, "venv": VENV, "workspace": WORKSPACE}


@contextlib.contextmanager
def open_snapshot(policy: Policy, path: StrPath | None) -> Iterator[tuple[Policy, Snapshot | None]]:
    """The snapshot, and the policy with what the snapshot's sandbox had and it does not name."""
    if path is None:
        yield policy, None
        return
    from .._workspace.snapshot import Snapshot

    with Snapshot(host_path(path, "snapshot")) as snapshot:
        yield _resumed(policy, snapshot), snapshot


def _resumed(policy: Policy, snapshot: Snapshot) -> Policy:
    if policy.workspace and "workspace" in snapshot.names:
        raise PolicyError("the snapshot's sandbox had no host workspace, so it cannot be resumed with one")
    if snapshot.workspace and policy.workspace_mode in ("rw", "ro"):
        raise PolicyError(
            f"a snapshot's changes need an overlay or a copy, not workspace_mode={policy.workspace_mode!r}"
        )
    return policy.replace(
        workspace=policy.workspace or snapshot.workspace,
        hide=dict.fromkeys([*policy.hide, *snapshot.hide]).keys(),
        ignore_changes=policy.ignore_changes or snapshot.ignore_changes,
        gitignore=policy.gitignore or snapshot.gitignore,
        venv=policy.venv or "venv" in snapshot.names,
    )


class Furnishing:
    def __init__(self, policy: Policy, snapshot: Snapshot | None = None) -> None:
        self._policy, self._snapshot = policy, snapshot
        self.files = {RUNNER: source_of("run.py")}
        self._held = contextlib.ExitStack()
        self.workspace: Workspace | None = None
        self.broker: Broker | None = None
        self._changes: int | None = None  # the copy, or the overlay's upper layer
        self._lock = _thread.RLock()
        self.image_digest: str | None = None

    def prepare(self, on_denied: Any, on_decision: Callable[[Decision], None]) -> Extras:
        """Before the jail starts."""
        policy, extras = self._policy, Extras(files=tuple(self.files.items()))
        if policy.workspace or policy.read_only or policy.writable or policy.secrets or policy.rootfs:
            from .._policy.risks import refuse_grave_risks

            refuse_grave_risks(policy)
        if policy.hide and not policy.workspace:
            raise PolicyError("hide names paths in the workspace, and there is no workspace")
        if policy.image:
            from .._images.store import open_image

            image = self._held.enter_context(open_image(policy.image))
            self.image_digest = image.digest
            variables = tuple((name, value) for name, value in image.env.items() if name != "HOME")
            extras = extras._replace(rootfs=image.root, working_dir=image.working_dir, environment=variables)
        if policy.toolchains:
            from .._host.toolchains import find_toolchains

            tools = find_toolchains(policy.toolchains, home_in_jail=HOME)
            extras = extras._replace(
                shared=tuple(tools.shared), masked=tuple(tools.masked), path=tuple(tools.path)
            )
            extras = extras._replace(environment=(*extras.environment, *tools.env.items()))
        if policy.workspace and (policy.hide or policy.workspace_mode not in ("rw", "ro")):
            extras = self._open_workspace(policy.workspace, extras)
        if policy.workspace or "git" in policy.toolchains:
            from .._workspace.git.user_settings import files_for_jail

            # On an overlay or a copy they do not exist, and so need no ignoring.
            hidden = extras.hidden if policy.workspace_mode in ("rw", "ro") else ()
            files = files_for_jail(policy.workspace, identity="git" in policy.toolchains, hidden=hidden)
            where = ("GIT_CONFIG_SYSTEM", "/etc/gitconfig")  # a git under another prefix looks elsewhere
            extras = extras._replace(
                files=(*extras.files, *files.items()), environment=(*extras.environment, where)
            )
        if policy.allow_hosts or policy.secrets or policy.resolve or on_denied:
            broker = self._new_broker(on_denied, on_decision)
            extras = extras._replace(
                files=(*extras.files, *broker.files().items()),
                environment=(*extras.environment, *broker.environment().items()),
                raw_socket=True,
            )
        return extras

    def _open_workspace(self, path: str, extras: Extras) -> Extras:
        from .._workspace.workspace import Workspace

        policy, inside = self._policy, os.path.join(path, "")
        mounts = (mount.dst for mount in (*policy.read_only, *policy.writable))
        covered = [dst.removeprefix(inside) for dst in mounts if dst.startswith(inside)]
        self.workspace = workspace = Workspace(
            path, policy.hide, policy.ignore_changes, policy.gitignore, covered
        )
        self._held.callback(workspace.released)
        extras = extras._replace(hidden=tuple(workspace.hidden()), copy_size=workspace.measure)
        if policy.workspace_mode in ("rw", "ro"):
            return extras
        workspace.note_repositories()
        size, inodes = workspace.git.room()
        return extras._replace(
            shared=(*extras.shared, *workspace.git.shared), extra_disk=size, extra_inodes=inodes
        )

    def _new_broker(self, on_denied: Any, on_decision: Callable[[Decision], None]) -> Broker:
        from .._egress.broker import Broker

        policy = self._policy
        self.broker = Broker(
            policy.allow_hosts, policy.resolve, policy.secrets, on_denied=on_denied, on_decision=on_decision
        )
        self._held.callback(self.broker.close)
        return self.broker

    def furnish(self, session: Session) -> None:
        """After the jail has started, and before any command."""
        jail = session.jail
        place = jail.plan.layout.workspace
        if self.workspace and place and place.kind in ("overlay", "copy"):
            # Held from the start, so that the changes can be read even if the jail is killed.
            (fd,) = jail.ask(Steps().about("open the workspace's changes").do("SEND", SLOT_CHANGES, 1))
            self._changes = fd
            if place.kind == "overlay":
                self.workspace.mounted()
        if self.broker:
            self.broker.start(lambda kinds: jail_sockets(jail, kinds))
            _watch_closed_ports(jail, self.broker)
        try:
            if self.workspace and place and place.kind == "copy":
                self._copy(jail, self.workspace)
            if self.workspace and self._changes is not None:
                self.workspace.git.generate(_JailFiles(jail))
            if self._snapshot:
                self._resume(jail, self._snapshot)
            if self._policy.venv and not (self._snapshot and "venv" in self._snapshot.names):
                from .venv import create_venv

                create_venv(session)
        except OSError as error:
            raise SetupError(f"fill the jail: {error}. What it holds must fit in disk and memory") from error

    def start_broker(self, jail: Jail, on_decision: Callable[[Decision], None]) -> Broker:
        """For a jail that began with no network."""
        broker = self._new_broker(None, on_decision)
        broker.start(lambda kinds: jail_sockets(jail, kinds))
        return broker

    def _copy(self, jail: Jail, workspace: Workspace) -> None:
        from .._jail.write_steps import batches

        # Init writes it, so that it is not charged to the jail's memory. No command has run yet.
        for steps in batches(workspace.copy(), folder=SLOT_CHANGES):
            jail.ask(steps.do("SEND", 0, 0))
        assert self._changes is not None
        workspace.copied(self._changes)

    def _resume(self, jail: Jail, snapshot: Snapshot) -> None:
        from .._jail.files import put

        if self.workspace and self._changes is not None and snapshot.workspace:
            self.workspace.resume(snapshot, self._changes, _JailFiles(jail))
        for name in snapshot.names:
            if name not in _SAVED:
                raise PolicyError(f"the snapshot holds a folder that this jailer does not know: {name!r}")
            put(jail, snapshot.entries(name), _SAVED[name])

    def changes(self, *, with_ignored: bool = False) -> Changes | None:
        with self._lock:
            if self.workspace is None or self._changes is None:
                return None
            return self.workspace.changes(self._changes, with_ignored=with_ignored)

    def apply(self, paths: Iterable[StrPath] | None) -> None:
        with self._lock:
            workspace, copy = self._copy_or_refuse("apply()")
            workspace.changes(copy)._apply(paths, stacklevel=5)

    def sync(self, jail: Jail) -> None:
        with self._lock:
            workspace, copy = self._copy_or_refuse("sync()")
            workspace.sync(copy, _JailFiles(jail))

    def _copy_or_refuse(self, call: str) -> tuple[Workspace, int]:
        if self.workspace is None or self._changes is None:
            raise PolicyError(f'{call} needs a workspace, with workspace_mode="copy"')
        if not self.workspace.baseline.is_copy:
            raise PolicyError(
                f'{call} needs workspace_mode="copy", because the kernel leaves changes beneath an overlay '
                "undefined. On an overlay, take changes(), close the sandbox, and apply those"
            )
        return self.workspace, self._changes

    def save(self, jail: Jail, path: str | os.PathLike[str]) -> None:
        from .._workspace.snapshot import save

        changes = self.changes(with_ignored=True)
        own = {place.dst for place in jail.plan.layout.places if place.kind == "scratch"}
        with contextlib.ExitStack() as stack:
            folders = {}
            for name, folder in _SAVED.items():
                if folder in own:
                    folders[name] = open_folder(jail, folder)
                    stack.callback(os.close, folders[name])
            workspace = None if changes is None else self.workspace
            copy = self._changes if workspace and workspace.baseline.is_copy else None
            save(path, workspace=workspace, changes=changes, folders=folders, copy=copy)

    def secret_values(self) -> frozenset[str]:
        return self.broker.secret_values() if self.broker else frozenset()

    def hold(self, close: Callable[[], None]) -> None:
        self._held.callback(close)

    def close(self) -> None:
        with self._held, self._lock:
            changes, self._changes = self._changes, None
            if changes is not None:
                os.close(changes)


class _JailFiles:
    """Reads and writes the workspace from inside the jail."""

    def __init__(self, jail: Jail) -> None:
        self._jail, self._top = jail, jail.plan.layout.cwd

    @contextlib.contextmanager
    def open(self) -> Iterator[int]:
        fd = open_folder(self._jail, self._top)
        try:
            yield fd
        finally:
            os.close(fd)

    def put(self, entries: Iterable[Entry]) -> None:
        from .._jail.files import put

        put(self._jail, entries, self._top, any_size=True)


def _watch_closed_ports(jail: Jail, broker: Broker) -> None:
    import socket

    try:
        (fd,) = jail.init.ask(Steps().about("pass on the raw socket").do("SEND", SLOT_RAW_SOCKET, 1))
    except StepError:  # a security module forbids it; those ports are refused all the same, only unreported
        return
    broker.watch_closed_ports(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP, fd))


def jail_sockets(jail: Jail, kinds: Sequence[tuple[int, int]]) -> list[socket.socket]:
    """A socket stays in the network namespace that it was made in, whoever holds it."""
    import socket

    steps = Steps().about("open sockets in the jail's network")
    for slot, (family, kind) in enumerate(kinds, 1):
        steps.do("SOCKET", int(family), int(kind) | os.O_CLOEXEC, 0, keep=slot)
    fds = jail.ask(steps.do("SEND", 1, len(kinds)))
    return [socket.socket(family, kind, 0, fd) for (family, kind), fd in zip(kinds, fds, strict=True)]
