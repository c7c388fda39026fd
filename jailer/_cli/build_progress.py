"""Shows the steps of a build, and what their commands print."""

from __future__ import annotations

import codecs
import contextlib
import re
import sys

from .._build.progress import Progress
from .messages import harmless

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_MAX_STEP = 200


class ShownProgress(Progress):
    """On stderr. A command's lines stand behind a bar, so that they cannot pass for jailer's."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_in_line = False

    def step(self, number: int, total: int, text: str, *, cached: bool) -> None:
        self.end_line()
        text = text if len(text) <= _MAX_STEP else text[: _MAX_STEP - 3] + "..."
        _write(f"[{number}/{total}] {harmless(text)}{' (cached)' if cached else ''}\n")

    def output(self, data: bytes) -> None:
        text = re.sub(r"\r+\n?", "\n", _COLOURS.sub("", self._decoder.decode(data)))
        shown = []
        for line in re.findall(r".*\n|.+", text):
            shown.append(("" if self._is_in_line else "| ") + harmless(line, keep="\n\t"))
            self._is_in_line = not line.endswith("\n")
        _write("".join(shown))

    def end_line(self) -> None:
        if self._is_in_line:
            self.output(b"\n")


def _write(text: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()
