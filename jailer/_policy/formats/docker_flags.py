"""The `docker run` spellings that people use for sandboxes, as Policy options.

A flag either sets an option, asks for what every jail does anyway, or is refused with the reason.
"""

from __future__ import annotations

import argparse
import csv
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ..._base.errors import PolicyError
from ..._base.names import USER
from ..._base.units import parse_size
from ..._base.wording import prefix_errors, show, unknown
from .. import converters
from ..paths import host_path
from ..values import Mount, Origin

_TMP_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_TMPFS_AS_USUAL = ("", "rw", "nosuid", "nodev", "relatime", "noatime", "mode=1777", "uid=10001", "gid=10001")
_VOLUME_AS_USUAL = ("z", "Z", "cached", "delegated", "consistent", "private", "rprivate")
_MOUNT_KEYS = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
_ULIMITS = {
    "nofile": "open_files",
    "stack": "stack",
    "fsize": "file_size",
    "nproc": "pids",
    "cpu": "cpu_time",
}
_ENGINE_SOCKETS = ("docker.sock", "podman.sock", "containerd.sock")
_TRUE, _FALSE = ("", "1", "true"), ("0", "false")


class _Options:
    """The options that the flags have set so far."""

    def __init__(self, args: argparse.Namespace, folder: str | None) -> None:
        self.args = args
        self.folder = folder
        self.values: dict[str, Any] = {}
        self.tmp_sizes: dict[str, int] = {}

    def share(self, source: str, target: str, read_only: bool) -> None:
        mount = Mount(host_path(source, "the source", self.folder), target)
        if {os.path.basename(path) for path in (mount.src, os.path.realpath(mount.src))} & {*_ENGINE_SOCKETS}:
            raise PolicyError("a container engine's socket gives control of the host, even read-only")
        self.values.setdefault("read_only" if read_only else "writable", []).append(mount)


def _network(value: str, options: _Options) -> None:
    if value != "none":
        raise PolicyError("a jail joins no network: name the hosts that it may reach in allow_hosts")
    if getattr(options.args, "allow_hosts", None):
        raise PolicyError("it contradicts allow_hosts")
    options.values["allow_hosts"] = []  # a policy file may have opened some


def _tmpfs(value: str, options: _Options) -> None:
    path, _, settings = value.partition(":")
    path = os.path.normpath(path)
    if path not in _TMP_FOLDERS:
        raise PolicyError(
            f"a jail has temporary folders at {', '.join(_TMP_FOLDERS)} and $HOME, and no others"
        )
    may_execute = False  # Docker's default
    for setting in settings.split(","):
        if setting.startswith("size="):
            options.tmp_sizes[path] = parse_size(setting.removeprefix("size="), "size")
        elif setting in ("exec", "noexec"):
            may_execute = setting == "exec"
        elif setting in ("suid", "dev"):
            raise PolicyError("setuid programs and devices never work in a jail's folders")
        elif setting not in _TMPFS_AS_USUAL:
            raise PolicyError(f"{show(setting)} cannot be set: only size, exec and noexec can")
    # The folders share one setting, so noexec on any of them applies to all.
    options.values["tmp_exec"] = may_execute and options.values.get("tmp_exec", True)


def _shm_size(value: str, options: _Options) -> None:
    options.tmp_sizes["/dev/shm"] = parse_size(value, "the size")


def _memory_swap(value: str, options: _Options) -> None:
    memory = getattr(options.args, "memory", None)
    if memory is None or value == "-1" or parse_size(value, "the size") != parse_size(memory, "--memory"):
        raise PolicyError("swap would let a jail outgrow its memory limit: give the same size as --memory")


def _pids_limit(value: str, options: _Options) -> None:
    options.values["pids"] = _finite(value, "pids", minimum=1)


