"""Reading git's small files on the host, among them those that hold a path: `.git`, `commondir`, `gitdir`."""

import os
import stat

from ..._base.descriptors import own

MAX_FILE = 4 << 20
MAX_POINTER = 8192


def read_small(path: str, limit: int = MAX_FILE) -> bytes:
    """The first `limit` bytes of a host file, or nothing if it is missing, unreadable or not regular."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # merely opening a device can have an effect
            return b""
        with own(os.open, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY) as descriptor:
            status = os.fstat(descriptor)
            return os.read(descriptor, min(limit, status.st_size)) if stat.S_ISREG(status.st_mode) else b""
    except (OSError, ValueError):
        return b""


def pointer_in(data: bytes, name: str = ".git", *, cut_at_nul: bool = False) -> str:
    """The path that a file called `name` holds, or "". A path with a NUL is refused, or cut as git does."""
    prefix = b"gitdir: " if name == ".git" else b""
    text, nul, _ = data.rstrip(b"\r\n").partition(b"\0")
    is_valid = text.startswith(prefix) and (cut_at_nul or not nul)
    return os.fsdecode(text.removeprefix(prefix)) if is_valid else ""


def pointer(folder: str, name: str) -> str:
    """The path that git would follow from such a file, with its links unresolved, or nothing."""
    target = pointer_in(read_small(f"{folder}/{name}", MAX_POINTER), name, cut_at_nul=True)
    return target and os.path.join(folder or "/", target)


def named_in(folder: str, name: str) -> str | None:
    """The real path that such a file names, if the file is well formed."""
    target = pointer_in(read_small(f"{folder}/{name}"), name)
    return os.path.realpath(os.path.join(folder, target)) if target else None
