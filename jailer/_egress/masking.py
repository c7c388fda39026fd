"""Finding known values however they are escaped, and blanking them on their way to the jail. No I/O."""

from __future__ import annotations

import base64
import bisect
import contextlib
import functools
import itertools
import json
from collections.abc import Collection, Iterator
from urllib.parse import quote

from .escapes import SYNTAX, Unescaped, may_hold_escapes

SHORTEST_ENCODED = 8  # a part of the Base64, or the hex, of a shorter value turns up by chance
_LAYERS = 3  # of escapes, as in a URL in HTML in JSON
_GROWTH = 16  # how many times longer than a spelling its escaped form may be
_WINDOW = 128 * 1024  # how much is unescaped at once
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


def spellings(value: str) -> set[bytes]:
    """What to search for: the value as text, in Base64 and in hex. `Search` undoes escapes."""
    raw = value.encode("utf-8", "surrogatepass")
    texts = {value, raw.decode("latin-1")}  # the second is how most servers read a header
    texts |= {text.replace(" ", "+") for text in texts}
    if not value.isprintable():
        texts.add(json.dumps(value, ensure_ascii=False)[1:-1])
    found = {text.encode("utf-8", "surrogatepass") for text in texts}
    with contextlib.suppress(UnicodeEncodeError):
        found.add(value.encode("latin-1"))
    # If the value itself holds what looks like an escape, that is undone along with the server's.
    for text in list(found):
        found.update(layer.data for layer in _layers(text) if len(layer.data) >= SHORTEST_ENCODED)
    # These are found even where the bytes next to them would join their ends into other escapes.
    in_json = json.dumps(value)[1:-1].encode()
    found |= {in_json, in_json.replace(b"/", b"\\/"), quote(raw).encode(), quote(raw, safe="").encode()}
    encoded = {base64.b64encode(raw).rstrip(b"=")}
    if len(raw) >= SHORTEST_ENCODED:
        found |= {raw.hex().encode(), raw.hex().upper().encode()}
        for rest in (raw, raw[1:], raw[2:]):  # whole groups of three are spelt the same whatever is around
            encoded.add(base64.b64encode(rest[: len(rest) - len(rest) % 3]))
    return found | encoded | {text.translate(_URL_SAFE) for text in encoded}


class Search:
    """Finds spellings in a text, as they are and under layers of escapes, in time linear in the text."""

    def __init__(self, spellings: Collection[bytes]) -> None:
        self._spellings = spellings
        self.reach = _GROWTH * max(map(len, spellings), default=0)  # no longer match need be found

    def matches(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """The start, end and spelling of each match, in no order. They may overlap and repeat."""
        if not self._spellings:
            return
        yield from self._plain_matches(data)
        if not may_hold_escapes(data):
            return
        step = max(_WINDOW, self.reach)
        for offset in range(0, len(data), step):
            for start, end, spelling in self._escaped_matches(data[offset : offset + step + self.reach]):
                yield offset + start, offset + end, spelling

    def _plain_matches(self, text: bytes) -> Iterator[tuple[int, int, bytes]]:
        for spelling in self._spellings:
            at = text.find(spelling)
            while at >= 0:
                yield at, at + len(spelling), spelling
                at = text.find(spelling, at + len(spelling))

    def _escaped_matches(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        runs = dict(self._runs(data))
        sources, starts = list(runs), [0, *itertools.accumulate(map(len, runs.values()))]
        layers = _layers(b"".join(runs.values()))
        for depth, deepest in enumerate(layers, 1):
            for start, end, spelling in self._plain_matches(deepest.data):
                for layer in reversed(layers[:depth]):
                    start, end = layer.start(start), layer.end(end)
                run = bisect.bisect_right(starts, start) - 1
                shift = sources[run] - starts[run]
                yield start + shift, end + shift, spelling

    def _runs(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """The stretches that could hold an escaped match, by their starts. Unescaping all would be slow.

        Each is a long enough run of the spellings' and the escapes' bytes, with the byte that ends it.
        """
        marks, long_enough = data.translate(self._marks), b"\1" * min(map(len, self._spellings))
        end = 0
        while (start := marks.find(long_enough, end)) >= 0:
            end = marks.find(0, start) + 1 or len(data)
            if may_hold_escapes(run := data[start:end]):
                yield start, run

    @functools.cached_property
    def _marks(self) -> bytes:
        """A table that turns each byte that can be part of a match into 1, and the others into 0."""
        alphabet = set(SYNTAX).union(*self._spellings)
        return bytes(byte in alphabet for byte in range(256))

    def undecided_from(self, data: bytes) -> int:
        """Where the first match could start that more data might complete."""
        floor = max(0, len(data) - self.reach)
        text, cut = data[floor:], len(data)
        layers: list[Unescaped] = []
        while True:
            at = min((_start_of_prefix(text, spelling) for spelling in self._spellings), default=len(text))
            for layer in reversed(layers):
                at = layer.start(at)
            cut = min(cut, floor + at)
            if len(layers) == _LAYERS:
                return cut
            layers.append(layer := Unescaped(text))
            before, text = text, layer.data[: len(layer.data) - layer.unfinished()]
            if text == before:
                return cut


class Mask:
    """Replaces each byte of a match with an asterisk, so that lengths and offsets stay true."""

    def __init__(self, spellings: Collection[bytes]) -> None:
        self._search = Search(spellings)
        self._held = b""
        self._covered = 0  # how much of the held bytes belongs to a match that began before them

    def __bool__(self) -> bool:
        return bool(self._search.reach)

    def whole(self, data: bytes) -> bytes:
        return _blanked(data, [match[:2] for match in self._search.matches(data)])

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """Mask the next piece of a stream. Only an end that could start a match is held back."""
        data = self._held + data
        cut = len(data) if last else self._search.undecided_from(data)
        spans = [(0, self._covered)] if self._covered else []
        spans += [(start, end) for start, end, _ in self._search.matches(data) if start < cut]
        self._held, self._covered = data[cut:], max([cut, *(end for _, end in spans)]) - cut
        return _blanked(data, spans)[:cut]

    def flush(self) -> bytes:
        return self.feed(b"", last=True)


def _layers(data: bytes) -> list[Unescaped]:
    layers: list[Unescaped] = []
    while len(layers) < _LAYERS and (layer := Unescaped(data)).data != data:
        layers.append(layer)
        data = layer.data
    return layers


def _blanked(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    if not spans:
        return data
    blanked = bytearray(data)
    for start, end in spans:
        blanked[start:end] = b"*" * (end - start)
    return bytes(blanked)


def _start_of_prefix(data: bytes, value: bytes) -> int:
    position = data.find(value[0], max(0, len(data) - len(value) + 1))
    while position >= 0:
        if value.startswith(data[position:]):
            return position
        position = data.find(value[0], position + 1)
    return len(data)