def _ulimit(value: str, options: _Options) -> None:
    name, _, numbers = value.partition("=")
    if name == "core" and numbers in ("0", "0:0"):
        return
    if name not in _ULIMITS:
        raise unknown("limit", name, [*_ULIMITS, "core=0"])
    # A jail has one value for both, and the soft one is what a program starts with.
    soft, colon, hard = numbers.partition(":")
    limit = _finite(soft, _ULIMITS[name], minimum=0)
    if colon and hard not in ("-1", "unlimited") and _finite(hard, _ULIMITS[name], minimum=0) < limit:
        raise PolicyError("the soft limit is above the hard one")
    if name == "nproc":
        limit = min(limit, options.values.get("pids", limit))
    options.values[_ULIMITS[name]] = limit


def _finite(text: str, field: str, minimum: int) -> int:
    if text != "unlimited" and not re.fullmatch(r"-?[0-9]{1,19}", text):
        raise PolicyError(f"{show(text)} is not a whole number")
    if text == "unlimited" or int(text) < minimum:
        raise PolicyError(f"it would lift the limit: if you mean that, set {field} to none")
    return int(text)


def _security_opt(value: str, options: _Options) -> None:
    name, setting = [*re.split("[=:]", value, maxsplit=1), ""][:2]
    if name == "no-new-privileges":
        if setting.lower() not in _TRUE:
            raise PolicyError("no program in a jail can ever gain privileges")
    elif setting in ("unconfined", "disable") or name == "unmask":
        raise PolicyError("no layer of a jail can be switched off")
    elif name == "seccomp":
        profile = "default" if setting == "builtin" else host_path(setting, "the profile", options.folder)
        options.values["seccomp"] = profile
    else:
        raise PolicyError("only no-new-privileges and seccomp=FILE can be honoured")


def _volume(value: str, options: _Options) -> None:
    parts = value.split(":")
    if len(parts) == 1 or not parts[0].startswith(("/", ".", "~")):
        raise PolicyError("jailer has no volumes: give HOST_PATH:JAIL_PATH, the first starting with / or ./")
    if len(parts) > 3:
        raise PolicyError("it has too many colons: name such a path with --mount")
    settings = parts[2].split(",") if len(parts) == 3 else []
    for setting in settings:
        if setting not in ("ro", "rw", *_VOLUME_AS_USUAL):
            raise PolicyError(f"{show(setting)} cannot be set: a shared path is ro or rw, and always private")
    options.share(parts[0], parts[1], "ro" in settings)


def _mount(value: str, options: _Options) -> None:
    fields = mount_fields(value)
    kind, target = fields.pop("type", "volume"), fields.pop("target", None)
    if target is None:
        raise PolicyError("it needs a target")
    if kind == "tmpfs":
        size = fields.pop("tmpfs-size", None)
        _tmpfs(target if size is None else f"{target}:size={size}", options)
    elif kind == "bind":
        read_only = fields.pop("readonly", "false").lower()
        if read_only not in (*_TRUE, *_FALSE):
            raise PolicyError(f"readonly must be true or false, not {show(read_only)}")
        if "source" not in fields:
            raise PolicyError("it needs a source")
        options.share(fields.pop("source"), target, read_only in _TRUE)
    else:
        raise PolicyError("jailer has no volumes: use type=bind with a folder of the host")
    for key, setting in fields.items():
        if key != "consistency" and not (key == "bind-propagation" and setting in ("private", "rprivate")):
            raise PolicyError(f"{show(key)} cannot be honoured")


def mount_fields(text: str) -> dict[str, str]:
    """The fields of a --mount value, which is one line of CSV, under their long names."""
    try:
        items = next(csv.reader([text], skipinitialspace=True), [])
    except csv.Error:
        raise PolicyError(f"{show(text)} is not a list of KEY=VALUE") from None
    pairs = (item.partition("=") for item in items if item)
    return {_MOUNT_KEYS.get(key.lower(), key.lower()): value for key, _, value in pairs}


def _private(value: str, options: _Options) -> None:
    if value != "private":
        raise PolicyError("a jail shares no namespace with the host or a container")


