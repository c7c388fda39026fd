"""The syntax of git's config files, in both directions."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

Pair = tuple[str, str | None]

_BOM = b"\xef\xbb\xbf"
_ITEM = re.compile(
    r"""
    (?: [ \t\r\n]++ | [#;][^\n]*+ )*+
    (?: \[ (?P<section>[A-Za-z0-9.-]*+) (?: [ \t\r]++ "(?P<subsection>(?:[^"\\\n]++|\\.)*+)" )? \]
      | (?P<name>[A-Za-z][A-Za-z0-9-]*+) [ \t]*+
        (?: \n | = (?P<value>(?: [^"\\\n#;]++ | \\[\n"\\tbn] | "(?:[^"\\\n]++|\\[\n"\\tbn])*+" )*+)
                   (?:[#;][^\n]*+)? \n )
    )
    """,
    re.VERBOSE,
)
_PIECE = re.compile(r'\\.|"|[ \t\r]+|[^\\" \t\r]+', re.DOTALL)
_ESCAPES = {"\\\n": "", "\\t": "\t", "\\b": "\b", "\\n": "\n", '\\"': '"', "\\\\": "\\"}
_MAX_KEY_TEXT = 32 << 20  # every key repeats its header, so a long one could multiply the size of a file


def parse(data: bytes) -> list[Pair]:
    """The keys and values in a config file, up to its first fault. A key with no value has None."""
    # Two line ends, since a backslash at the end of the file takes the first.
    text = os.fsdecode(data.removeprefix(_BOM)).replace("\r\n", "\n") + "\n\n"
    pairs: list[Pair] = []
    prefix, position, room = "", 0, _MAX_KEY_TEXT
    while room > 0 and (item := _ITEM.match(text, position)):
        position = item.end()
        section, subsection, name, value = item.groups()
        if name:
            # Git keeps both as C strings.
            pairs.append((_until_nul(prefix + name.lower()), value and _until_nul(_unquote(value))))
            room -= len(prefix)
        elif subsection is not None:
            subsection = re.sub(r"\\(.)", r"\1", subsection) if "\\" in subsection else subsection
            prefix = f"{section.lower()}.{subsection}."
        elif section:
            prefix = f"{section.lower()}."
        else:
            break
    return pairs


def render(pairs: Iterable[Pair]) -> bytes:
    """A config file that holds the pairs. Raises ValueError for one that no config file can hold."""
    lines = []
    last = None
    for key, value in pairs:
        section, subsection, name = split_key(key)
        words = (section + name).replace("-", "0")
        if not (section and words.isascii() and words.isalnum() and name[:1].isalpha()) or "\n" in key:
            raise ValueError(f"{key!r} cannot be the name of a git setting")
        if "\0" in key or "\0" in (value or ""):
            raise ValueError(f"the git setting {key!r} cannot hold a NUL")
        header = f"[{section}]\n" if subsection is None else f"[{section} {_quote(subsection)}]\n"
        if header != last:
            lines.append(last := header)
        lines.append(f"\t{name}\n" if value is None else f"\t{name} = {_quote(value)}\n")
    return os.fsencode("".join(lines))


def split_key(key: str) -> tuple[str, str | None, str]:
    """A key's section, its subsection if it has one, and its name."""
    section, _, rest = key.partition(".")
    subsection, dot, name = rest.rpartition(".")
    return section.lower(), subsection if dot else None, name.lower()


def _unquote(raw: str) -> str:
    if '"' not in raw and "\\" not in raw:
        return raw.strip(" \t\r")
    pieces: list[str] = []
    quoted, spaces = False, ""
    for piece in _PIECE.findall(raw):
        if piece[0] in " \t\r" and not quoted:
            spaces = piece if pieces else ""
            continue
        quoted ^= piece == '"'
        if text := spaces + ("" if piece == '"' else _ESCAPES.get(piece, piece)):
            pieces.append(text)
        spaces = ""
    return "".join(pieces)


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _until_nul(text: str) -> str:
    return text.partition("\0")[0]
