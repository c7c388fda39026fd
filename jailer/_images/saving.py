"""Writes a stored image as an OCI archive."""

from __future__ import annotations

import json
import os
import tarfile
from typing import Any, BinaryIO

from .._base.errors import SetupError
from .._policy.image_reference import Reference
from .blobs import Layer, blob_folder, open_data, stored_layer
from .folders import Image
from .streams import CHUNK, Checked, digest_of

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"


def manifest_of(config: bytes, layers: list[Layer]) -> bytes:
    return _document(
        mediaType=_MANIFEST,
        config=_descriptor("application/vnd.oci.image.config.v1+json", digest_of(config), len(config)),
        layers=[
            _descriptor(f"{_LAYER}+{layer.compression}".rstrip("+"), layer.digest, layer.size)
            for layer in layers
        ],
    )


def write_archive(image: Image, name: Reference | None, out: BinaryIO) -> None:
    """`out` need not be seekable."""
    layers = [stored_layer(image.folders, diff_id) for diff_id in image.diff_ids]
    with open(f"{image.folder}/config.json", "rb") as file:
        config = file.read()
    if digest_of(config) != f"sha256:{image.id}":
        raise SetupError("its stored configuration is damaged: pull or build the image again")
    manifest = manifest_of(config, layers)
    listed = _descriptor(_MANIFEST, digest_of(manifest), len(manifest))
    if name:
        keys = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
        listed["annotations"] = dict.fromkeys(keys, str(name))
    documents = {
        "oci-layout": b'{"imageLayoutVersion":"1.0.0"}',
        "index.json": _document(mediaType="application/vnd.oci.image.index.v1+json", manifests=[listed]),
        _member(digest_of(manifest)): manifest,
        _member(digest_of(config)): config,
    }
    algorithms = {"sha256", *(layer.digest.partition(":")[0] for layer in layers)}
    for folder in ("blobs", *(f"blobs/{algorithm}" for algorithm in sorted(algorithms))):
        out.write(_header(folder, None))
    for member, data in documents.items():
        out.write(_header(member, len(data)) + data + _padding(len(data)))
    for layer in dict.fromkeys(layers):
        out.write(_header(_member(layer.digest), layer.size))
        with open_data(blob_folder(image.folders.blobs, layer.diff_id), layer) as blob:
            checked = Checked(blob, layer.digest, lambda count: None)
            while data := checked.read(CHUNK):
                out.write(data)
            checked.verify()
        out.write(_padding(layer.size))
    out.write(bytes(2 * tarfile.BLOCKSIZE))


def _document(**fields: Any) -> bytes:
    return json.dumps({"schemaVersion": 2, **fields}, separators=(",", ":")).encode()


def _descriptor(media_type: str, digest: str, size: int) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest, "size": size}


def _member(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _header(name: str, size: int | None) -> bytes:
    """None is the size of a folder. skopeo gives each member its owner, and fails where it may not."""
    entry = tarfile.TarInfo(name)
    entry.uid, entry.gid, entry.size = os.geteuid(), os.getegid(), size or 0
    if size is None:
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
    return entry.tobuf(tarfile.PAX_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
