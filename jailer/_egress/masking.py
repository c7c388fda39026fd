"""Blanking known values in what goes back to the jail. No I/O."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from urllib.parse import quote, quote_plus


def spellings(value: str) -> set[bytes]:
    """The value as servers commonly echo it: as it is, in JSON, in a URL and in Base64."""
    in_json = json.dumps(value)[1:-1]
    texts = {value, in_json, in_json.replace("/", "\\/")}
    texts |= {quote(value), quote_plus(value), quote(value, safe="")}
    raw = value.encode()
    texts.add(json.dumps(raw.decode("latin-1"))[1:-1])  # how most servers read a header
    return {text.encode() for text in texts} | {base64.b64encode(raw).rstrip(b"=")}


class Mask:
    """Replaces each byte of a known value with an asterisk, so that lengths and offsets stay true."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = sorted(values, key=len, reverse=True)
        self._held = b""

    def __bool__(self) -> bool:
        return bool(self._values)

    def whole(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data

    def feed(self, data: bytes) -> bytes:
        """Mask the next piece of a stream. Only an end that could start a value is held back."""
        data = self.whole(self._held + data)
        cut = min((_start_of_prefix(data, value) for value in self._values), default=len(data))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _start_of_prefix(data: bytes, value: bytes) -> int:
    position = data.find(value[0], max(0, len(data) - len(value) + 1))
    while position >= 0:
        if value.startswith(data[position:]):
            return position
        position = data.find(value[0], position + 1)
    return len(data)
