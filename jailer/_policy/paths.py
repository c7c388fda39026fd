"""Paths in a policy, checked as text. Nothing here looks at the disk."""

from __future__ import annotations

import os

from .._base.errors import PolicyError
from .._base.wording import show

_PATH_MAX = 4096
_KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")


def system_string(value: object, name: str, max_bytes: int) -> str:
    """A string that can be handed to the kernel. Errors leave the value out, since it may be a secret."""
    if not isinstance(value, str):
        raise PolicyError(f"{name} must be a string, not {type(value).__name__}")
    if "\0" in value:
        raise PolicyError(f"{name} holds a NUL character, which the kernel cannot take")
    try:
        size = len(value) if value.isascii() else len(os.fsencode(value))
    except UnicodeEncodeError:
        raise PolicyError(f"{name} holds a character that this system's encoding cannot express") from None
    if size > max_bytes:
        raise PolicyError(f"{name} is {size} bytes long, and the kernel takes at most {max_bytes}")
    return str.__str__(value)  # a plain str, whatever the subclass


def host_path(value: object, name: str, base: str | None = None) -> str:
    """An absolute host path. A relative one starts from `base`, or else from the working directory."""
    path = _path_text(value, name)
    if path.startswith("~"):
        path = os.path.expanduser(path)
        if path.startswith("~"):
            raise PolicyError(
                f"{name}: no home folder is known for {show(path)}; to name a file, put ./ before it"
            )
    if not path.startswith("/"):
        try:
            path = os.path.join(base or os.getcwd(), path)
        except OSError as error:
            raise PolicyError(
                f"{name}: {show(path)} is relative, and the working directory is gone: give an absolute path"
            ) from error
    return _normalise(path)


def jail_path(value: object, name: str) -> str:
    """An absolute path in the jail at which a host path may be mounted."""
    path = _path_text(value, name)
    if not path.startswith("/"):
        raise PolicyError(f"{name} must be an absolute path inside the jail, not {show(path)}")
    path = _normalise(path)
    if path == "/":
        raise PolicyError(f"{name} cannot be /: name a folder below it, or use rootfs to replace the root")
    if f"{path}/".startswith(_KERNEL_FOLDERS) and not path.startswith("/dev/shm/"):
        raise PolicyError(
            f"{name} cannot be {show(path)}: the jail has a /proc, /sys and /dev of its own, "
            "so choose a place outside them or below /dev/shm"
        )
    return path


def _path_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        if not isinstance(value, os.PathLike):
            raise PolicyError(f"{name} must be a path, not {show(value)}")
        value = os.fsdecode(value)
    if not value:
        raise PolicyError(f'{name} is an empty path: write "." for the current folder')
    return system_string(value, name, _PATH_MAX - 1)


def _normalise(path: str) -> str:
    # normpath keeps two leading slashes, as POSIX asks; Linux reads them as one.
    return "/" + os.path.normpath(path).lstrip("/")
