"""Hints for a file or library that the host has and the jail does not see."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ..._base.paths import is_within
from ..._base.wording import show
from . import machine
from .clues import Clues
from .hint import Hint
from .host_paths import Found, HostPaths, Where
from .system_paths import holds_data, path_sounds_secret

_FOLDERS_TRIED = 24
_MAX_CACHE = 4 << 20
_NO_LIBRARY = re.compile(
    r"[ '\"](lib[\w.+-]{1,60}): cannot open shared object|Error loading shared library ([\w.+-]{1,60}):",
    re.ASCII,
)
# Programs that do not name the path that they miss.
_IMPLIED = ((r"^dpkg-query: (?:no packages found|package .{1,80} is not installed)", "/var/lib/dpkg/status"),)
_OF_PEOPLE = ("/home", "/root", "/mnt", "/media")


def hint(clues: Clues, host: HostPaths) -> list[Hint]:
    if library := _NO_LIBRARY.search(clues.text):
        return [_library(library[1] or library[2], clues, host)]
    for path in (*clues.missing_paths, *(path for sign, path in _IMPLIED if clues.says(sign))):
        found = host.follow(path)
        if found.where is Where.UNSHARED:
            return [unshared(found, host)]
    return [*_never_looked_at(clues, host)][:1]


def unshared(found: Found, host: HostPaths, what: str = "", also: str = "") -> Hint:
    """`what` needs the path, and `also` is a further step once it is shared."""
    cause = f"The host has {found.unseen}, and the jail does not see it."
    if what:
        cause = f"{what} is the host's {found.unseen}, which the jail does not see."
    if path := host.to_share(found):
        return Hint(cause, outside=f'share it with read_only=["{path}"]' + (also and f", and {also}"))
    return Hint(f"{cause} It may hold secrets.", outside="share only those of its files that are needed")


def folders_in(variable: str) -> list[str]:
    return [folder for folder in variable.split(":") if folder.startswith("/")][:_FOLDERS_TRIED]


def _library(name: str, clues: Clues, host: HostPaths) -> Hint:
    by_variable = [f"{folder}/{name}" for folder in folders_in(os.environ.get("LD_LIBRARY_PATH", ""))]
    for path in (*_in_loaders_cache(name), *by_variable):
        found = host.follow(path)
        variable = f"put {os.path.dirname(path)} on LD_LIBRARY_PATH" if path in by_variable else ""
        if found.where is Where.UNSHARED:
            return unshared(found, host, f"The library {name}", variable and f"{variable} in env")
        if found.where is Where.SHARED and found.real and variable:
            return Hint(f"The jail does not get the caller's LD_LIBRARY_PATH, which {name} needs.", variable)
    cause = f"The library {show(name)} is not where the jail's loader looks."
    if machine.can_install(clues.context):
        return Hint(cause, "install its package, run ldconfig, or put its folder on LD_LIBRARY_PATH")
    return Hint(
        cause,
        "put its folder on LD_LIBRARY_PATH if it is in the jail",
        "use an image that has it" if clues.context.own_root else "share its folder with read_only",
    )


def _in_loaders_cache(name: str) -> list[str]:
    """The cache ends with its paths, as C strings."""
    try:
        with open("/etc/ld.so.cache", "rb") as file:
            before, found, _ = file.read(_MAX_CACHE).partition(f"/{name}\0".encode())
    except OSError:
        return []
    return [os.fsdecode(before.rpartition(b"\0")[2] + found[:-1])] if found else []


def _never_looked_at(clues: Clues, host: HostPaths) -> Iterator[Hint]:
    """These depend on the path's text alone, so they are the same whether or not the host has it."""
    own_root, home = clues.context.own_root, clues.context.home
    for path in map(os.path.normpath, clues.missing_paths):
        if re.match(r"(?:/var)?/run/.*(?:sock|\.s\.PGSQL)", path):
            yield Hint(
                "A jail cannot reach the sockets of the host's services.", "start a server in the jail"
            )
        if host.is_shared(path) or (home != "/" and is_within(path, home)):
            continue
        is_secret = path_sounds_secret(path, among_programs=False)
        if is_secret and holds_data(path) and not own_root:
            yield Hint("A jail is not given the host's settings and data that may hold secrets.")
        elif any(is_within(path, folder) for folder in _OF_PEOPLE):
            yield Hint(
                f"The jail sees none of the host's home folders or disks; its own home is {home}.",
                outside="" if is_secret else "share the folder that is needed with read_only",
            )
        elif is_within(path, "/sys"):
            yield Hint("A jail sees little of /sys, under any policy.")
