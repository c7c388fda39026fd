"""What a jail must see to run the calling interpreter with its packages."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .._base.paths import is_within
from .system import is_plain_file

_MAX_HOPS = 40
_MAY_HOLD_PASSWORDS = ("pip.conf", ".condarc", "condarc", "etc/npmrc")
VERSIONED = f"python{sys.version_info.major}.{sys.version_info.minor}"


class Interpreter(NamedTuple):
    """The paths that make up the calling Python."""

    executable: str | None
    shared: tuple[str, ...]  # real paths
    links: tuple[tuple[str, str], ...]  # (path, target) of each link on the way to them
    masked: tuple[str, ...]
    user_base: str | None  # set if packages come from the user's own site folder
    is_private: bool = False  # its modes shut other users out


def calling_interpreter() -> Interpreter:
    prefixes = (sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix)
    try:
        installed = os.stat(f"{sys.prefix}/lib/{VERSIONED}/site-packages").st_ctime_ns
    except OSError:
        installed = 0
    return _inspect(sys.executable, prefixes, getattr(sys, "_home", None), installed)


@functools.lru_cache(maxsize=1)
def _inspect(executable: str, prefixes: tuple[str, ...], venv_home: str | None, _: int) -> Interpreter:
    if not executable or not os.path.isabs(executable) or not os.path.exists(executable):
        return Interpreter(None, (), (), (), None)
    folder, name = os.path.split(executable)
    if ".." in folder.split("/"):  # the folders that it passes through need not exist in the jail
        executable = os.path.join(os.path.realpath(folder), name)
    links: dict[str, str] = {}
    wanted = {_follow(executable, links)}
    if venv_home:
        _follow(venv_home, links)
    real_prefixes = sorted({_follow(prefix, links) for prefix in prefixes})
    for prefix in real_prefixes:
        wanted.update(_parts_of(prefix, links))

    site = sys.modules.get("site")
    user_site = getattr(site, "USER_SITE", None)
    uses_user_site = user_site is not None and user_site in sys.path and os.path.isdir(user_site)
    if user_site and uses_user_site:
        wanted.add(_follow(user_site, links))

    shared = [
        path for path in wanted if not any(path != other and is_within(path, other) for other in wanted)
    ]
    masked = (
        f"{prefix}/{name}" for prefix in real_prefixes if prefix in wanted for name in _MAY_HOLD_PASSWORDS
    )
    return Interpreter(
        executable,
        tuple(sorted(shared)),
        tuple(links.items()),
        tuple(filter(is_plain_file, masked)),
        getattr(site, "USER_BASE", None) if uses_user_site else None,
        os.geteuid() == 0 and any(map(_is_owner_only, [*shared, *_top_entries(real_prefixes, shared)])),
    )


def _top_entries(prefixes: list[str], shared: list[str]) -> Iterator[str]:
    """An installer gives all of a package the same modes, so only its top entry is checked."""
    parts = ("", "bin", "lib", f"lib/{VERSIONED}/site-packages")
    for folder in {*shared, *(f"{prefix}/{part}" for prefix in prefixes for part in parts)}:
        if any(is_within(folder, top) for top in shared if not is_within(top, "/usr")):
            with contextlib.suppress(OSError):
                yield from (f"{folder}/{name}" for name in os.listdir(folder) if name != "__pycache__")


def _is_owner_only(path: str) -> bool:
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return False
    return bool(mode >> 6 & 0o5 & ~mode)


def _parts_of(prefix: str, links: dict[str, str]) -> list[str]:
    """The whole prefix, or only Python's parts if it is a home folder or a project that is a venv."""
    home = os.path.realpath(os.path.expanduser("~"))
    is_mixed = is_within(home, prefix) or prefix == f"{home}/.local" or os.path.exists(f"{prefix}/.git")
    if not is_mixed:
        return [prefix]
    parts = ["pyvenv.cfg", f"lib/{VERSIONED}", f"lib64/{VERSIONED}", f"include/{VERSIONED}"]
    parts += ["bin/python", "bin/python3", f"lib/lib{VERSIONED}.so.1.0"]
    return [_follow(f"{prefix}/{part}", links) for part in parts if os.path.exists(f"{prefix}/{part}")]


def _follow(path: str, links: dict[str, str]) -> str:
    """As realpath, and notes each link that it passes."""
    real, ahead, hops = "/", path.split("/"), 0
    while ahead:
        step = os.path.normpath(os.path.join(real, ahead.pop(0)))
        if os.path.islink(step) and (hops := hops + 1) <= _MAX_HOPS:
            links[step] = target = os.readlink(step)
            ahead[:0] = target.split("/")
            real = "/" if target.startswith("/") else real
        else:
            real = step
    return real
