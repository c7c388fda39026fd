"""Which changes would make git on the host run a program, or look somewhere else."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from .._policy.units import MIB
from .cursor import Cursor, join, parents, split
from .state import Change, is_folder
from .tree import read_chunks

# Inside .git only history and its bookkeeping pass, so whatever a later git adds is held back.
_DATA = re.compile(
    r"""
      (objects|refs|logs|reftable|rr-cache|lfs/objects)(/.*)?
    | ([a-z_]+_)?head | index | sharedindex\.[0-9a-f]+ | packed-refs | shallow | description
    | (commit|tag)_editmsg | (merge|squash)_msg | merge_(mode|rr|autostash) | auto_merge
    | info/(exclude|refs|sparse-checkout)
    """,
    re.VERBOSE | re.DOTALL,
)
_DATA_FOLDERS = re.compile(r"info|branches|lfs(/tmp)?|(modules|worktrees)(/.*)?", re.DOTALL)
# What steers git, relative to a repository's own folder. A rebase's list of steps can hold commands.
_STEERING = re.compile(
    r"""
      (config(\.worktree)? | commondir | gitdir | hooks | rebase-merge | rebase-apply | sequencer
       | objects/info/(http-)?alternates)(/.*)?
    """,
    re.VERBOSE | re.DOTALL,
)
_SETTING = re.compile(
    r"^\s*(?:\[[^\]\n]*\]\s*)?(hookspath|path|fsmonitor)\s*=\s*(\"[^\"\n]*\"|[^#;\n]*)", re.I | re.M
)
# HFS+ drops these code points from names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_MAX_INCLUDES = 32


def in_git(path: str) -> bool:
    """Whether a path is, or is beneath, something that git takes for `.git`."""
    return ".git" in _names(path)


def held_for_git(changes: list[Change], host: Cursor, root: str) -> Iterator[str]:
    folders = {""} | {parent for change in changes for parent in parents(change.path)}
    new_heads = {_fold(c.path) for c in changes if _names(c.path)[-1] == "head" and c.new is not None}
    repositories: set[str] = set()  # any folder with a HEAD can pass for a bare repository
    configured: set[str] = set()
    for folder in folders:
        if in_git(folder):
            continue
        if _fold(join(folder, "HEAD")) in new_heads or _exists(host, join(folder, "HEAD")):
            repositories.add(_fold(folder))
        if _exists(host, join(folder, ".git")):
            configured.update(map(_fold, _named_by_repository(host, root, folder)))

    for change in changes:
        names = _names(change.path)
        folded = "/".join(names)
        if (
            (".git" in names and not _is_data(names[names.index(".git") + 1 :], change))
            or not configured.isdisjoint(chain([folded], parents(folded)))
            or (not is_folder(change.new) and any(path.startswith(folded + "/") for path in configured))
            or any(_STEERING.fullmatch(rest) for rest in _beneath(repositories, names))
            or (".git" not in names and names[-1] == "head" and _completes_repository(host, change))
            or (names[-1] == ".gitmodules" and change.new is not None and change.new.kind == "link")
        ):
            yield change.path


def _names(path: str) -> list[str]:
    """The names in a path, as the most lenient filesystem reads them."""
    names = re.split(r"[/\\]", _INVISIBLE.sub("", path).casefold())
    names = [name.partition(":")[0].rstrip(". ") or name for name in names]
    return [".git" if name == "git~1" else name for name in names]


def _fold(path: str) -> str:
    return "/".join(_names(path))


def _beneath(folders: set[str], names: list[str]) -> Iterator[str]:
    """The path as seen from each of `folders` that it lies in."""
    if folders:
        yield from ("/".join(names[i:]) for i in range(len(names)) if "/".join(names[:i]) in folders)


def _is_data(names: list[str], change: Change) -> bool:
    """Whether a change at `names` beneath .git is one that only records history."""
    kinds = {state.kind for state in (change.old, change.new) if state is not None}
    if "link" in kinds or ".git" in names:
        return False
    if not names:
        return kinds == {"folder"}  # a file called .git names another repository
    # A submodule's name may have slashes in it, so its own folder can begin at any level.
    nested = names[0] in ("modules", "worktrees")
    views = ["/".join(names[i:]) for i in (range(2, len(names)) if nested else [0])]
    if any(_STEERING.fullmatch(view) for view in views):
        return False
    if kinds == {"folder"} and _DATA_FOLDERS.fullmatch("/".join(names)):
        return True
    return any(_DATA.fullmatch(view) for view in views)


def _completes_repository(host: Cursor, change: Change) -> bool:
    """Whether a new HEAD would make git heed settings that lie in its folder already."""
    folder = split(change.path)[0]
    return (
        change.new is not None
        and not is_folder(change.new)
        and (change.old is None or is_folder(change.old) or not _exists(host, join(folder, "objects")))
        and any(_exists(host, join(folder, name)) for name in ("config", "commondir", "hooks"))
    )


def _exists(host: Cursor, path: str) -> bool:
    with suppress(PermissionError):
        return host.stat(path) is not None
    return False


def _named_by_repository(host: Cursor, root: str, folder: str) -> Iterator[str]:
    """Workspace paths that the repository in `folder` takes hooks or settings from."""
    top = os.path.join(root, folder)
    git = join(folder, ".git")
    hooks = [os.path.join(root, git, "hooks")]
    files = [os.path.join(root, git, "config"), os.path.join(root, git, "config.worktree")]
    programs = []
    for file in files:  # it grows as includes are found
        for name, value in _SETTING.findall(_text(host, _inside(root, [file]))):
            value = os.path.expanduser(value.strip().strip('"').replace("\0", ""))
            if not value:
                continue
            if name.lower() == "hookspath":
                hooks.append(os.path.join(top, value))
            elif name.lower() == "fsmonitor":
                programs.append(os.path.join(top, value))
            elif len(files) < _MAX_INCLUDES:
                files.append(os.path.join(os.path.dirname(file), value))
    for place in _inside(root, hooks):
        with suppress(PermissionError):  # a hook is often a link to a script that is checked in
            programs += [os.path.join(root, place, name) for name in host.names(place)]
    yield from _inside(root, hooks + files + programs)


def _inside(root: str, paths: Iterable[str]) -> list[str]:
    """Each path as it is spelt and as it resolves, where that is beneath `root`."""
    prefix = os.path.join(root, "")
    both = (resolve(path) for path in paths for resolve in (os.path.normpath, os.path.realpath))
    return [path.removeprefix(prefix) for path in both if path.startswith(prefix)]


def _text(host: Cursor, spellings: list[str]) -> str:
    for path in spellings:
        with suppress(PermissionError):
            status = host.stat(path)
            if status is not None and stat.S_ISREG(status.st_mode):
                with host.file(path) as opened:
                    return os.fsdecode(b"".join(read_chunks(opened[0], MIB))) if opened else ""
    return ""
