"""The user's own git settings, as far as a jail may have them, as files for its /etc."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial

from ..._base.names import GIT_DEFAULTS
from ..._base.paths import is_within
from .config import lfs_filter, plain_values
from .config_scopes import Settings, environment_flag, expand, load, remote_urls, user_files, xdg_file
from .config_syntax import parse, render
from .pointers import pointer, read_small
from .resolution import resolve

_IGNORE_FILE = "/etc/gitignore"
_ATTRIBUTES_FILE = "/etc/gitattributes"  # git looks here by itself
_MAX_LIST = 256 * 1024
_BOM = b"\xef\xbb\xbf"
# None of these names a program, a file or a URL, or makes git ask for a key or open an editor.
_BEHAVIOUR = (
    *("core.autocrlf", "core.eol", "core.safecrlf", "core.whitespace", "core.quotepath", "core.abbrev"),
    *("init.defaultbranch", "init.defaultobjectformat", "commit.cleanup", "apply.whitespace"),
    *("pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "push.followtags", "fetch.prune"),
    *("merge.conflictstyle", "merge.ff", "merge.renormalize", "merge.autostash", "merge.log"),
    *("rebase.autosquash", "rebase.autostash", "rebase.updaterefs"),
    *("branch.autosetupmerge", "branch.autosetuprebase", "branch.sort", "tag.sort"),
    *("diff.algorithm", "diff.renames", "status.showuntrackedfiles"),
)


def files_for_jail(
    workspace: str | None, *, identity: bool, hidden: Iterable[tuple[str, bool]] = ()
) -> dict[str, bytes]:
    """Files by their paths in the jail. `hidden` has paths in the workspace, and whether each is a folder."""
    root = os.path.realpath(workspace) if workspace else ""
    read = partial(_read_outside, root)
    top, git_dir, common = _repository(root) if root else ("", "", "")

    def own_urls() -> list[str]:
        return remote_urls(parse(read_small(f"{common}/config")))

    scopes = partial(load, git_dir=git_dir, top=top, read=read, more_urls=own_urls)
    settings = scopes(user_files())
    config, files = dict(GIT_DEFAULTS), {}
    if root:
        config.update(plain_values(settings, _BEHAVIOUR) + lfs_filter(settings))
        ignored = [read(expand(settings.get("core.excludesfile", xdg_file("ignore"))), _MAX_LIST)]
        if text := _lines(ignored + [_pattern(path, is_folder) for path, is_folder in hidden]):
            config["core.excludesfile"], files[_IGNORE_FILE] = _IGNORE_FILE, text
        lists = [] if environment_flag("GIT_ATTR_NOSYSTEM") else [_ATTRIBUTES_FILE]
        lists.append(expand(settings.get("core.attributesfile", xdg_file("attributes"))))
        if text := _lines(read(path, _MAX_LIST) for path in lists):
            files[_ATTRIBUTES_FILE] = text
    if identity:
        # A repository's config inside the workspace is not read here: git in the jail finds it.
        config |= _identity(scopes([*user_files(), f"{common}/config"]) if root else settings)
    return {"/etc/gitconfig": render(config.items()), **files}


def _identity(settings: Settings) -> dict[str, str]:
    found = {
        "user.name": settings.get("user.name"),
        "user.email": settings.get("user.email") or os.environ.get("EMAIL", ""),
    }
    for key in ("author.name", "author.email", "committer.name", "committer.email"):
        found[key] = os.environ.get(f"GIT_{key.replace('.', '_').upper()}") or settings.get(key)
    return {key: value for key, value in found.items() if value}


def _read_outside(root: str, path: str, *limit: int) -> bytes:
    """A host file, unless the way to it leads through the workspace, where a jail may have left a link."""
    if not os.path.isabs(path) or not os.path.exists(path):
        return b""
    return read_small(_outside(root, path), *limit)


def _outside(root: str, path: str) -> str:
    """The real path, or nothing if it depends on what the workspace holds."""
    steps: list[str] = []
    real = resolve(path, lambda step, _: steps.append(step))
    return "" if root and any(step != root and is_within(step, root) for step in steps) else real


def _repository(root: str) -> tuple[str, str, str]:
    """The top, git directory and common directory of the workspace's repository, for `includeIf`."""
    top = root
    while top and not os.path.lexists(f"{top}/.git"):
        top = top.rpartition("/")[0]
    top = top or root
    dot_git = f"{top}/.git"
    named = pointer(top, ".git")
    # A pointer can be forged, so it counts only if a git directory of the user's points back.
    git_dir = named and _outside(root, named)
    if git_dir and _is_own(git_dir):
        worktree = Settings(parse(_read_outside(root, f"{git_dir}/config"))).get("core.worktree")
        if worktree and os.path.realpath(os.path.join(git_dir, worktree)) == top:
            return top, git_dir, git_dir
        folder, name = os.path.split(os.path.dirname(git_dir))
        back = os.path.dirname(pointer(git_dir, "gitdir")) or "/"
        if name == "worktrees" and os.path.realpath(back) == top:
            return top, git_dir, folder
    # Git itself refuses a repository of someone else's above the workspace.
    top = top if top == root or _is_own(dot_git) else root
    return top, f"{top}/.git", f"{top}/.git"


def _is_own(path: str) -> bool:
    try:
        return os.stat(path).st_uid == os.geteuid()
    except (OSError, ValueError):
        return False


def _lines(texts: Iterable[bytes]) -> bytes:
    return b"".join(text.removeprefix(_BOM).removesuffix(b"\n") + b"\n" for text in texts if text)


def _pattern(path: str, is_folder: bool) -> bytes:
    """An ignore pattern for one path. A line end cannot be written in one, so it stands for any character."""
    escaped = ("?" if c in "\r\n" else f"\\{c}" if c in "\\*?[ " else c for c in path)
    return os.fsencode("/" + "".join(escaped) + ("/" if is_folder else ""))
