"""Reads an image's layers and settings from its JSON documents, all of which are untrusted."""

from __future__ import annotations

import json
import os
import posixpath
import re
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from .._base.errors import PolicyError, SetupError, UnsupportedError
from .._base.units import format_size
from .._base.wording import show
from .._policy.converters import environment
from .._policy.image_reference import DIGEST
from .._policy.paths import system_string
from .._policy.seccomp.calls import ARCH_ALIASES
from .._policy.values import Origin
from .bounds import MAX_LAYERS
from .names import MAX_DOCUMENT
from .streams import CHUNK, Readable, digest_of, require_digest

_Value = TypeVar("_Value")

_BASELINE_VARIANTS = (None, "", "v1", "v8")  # what every processor of the architecture runs
_MAX_NESTING = 4
_MAX_BRACKETS = 100_000  # parsed, each list or object takes 25 times its shortest text


class Blob(NamedTuple):
    """A layer or a document of an image."""

    location: str  # its digest, or its file in an archive of Docker's older format
    digest: str | None
    size: int


class Recipe(NamedTuple):
    """All that is known of an image before its layers are read."""

    digest: str
    id: str
    env: dict[str, str]
    working_dir: str | None
    layers: list[tuple[Blob, str]]  # each with the digest of its uncompressed tar
    config: bytes


class Source(Protocol):
    """Where an image is read from: a registry, a layout or an archive."""

    def recipe(self) -> Recipe: ...

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]: ...

    def open_manifest(self, blob: Blob) -> AbstractContextManager[Readable]: ...

    def close(self) -> None: ...


def follow(source: Source, data: bytes, digest: str) -> Recipe:
    """Go from a verified index or manifest to the image for this machine."""
    for _ in range(_MAX_NESTING):
        document = parse(data, dict, "the manifest")
        if document.get("schemaVersion") == 1:
            raise UnsupportedError("its manifest has Docker's retired schema 1: push it with a newer tool")
        if "manifests" not in document:
            layers = [descriptor(layer) for layer in listed_layers(document, "layers")]
            config = descriptor(document.get("config"))
            return make_recipe(read_verified(source.open_blob(config), config), layers, digest)
        chosen = descriptor(for_this_machine(objects(document, "manifests")))
        data = read_verified(source.open_manifest(chosen), chosen)
    raise SetupError(f"its indexes are nested more than {_MAX_NESTING} deep")


def make_recipe(data: bytes, layers: list[Blob], digest: str | None) -> Recipe:
    config = parse(data, dict, "the configuration")
    if "rootfs" not in config:
        raise PolicyError("it is some other kind of artifact than a container image")
    if not _runs_here(config):
        raise _wrong_platform([config])
    contents = [_digest(item) for item in field(field(config, "rootfs", dict), "diff_ids", list, [])]
    if len(contents) != len(layers):
        raise SetupError(f"its manifest lists {len(layers)} layers, and its configuration {len(contents)}")
    env, working_dir = _settings(field(config, "config", dict, {}))
    own = digest_of(data)
    pairs = list(zip(layers, contents, strict=True))
    return Recipe(digest or own, own.partition(":")[2], env, working_dir, pairs, data)


def listed_layers(manifest: dict[str, Any], key: str) -> list[object]:
    layers = field(manifest, key, list, [])
    if len(layers) > MAX_LAYERS:
        raise SetupError(f"it has more than the limit of {MAX_LAYERS} layers")
    return layers


def for_this_machine(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The entry of an index that suits this machine best. One that names no platform is the last resort."""
    platforms = [field(entry, "platform", dict, {}) for entry in entries]
    ranked = [
        (not platform, platform.get("variant") not in _BASELINE_VARIANTS, position)
        for position, platform in enumerate(platforms)
        if _runs_here(platform)
    ]
    if not ranked:
        raise _wrong_platform(platforms) if entries else SetupError("its index lists no image")
    return entries[min(ranked)[2]]


def descriptor(value: object) -> Blob:
    if not isinstance(value, dict):
        raise SetupError(f"its manifest has {show(value)} in place of a descriptor")
    digest = _digest(value.get("digest"))
    return Blob(digest, digest, field(value, "size", int))


def read_verified(opened: AbstractContextManager[Readable], blob: Blob) -> bytes:
    data = read_document(opened)
    if blob.digest:
        require_digest(digest_of(data, blob.digest.partition(":")[0]), blob.digest)
    return data


def read_document(opened: AbstractContextManager[Readable]) -> bytes:
    data = b""
    with opened as stream:
        while chunk := stream.read(CHUNK):
            data += chunk
            if len(data) > MAX_DOCUMENT:
                raise SetupError(
                    f"one of its documents is larger than the limit of {format_size(MAX_DOCUMENT)}"
                )
    return data


def parse(data: bytes, kind: type[_Value], what: str) -> _Value:
    if data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
        raise SetupError(f"{what} has more than the limit of {_MAX_BRACKETS} lists and objects")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, kind):
        raise SetupError(f"{what} is malformed: {show(document)}")
    return document


def field(document: dict[str, Any], key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
    value = document.get(key)
    if value is None:  # Go writes null for an empty list
        value = default
    if not isinstance(value, kind):
        raise SetupError(f"its {key} is malformed: {show(value)}")
    return value


def objects(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = field(document, key, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise SetupError(f"its {key} is malformed: {show(items)}")
    return items


def _settings(config: dict[str, Any]) -> tuple[dict[str, str], str | None]:
    pairs = (item.split("=", 1) for item in field(config, "Env", list, []) if isinstance(item, str))
    try:
        env = environment({pair[0]: pair[1] for pair in pairs if len(pair) == 2}, Origin("Env"))
        folder = system_string(field(config, "WorkingDir", str, ""), "WorkingDir", 4094)
    except PolicyError as error:
        raise SetupError(f"its configuration is malformed: {error}") from None
    return dict(env), posixpath.normpath("/" + folder.lstrip("/")) if folder else None


def _digest(value: object) -> str:
    # It becomes part of a path or an address.
    if not isinstance(value, str) or not re.fullmatch(DIGEST, value):
        raise SetupError(f"{show(value)} is not a SHA-256 or SHA-512 digest")
    return value


def architecture_here() -> str:
    machine = os.uname().machine
    return ARCH_ALIASES.get(machine, machine)


def _runs_here(platform: dict[str, Any]) -> bool:
    system, architecture = platform.get("os"), platform.get("architecture")
    return system in (None, "", "linux") and architecture in (
        None,
        "",
        architecture_here(),
        os.uname().machine,
    )


def _wrong_platform(platforms: list[dict[str, Any]]) -> UnsupportedError:
    offered = sorted({f"{platform.get('os')}/{platform.get('architecture')}" for platform in platforms})
    return UnsupportedError(
        f"it is built for {show(', '.join(offered))}, not for linux/{architecture_here()}"
    )
