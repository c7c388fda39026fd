"""The end of a failed command's output, cut to a size that is cheap to search."""

from __future__ import annotations

import errno
import functools
import re

from ..facts import Facts, as_text

_SEARCHED = 16_384  # characters of each stream
_LONGEST_LINE = 1024
_NAMES_TRIED = 8
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
# Only these characters are ever repeated in a hint.
_NAME = r"[\w./+@-]{1,255}"
_ABSOLUTE = re.compile(r"(?<![\w./+@~-])/[\w./+@-]{1,255}", re.ASCII)
_NO_FILE = re.compile(
    r"no such file|enoent|not found|not exist|n't exist|(?:cannot|can't|could not|couldn't|unable to|"
    r"failed to) (?:find|open|read|load|access|locate|stat|cd)|notfound|nosuchfile|is missing"
    r"|bad interpreter",
    re.IGNORECASE,
)
_NO_PROGRAM = [
    re.compile(pattern, re.ASCII | re.MULTILINE)
    for pattern in (
        rf"(?:^|: )({_NAME}): (?:[Cc]ommand not found|cannot execute: required file not found)$",
        rf"(?:\d|sh|exec): ({_NAME}): not found$",  # dash and busybox
        rf": ({_NAME}): [^:\n]{{1,255}}: bad interpreter",
        rf"command not found: ({_NAME})$",  # zsh
        rf"^jailer: ({_NAME}) leads to ",  # a venv's Python, after its `activate`
        r"(?:sh: line \d+|^\S{0,32}sh|^\S{0,32}env|^g?make(?:\[\d+\])?|^xargs|failed to run command):? "
        rf"['\u2018]?({_NAME})['\u2019]?: No such file",
        rf"in _execute_child\n.*\nFileNotFoundError: .{{1,40}}: '({_NAME})'$",  # Python
        rf"spawn(?:Sync)? ({_NAME}) ENOENT",  # Node
        rf'exec: "({_NAME})": executable file not found',  # Go
        rf"fork/exec ({_NAME}): no such file",
        rf'Cannot run program "({_NAME})".{{0,300}}error=2,',  # Java
    )
]


class Clues:
    """What a failed command said, and the names in it."""

    def __init__(self, result: Facts) -> None:
        self.result, self.context = result, result.context
        text = "\n".join(as_text(stream[-_SEARCHED:]) for stream in (result.stdout, result.stderr) if stream)
        self.lines = [line[:_LONGEST_LINE].rstrip("\r") for line in _COLOUR.sub("", text).split("\n")]
        self.text = "\n".join(self.lines)

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.text, re.MULTILINE) is not None

    def lines_with(self, pattern: str | re.Pattern[str]) -> list[str]:
        """The last few lines that match, the latest first."""
        search = re.compile(pattern).search
        return [line for line in reversed(self.lines) if search(line)][:_NAMES_TRIED]

    @functools.cached_property
    def missing_programs(self) -> list[str]:
        """As they were written in the command: a name, or a path."""
        if self.result.exec_errno == errno.ENOENT:
            return [self.context.program]
        found = [match for pattern in _NO_PROGRAM for match in pattern.finditer(self.text)]
        found.sort(key=lambda match: -match.start())
        return [*dict.fromkeys(match[1] for match in found)][:_NAMES_TRIED]

    def lacks(self, *programs: str) -> bool:
        return any(name.rpartition("/")[2] in programs for name in self.missing_programs)

    @functools.cached_property
    def lines_of_missing_files(self) -> list[str]:
        return self.lines_with(_NO_FILE)

    @functools.cached_property
    def missing_paths(self) -> list[str]:
        paths = (path for line in self.lines_of_missing_files for path in reversed(absolute_paths(line)))
        return [*dict.fromkeys(paths)][:_NAMES_TRIED]


def absolute_paths(line: str) -> list[str]:
    return [path.rstrip(".") for path in _ABSOLUTE.findall(line)]
