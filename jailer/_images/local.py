"""Images on disk: OCI layouts, and the archives that `docker save` and `podman save` write."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from .._base.errors import PolicyError, SetupError
from .._base.wording import show
from .._policy.image_reference import parse_reference
from . import manifests
from .bounds import MAX_ARCHIVE_ENTRIES, MAX_LINKS_FOLLOWED, Budget, Effort
from .manifests import Blob, Recipe, field, parse, read_document, read_verified
from .names import split_path
from .streams import CHUNK, Damaged, Readable, decompressed
from .tar import TarReader

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_ATTACHMENT_ANNOTATIONS = ("io.containerd.manifest.subject", "vnd.docker.reference.digest")
_IMAGE_TYPES = (
    None,
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_SIGNATURE_TAG = r"(?:^|:)sha256-[0-9a-f]{64}(?:\.[a-z]+)?$"  # for registries that cannot list referrers
_MAX_MEMBER_NAME = 1024
_MAX_NAMES = 10_000


class LocalSource:
    """Reads one image from a layout or an archive."""

    def __init__(self, name: str, scratch: str) -> None:
        path, self._tag = split_path(name)
        self._files = _Folder(path) if os.path.isdir(path) else _Archive(path, scratch)

    def close(self) -> None:
        self._files.close()

    def recipe(self) -> Recipe:
        if self._files.size("index.json") is not None:
            index = parse(read_document(self._files.open("index.json")), dict, "index.json")
            if entries := manifests.objects(index, "manifests"):
                return self._from_index(entries)
        if isinstance(self._files, _Archive) and self._files.size("manifest.json") is not None:
            return self._from_docker_manifest()
        raise PolicyError("it holds no image: give what `docker save` writes, not `docker export`")

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        return self._files.open(f"blobs/{blob.digest.replace(':', '/')}" if blob.digest else blob.location)

    open_manifest = open_blob

    def _from_index(self, entries: list[dict[str, Any]]) -> Recipe:
        entries = [entry for entry in entries if not _is_attachment(entry)] or entries
        names = [_names(entry) for entry in entries]
        entries = self._select(entries, names)
        if len({str(entry.get("digest")) for entry in entries if "platform" not in entry}) > 1:
            raise _several(names)
        chosen = manifests.descriptor(manifests.for_this_machine(entries))
        return manifests.follow(self, read_verified(self.open_blob(chosen), chosen), chosen.location)

    def _from_docker_manifest(self) -> Recipe:
        listed = parse(read_document(self._files.open("manifest.json")), list, "manifest.json")
        entries = manifests.objects({"manifest.json": listed}, "manifest.json")
        names = [[str(tag) for tag in field(entry, "RepoTags", list, [])] for entry in entries]
        entries = self._select(entries, names)
        if len(entries) != 1:
            raise _several(names) if entries else PolicyError("it holds no image")
        config_file = field(entries[0], "Config", str)
        # This format states the configuration's digest only in the file's name.
        named = re.search(r"([0-9a-f]{64})(\.json)?$", config_file)
        config = Blob(config_file, f"sha256:{named[1]}" if named else None, 0)
        files = map(str, manifests.listed_layers(entries[0], "Layers"))
        layers = [Blob(file, None, self._files.size(file) or 0) for file in files]
        return manifests.make_recipe(read_verified(self._files.open(config_file), config), layers, None)

    def _select(self, entries: list[dict[str, Any]], names: list[list[str]]) -> list[dict[str, Any]]:
        """The entries with the tag that was asked for. Without one, all must be the same image."""
        if sum(map(len, names)) > _MAX_NAMES:
            raise SetupError(f"it has more than the limit of {_MAX_NAMES} names")
        chosen = list(zip(entries, names, strict=True))
        if (tag := self._tag) is not None:
            exact = [(entry, own) for entry, own in chosen if tag in own]
            chosen = exact or [(entry, own) for entry, own in chosen if any(_means(tag, n) for n in own)]
            if not chosen:
                raise PolicyError(f"it holds no image called {show(tag)}; it has {_listing(names)}")
        named = [(str(entry.get("digest")), own[0]) for entry, own in chosen if own]
        if len({name for _, name in named}) > 1 and len({digest for digest, _ in named}) > 1:
            raise _several(names)
        return [entry for entry, _ in chosen]


def _names(entry: dict[str, Any]) -> list[str]:
    annotations = field(entry, "annotations", dict, {})
    return [field(annotations, key, str) for key in _NAME_ANNOTATIONS if key in annotations]


def _is_attachment(entry: dict[str, Any]) -> bool:
    """Whether an entry of an index is an attestation, a signature or some other thing that is no image."""
    return (
        any(key in field(entry, "annotations", dict, {}) for key in _ATTACHMENT_ANNOTATIONS)
        or entry.get("artifactType") not in _IMAGE_TYPES
        or any(re.search(_SIGNATURE_TAG, name) for name in _names(entry))
    )


def _means(asked: str, name: str) -> bool:
    """Whether two names agree, where either may leave out its registry, "library/" or ":latest"."""
    try:
        one, other = parse_reference(asked), parse_reference(name)
    except PolicyError:
        return False
    return (
        (one.registry == other.registry or None in (one.registry, other.registry))
        and one.repository.removeprefix("library/") == other.repository.removeprefix("library/")
        and one.version == other.version
    )


def _several(names: list[list[str]]) -> PolicyError:
    return PolicyError(f"it holds several images: choose one as PATH:NAME; it has {_listing(names)}")


def _listing(names: list[list[str]]) -> str:
    return ", ".join(map(show, sorted({own[0] for own in names if own})[:20])) or "no names"


class _Folder:
    """The files of an OCI layout that is a folder."""

    def __init__(self, path: str) -> None:
        self._path = path

    def close(self) -> None:
        """Nothing is held open between reads."""

    def size(self, name: str) -> int | None:
        path = f"{self._path}/{name}"
        return os.path.getsize(path) if os.path.isfile(path) else None

    def open(self, name: str) -> AbstractContextManager[Readable]:
        if self.size(name) is None:  # opening a FIFO would wait for ever
            raise SetupError(f"its file {name} is missing, or is no regular file")
        return open(f"{self._path}/{name}", "rb", buffering=0)


class _Archive:
    """Reads members where they lie. Only a compressed archive is copied, to a file that has no name."""

    def __init__(self, path: str, scratch: str) -> None:
        if not os.path.isfile(path):
            raise PolicyError("it is a pipe, socket or device: save the archive to a file first")
        with contextlib.ExitStack() as stack:
            file: io.BufferedReader[Any] = stack.enter_context(open(path, "rb"))
            budget = Budget()
            stream = decompressed(file, budget.effort)
            if stream is not file:
                copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                while data := stream.read(CHUNK):
                    budget.add_bytes(len(data))
                    copy.write(data)
                copy.seek(0)
                file = stack.enter_context(open(copy.fileno(), "rb", closefd=False))
            self._descriptor = file.fileno()
            try:
                self._members = dict(_index(file, budget.effort))
            except Damaged as error:
                raise SetupError(f"it cannot be read as an image archive: {error}") from None
            self.close = stack.pop_all().close

    def size(self, name: str) -> int | None:
        place = self._find(name)
        return None if place is None else place[1]

    def open(self, name: str) -> AbstractContextManager[Readable]:
        place = self._find(name)
        if place is None:
            raise SetupError(f"its file {show(name)} is missing")
        return contextlib.nullcontext(_Slice(self._descriptor, *place))

    def _find(self, name: str) -> tuple[int, int] | None:
        # Docker writes a layer that occurs twice as a link.
        for _ in range(MAX_LINKS_FOLLOWED):
            member = self._members.get(posixpath.normpath(name))
            if not isinstance(member, str):
                return member
            name = member
        return None


def _index(file: io.BufferedReader[Any], effort: Effort) -> Iterator[tuple[str, tuple[int, int] | str]]:
    """Each member's name, with its offset and size, or with the name that it links to."""
    length = os.fstat(file.fileno()).st_size
    for count, entry in enumerate(TarReader(file, effort)):
        if count >= MAX_ARCHIVE_ENTRIES:
            raise Damaged(f"it has over {MAX_ARCHIVE_ENTRIES} files: use `docker save`, not `docker export`")
        name = posixpath.normpath(entry.name)
        if len(name) + len(entry.linkname) > _MAX_MEMBER_NAME:
            continue
        if entry.isreg():
            if entry.offset_data + entry.size > length:
                raise Damaged(f"it is cut short, in {show(name)}")
            yield name, (entry.offset_data, entry.size)
        elif entry.issym():
            yield name, posixpath.join(posixpath.dirname(name), entry.linkname)
        elif entry.islnk():
            yield name, entry.linkname


class _Slice:
    """Reads one member of an archive, given its offset and size."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._descriptor = descriptor
        self._offset = offset
        self._end = offset + size

    def read(self, size: int, /) -> bytes:
        data = os.pread(self._descriptor, min(size, self._end - self._offset), self._offset)
        self._offset += len(data)
        return data
