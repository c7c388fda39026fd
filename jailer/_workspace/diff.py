"""Changes as a patch in git's format."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from .._base.units import MIB
from .state import Change, State

MAX_TEXT = 16 * MIB

_CONTEXT = 3
_NO_FILE = "/dev/null"
_BINARY_LINE = 52
_LENGTH_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


class BlobIds:
    """The ids by which `git apply` checks a binary patch. These are right outside any repository."""

    none = "0" * 40

    def old(self, path: str, state: State) -> str:
        return state.digest

    def new(self, state: State) -> str:
        return state.digest

    def is_filtered(self, path: str) -> bool:
        """Whether git sees other lines in the host's file than it holds."""
        return False


def patch(changes: Iterable[Change]) -> str:
    return "".join(pieces(changes, BlobIds()))


def pieces(changes: Iterable[Change], ids: BlobIds) -> Iterator[str]:
    for path, _, old, new in changes:
        old, new = (state if state and state.kind != "folder" else None for state in (old, new))
        if old and new and old.kind != new.kind:  # git has no one patch from a file to a link
            yield from _file_patch(path, old, None, ids)
            yield from _file_patch(path, None, new, ids)
        elif _as_git_sees(old) != _as_git_sees(new):
            yield from _file_patch(path, old, new, ids)


def _as_git_sees(state: State | None) -> tuple[str, str]:
    """(mode, digest)"""
    if state is None:
        return "", BlobIds.none
    if state.kind == "link":
        return "120000", state.digest
    return "100755" if state.mode & 0o100 else "100644", state.digest


def _file_patch(path: str, old: State | None, new: State | None, ids: BlobIds) -> Iterator[str]:
    (old_mode, old_digest), (new_mode, new_digest) = _as_git_sees(old), _as_git_sees(new)
    old_name, new_name = _quote(f"a/{path}"), _quote(f"b/{path}")
    yield f"diff --git {old_name} {new_name}\n"
    if old is None:
        yield f"new file mode {new_mode}\n"
    elif new is None:
        yield f"deleted file mode {old_mode}\n"
    elif old_mode != new_mode:
        yield f"old mode {old_mode}\nnew mode {new_mode}\n"
    if old_digest == new_digest:
        return
    mode = f" {new_mode}" if old_mode == new_mode else ""
    old_lines, new_lines = _lines(old), _lines(new)
    if old_lines is None or new_lines is None or (old and ids.is_filtered(path)):
        # git checks a binary patch by the full digests, so it needs none of the old content.
        old_id, new_id = ids.old(path, old) if old else ids.none, ids.new(new) if new else ids.none
        yield f"index {old_id}..{new_id}{mode}\nGIT binary patch\n"
        yield from _literal(new)
        if old_lines is not None and new_lines is not None:  # for the reader; git passes over these lines
            for hunk in _hunks(old_lines, new_lines):
                yield from (f"# {line}\n" for line in hunk.split("\n")[:-1])
        return
    yield f"index {old_digest[:7]}..{new_digest[:7]}{mode}\n"
    if old_lines or new_lines:
        yield f"--- {old_name if old else _NO_FILE}\n+++ {new_name if new else _NO_FILE}\n"
        yield from _hunks(old_lines, new_lines)


def _quote(name: str) -> str:
    raw = os.fsencode(name)
    if all(0x20 < byte < 0x7F and byte not in b'"\\' for byte in raw):
        return name
    escaped = (
        "\\" + chr(byte) if byte in b'"\\' else chr(byte) if 0x20 <= byte < 0x7F else f"\\{byte:03o}"
        for byte in raw
    )
    return f'"{"".join(escaped)}"'


def text_of(state: State) -> str | None:
    """The content, or None if it has to travel as binary, since a patch is a str."""
    if state.content is None or state.size > MAX_TEXT or any(b"\0" in chunk for chunk in state.chunks()):
        return None
    try:
        return state.data().decode()
    except UnicodeDecodeError:
        return None


def _lines(state: State | None) -> list[str] | None:
    """The lines, with their newlines, or None for binary content."""
    if (text := text_of(state) if state else "") is None:
        return None
    *whole, last = text.split("\n")  # splitlines() would also split at CR and form feed
    return [line + "\n" for line in whole] + ([last] if last else [])


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    from .linediff import shared_lines

    groups: list[list[tuple[int, int, int, int]]] = []  # edits that are close enough to share a hunk
    i = j = 0
    for x, y in [*shared_lines(old, new), (len(old), len(new))]:
        if (x, y) != (i, j):
            if not groups or i - groups[-1][-1][1] > 2 * _CONTEXT:
                groups.append([])
            groups[-1].append((i, x, j, y))
        i, j = x + 1, y + 1

    for edits in groups:
        (first_i, _, first_j, _), (_, last_i, _, last_j) = edits[0], edits[-1]
        before, after = min(_CONTEXT, first_i), min(_CONTEXT, len(old) - last_i)
        at = first_i - before
        yield f"@@ -{_range(at, last_i + after)} +{_range(first_j - before, last_j + after)} @@\n"
        for i, i_end, j, j_end in edits:
            yield _marked(" ", old[at:i]) + _marked("-", old[i:i_end]) + _marked("+", new[j:j_end])
            at = i_end
        yield _marked(" ", old[at : at + after])


def _range(start: int, end: int) -> str:
    if end - start == 1:
        return str(end)
    return f"{start + 1 if end > start else start},{end - start}"


def _marked(mark: str, lines: list[str]) -> str:
    if not lines:
        return ""
    text = mark + mark.join(lines)
    return text if text.endswith("\n") else text + "\n\\ No newline at end of file\n"


def _literal(state: State | None) -> Iterator[str]:
    from base64 import b85encode

    yield f"literal {state.size if state else 0}\n"
    packer, data = zlib.compressobj(1), b""
    for chunk in chain(state.chunks() if state else (), [None]):
        data += packer.flush() if chunk is None else packer.compress(chunk)
        end = len(data) if chunk is None else len(data) - len(data) % _BINARY_LINE
        lines = (data[start : start + _BINARY_LINE] for start in range(0, end, _BINARY_LINE))
        yield "".join(
            f"{_LENGTH_LETTERS[len(line) - 1]}{b85encode(line, pad=True).decode()}\n" for line in lines
        )
        data = data[end:]
    yield "\n"