def _refuse(reason: str) -> Callable[[str, _Options], None]:
    def refuse(value: str, options: _Options) -> NoReturn:
        raise PolicyError(reason)

    return refuse


class _Flag(NamedTuple):
    """One flag of `docker run`, and the function that reads its value."""

    spellings: str
    metavar: str | None  # None for a switch
    read: Callable[[str, _Options], None] | None  # None if every jail does this anyway
    help: str = argparse.SUPPRESS

    @property
    def name(self) -> str:
        return self.spellings.split()[0]

    @property
    def dest(self) -> str:
        return "docker" + self.name[1:].replace("-", "_")


_FLAGS = (
    _Flag("--rm", None, None, "always so: a jail leaves nothing behind"),
    _Flag("--init", None, None, "always so: a jail's first process reaps orphans"),
    _Flag("--network --net", "none", _network, "no network, whatever the policy allows"),
    _Flag("--tmpfs", "PATH[:OPTIONS]", _tmpfs, "size= and exec for /tmp, /var/tmp or /dev/shm"),
    _Flag("--shm-size", "SIZE", _shm_size, "adds to the size of the temporary folders"),
    _Flag("--memory-swap", "SIZE", _memory_swap, "must equal --memory: a jail has no swap"),
    _Flag("--pids-limit", "N", _pids_limit, "the same as --pids"),
    _Flag("--ulimit", "NAME=N", _ulimit, "nofile, stack, fsize, nproc or cpu"),
    _Flag("--cap-drop", "ALL", None, "always so, for every user but root"),
    _Flag("--security-opt", "OPTION", _security_opt, "no-new-privileges (always so), or seccomp=FILE"),
    _Flag("--volume -v", "SRC:DST[:ro]", _volume, "share a host path, writable unless :ro"),
    _Flag("--mount", "type=bind,...", _mount, "the long form of --volume and --tmpfs"),
    _Flag("--privileged", None, _refuse("it would switch off the jail")),
    _Flag("--cap-add", "NAME", _refuse("no capabilities can be added; debuggers work without SYS_PTRACE")),
    _Flag("--device", "PATH", _refuse("a device would open its driver in the host's kernel to the jail")),
    _Flag("--gpus", "WHICH", _refuse("a GPU would open its driver in the host's kernel to the jail")),
    _Flag("--group-add", "GROUP", _refuse("a jail's user gets no further groups")),
    _Flag("--sysctl", "NAME=VALUE", _refuse("kernel settings cannot be changed for a jail")),
    _Flag("--oom-kill-disable", None, _refuse("a jail that passes its memory limit is always ended")),
    _Flag("--volumes-from", "NAME", _refuse("a jail shares nothing with containers")),
    _Flag("--publish -p", "PORTS", _refuse("a jail has no address: Sandbox.forward reaches its ports")),
    *(_Flag(f"--{kind}", "MODE", _private) for kind in ("pid", "ipc", "uts", "userns", "cgroupns")),
)

# Accepted in runArgs and reported, since leaving them out makes a jail no weaker.
_WITHOUT_EFFECT = ("--workdir -w", "--name", "--hostname -h", "--label -l", "--pull", "--platform")


def add_arguments(parser: argparse._ActionsContainer) -> None:
    """Add the flags that jailer has no flag of its own for. Their attributes start with "docker_"."""
    for flag in _FLAGS:
        how: dict[str, Any] = {"action": "append_const", "const": ""}
        if flag.metavar:
            how = {"action": "append", "metavar": flag.metavar}
        parser.add_argument(*flag.spellings.split(), dest=flag.dest, help=flag.help, **how)


