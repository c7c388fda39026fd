"""Changes as a patch in git's format."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from .._base.units import MIB, format_size
from .._base.wording import show
from .cursor import TreeError
from .state import Change, State

MAX_TEXT = 16 * MIB
MAX_LINES = 500_000  # of a file whose lines are compared one by one, which takes some 500 bytes for each
MAX_REPEATED = 64 * MIB

_FREE_NAMES, _FREE_HEADER = 2, 512
_PLAIN_NAME = re.compile(r"[!#-\[\]-~]*")
_QUOTED = {byte: f"\\{byte:03o}" for byte in range(256) if not 0x20 <= byte < 0x7F} | {
    byte: f"\\{byte:c}" for byte in b'"\\'
}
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
    return "".join(pieces(list(changes), BlobIds()))


def pieces(changes: Sequence[Change], ids: BlobIds) -> Iterator[str]:
    """Raises TreeError before the first piece if the patch would be far larger than what the jail stored."""
    _check_repeats(changes)
    for path, _, old, new in changes:
        old, new = (state if state and state.kind != "folder" else None for state in (old, new))
        if old and new and old.kind != new.kind:  # git has no one patch from a file to a link
            yield from _file_patch(path, old, None, ids)
            yield from _file_patch(path, None, new, ids)
        elif _as_git_sees(old) != _as_git_sees(new):
            yield from _file_patch(path, old, new, ids)


def _check_repeats(changes: Sequence[Change]) -> None:
    """A patch spells out each hard link, and each whole path four times. A jail stores them once."""
    room = MAX_REPEATED
    names: Counter[int] = Counter()
    for path, _, _, new in changes:
        room -= max(0, 4 * len(_quote(path)) - _FREE_HEADER)
        if new:
            names[id(new)] += 1  # hard links share one State
            room -= new.size if names[id(new)] > _FREE_NAMES else 0
        if room < 0:
            raise TreeError(
                f"with {show(path)} the patch would repeat more than {format_size(MAX_REPEATED)} of "
                "hard-linked files and long paths: leave them out with ignore_changes, or use apply()"
            )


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
    old_text, new_text = (text_of(state) if state else "" for state in (old, new))
    if old_text is None or new_text is None or (old and ids.is_filtered(path)):
        # git checks a binary patch by the full digests, so it needs none of the old content.
        old_id, new_id = ids.old(path, old) if old else ids.none, ids.new(new) if new else ids.none
        yield f"index {old_id}..{new_id}{mode}\nGIT binary patch\n"
        yield from _literal(new)
        if old_text is not None and new_text is not None:  # for the reader; git passes over these lines
            yield from (_marked("# ", piece) for piece in _hunks(old_text, new_text))
        return
    yield f"index {old_digest[:7]}..{new_digest[:7]}{mode}\n"
    if old_text or new_text:
        yield f"--- {old_name if old else _NO_FILE}\n+++ {new_name if new else _NO_FILE}\n"
        yield from _hunks(old_text, new_text)


def _quote(name: str) -> str:
    if _PLAIN_NAME.fullmatch(name):
        return name
    return f'"{os.fsencode(name).decode("latin-1").translate(_QUOTED)}"'


def text_of(state: State) -> str | None:
    """The content, or None if it has to travel as binary, since a patch is a str."""
    if state.content is None or state.size > MAX_TEXT or any(b"\0" in chunk for chunk in state.chunks()):
        return None
    try:
        return state.data().decode()
    except UnicodeDecodeError:
        return None


def _hunks(old: str, new: str) -> Iterator[str]:
    if old and new and max(_line_count(old), _line_count(new)) <= MAX_LINES:
        return _least_hunks(_lines(old), _lines(new))
    return _one_hunk(old, new) if old != new else iter(())


def _line_count(text: str) -> int:
    return text.count("\n") + (text[-1:] not in ("", "\n"))


def _lines(text: str) -> list[str]:
    """With their newlines. splitlines() would also split at CR and form feed."""
    return re.findall(r".*\n|.+", text)


def _one_hunk(old: str, new: str) -> Iterator[str]:
    """From the first line that differs to the last. It makes no list of lines."""
    head = old.rfind("\n", 0, _shared_length(old, new)) + 1
    shared_end = _shared_length(old[head:][::-1], new[head:][::-1])
    old_end = old.find("\n", len(old) - shared_end) + 1 or len(old)
    new_end = old_end + len(new) - len(old)
    start, end = head, old_end
    for _ in range(_CONTEXT):
        start = start and old.rfind("\n", 0, start - 1) + 1
        end = old.find("\n", end) + 1 or len(old)
    before, removed, added, after = old[start:head], old[head:old_end], new[head:new_end], old[old_end:end]
    first = old.count("\n", 0, start)
    last = first + _line_count(before) + _line_count(after)
    yield f"@@ -{_range(first, last + _line_count(removed))} +{_range(first, last + _line_count(added))} @@\n"
    yield from map(_marked, " -+ ", (before, removed, added, after))


def _shared_length(one: str, other: str) -> int:
    """Of their common start."""
    shared, most = 0, min(len(one), len(other))
    while shared < most:
        middle = (shared + most + 1) // 2
        if one.startswith(other[shared:middle], shared):
            shared = middle
        else:
            most = middle - 1
    return shared


def _least_hunks(old: list[str], new: list[str]) -> Iterator[str]:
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
            for mark, lines in ((" ", old[at:i]), ("-", old[i:i_end]), ("+", new[j:j_end])):
                yield _marked(mark, "".join(lines))
            at = i_end
        yield _marked(" ", "".join(old[at : at + after]))


def _range(start: int, end: int) -> str:
    if end - start == 1:
        return str(end)
    return f"{start + 1 if end > start else start},{end - start}"


def _marked(mark: str, lines: str) -> str:
    if not lines:
        return ""
    end = "\n" if lines.endswith("\n") else "\n\\ No newline at end of file\n"
    return "".join([mark, lines.removesuffix("\n").replace("\n", f"\n{mark}"), end])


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
