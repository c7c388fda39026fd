"""A plan: everything that is decided about one jail before it starts."""

from __future__ import annotations

import functools
import os
import struct
from errno import EACCES, EPERM
from typing import NamedTuple

from ..._base.names import HOSTNAME, JAIL_ID, VENV
from ..._host import pseudo
from ..._host.cgroups.jail import JailGroup
from ..._host.cgroups.parent import find_parent
from ..._host.identity import Identity, choose_identity
from ..._host.interpreter import calling_interpreter
from ..._policy.limits import limits_of
from ..._policy.seccomp.filters import compile_filter
from ..spec import JailSpec
from ..wire import linux, native, slots
from ..wire.steps import CWD, Step, Steps, cached_steps
from . import cgroup_steps, confinement, filesystem
from .enforcement import enforce_limits
from .etc import SYSTEM_PATH, base_environment, java_options
from .layout import Avoid, Layout, WorkspaceNeeds, make_layout

NAME_PREFIX = "jail-"  # init's process name is this and the jail's id


class ParentNamespace(NamedTuple):
    """A user namespace made elsewhere for this jail, so that a preloaded interpreter can enter it."""

    userns: int
    identity: Identity


class Plan:
    """A spec joined with the facts of this host. Nothing in it changes once it is made."""

    def __init__(
        self,
        spec: JailSpec,
        needs: WorkspaceNeeds = WorkspaceNeeds(),  # noqa: B008
        *,
        raw_socket: bool = False,
        namespace: ParentNamespace | None = None,
        avoid: Avoid = frozenset(),
    ) -> None:
        """With `raw_socket`, init makes one for the broker while it still may."""
        native.require()
        self.id, policy = os.urandom(5).hex(), spec.policy
        self.policy, self.lasting, self.namespace, self._raw_socket = (
            policy,
            spec.lasting,
            namespace,
            raw_socket,
        )
        self.limits = limits_of(policy)
        self.identity = namespace.identity if namespace else choose_identity()
        self.parent = None if ("scope", "") in avoid else find_parent()
        self.limited_by = enforce_limits(policy, self.limits, self.parent)
        self.group = self.parent and JailGroup(self.parent, self.id, self.limits, lasting=spec.lasting)
        self.has_subreaper = spec.lasting and self.group is None  # it finds a command's processes instead
        self.layout = make_layout(spec, needs, self.limits, self.identity, avoid)
        self.filter = compile_filter(policy.seccomp, host_writable=self.layout.host_writable)
        self.landlock = native.landlock_abi()
        self.ceilings = confinement.hard_limits()
        self.environment = self._environment(spec, self.limited_by["memory"])
        self.layers = {
            "namespaces": "user, pid, mount, net, ipc, uts, cgroup",
            "rootfs": _describe_root(self.layout),
            "capabilities": "none",
            "seccomp": policy.seccomp,
            "landlock": f"abi {self.landlock}" if self.landlock else "none",
        }

    def _environment(self, spec: JailSpec, memory_by: str) -> dict[str, str]:
        added = dict(spec.environment)
        first = [f"{VENV}/bin"] if self.policy.venv else []
        interpreter = calling_interpreter()
        if not self.layout.rootfs and interpreter.executable:
            first.append(os.path.dirname(interpreter.executable))
            added |= {"PYTHONUSERBASE": interpreter.user_base} if interpreter.user_base else {}
        if self.policy.venv:
            added["VIRTUAL_ENV"] = VENV
        if memory_by == "rlimit" and self.limits.memory and (java := java_options(self.limits.memory)):
            added["JAVA_TOOL_OPTIONS"] = " ".join([*added.get("JAVA_TOOL_OPTIONS", "").split(), *java])
        base = base_environment([*first, *spec.path], added.pop("PATH", SYSTEM_PATH), self.limits)
        return base | added | dict(self.policy.env)

    def steps(self) -> Steps:
        """What the launcher does, and then init."""
        identity, group = self.identity, self.group
        on_v2 = group is not None and group.version == 2
        sources = filesystem.open_sources(self.layout, identity.uid, identity.gid)
        shown = cgroup_steps.shown(group)
        root = filesystem.build(self.layout, tuple(shown))

        steps = Steps(self.shed_inheritance())
        if group:
            steps += cgroup_steps.create(group, identity)
        if identity.may_mount:
            steps += sources
        steps += self._user_namespace()
        # A network namespace takes as long as half the mounts, so the launcher makes it on another CPU.
        made = ("net",) if on_v2 else ("net", "cgroup")
        aside = Steps(_network())
        if group:
            aside += cgroup_steps.set_limits(group)
        if not on_v2:
            aside += cgroup_steps.new_namespace(len(group.tops) if group else 0)
        aside += _giving(made)
        steps.about("start init in a new PID namespace", "cgroup" if on_v2 else "namespaces")
        into = slots.INIT_CGROUP if on_v2 else slots.NONE
        steps.do("DETACH", linux.CLONE_NEWPID, into, len(aside), keep=slots.OTHER_HALF)
        steps += aside
        steps.do("PRCTL_TEXT", linux.PR_SET_NAME, NAME_PREFIX + self.id)
        steps += _other_namespaces()
        if not identity.may_mount:
            steps += sources
        steps += become_jail_user(identity.changed)
        steps += root.start
        steps += cgroup_steps.show(shown)
        steps += root.finish
        steps += _taking(made)
        if self._raw_socket:
            steps.about("let the broker see which connections the kernel refuses")
            kind = (linux.AF_INET, linux.SOCK_RAW | os.O_CLOEXEC, linux.IPPROTO_TCP)
            steps.do("SOCKET", *kind, keep=slots.RAW_SOCKET, tolerate=[EPERM, EACCES])
        if self.landlock:
            steps += confinement.landlock_rules(self.layout, self.landlock, one_domain=not self.namespace)
        steps += confinement.drop_privileges(
            ruleset=slots.LANDLOCK if self.landlock else None, keep_admin=on_v2
        )
        return steps.about("wait for commands").do("SEND", 0, 0)

    def shed_inheritance(self) -> tuple[Step, ...]:
        spared = pseudo.read_or("/proc/self/oom_score_adj").startswith("-")
        return _shed_inheritance(self.ceilings[linux.RLIMIT_NOFILE], self.identity.changed, spared)

    def _user_namespace(self) -> Steps:
        uid_map, gid_map = (f"{JAIL_ID} {number} 1" for number in self.identity[:2])
        steps = Steps().about(
            f"create a user namespace, whose only user is {self.identity.uid} outside", "userns"
        )
        if not self.namespace and not self.identity.changed:
            return own_user_namespace(steps, uid_map, gid_map)
        if not self.namespace:
            steps.do("NEW_USERNS", uid_map, gid_map, keep=slots.USERNS)
        return steps.do("SETNS", slots.USERNS, linux.CLONE_NEWUSER)


