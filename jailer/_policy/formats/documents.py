"""Reading the TOML and JSON files that people write, within fixed bounds of time and memory.

Errors leave out the file's name, which the caller adds.
"""

from __future__ import annotations

import codecs
import os
import re
import stat
from typing import Any

from ..._base.errors import PolicyError
from ..._base.units import MIB, format_size
from ..._base.wording import show

MAX_FILE_SIZE = MIB
MAX_DEPTH = 16

# UTF-32 comes first, since its little-endian mark starts with UTF-16's. Windows PowerShell writes UTF-16.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)

# Each pattern matches an unclosed string or comment too: a scan that failed there and started again from
# the next character would take quadratic time.
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_STRING_OR_COMMENT = rf"{_QUOTED}|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)"
_JSON_STRING_OR_LAST_COMMA = rf"{_QUOTED}|,(?=\s*+[\]}}])"
_TOML_STRING_OR_COMMENT = (
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    rf"|{_QUOTED}|'[^'\n]*'?|#[^\n]*"
)


def read_file(path: str) -> bytes:
    """The bytes of a regular file of reasonable size."""
    try:
        # Opening a device can have effects, so look first; the path may change, so look again.
        _require_regular(os.stat(path))
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            _require_regular(os.fstat(descriptor))
            data = b""
            while len(data) <= MAX_FILE_SIZE and (chunk := os.read(descriptor, 64 * 1024)):
                data += chunk
        finally:
            os.close(descriptor)
    except OSError as error:
        raise PolicyError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_SIZE:
        raise PolicyError(f"is larger than the limit of {format_size(MAX_FILE_SIZE)}")
    return data


def parse_toml(data: bytes) -> dict[str, Any]:
    import tomllib

    text = _decode(data)
    structure = re.sub(_TOML_STRING_OR_COMMENT, "", text)
    _check_depth(structure)
    # A dotted key nests without brackets, and tomllib takes quadratic time over it.
    if any(key.count(".") > MAX_DEPTH for key in re.split(r"[\n,=]", structure)):
        raise PolicyError(f"is nested more than {MAX_DEPTH} levels deep")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        if odd := re.search(r"[^\x00-\x7f]", structure):
            raise PolicyError(f"is not valid TOML: {error}; it holds {odd[0]!a} outside quotes") from None
        hint = '; sizes, durations and words go in quotes, as in memory = "256M"'
        unquoted = re.search(r"=[ \t]*+(?!true\b|false\b)[0-9. ]*+[A-Za-z~/]", structure)
        raise PolicyError(f"is not valid TOML: {error}{hint if unquoted else ''}") from None


def has_toml_header(data: bytes, table: str) -> bool:
    """Whether a line reads [table]. Parsed, such a table looks the same as an inline one."""
    structure = re.sub(_TOML_STRING_OR_COMMENT, "", _decode(data))
    return any("".join(line.split()) == f"[{table}]" for line in structure.split("\n"))


def parse_json(data: bytes) -> object:
    """Parse JSON that may hold comments, and commas before closing brackets."""
    import json

    text = re.sub(_JSON_STRING_OR_COMMENT, _blank_unless_string, _decode(data))
    text = re.sub(_JSON_STRING_OR_LAST_COMMA, _blank_unless_string, text)
    _check_depth(re.sub(_QUOTED, "", text))
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise PolicyError(f"is not valid JSON: {error}") from None


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
        raise PolicyError(f"is {kind}, and must be a regular file")


def _decode(data: bytes) -> str:
    encoding = next((name for marks, name in _BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"is not UTF-8 text at line {line}: save it as UTF-8") from None
    if not text.strip():  # what a failed copy leaves must not pass for a policy with no limits set
        raise PolicyError("is empty")
    if "\0" in text:
        raise PolicyError("holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check_depth(structure: str) -> None:
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", structure):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_DEPTH:
            raise PolicyError(f"is nested more than {MAX_DEPTH} levels deep")


def _blank_unless_string(match: re.Match[str]) -> str:
    """Turn the match into spaces, so that the parser's lines and columns stay those of the file."""
    text = match[0]
    if text.startswith('"'):
        return text
    if text.startswith("/*") and not text[2:].endswith("*/"):
        line = match.string.count("\n", 0, match.start()) + 1
        raise PolicyError(f"has a /* comment at line {line} that is never closed")
    return "\n".join(" " * len(line) for line in text.split("\n"))


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {show(key)} appears twice in one object")
        result[key] = value
    return result
