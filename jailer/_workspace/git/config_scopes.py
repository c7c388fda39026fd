"""Which config files git reads, in which order, and what they add up to. No program is run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator

from .config_syntax import Pair, parse, split_key
from .pointers import MAX_FILE, pointer, read_small

_MAX_INCLUDES = 256
_MAX_DEPTH = 10  # git's own limit
_MAX_PATTERN = 4096
_MAX_URLS = 64


class Settings:
    """Git settings, in the order in which git reads them."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.pairs = list(pairs)
        self._values: dict[tuple[str, str | None, str], list[str | None]] = {}
        for key, value in self.pairs:
            self._values.setdefault(split_key(key), []).append(value)

    def all(self, key: str) -> list[str]:
        """Every value of the key. A key with no value means "true"."""
        return ["true" if value is None else value for value in self._values.get(split_key(key), ())]

    def get(self, key: str, default: str = "") -> str:
        values = self.all(key)
        return values[-1] if values else default

    def flag(self, key: str, default: bool = False) -> bool:
        return _boolean(self.get(key, str(default)), default)


def repository_settings(common: str, git_dir: str) -> Settings:
    """The settings of every scope that git would use in a repository."""
    files = [*user_files(), f"{common}/config"]
    own = Settings(parse(read_small(files[-1])))
    if own.flag("extensions.worktreeconfig"):
        files.append(f"{git_dir}/config.worktree")
    if git_dir != common:
        top = os.path.dirname(pointer(git_dir, "gitdir"))
    else:
        top = "" if own.flag("core.bare") else os.path.join(git_dir, own.get("core.worktree", ".."))
    return load(files, git_dir, top, extra=environment_pairs())


def user_files() -> list[str]:
    """The config files of the system and global scopes."""
    files = []
    if not environment_flag("GIT_CONFIG_NOSYSTEM"):
        files.append(os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
    given = os.environ.get("GIT_CONFIG_GLOBAL")
    files += [xdg_file("config"), expand("~/.gitconfig")] if given is None else [given]
    return [os.path.abspath(file) for file in files if file]


def xdg_file(name: str) -> str:
    return f"{os.environ.get('XDG_CONFIG_HOME') or expand('~/.config')}/git/{name}"


def environment_flag(name: str) -> bool:
    return _boolean(os.environ.get(name, ""), False)


def environment_pairs() -> list[Pair]:
    """The settings that GIT_CONFIG_COUNT gives."""
    count = os.environ.get("GIT_CONFIG_COUNT", "")
    pairs: list[Pair] = []
    for index in range(int(count) if count.isdecimal() else 0):
        if not (key := os.environ.get(f"GIT_CONFIG_KEY_{index}")):
            break
        key = ".".join(part for part in split_key(key) if part is not None)
        pairs.append((key, os.environ.get(f"GIT_CONFIG_VALUE_{index}", "")))
    return pairs


def expand(path: str) -> str:
    """A setting's value as a path."""
    return os.path.expanduser(path.removeprefix(":(optional)"))


def included_file(file: str, key: str, value: str | None) -> str:
    """The file that a setting in `file` includes under some condition or none; otherwise nothing."""
    if value and (key == "include.path" or (key.startswith("includeif.") and key.endswith(".path"))):
        return os.path.join(os.path.dirname(file), expand(value))
    return ""


def load(
    files: list[str],
    git_dir: str,
    top: str,
    *,
    extra: Iterable[Pair] = (),
    read: Callable[[str], bytes] = read_small,
    more_urls: Callable[[], list[str]] = list,
) -> Settings:
    """The settings in `files` and then in `extra`, with the includes whose conditions hold for a
    git directory and the top of its working tree."""
    sources = [*((file, parse(read(file))) for file in files), ("", list(extra))]
    urls: list[str] | None = None

    def holds(condition: str, file: str) -> bool:
        nonlocal urls
        kind, _, pattern = condition.partition(":")
        if kind in ("gitdir", "gitdir/i"):
            return _in_folder(git_dir, pattern, file, fold_case=kind == "gitdir/i")
        if kind in ("worktree", "worktree/i") and top:
            return _in_folder(os.path.realpath(top), pattern, file, fold_case=kind == "worktree/i")
        if kind == "onbranch":
            branch = re.match(rb"ref:\s*refs/heads/(\S+)", read_small(f"{git_dir}/HEAD", _MAX_PATTERN))
            return branch is not None and _matches(pattern, [os.fsdecode(branch[1])])
        if kind == "hasconfig" and pattern.startswith("remote.*.url:"):
            if urls is None:
                urls = []  # the files that such a condition includes may not add a URL
                urls = [*remote_urls(_with_includes(sources, read, holds)), *more_urls()][:_MAX_URLS]
            return _matches(pattern.partition(":")[2], urls, folder=False)
        return False

    return Settings(_with_includes(sources, read, lambda *given: bool(git_dir) and holds(*given)))


def remote_urls(pairs: Iterable[Pair]) -> list[str]:
    return [value for key, value in pairs if value and key.startswith("remote.") and key.endswith(".url")]


def _with_includes(
    sources: list[tuple[str, list[Pair]]], read: Callable[[str], bytes], holds: Callable[[str, str], bool]
) -> Iterator[Pair]:
    includes, room = _MAX_INCLUDES, MAX_FILE

    def follow(file: str, pairs: list[Pair], depth: int) -> Iterator[Pair]:
        nonlocal includes, room
        for key, value in pairs:
            yield key, value
            other = included_file(file, key, value)
            if os.path.isabs(other) and depth < _MAX_DEPTH and includes > 0 and room > 0:
                includes -= 1
                condition = split_key(key)[1]
                if key == "include.path" or (condition and holds(condition, file)):
                    data = read(other)
                    room -= len(data)
                    yield from follow(other, parse(data), depth + 1)

    for file, pairs in sources:
        yield from follow(file, pairs, 0)


def _in_folder(folder: str, pattern: str, file: str, fold_case: bool) -> bool:
    if pattern.startswith("~/"):
        pattern = os.path.realpath(expand("~")).rstrip("/") + pattern[1:]
    elif pattern.startswith("./"):
        pattern = re.sub(r"[*?[\\]", r"\\\g<0>", os.path.dirname(os.path.realpath(file))) + pattern[1:]
    elif not (pattern := expand(pattern)).startswith("/"):
        pattern = f"**/{pattern}"
    case = str.lower if fold_case else str
    return _matches(case(pattern), {case(folder), case(os.path.realpath(folder))})


def _matches(pattern: str, texts: Iterable[str], folder: bool = True) -> bool:
    """Whether git's wildcards match any text. With `folder`, a final slash covers all that is beneath."""
    from ..._policy.patterns import Patterns, as_bytes

    def framed(path: str, wildcard: str | None = None) -> str:
        """An ignore pattern cannot have an empty name, as URLs and absolute paths do."""
        return as_bytes("/".join(name if name == wildcard else f"<{name}>" for name in path.split("/")))

    short = [text for text in texts if len(pattern) + len(text) <= _MAX_PATTERN]
    if not short:
        return False
    rule = Patterns(["/" + framed(f"{pattern}**" if folder and pattern.endswith("/") else pattern, "**")])
    return any(rule.match(framed(text), False) for text in short)


def _boolean(value: str, default: bool) -> bool:
    value = value.lower()
    if value.removeprefix("-").isdecimal():
        return bool(value.strip("-0"))
    return value in ("true", "yes", "on") or (default and value not in ("false", "no", "off", ""))
