"""Reads and writes the small files of /proc and /sys, in as few system calls as possible."""

from __future__ import annotations

import os

_CHUNK = 1 << 16


def read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        chunks = []
        while chunk := os.read(fd, _CHUNK):
            chunks.append(chunk)
        return os.fsdecode(b"".join(chunks))
    finally:
        os.close(fd)


def read_or(path: str, default: str = "") -> str:
    try:
        return read(path)
    except OSError:
        return default


def write(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def field(text: str, name: str) -> int:
    """The number after `name` in a table such as memory.events or /proc/PID/status; 0 if it has none."""
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else 0


def stat_fields(text: str) -> list[str]:
    """The fields of /proc/PID/stat from the state on. The name before them may hold anything."""
    return text.rpartition(")")[2].split()
