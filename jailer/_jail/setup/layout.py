"""What the jail's file tree will hold: a policy and the host's facts, resolved to a list of places."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._base.errors import PolicyError, UnsupportedError
from ..._base.names import WORKSPACE
from ..._base.paths import is_below, is_within, upwards
from ..._host.identity import Identity
from ..._host.interpreter import Interpreter, calling_interpreter
from ..._host.kernel import tmpfs_keeps_attributes
from ..._host.mounts import MountTable
from ..._host.system import host_system
from ..._policy.limits import Limits
from ..._policy.policy import Policy
from ..._policy.values import Withheld
from ..spec import JailSpec
from ..wire import slots
from .covers import blanks, hidden_covers
from .places import Place, Source, standing_places

MAX_SOURCES = len(slots.SOURCES)
_OWNERS_SAMPLED = 32
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE, which stamps files

# Set-ups that failed on this host and have a plainer alternative: ("overlay" | "idmap" | "scope", path).
Avoid = frozenset[tuple[str, str]]


class WorkspaceNeeds(NamedTuple):
    """What a look at the host's workspace adds to a spec. Each pair is a size in bytes, and inodes."""

    hidden: tuple[tuple[str, bool], ...] = ()  # (path in the workspace, is a folder)
    measure_copy: Callable[[], tuple[int, int]] = lambda: (0, 0)  # slow, so called only for a copy
    generated: tuple[int, int] = (0, 0)  # room for the files that jailer adds to an overlay or a copy


@dataclasses.dataclass(frozen=True)
class Layout:
    """A jail's whole file tree. Its steps are cached, so an equal layout is not worked out twice."""

    places: tuple[Place, ...]  # each after those that contain it
    rootfs: Source | None
    workspace: Place | None
    cwd: str
    whiteouts: tuple[tuple[str, int | None], ...]  # (path, the mode of a folder on the way, or None)
    tmp: tuple[int | None, bool]  # size, and whether programs run from it
    disk: tuple[int | None, int]  # size, and inodes beyond what the size allows
    interpreter: Interpreter
    pinned: tuple[tuple[str, str], ...] = ()  # (a writable place, a folder in it that cannot be renamed)
    made_at_ns: int = dataclasses.field(default=0, compare=False)

    def __hash__(self) -> int:
        return hash((len(self.places), self.cwd, self.rootfs))

    @functools.cached_property
    def sources(self) -> list[Source]:
        return [source for source in (self.rootfs, *(place.source for place in self.places)) if source]

    @functools.cached_property
    def host_writable(self) -> bool:
        return any(place.kind == "writable" for place in self.places)


def make_layout(
    spec: JailSpec, needs: WorkspaceNeeds, limits: Limits, identity: Identity, avoid: Avoid
) -> Layout:
    policy, survey = spec.policy, _Survey(identity, avoid)
    root = spec.rootfs or policy.rootfs
    rootfs = survey.rootfs(root) if root else None
    named = [survey.read_only(mount.src, mount.dst, "read_only") for mount in policy.read_only]
    named += [survey.writable(mount.src, mount.dst, "writable") for mount in policy.writable]
    workspace = survey.workspace(policy) if policy.workspace else None
    named += [workspace] if workspace else []

    interpreter = calling_interpreter(policy.caller_packages)
    if not (rootfs or named or spec.shared or policy._withholds):
        tmp = (limits.tmp_size, policy.tmp_exec)
        return _plain_layout(policy.venv, spec.files, tmp, limits.disk, identity.may_mount, interpreter)

    places = [*standing_places(rootfs is None, policy.venv, spec.files), *_workspace_place(workspace)]
    replaced = {place.dst for place in named}
    places = [place for place in places if place.dst not in replaced] + named
    places += survey.tools(spec, named, None if rootfs else interpreter)
    whiteouts: dict[str, int | None] = {}
    disk, inodes, (extra_disk, extra_inodes) = limits.disk, 0, needs.generated
    if workspace and workspace.kind == "overlay":
        whiteouts = _whiteouts(workspace.dst, needs.hidden)
        inodes = len(whiteouts) + extra_inodes
        disk = None if disk is None else disk + extra_disk
    elif workspace and workspace.kind == "copy":
        size, inodes = needs.measure_copy()
        inodes += extra_inodes
        disk = None if disk is None else disk + size + extra_disk
    guarded = [place.dst for place in named if place.kind in ("ro_bind", "ro_overlay")]
    if workspace and needs.hidden:
        places = _without_hidden_shares(places, workspace, needs.hidden)
        covers, in_the_way = hidden_covers(places, rootfs, _host_folder(workspace), needs.hidden)
        guarded = [*{place.dst for place in places}.intersection(guarded), *in_the_way]
        guarded += [place.dst for place in covers]
        places += covers
    if spec.masked or policy._withholds:
        covers = _blanks(spec, places, rootfs, interpreter)
        guarded += [place.dst for place in covers]
        places += covers
    if workspace and any(place.kind == "writable" and is_below(workspace.dst, place.dst) for place in named):
        guarded.append(workspace.dst)

    cwd = workspace.dst if workspace else spec.working_dir or WORKSPACE
    if not workspace and spec.working_dir and not any(is_within(cwd, place.dst) for place in named):
        own = (place.dst for place in places if place.kind in ("tmp", "scratch"))
        if any(cwd.startswith(f"{folder}/") for folder in own):
            places.append(Place(cwd, "folder"))
    tmp = (limits.tmp_size, policy.tmp_exec)
    layout = Layout(
        *(_outermost_first(places), rootfs, workspace, cwd, tuple(whiteouts.items()), tmp, (disk, inodes)),
        interpreter=interpreter,
        pinned=_pinned(places, guarded) if guarded else (),
        made_at_ns=time.clock_gettime_ns(_CLOCK_OF_FILES),
    )
    if len(layout.sources) > MAX_SOURCES:
        raise PolicyError(f"a jail can share at most {MAX_SOURCES} host paths: share their parent folder")
    return layout


