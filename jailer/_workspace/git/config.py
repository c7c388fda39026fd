"""Git's settings as data, and which of them may pass between a jail and the host."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from .config_scopes import Settings
from .config_syntax import split_key

_LFS_FILTER = {
    "filter.lfs.clean": "git-lfs clean -- %f",
    "filter.lfs.smudge": "git-lfs smudge -- %f",
    "filter.lfs.process": "git-lfs filter-process",
    "filter.lfs.required": "true",
}
_SHARED = (
    *("core.repositoryformatversion", "extensions.objectformat", "extensions.refstorage"),
    *("core.filemode", "core.symlinks", "core.ignorecase", "core.autocrlf", "core.eol", "core.safecrlf"),
    *("core.sparsecheckout", "core.sparsecheckoutcone"),
)
_MAX_VALUE = 4096

# These are compiled when first used, which most starts of a jail never come to.
# A user or a host reaches ssh's command line, and through ProxyCommand a shell.
_USER = r"\w[\w.+-]*"
_HOST = r"(?:\w[\w.-]*|\[[0-9A-Fa-f:.]+\])"
_INERT_URL = (
    rf"(?a)https?://(?:\w[\w.~%+:=-]*@)?{_HOST}(?::\d*)?(?:[/?#].*)?"
    rf"|(?:git|ssh|git\+ssh|ssh\+git)://(?:{_USER}@)?{_HOST}(?::\d*)?/(?!-).*"
    rf"|(?:{_USER}@)?{_HOST}:(?![:-]|//).+"
    r"|file:///.*|(?!-)[^:/]*(?:/.*)?"
)
_ENCODED_CONTROL = r"(?i)%([01][0-9a-f]|7f)"
_BAD_IN_REF = r"[ ~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|[/.]$|^[/-]"


def is_inert_url(url: str) -> bool:
    """Whether a remote's URL can make git run no program that the URL's author chose."""
    # Git decodes a URL before it looks for the host, and takes "@[" anywhere for the start of one.
    return (
        _is_text(url)
        and re.fullmatch(_INERT_URL, url) is not None
        and not re.search(_ENCODED_CONTROL, url)
        and not re.search(r"(?i)(@|%40)(\[(?![0-9a-f:.]+\])|%5b)", url)
    )


def portable_settings(settings: Settings) -> list[tuple[str, str]]:
    """Of the config that a jail wrote for a new repository, what the host's new repository may have."""
    return _remotes_and_tracking(settings, lambda url: url)


def shared_settings(settings: Settings) -> list[tuple[str, str]]:
    """Of the config of a git directory outside the workspace, what a jail may have."""
    remotes = _remotes_and_tracking(settings, _without_credentials)
    return plain_values(settings, _SHARED) + remotes + lfs_filter(settings)


def plain_values(settings: Settings, keys: Iterable[str]) -> list[tuple[str, str]]:
    """Those of `keys` that are set to a word or a number, which can be neither a URL nor a command line."""
    last = ((key, value) for key in keys for value in settings.all(key)[-1:])
    return [(key, value) for key, value in last if all(c.isalnum() or c in "-_.,/" for c in value)]


def lfs_filter(settings: Settings) -> list[tuple[str, str]]:
    """The standard filter of Git LFS, if the settings have a filter of that name."""
    found = settings.get("filter.lfs.clean") or settings.get("filter.lfs.process")
    return list(_LFS_FILTER.items()) if found else []


def _remotes_and_tracking(settings: Settings, clean: Callable[[str], str]) -> list[tuple[str, str]]:
    entries = []
    for key, value in settings.pairs:
        section, owner, name = split_key(key)
        if owner and _is_text(owner) and value and _is_text(value):
            entries.append((key, f"{section}.{name}", owner, clean(value) if name.endswith("url") else value))
    # Git takes the name of a remote that has no URL for a URL.
    remotes = {
        owner
        for _, kind, owner, value in entries
        if kind == "remote.url" and is_inert_url(value) and _is_ref(owner) and "/" not in owner
    }
    tracked = {
        owner
        for _, kind, owner, value in entries
        if kind == "branch.remote" and (value == "." or value in remotes) and _is_ref(owner)
    }
    bare = settings.flag("core.bare")

    def passes(kind: str, owner: str, value: str) -> bool:
        match kind:
            case "remote.url" | "remote.pushurl":
                return owner in remotes and is_inert_url(value)
            case "remote.fetch":
                return owner in remotes and _is_fetch_refspec(value, owner, bare)
            case "remote.tagopt":
                return owner in remotes and value in ("--tags", "--no-tags")
            case "branch.remote":
                return owner in tracked and (value == "." or value in remotes)
            case "branch.merge":
                return owner in tracked and value.startswith("refs/") and _is_ref(value)
            case "submodule.url":
                return _is_submodule_name(owner) and is_inert_url(value)
            case "submodule.active":
                return _is_submodule_name(owner) and value in ("true", "false")
        return False

    return [(key, value) for key, kind, owner, value in entries if passes(kind, owner, value)]


def _is_fetch_refspec(refspec: str, remote: str, bare: bool) -> bool:
    source, _, destination = refspec.removeprefix("+").partition(":")
    if bare and source == destination and source in ("refs/*", "refs/heads/*"):
        return True
    return (
        destination.startswith((f"refs/remotes/{remote}/", "refs/tags/"))
        and source.count("*") == destination.count("*")
        and all(_is_ref(side.replace("*", "x", 1)) for side in (source, destination))
    )


def _is_text(text: str) -> bool:
    return 0 < len(text) <= _MAX_VALUE and text.isprintable()


def _is_ref(name: str) -> bool:
    return name not in ("", "@") and not re.search(_BAD_IN_REF, name)


def _is_submodule_name(name: str) -> bool:
    """The name becomes a path beneath `modules` in the git directory."""
    return name[0] != "-" and {"", ".", ".."}.isdisjoint(name.replace("\\", "/").split("/"))


def _without_credentials(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    if not separator:
        scheme, rest = "", url
        if ":" not in url.partition("/")[0]:
            return url  # a plain path
    authority, slash, path = rest.partition("/")
    return re.split("[?#]", scheme + separator + authority.rpartition("@")[2] + slash + path)[0]
