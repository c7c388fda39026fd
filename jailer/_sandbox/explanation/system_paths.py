"""Which of the host's paths count as the system's, so that a hint may look at them and name them.

A system path lies in one of the trees below, and every user of the host may read it. Its *package* is the
entry of the tree that holds it, such as /opt/tool. A package with someone's home or work in it is private.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat

from ..._base.paths import is_within

IN_EVERY_JAIL = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
PROGRAM_TREES: tuple[str, ...] = ("/opt", "/var/opt", "/snap", "/nix")
DATA_TREES: tuple[str, ...] = ("/etc", "/var/lib", "/var/cache", "/srv")
_FIRST_PERSON = 1000  # lower uids are the system's

_SECRET = re.compile(
    r"\.(?:ssh|gnupg|aws|azure|kube|docker|netrc|env|env\..*|git|git-credentials|pgpass|pypirc)"
    r"|\.?(?:secrets?|credentials?|private|passwords?)(?:\.(?:txt|json|ya?ml|toml|env))?"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)|.*\.(?:key|p12|pfx|keytab|sock|socket)",
    re.IGNORECASE,
)
# Settings and state often hold a password although everyone may read them. Among programs these words are
# too common to mean anything, as in keytool or token.py.
_SECRET_IN_DATA = re.compile(
    r"^\.|shadow|ssh|secret|passw|credential|token|private|key|auth|sudo|krb5|ldap|sssd|vpn|wireguard|vault"
    r"|\.(?:pem|jks|env|cnf)$|^(?:pip\.conf|npmrc|gemrc|condarc|wgetrc|netrc|settings\.xml|odbc\.ini|fstab"
    r"|crypttab|environment|default|sysconfig|profile\.d|machine-id|apt|yum\.repos\.d|security|ssl|pki|docker"
    r"|containerd|containers|kubernetes|kubelet|rancher|cloud|letsencrypt|NetworkManager|netplan|systemd"
    r"|mysql|postgresql|redis|cron.*)$",
    re.IGNORECASE,
)


def package_of(path: str) -> str | None:
    for tree in (*PROGRAM_TREES, *DATA_TREES):
        if path.startswith(f"{tree}/"):
            return f"{tree}/{path[len(tree) + 1 :].partition('/')[0]}"
    return None


def holds_programs(path: str) -> bool:
    return any(is_within(path, tree) for tree in (*IN_EVERY_JAIL, *PROGRAM_TREES))


def private_places(workspace: str) -> list[str]:
    own = [os.path.expanduser("~"), "/home", workspace or "/"]
    own += [os.path.realpath(path) for path in own]
    others = [*_homes()]
    with contextlib.suppress(OSError):
        others.append(os.getcwd())
    places = [package_of(path) or path for path in own] + [package_of(path) or "/" for path in others]
    return [place for place in places if place != "/"]


@functools.cache
def _homes() -> list[str]:
    """From the file, since asking for every user could wait on a directory server."""
    try:
        with open("/etc/passwd", errors="replace") as file:
            return [fields[5] for line in file if len(fields := line.split(":")) == 7]
    except OSError:
        return []


def may_be_named(path: str, private: list[str]) -> bool:
    """Judged by the text alone, before any look."""
    if any(is_within(path, place) for place in private):
        return False
    if any(is_within(path, folder) for folder in IN_EVERY_JAIL):
        return True
    package = package_of(path)
    if package is None:
        return False
    return not path_sounds_secret(path[package.rindex("/") :], among_programs=holds_programs(path))


def path_sounds_secret(path: str, *, among_programs: bool) -> bool:
    return any(sounds_secret(name, among_programs=among_programs) for name in path.split("/"))


def holds_data(path: str) -> bool:
    return any(is_within(path, tree) for tree in DATA_TREES)


def sounds_secret(name: str, *, among_programs: bool) -> bool:
    return bool(_SECRET.fullmatch(name) or (not among_programs and _SECRET_IN_DATA.search(name)))


def is_public(path: str, status: os.stat_result) -> bool:
    """Whether it is a file, folder or link that everyone may read, and no person's data."""
    needed = {stat.S_IFREG: 0o004, stat.S_IFDIR: 0o005, stat.S_IFLNK: 0}.get(stat.S_IFMT(status.st_mode))
    if needed is None or status.st_mode & needed != needed:
        return False
    return status.st_uid < _FIRST_PERSON or not holds_data(path)
