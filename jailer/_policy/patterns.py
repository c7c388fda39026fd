"""Gitignore patterns, read as git reads them. Matching never takes exponential time.

Git compares bytes, so patterns and paths are strings with one character for each byte: see `as_bytes`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from .._base.errors import PolicyError
from .._base.wording import show

# Git's own classes, which no locale changes.
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_SPECIAL = re.compile(r"[*?\[\\]")
_TRAILING_SPACES = re.compile(r"((?: *+(?:[^\\ ]|\\.?))*+) *", re.DOTALL)
_NAMED_CLASS = re.compile(r"\[:([^\]]*):\]")
_ANY_FOLDERS = "(?:[^/]*+/)*?"
_MAX_LINE = 4096


class _Rule(NamedTuple):
    """One parsed line of an ignore file."""

    negated: bool
    folders_only: bool
    anchored: bool  # it is compared with the whole path, and not with the last name
    glob: str


class _NeverMatches(Exception):
    """Git drops such a pattern in silence. The argument says what is wrong with it."""


def as_bytes(text: str) -> str:
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


def lines_of(data: bytes) -> list[str]:
    """The lines of an ignore file."""
    lines = data.removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n")
    return [line.removesuffix("\r").partition("\0")[0] for line in lines if len(line) <= _MAX_LINE]


def check_pattern(pattern: str, field: str) -> None:
    """Refuses a pattern that no path can match."""
    try:
        if rule := _parse(as_bytes(pattern)):
            _translate(rule.glob)
    except _NeverMatches as error:
        raise PolicyError(f"{field}: {show(pattern)} can match nothing, because {error}") from None


class Patterns:
    """A list of patterns, of which the last that matches decides. Folders above a path are not looked at."""

    def __init__(self, lines: Iterable[str]) -> None:
        rules = [rule for line in lines if (rule := _parse(line))][::-1]
        self._for_folders = _runs(rules)
        self._for_files = _runs([rule for rule in rules if not rule.folders_only])

    def match(self, path: str, is_folder: bool) -> bool | None:
        """True if the path is excluded, False if a "!" pattern includes it, and None if nothing matches."""
        name = path[path.rfind("/") + 1 :]
        for run in self._for_folders if is_folder else self._for_files:
            if run.matches(path, name):
                return not run.negated
        return None

    def sift(self, prefix: str, names: list[str]) -> tuple[list[str], list[str]]:
        """For the files `prefix + name`, returns the names that "!" includes and those unmatched."""
        included: list[str] = []
        for run in self._for_files:
            rest = run.unmatched(prefix, names)
            if run.negated and len(rest) < len(names):
                included += set(names).difference(rest)
            names = rest
        return included, names


class _Run:
    """Neighbouring rules that all exclude or all include, so that their order does not matter."""

    def __init__(self, negated: bool, rules: Iterable[_Rule]) -> None:
        names, endings = set(), []
        of_names: list[str] = []
        of_paths: list[str] = []
        for rule in rules:
            if not rule.anchored and not _SPECIAL.search(rule.glob):
                names.add(rule.glob)
            elif not rule.anchored and rule.glob[0] == "*" and not _SPECIAL.search(rule.glob, 1):
                endings.append(rule.glob[1:])
            else:
                with contextlib.suppress(_NeverMatches):
                    (of_paths if rule.anchored else of_names).append(_translate(rule.glob))
        self.negated, self._names, self._endings = negated, names, tuple(endings)
        self._of_name = re.compile("|".join(of_names), re.DOTALL) if of_names else None
        self._of_path = re.compile("|".join(of_paths), re.DOTALL) if of_paths else None

    def matches(self, path: str, name: str) -> bool:
        return bool(
            name in self._names
            or name.endswith(self._endings)
            or (self._of_name and self._of_name.match(name))
            or (self._of_path and self._of_path.match(path))
        )

    def unmatched(self, prefix: str, names: list[str]) -> list[str]:
        if endings := self._endings:
            names = [name for name in names if not name.endswith(endings)]
        if not self._names.isdisjoint(names):
            names = [name for name in names if name not in self._names]
        if self._of_name:
            names = [*itertools.filterfalse(self._of_name.match, names)]
        if self._of_path:
            match = self._of_path.match
            names = [name for name in names if not match(prefix + name)]
        return names


class HidePatterns:
    """The patterns of `hide`. A path is hidden if git's reading of them matches it, or a looser one does.

    In the looser one, `?` and `[...]` stand for a character and not a byte, an unclosed `[` stands for
    itself, any trailing white space is dropped, `./a` means `/a`, and `a/**` takes in the folder `a`.
    """

    def __init__(self, patterns: tuple[str, ...]) -> None:
        loose = [_loosen(pattern) for pattern in patterns]
        for pattern, loosened in zip(patterns, loose, strict=True):
            check_pattern(pattern if "[:" in pattern else loosened, "hide")
        self._exact = Patterns(map(as_bytes, patterns))
        self._loose = Patterns(loose)
        self._whole_folders = Patterns(
            line for line in loose if line.endswith("/**") or re.fullmatch(r"!?(/?(\*\*/)+\*|\*\*?)", line)
        )

    def match(self, path: str, is_folder: bool) -> bool:
        return bool(
            self._exact.match(as_bytes(path), is_folder)
            or self._loose.match(path, is_folder)
            or (is_folder and self._whole_folders.match(f"{path}/", False))
        )


hide_patterns = functools.lru_cache(maxsize=16)(HidePatterns)


def _loosen(pattern: str) -> str:
    def plain(found: re.Match[str]) -> str:
        if found[1]:
            return "[" + re.sub(r"[\\\[]", r"\\\g<0>", found[1])
        return "\\[" if found[0] == "[" else found[0]

    pattern = pattern if pattern.endswith("\\ ") else pattern.rstrip()
    pattern = re.sub(r"/{2,}", "/", re.sub(r"(?:(?<=^)|(?<=^!)|(?<=/))\./(?=.)", "/", pattern))
    pattern = re.sub(r"\\.|\[([!^]?+\]?+[^\]/]*+\])?", plain, pattern)
    pattern = re.sub(r"(?<![^/!])\*{3,}(?![^/])", "*", pattern)
    if folder := re.fullmatch(r"(!?)/?(.+?)(?:/\*\*)+/", pattern):
        return f"{folder[1]}/{folder[2]}/"
    return pattern


def _runs(rules: list[_Rule]) -> list[_Run]:
    return [_Run(negated, run) for negated, run in itertools.groupby(rules, lambda rule: rule.negated)]


def _parse(line: str) -> _Rule | None:
    if line.endswith(" ") and (trimmed := _TRAILING_SPACES.fullmatch(line)):
        line = trimmed[1]
    if not line or line.startswith("#"):
        return None
    glob = line.removeprefix("!").removesuffix("/")
    return _Rule(line.startswith("!"), line.endswith("/"), "/" in glob, glob.removeprefix("/"))


def _translate(glob: str) -> str:
    """A regular expression whose atomic groups bound a match by the glob's length times the path's."""
    names = _split(glob)
    parts = [""]  # those between one "**" and the next
    for count, name in enumerate(names, 1):
        end = "/" if count < len(names) else r"\Z"
        if name == ["**"] and end == "/":
            parts.append("")
        elif name == ["**"]:
            parts[-1] += ".*"
        else:
            pieces = "".join("\0" if token in ("*", "**") else token for token in name).split("\0")
            pieces[-1] += end
            parts[-1] += pieces[0] + "".join(f"(?>[^/]*?{piece})" for piece in pieces[1:])
    return parts[0] + "".join(f"(?>{_ANY_FOLDERS}{part})" for part in parts[1:])


def _split(glob: str) -> list[list[str]]:
    """For each name in the pattern, its "*" and "**", and a regular expression for each other character."""
    names: list[list[str]] = [[]]
    at = 0
    while at < len(glob):
        start, (char, at) = at, _character(glob, at)
        if char == "/":
            if glob[start] == "\\" and names[-1] == ["**"]:  # git takes this for one folder or more
                names.insert(-1, ["*"])
            names.append([])
        elif glob[start] == "*":
            if names[-1][-1:] in (["*"], ["**"]):
                names[-1][-1] = "**"
            else:
                names[-1].append("*")
        elif glob[start] == "[":
            expression, at = _bracket(glob, at)
            names[-1].append(expression)
        else:
            names[-1].append("[^/]" if glob[start] == "?" else re.escape(char))
    if any(name in ([], [r"\."], [r"\.", r"\."]) for name in names):
        raise _NeverMatches('a name in it is empty, "." or "..". For a path at the top, write "/name"')
    return names


def _character(glob: str, at: int) -> tuple[str, int]:
    """The character at `at`, or the one that it escapes, and where the next begins."""
    if glob[at] == "\\":
        at += 1
    if at == len(glob):
        raise _NeverMatches("it ends with a backslash")
    return glob[at], at + 1


def _bracket(glob: str, at: int) -> tuple[str, int]:
    negated = glob.startswith(("!", "^"), at)
    if negated:
        at += 1
    members, previous = "", ""
    while at < len(glob):
        if glob[at] == "]" and members:
            return f"(?!/)[{'^' if negated else ''}{members}]", at + 1
        if glob[at] == "-" and previous and glob[at + 1 : at + 2] not in ("", "]"):
            last, at = _character(glob, at + 1)
            members += f"-{re.escape(last)}" if last > previous else ""
            previous = ""
        elif named := _NAMED_CLASS.match(glob, at):
            if named[1] not in _CLASSES:
                raise _NeverMatches(f"there is no class {show(named[0])}")
            members, previous, at = members + _CLASSES[named[1]], "", named.end()
        else:
            previous, at = _character(glob, at)
            members += re.escape(previous)
    raise _NeverMatches('a "[" is not closed')
