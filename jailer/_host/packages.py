"""Where the caller's Python packages lie on the host, so that a jail can be kept from reading them."""

from __future__ import annotations

import contextlib
import csv
import functools
import glob
import json
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator
from urllib.parse import unquote, urlsplit

from .._base.paths import is_within
from .._policy.policy import Policy
from .._policy.values import Withheld
from .interpreter import is_mixed

# A .pth file or sys.path may name one of these, and no program would run without them.
_SYSTEMS_OWN = re.compile(
    r"/nix/store|(/usr(/local)?)?(/s?bin|/lib\w*(/[^/]+-linux-\w+)?|/include|/share|/etc|/)?"
)


def withheld_by(policy: Policy) -> Withheld:
    """The real paths that a jail with this policy must not read."""
    own = policy._withheld
    callers = Withheld() if policy.caller_packages else _callers_packages()
    return Withheld((*own.installed, *callers.installed), (*own.related, *callers.related))


def _callers_packages() -> Withheld:
    changed = {}
    for folder in site_folders():
        with contextlib.suppress(OSError):
            changed[folder] = os.stat(folder).st_ctime_ns
    return _survey(tuple(changed.items()), tuple(path for path in sys.path if isinstance(path, str)))


def site_folders() -> list[str]:
    """Those of the caller's venv, of its base interpreter and of its user, whether or not they are in use."""
    prefixes = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]
    folders = site.getsitepackages(prefixes + (["/usr/local"] if sys.base_prefix == "/usr" else []))
    return [*dict.fromkeys([*folders, site.getusersitepackages()])]


@functools.lru_cache(maxsize=1)
def _survey(changed: tuple[tuple[str, int], ...], search_path: tuple[str, ...]) -> Withheld:
    folders = {os.path.realpath(folder) for folder, _ in changed}
    installed = set(folders)
    if sys.prefix != sys.base_prefix and not is_mixed(venv := os.path.realpath(sys.prefix)):
        installed.add(venv)
    related = {os.path.realpath(path) for path in search_path if os.path.isabs(path)}
    data_files = set()
    for folder in folders:
        related.update(map(os.path.realpath, _linked_from(folder)))
        if not any(is_within(folder, venv) for venv in installed - folders):
            for record in _matches(folder, "*.dist-info/RECORD"):
                data_files.update(recorded_files(os.path.dirname(record), only_outside=True))
    library = os.path.realpath(os.path.dirname(os.__file__))
    related = {path for path in related if not is_within(path, library)} | whole_folders(data_files)
    return Withheld(tuple(sorted(installed)), coverable(related))


def coverable(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({path for path in paths if not _SYSTEMS_OWN.fullmatch(path)}))


def _linked_from(folder: str) -> Iterator[str]:
    """What a site folder's links, .pth files and editable installs lead to."""
    yield from filter(os.path.islink, _matches(folder, "*"))
    for path in _matches(folder, "*.pth"):
        lines = (line.rstrip() for line in _text(path).splitlines())
        paths = (line for line in lines if line and not line.startswith(("#", "import ", "import\t")))
        yield from (os.path.join(folder, line) for line in paths if "\0" not in line)
    for path in _matches(folder, "*.dist-info/direct_url.json"):
        yield from editable_project(os.path.dirname(path))


def editable_project(dist_info: str) -> list[str]:
    """The project's folder, if this distribution was installed in editable mode."""
    try:
        origin = json.loads(_text(f"{dist_info}/direct_url.json"))
        path = unquote(urlsplit(origin["url"]).path)
        return [os.path.realpath(path)] if origin["dir_info"]["editable"] and os.path.isabs(path) else []
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def recorded_files(dist_info: str, *, only_outside: bool = False) -> Iterator[str]:
    """A distribution's files. Its scripts and data files lie outside the site folder."""
    lines = _text(f"{dist_info}/RECORD").replace("\0", "").splitlines()
    if only_outside:
        lines = [line for line in lines if line.startswith(("../", "/", '"../', '"/'))]
    folder = os.path.realpath(os.path.dirname(dist_info))
    with contextlib.suppress(csv.Error):
        yield from (os.path.normpath(os.path.join(folder, row[0])) for row in csv.reader(lines) if row)


def whole_folders(files: Iterable[str]) -> set[str]:
    """The same files, with a folder in place of all that it holds, since each path will cost a mount."""
    real_folder = functools.cache(os.path.realpath)
    paths = {os.path.join(real_folder(folder), name) for folder, name in map(os.path.split, files)}
    for depth in range(max((path.count("/") for path in paths), default=0), 1, -1):
        for folder in coverable(os.path.dirname(path) for path in paths if path.count("/") == depth):
            with contextlib.suppress(OSError):
                entries = {f"{folder}/{name}" for name in os.listdir(folder)}
                if entries <= paths:
                    paths -= entries
                    paths.add(folder)
    return paths


def _matches(folder: str, pattern: str) -> list[str]:
    return glob.glob(f"{glob.escape(folder)}/{pattern}")


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