@functools.lru_cache(maxsize=16)
def _plain_layout(
    venv: bool,
    files: tuple[tuple[str, bytes], ...],
    tmp: tuple[int | None, bool],
    disk: int | None,
    may_mount: bool,
    interpreter: Interpreter,
) -> Layout:
    """For a policy that names no host path, so that nothing in it changes from one launch to the next."""
    places = [*standing_places(True, venv, files), *_workspace_place(None)]
    places += _Survey(Identity(0, 0, may_mount, may_mount), frozenset()).tools(
        JailSpec(Policy()), [], interpreter
    )
    return Layout(_outermost_first(places), None, None, WORKSPACE, (), tmp, (disk, 0), interpreter)


def _outermost_first(places: list[Place]) -> tuple[Place, ...]:
    return tuple(sorted(places, key=lambda place: place.dst.count("/")))


def _workspace_place(workspace: Place | None) -> list[Place]:
    if workspace is None:
        return [Place(WORKSPACE, "scratch")]
    if is_within(workspace.dst, WORKSPACE):
        return []
    return [Place(WORKSPACE, "link", False, None, workspace.dst)]


def _whiteouts(folder: str, hidden: tuple[tuple[str, bool], ...]) -> dict[str, int | None]:
    whiteouts: dict[str, int | None] = {}
    for path, _ in hidden:
        for parent in itertools.accumulate(path.split("/")[:-1], os.path.join):
            if parent not in whiteouts:
                whiteouts[parent] = stat.S_IMODE(_status(f"{folder}/{parent}", "workspace").st_mode)
        whiteouts[path] = None
    return whiteouts


def _host_folder(workspace: Place) -> str:
    source = workspace.source or workspace.original
    assert source is not None
    return source.path.rstrip("/")


def _without_hidden_shares(
    places: list[Place], workspace: Place, hidden: tuple[tuple[str, bool], ...]
) -> list[Place]:
    """A share of a hidden path is taken for a deliberate choice only if it appears outside the workspace."""
    paths = {f"{_host_folder(workspace)}/{path}" for path, _ in hidden}
    return [
        place
        for place in places
        if not (place.source and is_below(place.dst, workspace.dst))
        or paths.isdisjoint(upwards(place.source.path))
    ]


def _blanks(spec: JailSpec, places: list[Place], rootfs: Source | None, python: Interpreter) -> list[Place]:
    withheld = Withheld()
    if spec.policy._withholds:
        from ..._host.packages import withheld_by

        withheld = withheld_by(spec.policy)
    return blanks(places, rootfs, spec.masked, withheld, python.shared)


def _pinned(places: list[Place], guarded: list[str]) -> tuple[tuple[str, str], ...]:
    """The folders whose renaming would move a guarded place aside, each before those that contain it."""
    kinds = {place.dst: place.kind for place in places if place.kind != "folder"}
    pinned = set()
    for parent in {os.path.dirname(dst) for dst in guarded}:
        between = []
        for folder in upwards(parent):
            if folder not in kinds:
                between.append(folder)
                continue
            if kinds[folder] in ("writable", "overlay", "copy", "tmp", "scratch"):
                pinned |= {(folder, inner) for inner in between}
            between = []
    return tuple(sorted(pinned, reverse=True))


