"""What the record keeps of one output stream: its start as it comes, its end, and the hash of all of it."""

from __future__ import annotations

import codecs
import hashlib

from .._base.units import KIB
from .masks import Mask, StreamMask

HEAD, TAIL = 256 * KIB, 32 * KIB
# After this many chunks they are gathered into batches, or a byte at a time would cost a line for each byte.
_PROMPT_CHUNKS, _BATCH = 1024, 4 * KIB


class Transcript:
    """The size, hash and masked text of one output stream."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = hashlib.sha256()
        self._stream = StreamMask()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chunks = 0
        self._fed = 0
        self._waiting = bytearray()  # the newest of the bytes that have not been fed to the mask

    @property
    def leaked(self) -> set[str]:
        return self._stream.found

    def add(self, data: bytes, mask: Mask) -> str:
        """The text to record now, which may be none."""
        self.size += len(data)
        self._hash.update(data)
        self._chunks += 1
        self._waiting += data
        text, room = "", HEAD - self._fed
        if room and (self._chunks <= _PROMPT_CHUNKS or len(self._waiting) >= _BATCH):
            piece = bytes(self._waiting[:room])
            del self._waiting[:room]
            self._fed += len(piece)
            text = self._decoder.decode(self._stream.feed(mask, piece))
        del self._waiting[: -(TAIL + mask.reach)]
        return text

    def finish(self, mask: Mask) -> tuple[int, str]:
        """How many bytes are left out, and the text that follows them."""
        rest, omitted = bytes(self._waiting), 0
        if self._fed + len(rest) < self.size:
            omitted = self.size - self._fed - TAIL + self._stream.skip(rest[:-TAIL])
            rest = rest[-TAIL:]
            self._decoder.reset()
        return omitted, self._decoder.decode(self._stream.feed(mask, rest, last=True), final=True)

    def summary(self) -> dict[str, object]:
        return {"bytes": self.size, "sha256": self._hash.hexdigest()}
