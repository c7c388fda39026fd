"""Finds what the sources of a COPY stand for, and sums it up for the cache."""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple, cast

from .._base.errors import PolicyError
from .._base.wording import show
from .steps import Copy, Document
from .syntax import patterns
from .trees import Node, Tree, glob, has_wildcard, join, resolve, walk


class File(NamedTuple):
    """A node, and for a regular file the way to its content."""

    node: Node
    open: Callable[[], IO[bytes]] = io.BytesIO


class Source(NamedTuple):
    """A file with its name, or a folder with all that is to be copied from it."""

    name: str
    file: File
    children: tuple[tuple[str, File], ...] = ()
    may_unpack: bool = False


def document_source(document: Document, now: float) -> Source:
    content = document.content.encode("utf-8", "surrogateescape")
    node = Node(stat.S_IFREG | 0o644, size=len(content), mtime=now)
    return Source(posixpath.basename(document.name), File(node, functools.partial(io.BytesIO, content)))


def path_sources(tree: Tree, written: str, step: Copy, *, with_children: bool = True) -> list[Source]:
    """A pattern may match nothing, but a plain path must exist."""
    top, pivot, rest = written.partition("/./") if step.keeps_parents else ("", "", "")
    top, pattern = (_inside(top), _inside(rest)) if pivot else ("", _inside(written))
    whole, excluded = join(top, pattern), patterns(step.exclude)
    paths = glob(tree, whole, any_depth=step.keeps_parents) if has_wildcard(whole) else [whole]
    sources = []
    for path in paths:
        shown = written if path == whole else path
        source = source_at(tree, path, shown, is_context=step.origin is None, with_children=with_children)
        if step.keeps_parents:
            source = _with_parents(tree, source, path, top.count("/") + 1 if top else 0)
        if source.file.node.is_folder:
            kept = (child for child in source.children if not (step.exclude and excluded.matches(child[0])))
            sources.append(source._replace(children=tuple(kept)))
        elif not excluded.matches(source.name):
            sources.append(source._replace(may_unpack=step.unpack is not False))
    return sources


def source_at(tree: Tree, path: str, written: str, *, is_context: bool, with_children: bool = True) -> Source:
    real = resolve(tree, path)
    if (node := tree.node(real)) is None:
        raise PolicyError(f"{show(written)} {_why_missing(path, real, written, is_context)}")
    below = walk(tree, real) if node.is_folder and with_children else ()
    children = tuple((name, _file(tree, join(real, name), child)) for name, child in below)
    # Two names that lead to one file through symbolic links become two files.
    return Source(posixpath.basename(path), _file(tree, real, node._replace(identity=None)), children)


def _why_missing(path: str, real: str, written: str, is_context: bool) -> str:
    if not is_context:
        return "does not exist in the stage or image that it is taken from"
    if posixpath.normpath(written).split("/")[0] == "..":
        return "is outside the context"
    if real != path:
        return "leads through a link to nothing in the context, and no link is followed out of it"
    return "is not in the context, or .dockerignore or hide leaves it out"


def _inside(path: str) -> str:
    """As in BuildKit, `..` stops at the top."""
    return posixpath.normpath(f"/{path}").lstrip("/")


def _file(tree: Tree, path: str, node: Node) -> File:
    return File(node, functools.partial(tree.open, path))


def _with_parents(tree: Tree, source: Source, path: str, skipped: int) -> Source:
    """A folder that holds the source at its path, less so many folders from the start."""
    parts = path.split("/")
    if not (kept := "/".join(parts[skipped:])):
        return source
    children = []
    for end in range(skipped + 1, len(parts)):
        if parent := tree.node(resolve(tree, "/".join(parts[:end]))):
            children.append(("/".join(parts[skipped:end]), File(parent)))
    children += [(kept, source.file), *((join(kept, name), file) for name, file in source.children)]
    return Source("", File(Node(stat.S_IFDIR | 0o755)), tuple(children))


def _files_of(sources: Iterable[Source]) -> Iterator[tuple[str, File]]:
    for source in sources:
        yield from itertools.chain([(f"/{source.name}", source.file)], source.children)


def fingerprint(sources: Iterable[Source]) -> str:
    """Covers names, content, modes, owners and links. As in Docker, times do not count."""
    total, first_seen = hashlib.sha256(), dict[object, int]()
    for index, (name, (node, opener)) in enumerate(_files_of(sources)):
        first = first_seen.setdefault(node.identity, index) if node.identity else index
        content = b""
        if stat.S_ISREG(node.mode) and first == index:
            with opener() as file:
                content = hashlib.file_digest(cast(io.BufferedReader, file), "sha256").digest()
        total.update(ascii((name, first, node._replace(mtime=0, identity=None), content)).encode())
    return total.hexdigest()
