"""Layers as they came: reading one within the bounds, and keeping it in the store."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from .._base.errors import SetupError
from .bounds import Budget
from .store_layout import Folders
from .streams import CHUNK, Checked, Damaged, Readable, compression_of, decompressed
from .tar import TarReader
from .unpack import split_name

Consumer: TypeAlias = Callable[[TarReader], None]

MERGED = "-all"  # ends the name of a folder that holds a layer and all beneath it
_CHAIN_LENGTH = 26  # 130 bits, and short, since the names of all layers must fit in one page of mount options


class Layer(NamedTuple):
    """What layer.json says of a blob."""

    diff_id: str
    digest: str
    size: int
    compression: str
    content: int  # the bytes, and the entries, that count towards an image's limits
    entries: int
    files: int  # the bytes in its files


def chain_names(diff_ids: Iterable[str]) -> list[str]:
    """The name of each layer's folder in a view, the lowest first."""
    names, chain = [], b""
    for diff_id in diff_ids:
        chain = hashlib.sha256(chain + diff_id.encode()).digest()
        names.append(base64.b32encode(chain).decode().lower()[:_CHAIN_LENGTH])
    return names


def blob_folder(blobs: str, diff_id: str) -> str:
    return f"{blobs}/{diff_id.partition(':')[2]}"


def describe(folder: str) -> Layer | None:
    """None for a blob that is missing or damaged: the next pull brings it again."""
    try:
        with open(f"{folder}/layer.json", "rb") as file:
            layer = Layer(**json.load(file))
        return layer if os.path.getsize(f"{folder}/data") == layer.size else None
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def stored_layer(folders: Folders, diff_id: str) -> Layer:
    if layer := describe(blob_folder(folders.blobs, diff_id)):
        return layer
    raise _lost(diff_id)


@contextlib.contextmanager
def open_data(folder: str, layer: Layer) -> Iterator[Readable]:
    """If the block fails because the blob has changed on disk, it counts as missing from then on."""
    with open(f"{folder}/data", "rb", buffering=0) as data:
        try:
            yield data
        except SetupError:
            data.seek(0)
            if hashlib.file_digest(data, layer.digest.partition(":")[0]).hexdigest() in layer.digest:
                raise
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{folder}/layer.json")
            raise _lost(layer.diff_id) from None


def _lost(diff_id: str) -> SetupError:
    return SetupError(f"the stored layer {diff_id} is missing or damaged: pull or build the image again")


def write_description(folder: str, layer: Layer) -> None:
    with open(f"{folder}/layer.json", "w") as file:
        json.dump(layer._asdict(), file)


def charge(budget: Budget, layer: Layer) -> None:
    """Count a layer that need not be read."""
    budget.add_holes(layer.content)
    budget.add_entry(layer.entries)


def read_layer(
    stream: Readable, digest: str | None, diff_id: str | None, budget: Budget, consume: Consumer | None
) -> Layer:
    """Hand a layer to `consume`, or else only check it. The digests are known at the end, and no sooner."""
    received = 0
    size, entries = budget.size, budget.entries

    def count(more: int) -> None:
        nonlocal received
        received += more

    packed = Checked(stream, digest, count)
    try:
        buffered = io.BufferedReader(packed, CHUNK)
        compression = compression_of(buffered.peek(16))
        content = Checked(decompressed(buffered, budget.effort), diff_id, budget.add_bytes)
        reader = TarReader(io.BufferedReader(content, CHUNK), budget.effort)
        consume(reader) if consume else _check(reader, budget)
        diff_id = content.verify()
    except Damaged:
        packed.verify()  # a wrong digest is the better explanation
        raise
    digest = packed.verify()
    taken = budget.size - size, budget.entries - entries
    return Layer(diff_id, digest, received, compression, *taken, reader.file_bytes)


def _check(reader: TarReader, budget: Budget) -> None:
    for entry in reader:
        budget.add_entry()
        split_name(entry.name)
        if entry.sparse is not None:
            budget.add_holes(entry.size)
        for _ in reader.content(entry) if entry.isreg() else ():
            pass
