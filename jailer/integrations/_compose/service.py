"""Reads one service. Each key is honoured, has no effect in Docker either, gets a note, or is refused."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import DEFAULT, Mount, Policy, PolicyError
from ..._base.paths import is_within
from ..._base.units import format_size, parse_real, parse_size
from ..._base.wording import prefix_errors, show, unknown
from ..._policy.image_reference import check_reference
from ..._policy.limits import limits_of
from . import values
from .document import Declared, Documents
from .health import read_health
from .variables import required

USE_MACHINE = 'use the policy "machine", as in --sandbox jailer:machine or JAILER_INSPECT_POLICY=machine'
STARTED, HEALTHY, COMPLETED = "service_started", "service_healthy", "service_completed_successfully"

_WITHOUT_EFFECT = (  # a jail always has an init, and a sample's services are killed when it ends
    *("init", "expose", "labels", "annotations", "logging", "attach", "develop", "profiles"),
    *("stop_grace_period", "stop_signal"),
)
_NOTED = {
    "ports": "no port is published on the host",
    **dict.fromkeys(("dns", "dns_search", "dns_opt", "domainname"), "jailer resolves the names"),
    **dict.fromkeys(("cpu_shares", "cpuset", "mem_reservation", "oom_score_adj"), "a jail has only limits"),
    **dict.fromkeys(("memswap_limit", "mem_swappiness"), "a jail has no swap"),
}
_NO_DEVICES = "a device would open its driver in the host's kernel to the jail"
_REFUSED = {
    **dict.fromkeys(("devices", "gpus", "device_cgroup_rules"), _NO_DEVICES),
    **dict.fromkeys(("pid", "ipc", "uts", "userns_mode", "cgroup"), "a jail shares no namespace"),
    **dict.fromkeys(("configs", "secrets"), "name the file in volumes, with :ro"),
    "sysctls": "kernel settings cannot be changed for a jail",
    "group_add": "a user has the groups that the image gives it",
    "volumes_from": "services share no files",
    "container_name": "every sample would have the same name",
}
_DOCKERS_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP", "SETFCAP"),
    *("NET_BIND_SERVICE", "NET_RAW", "SYS_CHROOT", "MKNOD", "AUDIT_WRITE"),
)
_ULIMITS = {
    "nofile": "open_files",
    "stack": "stack",
    "fsize": "file_size",
    "nproc": "pids",
    "cpu": "cpu_time",
}
_MAY_BE_WEAKER = ("memory", "pids", "cpus", "cpu_time")
_SIZES = ("memory", "stack", "file_size", "tmp_size")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_TMP_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


class Build(NamedTuple):
    """What `jailer.build` is given."""

    context: str
    dockerfile: str
    target: str | None
    arguments: tuple[tuple[str, str], ...]
    policy: Policy


@dataclasses.dataclass
class Service:
    """One service. A field that is None is taken from the image."""

    name: str
    policy: Policy  # the caller's, narrowed
    image: str | None = None
    build: Build | None = None
    is_local: bool = False  # the image is never pulled
    is_default: bool = False
    user: str | None = None
    working_dir: str | None = None
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    tty: bool = False
    stdin_open: bool = False
    health: dict[str, Any] = dataclasses.field(default_factory=dict)
    folders: list[str] = dataclasses.field(default_factory=list)  # made in the root, in place of volumes
    volumes: set[str] = dataclasses.field(default_factory=set)
    depends_on: dict[str, str] = dataclasses.field(default_factory=dict)  # service -> condition
    networks: dict[str, list[str]] = dataclasses.field(default_factory=lambda: {"default": []})  # -> aliases
    hostname: str | None = None
    links: dict[str, str | None] = dataclasses.field(default_factory=dict)  # name -> service, or loopback


def offline(policy: Policy) -> Policy:
    return policy.replace(allow_hosts=(), secrets={}, resolve={})


def read_service(name: str, declared: Declared, documents: Documents, policy: Policy) -> Service:
    return _Reader(name, declared, documents, policy).read()


class _Reader:
    """The method `_key_NAME` reads the key NAME."""

    def __init__(self, name: str, declared: Declared, documents: Documents, policy: Policy) -> None:
        self._service = Service(name, policy)
        self._settings = {key: value for key, value in declared.settings.items() if value is not None}
        self._lookup, self._documents, self._callers = declared.lookup, documents, policy
        self._key = ""
        self._env: dict[str, str] = {}
        self._mounts: dict[str, Mount] = {}

    def read(self) -> Service:
        readers: dict[str, Callable[[Any], None]] = {
            name.removeprefix("_key_").replace("x_", "x-", name.startswith("_key_x_")): getattr(self, name)
            for name in dir(self)
            if name.startswith("_key_")
        }
        known = [*readers, *_WITHOUT_EFFECT, *_NOTED, *_REFUSED]
        for key, value in sorted(self._settings.items()):  # so env_file comes before environment
            self._key = key
            if key not in known and not key.startswith("x-"):
                raise unknown("or unsupported key", key, known)
            with prefix_errors(key):
                if key in readers:
                    readers[key](value)
                elif value and key in _REFUSED:
                    raise PolicyError(f"it is refused: {_REFUSED[key]}")
                elif value and key in _NOTED:
                    self._note(_NOTED[key])
        if not (self._service.image or self._service.build):
            raise PolicyError("it needs an image or a build")
        callers = self._callers
        env = {
            name: value for name, value in self._env.items() if name not in (*callers.env, *callers.secrets)
        }
        self._narrow(env=env, read_only=[*callers.read_only, *self._mounts.values()])
        return self._service

    def _note(self, text: str) -> None:
        self._documents.notes.append(f"service {show(self._service.name)}: {self._key}: {text}")

    def _narrow(self, **options: Any) -> None:
        self._service.policy = self._service.policy.replace(**options)

    def _need(self, is_allowed: bool, what: str) -> None:
        if not is_allowed:
            raise PolicyError(f"{what}, which the policy does not allow: {USE_MACHINE}")

    def _host_path(self, path: str) -> str:
        real = self._documents.inside(path)
        if self._callers.hide and self._callers.workspace:
            workspace = os.path.realpath(self._callers.workspace)
            if is_within(real, workspace) or is_within(workspace, real):
                raise PolicyError(f"{path!r} overlaps the workspace, and could show what the policy hides")
        return real

    def _with_values(self, value: object) -> dict[str, str]:
        found = {
            name: required(name, self._lookup, self._note) if text is None else text
            for name, text in values.pairs(value).items()
        }
        return {name: text for name, text in found.items() if text is not None}

    # The image.

    def _key_image(self, value: object) -> None:
        self._service.image = check_reference(values.text(value))
        if self._service.image.startswith("/"):  # a layout's own files may be links to anywhere
            raise PolicyError("it names a host path, which only the policy's image may do")

    def _key_build(self, value: object) -> None:
        self._need(self._callers.allow_root and self._callers.writable_root, "building needs root")
        unused = ("tags", "labels", "cache_from", "cache_to")
        given = values.mapping(value, ["context", "dockerfile", "args", "target", "network", *unused])
        if given.get("network", "default") not in ("default", "none"):
            raise PolicyError("network must be default or none: a build has the policy's network")
        dockerfile = os.path.join(given["context"], values.text(given.get("dockerfile", "Dockerfile")))
        self._service.build = build = Build(
            self._documents.inside(given["context"]),
            self._documents.inside(dockerfile),
            values.text(given["target"]) if given.get("target") else None,
            tuple(sorted(self._with_values(given.get("args")).items())),
            offline(self._callers) if given.get("network") == "none" else self._callers,
        )
        from ..._build.recipe import load

        # So that no service is built before all are known to be sound.
        load(
            build.context, dockerfile=build.dockerfile, target=build.target, build_args=dict(build.arguments)
        )

    def _key_x_local(self, value: object) -> None:
        self._service.is_local |= values.flag(value)

    def _key_pull_policy(self, value: object) -> None:
        self._service.is_local |= value == "never"
        if value not in ("never", "missing", "if_not_present", "build"):
            self._note("an image is pulled only if it is missing")

    def _key_platform(self, value: object) -> None:
        system, _, rest = values.text(value).partition("/")
        wanted, own = (_ARCHITECTURES.get(name, name) for name in (rest.split("/")[0], os.uname().machine))
        if system != "linux" or wanted not in ("", own):
            raise PolicyError(f"{show(value)} cannot run on this host, which is linux/{own}")

    def _key_runtime(self, value: object) -> None:
        if value not in ("runc", "crun"):
            raise PolicyError(f"{show(value)} is refused: a jail has the host's kernel, and no devices")

    # The command.

    def _key_x_default(self, value: object) -> None:
        self._service.is_default = values.flag(value)

    def _key_user(self, value: object) -> None:
        if values.text(value):
            wanted = Policy(user=values.text(value))
            self._need(self._callers.allow_root or not wanted.allow_root, f"{show(value)} needs root")
            self._service.user = wanted.user

    def _key_working_dir(self, value: object) -> None:
        if not values.text(value).startswith("/"):
            raise PolicyError(f"must be an absolute path, not {show(value)}")
        self._service.working_dir = values.text(value)

    def _key_entrypoint(self, value: object) -> None:
        self._service.entrypoint = values.words(value)

    def _key_command(self, value: object) -> None:
        self._service.command = values.words(value)

    def _key_tty(self, value: object) -> None:
        self._service.tty = values.flag(value)

    def _key_stdin_open(self, value: object) -> None:
        self._service.stdin_open = values.flag(value)

    def _key_env_file(self, value: list[object]) -> None:
        for entry in value:
            given = values.mapping(entry, ["path", "required"])
            if values.flag(given.get("required", "true")) or os.path.lexists(given["path"]):
                self._env |= self._documents.variables(self._host_path(given["path"]), self._lookup)

    def _key_environment(self, value: object) -> None:
        self._env |= self._with_values(value)

    def _key_healthcheck(self, value: object) -> None:
        self._service.health = read_health(value)

    def _key_restart(self, value: object) -> None:
        if value not in ("no", "false"):
            self._note("a command that ends is not started again")

    def _key_depends_on(self, value: object) -> None:
        for name, settings in values.named(value).items():
            given = values.mapping(settings, ["condition", "required", "restart"])
            if (condition := given.get("condition", STARTED)) not in (STARTED, HEALTHY, COMPLETED):
                raise unknown("condition", condition, (STARTED, HEALTHY, COMPLETED))
            if name in self._documents.services or values.flag(given.get("required", "true")):
                self._service.depends_on[name] = condition

    # Privileges.

    def _key_privileged(self, value: object) -> None:
        if values.flag(value):
            raise PolicyError("it is refused: it would switch off the jail")

    def _key_cap_add(self, value: object) -> None:
        for name in (name.upper().removeprefix("CAP_") for name in values.strings(value)):
            if name not in (*_DOCKERS_CAPABILITIES, "SYS_PTRACE"):
                raise PolicyError(f"{show(name)} is refused: a jail's root has Docker's default set at most")
            self._need(name == "SYS_PTRACE" or self._callers.allow_root, f"{name} needs root")
            self._note(f"{name} is not added: a jail's capabilities are fixed")

    def _key_cap_drop(self, value: object) -> None:
        if values.strings(value) and self._callers.allow_root:
            self._note("root in the jail keeps its capabilities")

    def _key_security_opt(self, value: object) -> None:
        for option in values.strings(value):
            if not re.fullmatch("no-new-privileges([:=]true)?", option):
                raise PolicyError(f"{show(option)} is refused: only the policy sets a jail's defences")

    # Limits.

    def _limit(self, field: str, wanted: float) -> None:
        """`wanted` is negative for no limit."""
        ceiling = getattr(limits_of(self._service.policy), field)
        if ceiling is not None and not 0 <= wanted <= ceiling:
            shown = format_size(ceiling) if field in _SIZES else ceiling
            self._note(f"it stays at {shown}: for more, set {field} in the policy")
        elif wanted >= 0 and wanted != ceiling:
            self._narrow(**{field: wanted})
            # Setting a limit must not make a host without cgroups refuse what it would run under the policy.
            if field in _MAY_BE_WEAKER and getattr(self._callers, field) is DEFAULT:
                self._narrow(allow_weaker=[*self._service.policy.allow_weaker, field])

    def _key_mem_limit(self, value: object) -> None:
        self._limit("memory", parse_size(value, "the size", minimum=0) or -1)

    def _key_cpus(self, value: object) -> None:
        self._limit("cpus", parse_real(value, "the number", minimum=0, maximum=8192) or -1)

    def _key_pids_limit(self, value: object) -> None:
        self._limit("pids", values.count(value) or -1)

    def _key_shm_size(self, value: object) -> None:
        room = limits_of(self._service.policy).tmp_size
        if room is not None and parse_size(value, "the size", minimum=0) > room:
            self._note(f"it stays at {format_size(room)}: for more, set tmp_size in the policy")

    def _key_ulimits(self, value: object) -> None:
        for name, limit in values.mapping(value).items():
            soft = values.mapping(limit, ["soft", "hard"]).get("soft") if isinstance(limit, dict) else limit
            if name in _ULIMITS:
                self._limit(_ULIMITS[name], values.count(soft))
            else:
                self._note(f"{show(name)} cannot be set")

    def _key_scale(self, value: object) -> None:
        if values.count(value) != 1:
            raise PolicyError("a service is one jail, so there can be only 1 replica")

    def _key_deploy(self, value: object) -> None:
        given = values.mapping(value, ["resources", "replicas", "restart_policy", "labels"])
        self._key_scale(given.get("replicas", "1"))
        self._key_restart("always" if "restart_policy" in given else "no")
        resources = values.mapping(given.get("resources"), ["limits", "reservations"])
        reserved = values.mapping(resources.get("reservations"), ["cpus", "memory", "devices"])
        if reserved.get("devices"):
            raise PolicyError(f"devices are refused: {_NO_DEVICES}")
        if reserved:
            self._note("nothing is reserved")
        readers = {"memory": self._key_mem_limit, "cpus": self._key_cpus, "pids": self._key_pids_limit}
        for name, limit in values.mapping(resources.get("limits"), readers).items():
            readers[name](limit)

    # Files.

    def _key_read_only(self, value: object) -> None:
        if values.flag(value):
            self._narrow(writable_root=False)

    def _key_tmpfs(self, value: object) -> None:
        for entry in values.strings(value):
            path, _, options = entry.partition(":")
            self._folder(path)
            if options or path not in _TMP_FOLDERS:
                self._note(f"{show(path)} is an ordinary folder, without options of its own")

    def _key_volumes(self, value: list[object]) -> None:
        for entry in value:
            given = values.mapping(entry, ["type", "source", "target", "read_only", "consistency", "tmpfs"])
            target, is_read_only = values.text(given.get("target")), values.flag(given.get("read_only"))
            if given.get("type") == "bind":
                source = self._host_path(given["source"])
                if not is_read_only:
                    raise PolicyError(f"{source!r} would be writable: add :ro, or share it in the policy")
                self._mounts[target] = Mount(source, target)
            elif given.get("type") == "tmpfs":
                self._key_tmpfs(f"{target}:options" if "tmpfs" in given else target)
            elif given.get("type") == "volume":
                self._folder(target)
                if given.get("source"):
                    self._service.volumes.add(values.text(given["source"]))
                if is_read_only:
                    self._note(f"{show(target)} is writable")
            else:
                raise unknown("type", given.get("type"), ("bind", "volume", "tmpfs"))

    def _folder(self, path: str) -> None:
        if not path.startswith("/"):
            raise PolicyError(f"{show(path)} must be an absolute path")
        if path not in _TMP_FOLDERS:
            self._need(self._callers.writable_root, f"{show(path)} needs a writable root")
            if not self._service.policy.writable_root:
                raise PolicyError(f"{show(path)} would lie in the root, which read_only makes read-only")
            self._service.folders.append(path)

    # The network.

    def _key_network_mode(self, value: object) -> None:
        if value not in ("none", "bridge"):
            raise PolicyError(f"{show(value)} is refused: a jail shares no network")
        if self._settings.get("networks"):
            raise PolicyError("it cannot be given with networks")
        self._service.networks = {} if value == "none" else {f"bridge of {self._service.name}": []}

    def _key_networks(self, value: object) -> None:
        networks = {}
        for name, settings in values.named(value).items():
            if name != "default" and name not in self._documents.networks:
                raise PolicyError(f"{show(name)} is not among the file's networks")
            networks[name] = values.strings(values.mapping(settings, ["aliases"]).get("aliases"))
        self._service.networks = networks or self._service.networks

    def _key_hostname(self, value: object) -> None:
        self._service.hostname = values.text(value)
        self._note("the service can be reached by this name, but `hostname` does not print it")

    def _key_links(self, value: object) -> None:
        for name, _, alias in (link.partition(":") for link in values.strings(value)):
            self._service.depends_on.setdefault(name, STARTED)
            self._service.links[alias or name] = name

    def _key_extra_hosts(self, value: object) -> None:
        given = [f"{name}={to}" for name, to in value.items()] if isinstance(value, dict) else value
        for entry in values.strings(given):
            name, _, address = entry.partition("=" if "=" in entry else ":")
            if address == "127.0.0.1":
                self._service.links[name] = None
            else:
                self._note(f"{show(name)} does not lead to {show(address)}: only the policy opens addresses")
