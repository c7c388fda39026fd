"""How an image is named: by a path, or by a reference to a registry. Nothing here looks at the disk."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._base.errors import PolicyError
from .._base.wording import show
from .paths import host_path
from .values import Origin

_ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.zst")
_MAX_REFERENCE = 600  # a name of 255 characters, a tag and the longest digest
_FIELD = Origin("image")

# The grammar of the OCI distribution specification. Compiled on first use, by the cache of the re module.
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]++(?:(?:\.|__?|-++)[a-z0-9]++)*+"
_REST = rf"({_PART}(?:/{_PART})*+)(?::([A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}}))?(?:@({DIGEST}))?"


class Reference(NamedTuple):
    """The parts of the name of an image in a registry."""

    registry: str | None  # None is Docker's default registry
    repository: str
    version: str  # a tag or a digest

    @property
    def pinned(self) -> bool:
        return ":" in self.version

    def __str__(self) -> str:
        name = f"{self.registry}/{self.repository}" if self.registry else self.repository
        return f"{name}{'@' if self.pinned else ':'}{self.version}"


def check_reference(value: object, origin: Origin = _FIELD) -> str:
    """An absolute path, which starts with "/", or a well-formed registry reference, which never does.

    A path is a path object, or a string that starts with "/", "." or "~" or ends like a tar file.
    """
    # In "app:v1.tar" the ending belongs to a tag.
    is_archive = isinstance(value, str) and value.endswith(_ARCHIVE_ENDINGS) and ":" not in value
    if not isinstance(value, str) or value.startswith(("/", ".", "~")) or is_archive:
        return host_path(value, origin.field, origin.folder)
    parse_reference(value, origin.field)
    return str.__str__(value)  # a plain str, whatever the subclass


def parse_reference(text: str, name: str = "image") -> Reference:
    """Split [REGISTRY/]REPOSITORY[:TAG][@DIGEST]. As in Docker, a digest overrules a tag."""
    first, slash, rest = text.partition("/")
    has_registry = bool(slash) and ("." in first or ":" in first or first == "localhost")
    match = re.fullmatch(_REST, rest if has_registry else text) if len(text) <= _MAX_REFERENCE else None
    if match is None or (has_registry and not re.fullmatch(_HOST, first)):
        # What stands before an "@" in the first part may be a password.
        shown = "a name with a login in it" if slash and re.match(r"(\w+://)?[^/]*@", text) else show(text)
        raise PolicyError(
            f"{name} must be a reference such as example.com/team/app:1.0 (in lower case, with no scheme), "
            f"or a path that starts with / or ./, not {shown}"
        )
    repository, tag, digest = match.groups()
    return Reference(first.lower() if has_registry else None, repository, digest or tag or "latest")
