"""Hints for what no policy grants: root, the host's services and devices, a terminal and a screen."""

from __future__ import annotations

from .clues import Clues
from .hint import Hint

_NO_ROOT = "No one in a jail is root or can become root, under any policy."
_NEEDS_ROOT = Hint(_NO_ROOT, "do without the step that needs it")
_DEVICES = "null|zero|full|u?random|tty|pts|ptmx|shm|fd|std(?:in|out|err)"

# What programs say, the programs whose absence means the same, and the hint. The first that fits is given.
_TABLE: tuple[tuple[str, tuple[str, ...], Hint], ...] = (
    (
        r"^(?:Password: )?(?:sudo|su|doas|pkexec|runuser): |pkexec must be setuid",
        ("sudo", "su", "doas", "pkexec"),
        Hint(_NO_ROOT, "run the command as it is, without sudo or su"),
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
        Hint(
            "A jail has one user and one group, so no file can be given to another.",
            "leave the owners as they are (for tar, with --no-same-owner)",
        ),
    ),
    (
        r"(?i:\b(?:bind|listen)(?:exception)?\b.{0,80}permission denied|permission denied.{0,40}\bbind)"
        r"|^PermissionError: \[Errno 13\] Permission denied$",
        (),
        Hint("A port below 1024 needs root, and a jail has none.", "if it tried one, use a higher port"),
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
        r"(?i:must be (?:the )?(?:superuser|root)|(?:be|only) run (?:as|by) root|are you root|only root can"
        r"|requires? (?:superuser|root) priv|need to be root)"
        r"|^(?:mknod|chroot|dmesg|u?mount|modprobe|insmod|iptables|nft|tcpdump|sysctl|date|RTNETLINK answers)"
        r": .{0,200}(?i:not permitted|permission denied)"
        r"|^(?:user|group)(?:add|mod|del): (?:Permission denied|cannot lock)|^Cannot open audit interface",
        (),
        _NEEDS_ROOT,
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
    fitting = [hint for sign, programs, hint in _TABLE if clues.lacks(*programs) or clues.says(sign)]
    is_said = any("needs root" in denial.hint for denial in clues.result.denials)
    return [hint for hint in fitting if not (is_said and hint is _NEEDS_ROOT)][:1]