def _status(path: str, field: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise PolicyError(f"{field}: cannot share {path}: {os.strerror(error.errno or 0).lower()}") from None


class _Survey:
    """Looks at host paths, and chooses how each is to be shared."""

    def __init__(self, identity: Identity, avoid: Avoid) -> None:
        self._identity, self._avoid = identity, avoid
        self._mounts = MountTable()

    def _source(self, path: str, field: str, *, folder: bool = False) -> Source:
        real = os.path.realpath(path)
        status = _status(path, field)
        if folder and not stat.S_ISDIR(status.st_mode):
            raise PolicyError(f"{field}: {path} is not a folder")
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise PolicyError(f"{field}: {path} is a device, and a jail gets none of the host's devices")
        mapped = self._identity.may_mount and ("idmap", real) not in self._avoid
        owner = (status.st_uid, status.st_gid) if mapped else None
        return Source(real, status.st_mode, owner, bool(os.statvfs(real).f_flag & os.ST_NOEXEC))

    def _can_overlay(self, source: Source) -> bool:
        return ("overlay", source.path) not in self._avoid and not self._mounts.has_mounts_inside(source.path)

    def rootfs(self, path: str) -> Source:
        source = self._source(path, "rootfs", folder=True)
        if self._mounts.has_mounts_inside(source.path):
            raise PolicyError(f"rootfs: {path} has other mounts inside it: unmount them, or use a copy")
        # Mapping would open a root folder's own secrets, such as /etc/shadow, to the jail.
        return source._replace(owner=None) if source.mode & stat.S_IXOTH else source

    def read_only(self, path: str, dst: str, field: str) -> Place:
        source = self._source(path, field, folder=field == "workspace")
        is_folder = stat.S_ISDIR(source.mode)
        return Place(
            dst, "ro_overlay" if is_folder and self._can_overlay(source) else "ro_bind", is_folder, source
        )

    def writable(self, path: str, dst: str, field: str) -> Place:
        source = self._source(path, field, folder=field == "workspace")
        if self._identity.changed and not source.owner and not source.mode & stat.S_IWOTH:
            raise UnsupportedError(
                f"{field}: the jail's user could not write to {path}, because this host cannot id-map it for "
                "a root caller. Run jailer as the folder's owner, or use a folder on ext4, xfs or btrfs"
            )
        return Place(dst, "writable", stat.S_ISDIR(source.mode), source)

    def workspace(self, policy: Policy) -> Place:
        path, mode = policy.workspace, policy.workspace_mode
        assert path is not None
        if mode in ("ro", "rw"):
            return (self.read_only if mode == "ro" else self.writable)(path, path, "workspace")
        source = self._source(path, "workspace", folder=True)
        obstacle = "it was asked for" if mode == "copy" else self._overlay_obstacle(source, mode == "auto")
        if obstacle is None:
            return Place(path, "overlay", True, source)
        if mode == "overlay":
            raise UnsupportedError(f'{path} cannot be an overlay: {obstacle}. Use workspace_mode="copy"')
        return Place(path, "copy", original=source)

    def _overlay_obstacle(self, source: Source, cautious: bool) -> str | None:
        if not tmpfs_keeps_attributes():
            return "before Linux 6.6, an overlay in memory cannot record that a folder was removed"
        if not self._can_overlay(source):
            return "it has a mount inside, or its filesystem refuses to be a layer"
        if self._identity.changed and not source.owner:
            return "its filesystem cannot be id-mapped"
        if cautious and not _owned_by(source.path, source.owner or self._identity[:2]):
            return "an overlay cannot change files of another user or group"
        return None

    def tools(self, spec: JailSpec, named: list[Place], interpreter: Interpreter | None) -> Iterator[Place]:
        """The interpreter and toolchains, where the jail does not see them already."""
        shared, links = [*spec.shared], []
        masked = [*interpreter.masked] if interpreter else []
        seen = [place.dst for place in named if place.kind == "copy" or _is_at_home(place)]
        if interpreter:
            system = host_system()
            shared += interpreter.shared
            links += [link for link in interpreter.links if link[0] not in dict(system.links)]
            seen += system.folders
            yield from (Place(path, "file", False, None, content) for path, content in interpreter.files)
        masked = [path for path in masked if not any(is_within(path, folder) for folder in seen)]
        for path in sorted(shared):
            if not any(is_within(path, folder) for folder in seen):
                seen.append(path)
                real = os.path.realpath(path) if path in spec.shared else path
                status = _status(real, "the interpreter or a toolchain")
                is_private = path in spec.shared or (interpreter and interpreter.is_private)
                owner = (status.st_uid, status.st_gid) if self._identity.may_mount and is_private else None
                source = Source(real, status.st_mode, owner, insist=False)
                yield Place(path, "ro_bind", stat.S_ISDIR(status.st_mode), source)
        for path, target in links:
            if not any(is_within(path, folder) or is_within(folder, path) for folder in seen):
                yield Place(path, "link", False, None, target)
        yield from (Place(path, "blank", False) for path in masked)


def _is_at_home(place: Place) -> bool:
    return place.source is not None and place.source.path == os.path.realpath(place.dst)


def _owned_by(folder: str, owner: tuple[int, ...]) -> bool:
    """Judged by a sample, so that the start of a jail does not depend on the size of its workspace."""
    try:
        with os.scandir(folder) as entries:
            sample = [
                entry.stat(follow_symlinks=False) for entry in itertools.islice(entries, _OWNERS_SAMPLED)
            ]
        return all((status.st_uid, status.st_gid) == owner for status in (os.stat(folder), *sample))
    except OSError:
        return False
