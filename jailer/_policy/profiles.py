"""The profiles that ship with jailer, and how their names are told from paths."""

from __future__ import annotations

import os

from .._base.errors import PolicyError, SetupError
from .._base.wording import unknown
from .paths import host_path

BUILT_IN = ("default", "strict")  # the seccomp profiles, each in seccomp/NAME.json
POLICIES = (*BUILT_IN, "machine")  # each in NAME.toml


def profile_path(*parts: str) -> str:
    """The path of a shipped file: under jailer/_profiles when installed, under profiles/ in a checkout."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = os.path.join(package, "_profiles")
    checkout = os.path.dirname(package)
    # Beside an installed package, a folder named "profiles" would be someone else's.
    if not os.path.isdir(installed) and os.path.isfile(os.path.join(checkout, "pyproject.toml")):
        return os.path.join(checkout, "profiles", *parts)
    return os.path.join(installed, *parts)


def filter_name(profile: str, arch: str, host_writable: bool) -> str:
    """The file that holds a built-in seccomp profile, compiled."""
    return f"{profile}.{arch}{'.host-writable' if host_writable else ''}.bpf"


def read_compiled(name: str) -> bytes:
    """A file that precompile.py wrote."""
    path = profile_path("seccomp", "compiled", name)
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise SetupError(f"read {path}, which is part of jailer: {error.strerror}") from error


def name_or_path(value: object, what: str, base: str | None = None, names: tuple[str, ...] = BUILT_IN) -> str:
    """A built-in name, or the absolute path meant by a path object or a string with "/" or a file ending."""
    if not isinstance(value, str) or "/" in value or "." in value:
        return host_path(value, what, base)
    if value not in names:
        error = unknown(f"{what} profile", value, names)
        raise PolicyError(f"{error} (to name a file, put ./ before it)")
    return names[names.index(value)]
