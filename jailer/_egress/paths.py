"""Request paths: one spelling for each, and the patterns of a Rule. No I/O."""

from __future__ import annotations

import re
from urllib.parse import quote_from_bytes, unquote_to_bytes

_UNRESERVED = re.compile(rb"[A-Za-z0-9._~-]")
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})?")
_PARAMETERS = re.compile(r";[^/]*")  # servlet containers read "/admin;.png" as "/admin"
_DECODINGS = 4


def normalise(path: bytes) -> str | None:
    """The path as it is matched and sent on, or None if servers disagree about where it leads."""
    if not path.startswith(b"/") or b"#" in path:
        return None
    parts = quote_from_bytes(_ESCAPE.sub(_one_spelling, path), safe="/%!$&'()*+,;=:@").split("/")
    kept: list[str] = []
    for part in parts:
        if part == "..":
            del kept[-1:]
        elif part not in ("", "."):
            kept.append(part)
    if parts[-1] in ("", ".", ".."):
        kept.append("")
    result = "/" + "/".join(kept)
    return None if _may_traverse(result) else result


def matches(pattern: str, path: str) -> bool:
    """Whether a normalised path is the pattern, or lies below it, with and without its ";" parameters."""
    pattern = normalise(pattern.encode()) or pattern
    return _covers(pattern, path) and _covers(_PARAMETERS.sub("", pattern), _PARAMETERS.sub("", path))


def _covers(pattern: str, path: str) -> bool:
    return _glob(pattern, path) or _glob(pattern.removesuffix("/") + "/*", path)


def _one_spelling(escape: re.Match[bytes]) -> bytes:
    if escape[1] is None:
        return b"%25"
    byte = bytes([int(escape[1], 16)])
    return byte if _UNRESERVED.match(byte) else escape[0].upper()


def _may_traverse(path: str) -> bool:
    """Whether a ".." appears for a server that decodes %2F, decodes twice, or reads "\\" or ";" its own way.

    An escaped slash is not refused as such: npm asks for /@scope%2Fname.
    """
    data = path.encode()
    for _ in range(_DECODINGS):
        data, before = unquote_to_bytes(data), data
        if data == before:
            break
    else:
        return True
    if re.search(rb"[\x00-\x1f]|[\xc0\xc1]", data):  # the last two start overlong spellings of "." and "/"
        return True
    return any(
        part.strip().startswith(b"..") and not part.strip(b". ") for part in re.split(rb"[/\\;?#]", data)
    )


def _glob(pattern: str, text: str) -> bool:
    first, *rest = pattern.split("*")
    if not rest:
        return text == first
    if not text.startswith(first):
        return False
    position = len(first)
    for piece in rest[:-1]:
        position = text.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return text[position:].endswith(rest[-1])
