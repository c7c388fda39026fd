"""Streams of untrusted bytes: checked against a digest, and decompressed a piece at a time."""

from __future__ import annotations

import gzip
import hashlib
import io
import sys
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from .._base.errors import SetupError, UnsupportedError
from .._base.wording import install_hint

CHUNK = 256 * 1024

_GZIP = b"\x1f\x8b\x08"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"  # after one byte that varies
_UNSUPPORTED = {b"\xfd7zXZ\0": "xz", b"BZh91AY&SY": "bzip2"}


class Readable(Protocol):
    """Anything that bytes can be read from."""

    def read(self, size: int, /) -> bytes: ...


class Checked(io.RawIOBase):
    """Passes bytes on and hashes them. `on_read` gets each count, and may raise to stop the reading."""

    def __init__(self, source: Readable, digest: str | None, on_read: Callable[[int], object]) -> None:
        self._source = source
        self._digest = digest
        self._hash = hashlib.new(digest.partition(":")[0]) if digest else None
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        data = self._source.read(len(buffer))
        if self._hash:
            self._hash.update(data)
        self._on_read(len(data))
        buffer[: len(data)] = data
        return len(data)

    def verify(self) -> None:
        """Read to the end, and compare."""
        while self.read(CHUNK):
            pass
        if self._hash and self._digest:
            require_digest(f"{self._hash.name}:{self._hash.hexdigest()}", self._digest)


class Damaged(SetupError):
    """Bytes that cannot be decompressed, or read as a tar file."""


def digest_of(data: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def require_digest(actual: str, expected: str) -> None:
    if actual != expected:
        raise SetupError(f"the content does not match its digest: expected {expected}, found {actual}")


def decompressed(source: io.BufferedReader[Any]) -> Readable:
    """The stream itself, unless its first bytes say gzip or zstd. Media types are often wrong."""
    start = source.peek(16)
    if start.startswith(_GZIP):
        return _Decompressed(gzip.GzipFile(fileobj=source), "gzip", (gzip.BadGzipFile, zlib.error))
    if start.startswith(_ZSTD) or (start[1:4] == _ZSTD_SKIPPABLE and start[0] >> 4 == 5):
        try:
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
        except ImportError as error:
            raise missing_extra("zstd compression", error) from error
        return _Decompressed(zstd.ZstdFile(source), "zstd", (zstd.ZstdError,))
    for magic, name in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise UnsupportedError(f"it is compressed with {name}: decompress it, or use gzip or zstd")
    return source


def missing_extra(what: str, error: ImportError) -> UnsupportedError:
    return UnsupportedError(f"{what} needs the extra jailer[images] ({error}): {install_hint('images')}")


class _Decompressed:
    """Reads from a decompressor, and raises Damaged in place of that library's errors."""

    def __init__(self, file: Readable, kind: str, errors: tuple[type[Exception], ...]) -> None:
        self._file = file
        self._kind = kind
        self._errors: tuple[type[Exception], ...] = (EOFError, *errors)

    def read(self, size: int, /) -> bytes:
        try:
            return self._file.read(size)
        except self._errors as error:
            raise Damaged(f"its {self._kind} data is damaged: {error}") from None
