"""Puts the sources of a COPY or an ADD at its destination, in a new layer."""

from __future__ import annotations

from .._base.errors import PolicyError
from .image_files import ImageFiles
from .layer import Layer
from .sources import Source
from .steps import Copy
from .trees import resolve


def copy_layer(step: Copy, sources: list[Source], base: ImageFiles, work: str) -> Layer:
    """The layer reads from the folder `work` until it has been written."""
    layer = Layer(base, base.owner(step.chown) if step.chown else None, step.chmod)
    into_folder = step.destination.endswith("/") or len(sources) > 1 or layer.is_folder(step.destination)
    for index, source in enumerate(sources):
        if source.may_unpack and source.file.node.size:
            from .archives import unpacked

            source = unpacked(source, f"{work}/archive-{index}")
        if source.file.node.is_folder:
            layer.add_all(layer.make_folder(step.destination), source.children)
        elif not into_folder:
            layer.add(resolve(layer, step.destination), source.file)
        elif source.name in ("", ".", "..") or "\0" in source.name:
            raise PolicyError("the source has no file name, so the destination must name the file")
        else:
            layer.add(source.name, source.file, layer.make_folder(step.destination))
    return layer
