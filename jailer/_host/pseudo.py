"""Reads and writes the small files of /proc and /sys, in as few system calls as possible."""

from __future__ import annotations

import errno
import io
import os

from .._base.descriptors import own

_CHUNK = 1 << 16


def read(path: str) -> str:
    with io.FileIO(path) as file:  # which needs no extension, so that `doctor` works without one
        chunks = []
        while chunk := file.read(_CHUNK):
            chunks.append(chunk)
        return os.fsdecode(b"".join(chunks))


def read_or(path: str, default: str = "") -> str:
    try:
        return read(path)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # which says nothing about the file
            raise
        return default


def write(path: str, text: str) -> None:
    with own(os.open, path, os.O_WRONLY) as fd:
        os.write(fd, text.encode())


def field(text: str, name: str) -> int:
    """The number after `name` in a table such as memory.events or /proc/PID/status; 0 if it has none."""
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else 0


def stat_fields(text: str) -> list[str]:
    """The fields of /proc/PID/stat from the state on. The name before them may hold anything."""
    return text.rpartition(")")[2].split()