def own_user_namespace(steps: Steps, uid_map: str, gid_map: str) -> Steps:
    steps.do("UNSHARE", linux.CLONE_NEWUSER).write_setting("/proc/self/setgroups", "deny")
    return steps.write_setting("/proc/self/uid_map", uid_map).write_setting("/proc/self/gid_map", gid_map)


@cached_steps
def _shed_inheritance(open_files: int, is_root: bool, spared: bool) -> Steps:
    steps = Steps().about("reset what a process inherits").do("UMASK", 0o022)
    confinement.set_rlimit(steps, linux.RLIMIT_NOFILE, open_files, open_files)
    if spared:  # the OOM killer may spare the caller, but not a jail
        steps.write_setting("/proc/self/oom_score_adj", "0")
    if is_root:
        steps.about("drop root's groups").do("SETGROUPS", 0, None)
    return steps


@cached_steps
def _other_namespaces() -> Steps:
    steps = Steps().about("create mount, IPC and UTS namespaces", "namespaces")
    steps.do("UNSHARE", linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS)
    steps.about("stop mounts from propagating", "namespaces")
    steps.do("MOUNT", None, "/", None, linux.MS_REC | linux.MS_PRIVATE, None)
    return steps.about(f"name the host {HOSTNAME}", "namespaces").do("SETHOSTNAME", HOSTNAME, len(HOSTNAME))


@cached_steps
def _giving(namespaces: tuple[str, ...]) -> Steps:
    steps = Steps().about("hand those namespaces to init")
    for slot, name in enumerate(namespaces, slots.FIRST_NAMESPACE):
        steps.do("OPEN", CWD, f"/proc/self/ns/{name}", os.O_RDONLY | os.O_CLOEXEC, 0, keep=slot)
    return steps.do("GIVE", slots.OTHER_HALF, slots.FIRST_NAMESPACE, len(namespaces))


@cached_steps
def _taking(namespaces: tuple[str, ...]) -> Steps:
    """The launcher gives them last, so they also say that the limits are set."""
    steps = Steps().about(f"enter the {' and '.join(namespaces)} namespace that the launcher made")
    steps.do("TAKE", slots.OTHER_HALF, slots.FIRST_NAMESPACE, len(namespaces))
    for slot, _ in enumerate(namespaces, slots.FIRST_NAMESPACE):
        steps.do("SETNS", slot, 0)
    return steps


@cached_steps
def _network() -> Steps:
    steps = Steps().about("create a network namespace", "namespaces").do("UNSHARE", linux.CLONE_NEWNET)
    steps.about("bring up loopback", "namespaces")
    steps.do("SOCKET", linux.AF_UNIX, linux.SOCK_DGRAM, 0, keep=slots.LOOPBACK)
    return steps.do("IOCTL", slots.LOOPBACK, linux.SIOCSIFFLAGS, struct.pack("<16sH22x", b"lo", linux.IFF_UP))


@cached_steps
def become_jail_user(change_ids: bool) -> Steps:
    steps = Steps()
    if change_ids:
        steps.about("become the jail's user").do("SETRESGID", *[JAIL_ID] * 3).do("SETRESUID", *[JAIL_ID] * 3)
    return steps.about("close init to tracing").do("PRCTL", linux.PR_SET_DUMPABLE, 0, 0, 0, 0)


@functools.lru_cache(maxsize=32)
def _describe_root(layout: Layout) -> str:
    """A bind, unlike an overlay, lets a program connect to a socket or FIFO of the host that lies in it."""
    named = [place for place in layout.places if place.source and place.source.insist]
    bound = [place.dst for place in named if place.kind == "ro_bind"]
    writable = [place.dst for place in named if place.kind == "writable"]
    notes = [
        f"; {how}: {', '.join(paths)}" for how, paths in (("bound", bound), ("writable", writable)) if paths
    ]
    return "read-only" + "".join(notes)
