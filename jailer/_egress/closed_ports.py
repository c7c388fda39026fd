"""Reports attempts on the ports of an allowed name that have no listener.

The kernel refuses those by itself. A raw socket of the jail's namespace gets a copy of each refusal before
the client does, so a command cannot end before its refusals can be read.
"""

from __future__ import annotations

import array
import asyncio
import contextlib
import socket
import struct
import threading

from .gate import Gate
from .listeners import Listeners

_SO_ATTACH_FILTER = 26
_KEPT, _READ_AT_ONCE = 64, 64
# (code, if true, if false, constant). It keeps a RST+ACK with sequence number 0 from 127.64.0.0/10.
_FILTER = (
    (0x20, 0, 0, 12),  # the source address
    (0x54, 0, 0, 0xFFC0_0000),
    (0x15, 0, 6, 0x7F40_0000),
    (0xB1, 0, 0, 0),  # the length of the IP header
    (0x50, 0, 0, 13),  # TCP's flags
    (0x15, 0, 3, 0x14),
    (0x40, 0, 0, 4),  # the sequence number
    (0x15, 0, 1, 0),
    (0x06, 0, 0, _KEPT),
    (0x06, 0, 0, 0),
)


class ClosedPorts:
    """Reads the kernel's TCP resets from a raw socket, and reports them as denials."""

    def __init__(self, raw: socket.socket, gate: Gate, listeners: Listeners) -> None:
        self.socket, self._gate, self._listeners = raw, gate, listeners
        self._lock = threading.RLock()  # so that whoever finds nothing to read knows that all is reported
        program = array.array("B", b"".join(struct.pack("HBBI", *instruction) for instruction in _FILTER))
        raw.setblocking(False)
        raw.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_FILTER), program.buffer_info()[0])
        )

    def start(self) -> None:
        if self.socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self.socket.fileno(), self.report)

    def report(self) -> None:
        """Reports the refusals that have arrived. Any thread may call it."""
        with self._lock, contextlib.suppress(OSError):  # nothing more has come, or the socket is closed
            for _ in range(_READ_AT_ONCE):
                packet = self.socket.recv(_KEPT)
                port = int.from_bytes(packet[(packet[0] & 0xF) * 4 :][:2])
                name = self._listeners.name_at(socket.inet_ntoa(packet[12:16]))
                allowlist = self._gate.allowlist
                if name and port and not allowlist.allows(name, port):
                    self._gate.report(allowlist.denial(name, port))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.socket.fileno())
        with self._lock:
            self.socket.close()
