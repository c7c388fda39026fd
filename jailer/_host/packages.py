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

from .._base.paths import is_within, upwards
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
    installed = {*own.installed, *callers.installed}
    # To share one of them by its own path is a deliberate choice, which holds for all that is in it.
    chosen = installed.intersection(
        os.path.realpath(mount.src) for mount in (*policy.read_only, *policy.writable)
    )
    installed = {path for path in installed if not any(is_within(path, folder) for folder in chosen)}
    return Withheld(tuple(sorted(installed)), (*own.related, *callers.related, *sorted(chosen)))


def _callers_packages() -> Withheld:
    changed = {}
    for folder in _site_folders():
        with contextlib.suppress(OSError):
            changed[folder] = os.stat(folder).st_ctime_ns
    return _survey(tuple(changed.items()), tuple(path for path in sys.path if isinstance(path, str)))


def _site_folders() -> list[str]:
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
    data_files: set[str] = set()
    for folder in folders:
        related.update(map(os.path.realpath, _linked_from(folder)))
        if not any(is_within(folder, venv) for venv in installed - folders):
            for record in _matches(folder, "*.dist-info/RECORD"):
                data_files.update(_recorded(os.path.dirname(record), only_outside=True))
    library = os.path.realpath(os.path.dirname(os.__file__))
    related = {path for path in related if not is_within(path, library)} | _whole_folders(data_files)
    return Withheld(tuple(sorted(installed)), _coverable(related))


@functools.lru_cache(maxsize=4)
def packages_of(modules: frozenset[str]) -> Withheld:
    """The packages that hold these files, and all else that was installed with them."""
    paths = set(map(os.path.realpath, modules))
    # Where an installer links to its cache, a module lies in a site folder and its real path does not.
    paths |= {os.path.join(os.path.realpath(top), name) for top, name in map(os.path.split, modules)}
    sites = set(map(os.path.realpath, _site_folders()))
    installed = {path for path in paths if any(is_within(path, folder) for folder in sites)}
    linked = _coverable(os.path.realpath(path) for folder in sites for path in _linked_from(folder))
    editable = {(top, path) for top in linked for path in paths - installed if is_within(path, top)}
    files = installed.union(*(_installed_with(installed, folder) for folder in sites))
    packages = _whole_folders(_with_bytecode({_package_of(path, sites) for path in files}))
    packages |= _with_bytecode({_package_of(path, sites) for _, path in editable})
    related = {top for top, _ in editable} | _with_bytecode({_package_of(path, sites) for path in paths})
    return Withheld(_coverable(packages), _coverable(related))


def _installed_with(modules: set[str], folder: str) -> Iterator[str]:
    """The files of those of a site folder's distributions that hold one of the modules."""
    lines = [f"\n{os.path.relpath(path, folder)}," for path in modules if is_within(path, folder)]
    for dist_info in _matches(folder, "*.dist-info") if lines else ():
        record = "\n" + _text(f"{dist_info}/RECORD")
        if any(line in record for line in lines):
            yield from (path for path in _recorded(dist_info) if not is_within(path, dist_info))
            yield f"{dist_info}/entry_points.txt"  # the rest stays, or pip would find it broken


def _with_bytecode(paths: set[str]) -> set[str]:
    modules = (os.path.split(path.removesuffix(".py")) for path in paths if path.endswith(".py"))
    return paths.union(
        *(_matches(f"{top}/__pycache__", f"{glob.escape(name)}.*.pyc") for top, name in modules)
    )


def _package_of(file: str, sites: set[str]) -> str:
    """The outermost package that holds it, or else the file. Others may share a namespace package."""
    found = file
    for folder in upwards(file)[1:]:
        if folder in sites:
            break
        if os.path.isfile(f"{folder}/__init__.py"):
            found = folder
    return found


def _coverable(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({path for path in paths if not _SYSTEMS_OWN.fullmatch(path)}))


def _linked_from(folder: str) -> Iterator[str]:
    """What a site folder's links, .pth files and editable installs lead to."""
    yield from filter(os.path.islink, _matches(folder, "*"))
    for path in _matches(folder, "*.pth"):
        lines = (line.rstrip() for line in _text(path).splitlines())
        paths = (line for line in lines if line and not line.startswith(("#", "import ", "import\t")))
        yield from (os.path.join(folder, line) for line in paths if "\0" not in line)
    for path in _matches(folder, "*.dist-info/direct_url.json"):
        yield from _editable_project(os.path.dirname(path))


def _editable_project(dist_info: str) -> list[str]:
    """The project's folder, if this distribution was installed in editable mode."""
    try:
        origin = json.loads(_text(f"{dist_info}/direct_url.json"))
        path = unquote(urlsplit(origin["url"]).path)
        return [os.path.realpath(path)] if origin["dir_info"]["editable"] and os.path.isabs(path) else []
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def _recorded(dist_info: str, *, only_outside: bool = False) -> Iterator[str]:
    """A distribution's files. Its scripts and data files lie outside the site folder."""
    lines = _text(f"{dist_info}/RECORD").replace("\0", "").splitlines()
    if only_outside:
        lines = [line for line in lines if line.startswith(("../", "/", '"../', '"/'))]
    folder = os.path.realpath(os.path.dirname(dist_info))
    with contextlib.suppress(csv.Error):
        yield from (os.path.normpath(os.path.join(folder, row[0])) for row in csv.reader(lines) if row)


def _whole_folders(files: Iterable[str]) -> set[str]:
    """The same files, with a folder in place of all that it holds, since each path will cost a mount."""
    real_folder = functools.cache(os.path.realpath)
    paths = {os.path.join(real_folder(folder), name) for folder, name in map(os.path.split, files)}
    # A jail may have a mount at one of these or just below it, and only what lies inside a mount is covered.
    prefixes = {os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix, site.getuserbase())}
    tops = prefixes.union(map(os.path.realpath, _site_folders()))
    for depth in range(max((path.count("/") for path in paths), default=0), 1, -1):
        for folder in _coverable(os.path.dirname(path) for path in paths if path.count("/") == depth):
            if folder in tops or os.path.dirname(folder) in prefixes:
                continue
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
