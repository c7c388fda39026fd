"""Putting labels in place of credentials, in whole texts and in streams. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .leaks import KEY_END, KEY_START, LONGEST_SHAPE, Span, search_for, shape_spans, spellings, to_bytes

_SHORTEST_VARIABLE = 8
_TELLING_ENDS = ("TOKEN", "SECRET", "PASSWORD", "PASSWD", "_PASS", "_KEY", "APIKEY")


class Mask:
    """Masks the known shapes, the values of secrets, and those of variables that are named as credentials."""

    def __init__(self, secrets: frozenset[str] = frozenset(), variables: frozenset[str] = frozenset()):
        self.sources = (secrets, variables)
        self.known = dict.fromkeys(spellings(variables), "variable")
        self.known |= dict.fromkeys(spellings(secrets), "secret")
        self._search = search_for(self.known) if self.known else None
        self.reach = max(LONGEST_SHAPE, self._search.reach if self._search else 0)  # no credential is longer

    def spans(self, data: bytes) -> list[Span]:
        """In order of their starts. They may overlap."""
        return sorted([*self._known_spans(data), *shape_spans(data)], key=lambda span: span.start)

    def text(self, text: str, found: set[str] | None = None) -> str:
        """The masked text. The kinds that it held are added to `found`."""
        data = to_bytes(text)
        if not (spans := self.spans(data)):
            return text
        if found is not None:
            found.update(span.kind for span in spans)
        return _labelled(data, spans, 0, len(data))[0].decode("utf-8", "replace")

    def undecided_from(self, data: bytes) -> int:
        """Where the first credential could start that more data might complete or lengthen."""
        floor = max(0, len(data) - LONGEST_SHAPE)
        cut = max(floor, data.rfind(b"\n", floor) + 1, data.rfind(b" ", floor) + 1)
        key = data.rfind(KEY_START, floor)
        if key >= 0 and data.find(KEY_END, key) < 0:
            cut = min(cut, key)
        return min(cut, self._search.undecided_from(data)) if self._search else cut

    def _known_spans(self, data: bytes) -> Iterator[Span]:
        for start, end, spelling in self._search.matches(data) if self._search else ():
            yield Span(start, end, self.known[spelling])


class StreamMask:
    """Masks a stream, wherever its chunks are cut, by holding back an end that may belong to a credential."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self._held = b""
        self._covered = 0  # how much of the held bytes has been dealt with

    def feed(self, mask: Mask, data: bytes, *, last: bool = False) -> bytes:
        data = self._held + data
        cut = len(data) if last else mask.undecided_from(data)
        spans = [span for span in mask.spans(data) if span.start < cut]
        self.found.update(span.kind for span in spans)
        masked, reached = _labelled(data, spans, self._covered, cut)
        self._held, self._covered = data[cut:], reached - cut
        return masked

    def skip(self, context: bytes) -> int:
        """Go on after a gap, and say how many held bytes were dropped with it.

        `context` came just before what follows: it is searched, but not returned.
        """
        dropped = len(self._held) - self._covered
        self._held, self._covered = context, len(context)
        return dropped


def telling_values(env: Mapping[str, str]) -> set[str]:
    """The values of variables such as API_TOKEN, except for paths."""
    return {
        value
        for name, value in env.items()
        if len(value) >= _SHORTEST_VARIABLE and name.upper().endswith(_TELLING_ENDS) and not _is_path(value)
    }


def _is_path(value: str) -> bool:
    return value.startswith(("/", "./", "~/")) and "." in value  # Base64 may start with a slash too


def _labelled(data: bytes, spans: list[Span], start: int, end: int) -> tuple[bytes, int]:
    """data[start:end] with labels in place of the spans, and how far that reached."""
    pieces: list[bytes] = []
    at = start
    for span in spans:
        if span.end > at and (span.start >= at or not pieces):
            pieces += [data[at : span.start], b"[masked %s]" % span.kind.encode()]
        at = max(at, span.end)
    pieces.append(data[at:end])
    return b"".join(pieces), max(at, end)
