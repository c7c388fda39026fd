"""Hints for root and other users, and for what no policy grants: the host's kernel, services and devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..._base.paths import is_within
from . import machine
from .clues import Clues, absolute_paths
from .hint import Hint
from .workspace_paths import in_workspace

_NO_ROOT = "No one in this jail is root or can become root."
_WITHOUT_SUDO = "run the command as it is, without sudo or su"
_WITHOUT_IT = "do without the step that needs it"
_BECOME_ROOT = ("sudo", "su", "doas", "pkexec")
_OVER_THE_KERNEL = Hint(
    "That needs root on the host. No one in a jail can mount, create devices or change kernel settings.",
    _WITHOUT_IT,
)
_DEVICES = "null|zero|full|u?random|tty|pts|ptmx|shm|fd|std(?:in|out|err)"


def _sudo(clues: Clues) -> Hint | None:
    context = clues.context
    if not context.allow_root:
        return Hint(_NO_ROOT, _WITHOUT_SUDO, machine=machine.for_root(context))
    if machine.is_root(context) and clues.lacks(*_BECOME_ROOT):
        return Hint("The command runs as root already.", _WITHOUT_SUDO)
    if machine.is_root(context) and not clues.says(r"no new privileges|must be setuid|effective uid is not"):
        return None
    cause = "sudo and su cannot make a user root in a jail, where no_new_privs is always set."
    return Hint(cause, _WITHOUT_SUDO, machine=machine.for_root(context))


def _chown(clues: Clues) -> Hint | None:
    context, way = clues.context, "leave the owners as they are (for tar, with --no-same-owner)"
    if not context.allow_root:
        cause = "This jail has one user and one group, so no file can be given to another."
        return Hint(cause, way, machine=machine.for_root(context))
    if clues.says(r"Invalid argument|EINVAL|Errno 22"):
        return Hint("A jail has no user or group with an id above 65535.", way)
    if machine.is_root(context) or not clues.says(r"not permitted|EPERM"):
        return None
    return Hint("Only root can give a file to another user.", way, machine=machine.for_root(context))


def _needs_root(clues: Clues) -> Hint | None:
    if machine.is_root(clues.context):
        return None
    cause = "The command did not run as root." if clues.context.allow_root else _NO_ROOT
    return Hint(cause, _WITHOUT_IT, machine=machine.for_root(clues.context))


def _low_port(clues: Clues) -> Hint | None:
    if clues.context.allow_root:
        return None
    return Hint("A port below 1024 needs root, and this jail has none.", "if it tried one, use a higher port")


# What programs say, the programs whose absence means the same, and the hint. The first that fits is given.
_TABLE: tuple[tuple[str, tuple[str, ...], Hint | Callable[[Clues], Hint | None]], ...] = (
    (
        r"^(?:Password: )?(?:sudo|su|doas|pkexec|runuser): |pkexec must be setuid",
        _BECOME_ROOT,
        _sudo,
    ),
    (
        r"^ping6?: .{0,60}(?i:not permitted|permission denied)",
        (),
        Hint("A jail has no raw sockets, and no ping leaves it.", "test a host over TCP, as with curl"),
    ),
    (
        r"(?:changing|change|preserve) (?:ownership|group)|^ch(?:own|grp): invalid (?:user|group)"
        r"|E(?:PERM|INVAL): .{0,40}chown"
        r"|^ch(?:own|grp): .{1,255}: (?:Invalid argument|Operation not permitted)"
        r"|chown\(.{0,200}\n(?:[ ~^]{1,200}\n)?\w{0,20}Error: \[Errno (?:1|22)\]",
        (),
        _chown,
    ),
    (
        r"(?i:\b(?:bind|listen)(?:exception)?\b.{0,80}permission denied|permission denied.{0,40}\bbind)"
        r"|^PermissionError: \[Errno 13\] Permission denied$",
        (),
        _low_port,
    ),
    (
        r"(?i:cannot|failed to) connect to (?:the [Dd]ocker (?:daemon|API)|Podman)|/docker\.sock\b",
        ("docker", "podman"),
        Hint(
            "A jail cannot start containers or reach the host's container daemon, which would be a way out.",
            "run the program directly",
            "name the container's image in image",
        ),
    ),
    (
        r"has not been booted with systemd|Failed to connect to (?:\w{1,20} scope )?bus",
        ("systemctl", "service"),
        Hint("A jail has no service manager, and cannot reach the host's.", "start the server directly"),
    ),
    (
        r"NVIDIA-SMI has failed|Found no NVIDIA driver|no CUDA-capable device|No CUDA GPUs are available"
        rf"|(?<![\w.])/dev/(?!(?:{_DEVICES})\b)[\w/-]{{1,40}}\W{{1,4}}(?i:no such file|read-only file)"
        rf"|No such file or directory: '/dev/(?!(?:{_DEVICES})\b)",
        (),
        Hint(
            "A jail has no GPU, disk or other device of the host, under any policy: its /dev holds only "
            "null, zero, full, random, urandom and terminals."
        ),
    ),
    (
        r"^(?:mknod|dmesg|u?mount|modprobe|insmod|iptables|nft|tcpdump|sysctl|date|RTNETLINK answers)"
        r": .{0,200}(?i:not permitted|permission denied|must be (?:superuser|root)|only root can)",
        (),
        _OVER_THE_KERNEL,
    ),
    (
        r"(?i:must be (?:the )?(?:superuser|root)|(?:be|only) run (?:as|by) root|are you root|only root can"
        r"|requires? (?:superuser|root) priv|need to be root)"
        r"|^chroot: .{0,200}(?i:not permitted|permission denied)"
        r"|^(?:user|group)(?:add|mod|del): (?:Permission denied|cannot lock)|^Cannot open audit interface",
        (),
        _needs_root,
    ),
    (
        r"/dev/tty\W{1,4}(?i:no such device)|No such device or address: '/dev/tty'"
        r"|(?i:is not a (?:tty|terminal)|must be run from a terminal)|^stty: .{0,40}Inappropriate ioctl",
        (),
        Hint("The command has no terminal.", "use the program's options for running without one"),
    ),
    (
        r"(?i:(?:cannot|can't|unable to) open (?:X )?display|could(?: not|n't) connect to display)"
        r"|no \$DISPLAY|Missing X server|No X11 DISPLAY",
        (),
        Hint("A jail has no screen.", "use the program's headless mode, or xvfb-run"),
    ),
)
PROGRAMS = frozenset(program for _, programs, _ in _TABLE for program in programs)


def hint(clues: Clues) -> list[Hint]:
    rows = (row for sign, programs, row in _TABLE if clues.lacks(*programs) or clues.says(sign))
    found = next(filter(None, (row if isinstance(row, Hint) else row(clues) for row in rows)), None)
    is_said = any("needs root on the host" in denial.hint for denial in clues.result.denials)
    return [] if found is None or (is_said and found.inside == _WITHOUT_IT) else [found]


def of_users(clues: Clues) -> Iterator[Hint]:
    """For a failure that may come from who the command's user is."""
    context = clues.context
    if not context.allow_root:
        return
    if context.changes_user and clues.result.enforced.get("users") == "one id":
        yield Hint(
            "This jail has one id for all its users, so su and its like do not change the user.",
            "do without the other user",
            "give the jail a range of ids, as `jailer doctor` describes",
        )
    paths = [
        path for line in clues.lines_with(r"Permission denied|EACCES") for path in absolute_paths(line)[-1:]
    ]
    own = ("/proc", "/sys", "/dev", "/tmp", "/workspace", *([context.home] if context.home != "/" else []))
    others = (path for path in paths if not any(is_within(path, folder) for folder in own))
    if not machine.is_root(context) and any(in_workspace(context, path) is None for path in others):
        cause = "The command did not run as root, so the owners and modes of the system's files apply to it."
        yield Hint(cause, machine=machine.for_root(context))
