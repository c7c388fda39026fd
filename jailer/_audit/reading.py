"""Reading a record and checking its chain, one bounded line at a time."""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

from .._base.errors import PolicyError
from .record import MAX_LINE, SEAL_SIZE, SUFFIX, VERSION, seal
from .terminal import harmless

_SEALED = re.compile(rb'"hash":"[0-9a-f]{64}"}.\Z')


def find_records(path: str) -> list[str]:
    """The path itself, or the records of a folder, oldest first."""
    if not os.path.isdir(path):
        return [path]
    try:
        names = sorted(name for name in os.listdir(path) if name.endswith(SUFFIX))
    except OSError as error:
        raise PolicyError(f"cannot list {harmless(path)}: {error.strerror}") from None
    if not names:
        raise PolicyError(f"{harmless(path)} holds no records (*{SUFFIX})")
    return [os.path.join(path, name) for name in names]


class Record:
    """`events()` yields each event that the chain vouches for, and leaves the verdict in the attributes."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.state: Literal["finished", "unfinished", "broken", "unreadable"] = "unfinished"
        self.problem = ""
        self.count = 0
        self.hash = ""  # of the last good line

    def events(self) -> Iterator[dict[str, Any]]:
        try:
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise _Unreadable("it is not a regular file")
            with open(self.path, "rb") as file:
                yield from self._read(file)
        except OSError as error:
            self.state, self.problem = "unreadable", str(error.strerror)
        except _Unreadable as error:
            self.state, self.problem = "unreadable", str(error)
        except _Broken as error:
            self.state, self.problem = "broken", f"line {self.count + 1} {error}"

    def verify(self, last_hash: str | None) -> None:
        """Reads to the end. With `last_hash`, a record that ends with another hash counts as broken."""
        for _ in self.events():
            pass
        is_intact = self.state in ("finished", "unfinished")
        if last_hash is not None and is_intact and self.hash != last_hash.strip().lower():
            self.state, self.problem = "broken", f"its last hash is {self.hash}, not the one given"

    def verdict(self) -> str:
        if self.state in ("broken", "unreadable"):
            return f"{self.state}: {self.problem}"
        events = "1 event" if self.count == 1 else f"{self.count} events"
        if self.state == "finished":
            return f"finished: {events}, last hash {self.hash}"
        return (
            f"unfinished: {events} and no end{self.problem}; the sandbox is still open, "
            "its caller was killed or could not write, or the last lines were removed"
        )

    def _read(self, file: BinaryIO) -> Iterator[dict[str, Any]]:
        while line := file.readline(MAX_LINE + 1):
            if self.state == "finished":
                raise _Broken("comes after the end")
            if len(line) > MAX_LINE:
                raise _Broken("is longer than any that jailer writes")
            start = b'{"seq":%d,' % self.count
            if not line.endswith(b"\n") and start.startswith(line[: len(start)]):  # a write was cut short
                if _SEALED.search(line):
                    raise _Broken("goes on after its hash: it was edited")
                self.problem = ", then part of a line"
                return
            event = self._check(line)
            self.count += 1
            self.hash = event["hash"]
            if event["event"] == "end":
                self.state = "finished"
            yield event

    def _check(self, line: bytes) -> dict[str, Any]:
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            event = None
        if not (isinstance(event, dict) and isinstance(event.get("event"), str) and "hash" in event):
            raise _Broken("is not an event of a jailer record")
        version = event.get("version")
        if self.count == 0 and type(version) is int and version > VERSION:
            raise _Unreadable(f"its format is newer than version {VERSION}: upgrade jailer")
        if event.get("seq") != self.count:
            raise _Broken("is out of sequence: a line was dropped, added or moved")
        if seal(self.hash.encode(), line[:-SEAL_SIZE])[1] != line[-SEAL_SIZE:]:
            if line.endswith(b"\r\n"):
                raise _Broken("ends in CRLF: a copy or a checkout has changed the line ends")
            raise _Broken("does not match its hash: it was edited, or comes from another record")
        if (event["event"] == "start" and version == VERSION) != (self.count == 0):
            raise _Broken("is misplaced: a record has one start, which is its first line")
        return event


class _Broken(Exception):
    """The line at hand is not what was written."""


class _Unreadable(Exception):
    """Nothing can be said about this file."""
