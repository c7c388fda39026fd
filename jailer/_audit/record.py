"""The format of a record, and the writing of one.

A record is JSON Lines in printable ASCII. Each line ends with its "hash": the SHA-256 of the hash before it
(in hex; nothing for the first line) followed by the line's own bytes up to that field.
"""

from __future__ import annotations

import errno
import hashlib
import itertools
import json
import os
import time
from collections.abc import Mapping

from .._base.descriptors import own
from .._base.units import KIB, MIB
from .masks import Mask

VERSION = 1
SUFFIX = ".jsonl"
MAX_LINE = 4 * MIB
SEAL_SIZE = len(',"hash":""}\n') + 64

_MAX_FIELDS = MAX_LINE - 4 * KIB
_CUTS = ((MIB, 65536), (4 * KIB, 4096), (256, 256))  # characters of a string, and items of a list or table


def seal(previous: bytes, body: bytes) -> tuple[bytes, bytes]:
    """The hash of a line that starts with `body`, and the bytes that end that line."""
    digest = hashlib.sha256(previous + body).hexdigest().encode()
    return digest, b',"hash":"%s"}\n' % digest


class Chain:
    """Turns events into lines."""

    def __init__(self, sandbox: str) -> None:
        self._sandbox = encode(sandbox)
        self._count, self._hash = 0, b""
        self.size, self.last_event, self.last_line = 0, "", b""

    def line(self, event: str, fields: bytes) -> bytes:
        """`fields` is a JSON object that is not empty."""
        start = b'{"seq":%d,"time":%.6f,"sandbox":%s,' % (self._count, time.time(), self._sandbox)
        body = b'%s"event":"%s",%s' % (start, event.encode(), fields[1:-1])
        digest, end = seal(self._hash, body)
        line = body + end
        # In one statement, so that no interrupt comes between them.
        after = self._count + 1, digest, self.size + len(line), event, line
        self._count, self._hash, self.size, self.last_event, self.last_line = after
        return line


class RecordFile:
    """Unbuffered, so that a killed caller loses no line. Every method may raise OSError."""

    def __init__(self, folder: str, sandbox: str) -> None:
        self.path = f"{folder}/{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{sandbox}{SUFFIX}"
        self._fd = own(os.open, self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, line: bytes, *, end: int) -> None:
        """`end` is the file's size with this line, so that writing it again changes nothing."""
        while line:
            line = line[os.pwrite(self._fd.number, line, end - len(line)) :]

    def check_exists(self) -> None:
        """Writes to a deleted file succeed, and nobody will ever read them."""
        if os.fstat(self._fd.number).st_nlink == 0:
            raise OSError(errno.ENOENT, "it has been deleted")

    def close(self) -> None:
        os.close(self._fd.detach())  # which, unlike a Descriptor, reports an error


def _stand_in(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": len(value), "sha256": hashlib.sha256(value).hexdigest()}
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_stand_in)


def encode(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def encode_masked(fields: Mapping[str, object], mask: Mask) -> bytes:
    """The fields as JSON, with credentials masked, and cut if they would not fit in a line."""
    data = encode(fields)
    # One search of the whole is cheapest, and is enough unless an escape has changed some text.
    if len(data) <= MIB and b"\\" not in data and not mask.spans(data):
        return data
    plain = json.loads(data)
    for longest, most in _CUTS:
        data = encode({name: _scrub(value, mask, longest, most) for name, value in plain.items()})
        if len(data) <= _MAX_FIELDS:
            return data
    return encode({"cut": list(plain)})


def _scrub(value: object, mask: Mask, longest: int, most: int) -> object:
    if isinstance(value, str):
        text = mask.text(value)  # before the cut, which could leave half of a credential
        return text if len(text) <= longest else f"{text[:longest]}[cut: {len(text) - longest} more]"
    if isinstance(value, list):
        items = [_scrub(item, mask, longest, most) for item in value[:most]]
        return items if len(value) <= most else [*items, f"[cut: {len(value) - most} more]"]
    if isinstance(value, dict):
        pairs = itertools.islice(value.items(), most)
        table = {_scrub(key, mask, longest, most): _scrub(item, mask, longest, most) for key, item in pairs}
        return table if len(value) <= most else table | {"[cut]": len(value) - most}
    return value