def to_options(args: argparse.Namespace, *, folder: str | None = None) -> dict[str, Any]:
    """The Policy options that those flags ask for. Relative paths start from `folder`, or the current one.

    `read_only` and `writable` are lists of Mount, to be added to those that the caller has from elsewhere.
    """
    options = _Options(args, folder)
    for flag in _FLAGS:
        for value in map(_text, getattr(args, flag.dest, None) or ()):
            if flag.read:
                given = f"{flag.name} {show(value)}" if flag.metavar else flag.name
                with prefix_errors(f"{given} is refused"):
                    flag.read(value, options)
    if options.tmp_sizes:
        options.values["tmp_size"] = sum(options.tmp_sizes.values())
    return options.values


def is_root(user: str) -> bool:
    return user.partition(":")[0] in ("root", "0")


def check_capabilities(args: argparse.Namespace, user: str) -> None:
    """Refuses --cap-drop for root, who would keep what it names."""
    if args.docker_cap_drop and is_root(user):
        raise PolicyError("--cap-drop is refused: a jail's root keeps its capabilities, so name another user")


def _text(value: object) -> str:
    """A flag's value. For "--", older versions of argparse give an empty list."""
    return value if isinstance(value, str) else "--"


def parse_run_args(
    arguments: Sequence[str],
    *,
    folder: str | None = None,
    inherit: Callable[[str], str | None] | None = None,
    ignored: Callable[[str], object] = lambda flag: None,
    wants_user: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """The Policy options for a whole list of `docker run` flags, without the image and the command.

    `inherit` gives the value for a bare `-e NAME`, which is refused without it. `ignored` is told of each
    harmless flag that has no effect. The option `user` would grant root, so it is never among the options:
    `wants_user` is told of `--user`, and without it any user but the default is refused.
    """
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_arguments(parser)
    parser.add_argument("--memory", "-m")
    parser.add_argument("--cpus")
    parser.add_argument("--user", "-u")
    parser.add_argument("--env", "-e", action="append", default=[])
    for spellings in ("--interactive -i", "--tty -t", "--read-only"):
        parser.add_argument(*spellings.split(), action="store_true")
    for spellings in _WITHOUT_EFFECT:
        parser.add_argument(*spellings.split())
    args, rest = parser.parse_known_args(_without_booleans(arguments))
    if rest:
        # What follows a flag may be a secret.
        name = re.split(r"[=\s]", rest[0])[0]
        raise PolicyError(f"{show(name)} is no `docker run` flag that jailer can honour")

    options = to_options(args, folder=folder)
    options |= {name: _text(text) for name in ("memory", "cpus") if (text := getattr(args, name)) is not None}
    if env := _variables(map(_text, args.env), inherit):
        options["env"] = env
    if args.read_only:
        options["writable_root"] = False
    if args.user is not None:
        user = converters.user(_text(args.user), Origin("--user"))
        check_capabilities(args, user)
        if wants_user:
            wants_user(user)
        elif user != USER:
            raise PolicyError(f"--user {show(user)} is refused: only the caller's own policy can allow root")
    for spellings in _WITHOUT_EFFECT:
        name = spellings.split()[0]
        if getattr(args, name[2:]) is not None:
            ignored(name)
    return options


def _without_booleans(arguments: Sequence[str]) -> list[str]:
    """Docker takes --flag=true and --flag=false for a switch, and argparse does not."""
    switches = {flag.name for flag in _FLAGS if not flag.metavar} | {"--read-only", "--interactive", "--tty"}
    result = []
    for argument in arguments:
        name, _, value = argument.partition("=")
        if name not in switches or value.lower() not in (*_TRUE, *_FALSE):
            result.append(argument)
        elif value.lower() in _TRUE:
            result.append(name)
    return result


def _variables(items: Iterable[str], inherit: Callable[[str], str | None] | None) -> Mapping[str, str]:
    variables = {}
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            variables[name] = value
        elif inherit is None:
            raise PolicyError(f"--env {show(name)} would copy a variable of the caller's: give NAME=VALUE")
        elif (inherited := inherit(name)) is not None:
            variables[name] = inherited
    return variables


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises PolicyError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise PolicyError(message)
