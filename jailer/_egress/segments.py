"""The TCP segments that the broker reads from a raw socket, and writes to it. No I/O."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple, TypeAlias

from .routes import HOSTS, SERVICES

Endpoint: TypeAlias = tuple[str, int]

KEPT = 80  # bytes of a packet: the longest IP header, and TCP's without its options
_FIN, _SYN, _RST, _ACK = 1, 2, 4, 16
# Classic BPF, as (code, if true, if false, constant). It keeps a SYN to HOSTS or SERVICES.
_FILTER = (
    (0xB1, 0, 0, 0),  # the length of the IP header
    (0x50, 0, 0, 13),  # TCP's flags
    (0x54, 0, 0, _FIN | _SYN | _RST | _ACK),
    (0x15, 0, 6, _SYN),
    (0x20, 0, 0, 16),  # the destination
    (0x54, 0, 0, int(SERVICES.netmask)),
    (0x15, 2, 0, int(SERVICES.network_address)),
    (0x54, 0, 0, int(HOSTS.netmask)),
    (0x15, 0, 1, int(HOSTS.network_address)),
    (0x06, 0, 0, KEPT),
    (0x06, 0, 0, 0),
)
FILTER = b"".join(struct.pack("HBBI", *instruction) for instruction in _FILTER)


class Attempt(NamedTuple):
    """A client's SYN. One that is sent again is equal to the first."""

    client: Endpoint
    server: Endpoint
    sequence: int


def parse(packet: bytes) -> Attempt:
    """Reads an IP packet that FILTER has kept."""
    tcp = packet[(packet[0] & 0xF) * 4 :]
    source, destination, sequence = struct.unpack_from("!HHI", tcp)
    client, server = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
    return Attempt((client, source), (server, destination), sequence)


def refusal(attempt: Attempt) -> bytes:
    """The server's reset, which the client reports as "connection refused"."""
    return _segment(attempt.server, attempt.client, 0, (attempt.sequence + 1) % 2**32, _RST | _ACK)


def stale(attempt: Attempt) -> bytes:
    """A segment of the client's that is out of date, and that the server's end answers with an ACK."""
    return _segment(attempt.client, attempt.server, attempt.sequence, 0, _ACK)


def _segment(source: Endpoint, destination: Endpoint, sequence: int, acknowledged: int, flags: int) -> bytes:
    head = struct.pack("!HHIIBBH", source[1], destination[1], sequence, acknowledged, 5 << 4, flags, 0)
    addresses = socket.inet_aton(source[0]) + socket.inet_aton(destination[0])
    total = sum(struct.unpack("!12H", addresses + head)) + socket.IPPROTO_TCP + len(head) + 4
    return head + struct.pack("!HH", -total % 0xFFFF, 0)
