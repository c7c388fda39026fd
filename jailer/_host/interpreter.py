"""What a jail must see to run the calling interpreter with its packages or without."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .._base.paths import is_below, is_within
from .system import is_plain_file

_MAX_HOPS = 40
_MAY_HOLD_PASSWORDS = (
    "pip.conf",
    ".condarc",
    "condarc",
    "etc/npmrc",
    "conda-meta/state",
    "conda-meta/history",
)
VERSIONED = f"python{sys.version_info.major}.{sys.version_info.minor}"
PYTHON_NAMES = ("python", "python3", VERSIONED)
_EMPTY_VENV = "/etc/jailer/stdlib-only"  # in the jail
_PYTHONS_PARTS = (
    *("pyvenv.cfg", "bin/python", "bin/python3", f"lib/lib{VERSIONED}.so.1.0"),
    *(f"{folder}/{VERSIONED}" for folder in ("lib", "lib64", "include")),
)
# Of a base installation. The rest has its packages' scripts and data, and conda's copies of whole packages.
_BARE_PARTS = ("lib", "lib64", "include", "ssl", "share/terminfo", "share/zoneinfo")


class Interpreter(NamedTuple):
    """The paths that make up the calling Python."""

    executable: str | None
    shared: tuple[str, ...]  # real paths
    links: tuple[tuple[str, str], ...]  # (path, target) of each link on the way to them
    masked: tuple[str, ...]
    user_base: str | None  # set if packages come from the user's own site folder
    is_private: bool = False  # its modes shut other users out
    files: tuple[tuple[str, bytes], ...] = ()  # to generate


def calling_interpreter(with_packages: bool = True) -> Interpreter:
    """Without packages, an empty venv on the base installation. packages.py says what to cover there."""
    if not with_packages:
        return _bare(sys.executable)
    prefixes = (sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix)
    try:
        installed = os.stat(f"{sys.prefix}/lib/{VERSIONED}/site-packages").st_ctime_ns
    except OSError:
        installed = 0
    return _inspect(sys.executable, prefixes, getattr(sys, "_home", None), installed)


def base_executable() -> str:
    """The real path of the program that the caller's venv was made from, or else of the caller's own."""
    if os.path.islink(sys.executable):
        return os.path.realpath(sys.executable)
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))  # a venv made with --copies


def venv_settings() -> bytes:
    """A pyvenv.cfg for a venv on that program."""
    home, version = os.path.dirname(base_executable()), ".".join(map(str, sys.version_info[:3]))
    return os.fsencode(f"home = {home}\ninclude-system-site-packages = false\nversion = {version}\n")


@functools.lru_cache(maxsize=1)
def _bare(executable: str) -> Interpreter:
    if not _can_run(executable):
        return Interpreter(None, (), (), (), None)
    base = base_executable()
    links, wanted = {f"{_EMPTY_VENV}/bin/{name}": base for name in PYTHON_NAMES}, {base}
    prefixes = sorted({follow(prefix, links) for prefix in (sys.base_prefix, sys.base_exec_prefix)})
    for prefix in prefixes:
        wanted.update(_existing(prefix, _PYTHONS_PARTS if is_mixed(prefix) else _BARE_PARTS, links))
        for path in (f"{prefix}/bin/{name}" for name in PYTHON_NAMES):
            if os.path.realpath(path) == base:
                follow(path, links)
    shared = _outermost(wanted)
    return Interpreter(
        *(f"{_EMPTY_VENV}/bin/python", shared, tuple(links.items()), (), None, _is_private(prefixes, shared)),
        files=((f"{_EMPTY_VENV}/pyvenv.cfg", venv_settings()),),
    )


@functools.lru_cache(maxsize=1)
def _inspect(executable: str, prefixes: tuple[str, ...], venv_home: str | None, _: int) -> Interpreter:
    if not _can_run(executable):
        return Interpreter(None, (), (), (), None)
    folder, name = os.path.split(executable)
    if ".." in folder.split("/"):  # the folders that it passes through need not exist in the jail
        executable = os.path.join(os.path.realpath(folder), name)
    links: dict[str, str] = {}
    wanted = {follow(executable, links)}
    if venv_home:
        follow(venv_home, links)
    real_prefixes = sorted({follow(prefix, links) for prefix in prefixes})
    for prefix in real_prefixes:
        wanted.update(_existing(prefix, _PYTHONS_PARTS, links) if is_mixed(prefix) else [prefix])

    site = sys.modules.get("site")
    user_site = getattr(site, "USER_SITE", None)
    uses_user_site = user_site is not None and user_site in sys.path and os.path.isdir(user_site)
    if user_site and uses_user_site:
        wanted.add(follow(user_site, links))

    shared = _outermost(wanted)
    masked = (
        f"{prefix}/{name}" for prefix in real_prefixes if prefix in wanted for name in _MAY_HOLD_PASSWORDS
    )
    return Interpreter(
        executable,
        shared,
        tuple(links.items()),
        tuple(filter(is_plain_file, masked)),
        getattr(site, "USER_BASE", None) if uses_user_site else None,
        _is_private(real_prefixes, shared),
    )


def _can_run(executable: str | None) -> bool:
    return bool(executable and os.path.isabs(executable) and os.path.exists(executable))


def _outermost(paths: set[str]) -> tuple[str, ...]:
    return tuple(sorted(path for path in paths if not any(is_below(path, other) for other in paths)))


def _is_private(prefixes: list[str], shared: tuple[str, ...]) -> bool:
    return os.geteuid() == 0 and any(map(_is_owner_only, [*shared, *_top_entries(prefixes, shared)]))


def _top_entries(prefixes: list[str], shared: tuple[str, ...]) -> Iterator[str]:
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


def is_mixed(prefix: str) -> bool:
    """Whether it holds more than Python, as a home folder does, or a project that is a venv."""
    home = os.path.realpath(os.path.expanduser("~"))
    return is_within(home, prefix) or prefix == f"{home}/.local" or os.path.exists(f"{prefix}/.git")


def _existing(prefix: str, parts: tuple[str, ...], links: dict[str, str]) -> list[str]:
    return [follow(f"{prefix}/{part}", links) for part in parts if os.path.exists(f"{prefix}/{part}")]


def follow(path: str, links: dict[str, str]) -> str:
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
