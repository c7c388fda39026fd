"""Streams of untrusted bytes: checked against a digest, and decompressed a piece at a time."""

from __future__ import annotations

import hashlib
import io
import sys
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from .._base.errors import SetupError, UnsupportedError
from .._base.wording import install_hint
from .bounds import Effort

CHUNK = 256 * 1024
_PACKED_CHUNK = 32 * 1024  # what is left of it is copied at the end of each frame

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
        self._hash = hashlib.new(digest.partition(":")[0] if digest else "sha256")
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        data = self._source.read(len(buffer))
        self._hash.update(data)
        self._on_read(len(data))
        buffer[: len(data)] = data
        return len(data)

    def verify(self) -> str:
        """Read to the end, and compare if a digest was given. Returns the digest."""
        while self.read(CHUNK):
            pass
        actual = f"{self._hash.name}:{self._hash.hexdigest()}"
        require_digest(actual, self._digest or actual)
        return actual


class Damaged(SetupError):
    """Bytes that cannot be decompressed, or read as a tar file."""


def digest_of(data: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def require_digest(actual: str, expected: str) -> None:
    if actual != expected:
        raise SetupError(f"the content does not match its digest: expected {expected}, found {actual}")


def compression_of(start: bytes) -> str:
    """One of "gzip", "zstd" and "", by the first bytes of a stream. Media types are often wrong."""
    if start.startswith(_ZSTD) or (start[1:4] == _ZSTD_SKIPPABLE and start[0] >> 4 == 5):
        return "zstd"
    return "gzip" if start.startswith(_GZIP) else ""


def decompressed(source: io.BufferedReader[Any], effort: Effort) -> Readable:
    """The stream itself, unless its first bytes say gzip or zstd."""
    start = source.peek(16)
    if compression_of(start) == "gzip":
        return _Decompressed(source, "gzip", _GzipMember, zlib.error, effort)
    if compression_of(start) == "zstd":
        try:
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
        except ImportError as error:
            raise missing_extra("zstd compression", error) from error
        return _Decompressed(source, "zstd", zstd.ZstdDecompressor, zstd.ZstdError, effort)
    for magic, name in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise UnsupportedError(f"it is compressed with {name}: decompress it, or use gzip or zstd")
    return source


def missing_extra(what: str, error: ImportError) -> UnsupportedError:
    return UnsupportedError(f"{what} needs the extra jailer[images] ({error}): {install_hint('images')}")


class _GzipMember:
    """zlib's decompressor, with the interface of zstd's."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, size: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail + data, size)
        self.needs_input = len(output) < size and not self._zlib.unconsumed_tail
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return output


class _Decompressed:
    """Reads one frame after another, and raises Damaged in place of the library's errors.

    GzipFile would read names and padding a byte at a time, and neither it nor ZstdFile counts empty frames.
    """

    def __init__(
        self, source: Readable, kind: str, new: Callable[[], Any], error: type[Exception], effort: Effort
    ) -> None:
        self._source, self._kind, self._new, self._error, self._effort = source, kind, new, error, effort
        self._frame = new()

    def read(self, size: int, /) -> bytes:
        while True:
            if self._frame.eof:
                if not (packed := self._next_frame()):
                    return b""
            elif not self._frame.needs_input:
                packed = b""
            elif not (packed := self._source.read(_PACKED_CHUNK)):
                raise Damaged(f"its {self._kind} data is damaged: it is cut short")
            try:
                data: bytes = self._frame.decompress(packed, size)
            except self._error as error:
                raise Damaged(f"its {self._kind} data is damaged: {error}") from None
            if data:
                return data

    def _next_frame(self) -> bytes:
        """The first bytes of the next frame, if there is one. Zeros before it are padding."""
        packed: bytes = self._frame.unused_data
        while not (packed := packed.lstrip(b"\0")):
            if not (packed := self._source.read(_PACKED_CHUNK)):
                return b""
        self._effort.spend(1, f"{self._kind} frames")
        self._frame = self._new()
        return packed
