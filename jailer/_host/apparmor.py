"""The AppArmor profile that lets this installation use user namespaces on Ubuntu 24.04 and later.

AppArmor attaches a profile by the real path of the file that is executed. For a script that is the
script's path and not its interpreter's, so a profile must name both.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import stat
import sys
import sysconfig
from collections.abc import Iterable

from .._base.paths import is_within

PLACE = "/etc/apparmor.d/jailer"
_PROFILE = """\
# Lets these programs use user namespaces, as jailer must. Written by `jailer doctor --apparmor-profile`.

abi <abi/4.0>,

profile jailer "{attachment}" flags=(unconfined) {{
  userns,

  include if exists <local/jailer>
}}
"""


def programs(more: Iterable[str] = ()) -> list[str]:
    """The real paths of this interpreter, of its `jailer` command, and of `more`."""
    paths = [sys.executable, *_command(), *_running_script(), *more]
    return list(dict.fromkeys(map(os.path.realpath, paths)))


def _command() -> list[str]:
    user = sysconfig.get_paths(sysconfig.get_preferred_scheme("user"))
    scripts = user["scripts"] if is_within(__file__, user["platlib"]) else sysconfig.get_path("scripts")
    return [path] if os.path.isfile(path := f"{scripts}/jailer") else []


def _running_script() -> list[str]:
    """The main program, if it can be executed by its own name, as `pytest` can."""
    path = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    with contextlib.suppress(OSError), open(path, "rb") as script:
        if os.access(path, os.X_OK) and script.read(2) == b"#!":
            return [path]
    return []


def profile(paths: list[str]) -> str:
    patterns = [_literal(path.removeprefix("/")) for path in paths]
    return _PROFILE.format(attachment="/" + (f"{{{','.join(patterns)}}}" if patterns[1:] else patterns[0]))


def _literal(path: str) -> str:
    """In hex, a character is no wildcard, variable or quote to the parser."""
    return "".join(
        chr(byte) if bytes([byte]).isalnum() or byte in b"/._-" else f"\\x{byte:02x}"
        for byte in os.fsencode(path)
    )


def is_replaceable(path: str) -> bool:
    """Whether a user other than root could put another program at this real path."""
    while True:
        status = os.stat(path)
        if status.st_uid or status.st_mode & (stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)):
            return True
        if path == "/":
            return False
        path = os.path.dirname(path)


def remedy() -> str:
    scripts = [path for path in _running_script() if os.path.basename(path) != "jailer"]
    write = shlex.join([sys.executable, "-m", "jailer", "doctor", "--apparmor-profile", *scripts])
    return (
        "AppArmor lets this program create a user namespace but not use it (Ubuntu 24.04 and later). "
        f"Give it a profile with `{write} | sudo tee {PLACE} && sudo apparmor_parser --replace {PLACE}`, "
        "and start it again"
    )
