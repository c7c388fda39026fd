"""The steps of a build that change files, with every variable expanded."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple


class Place(NamedTuple):
    """Where in the Dockerfile a step is."""

    line: int
    text: str


@dataclasses.dataclass(eq=False)
class Stage:
    """A FROM and what follows it. An image that `--from` names is a stage with no steps."""

    place: Place
    base: Stage | str | None  # a string names an image, and None is scratch
    settings: dict[str, Any]  # the "config" of the OCI configuration, as the stage leaves it
    variables: dict[str, str]  # its ENVs and ARGs
    is_known: bool  # False if the base image was not opened, so that those two lack what it sets
    steps: list[Step] = dataclasses.field(default_factory=list)
    author: str | None = None


class RunMount(NamedTuple):
    """One `RUN --mount`."""

    kind: Literal["bind", "cache", "tmpfs"]
    target: str
    source: str = "/"  # for a cache, its id
    origin: Stage | None = None  # None is the context
    mode: int = 0o755
    owner: tuple[int, int] = (0, 0)
    is_exclusive: bool = False  # a cache that one step has at a time


class Run(NamedTuple):
    place: Place
    argv: tuple[str, ...]
    script: str | None  # a here-document that starts with #!, whose path goes after argv
    env: tuple[tuple[str, str], ...]
    cwd: str
    user: str
    mounts: tuple[RunMount, ...]
    is_offline: bool


class Document(NamedTuple):
    """A here-document that is a source of COPY."""

    name: str
    content: str


class Download(NamedTuple):
    """A URL that is a source of ADD."""

    url: str
    checksum: str | None


class Copy(NamedTuple):
    """A COPY or an ADD."""

    place: Place
    sources: tuple[str | Document | Download, ...]
    destination: str  # absolute; it ends with a slash if it must be a folder
    origin: Stage | None  # None is the context
    chown: str | None
    chmod: str | None
    exclude: tuple[str, ...]
    keeps_parents: bool
    unpack: bool | None  # None unpacks local archives, and not downloaded ones


class MakeFolder(NamedTuple):
    """A WORKDIR."""

    place: Place
    path: str
    user: str


Step = Run | Copy | MakeFolder
