"""What the broker decided, in words that are safe to print and to store."""

from __future__ import annotations

from typing import NamedTuple

_LONGEST = 256


class Decision(NamedTuple):
    """One lookup, connection or request that was let through or refused."""

    allowed: bool
    target: str  # "host" for a lookup, "host:port", or "METHOD host:port/path"
    reason: str
    hint: str  # the setting that would allow it, or what else to do; empty if it was allowed
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = None  # without its query


class Refused(Exception):
    """The policy forbids what the client asked for."""

    def __init__(self, decision: Decision, status: int = 403) -> None:
        super().__init__(decision.reason)
        self.decision = decision
        self.status = status


class Unreachable(Exception):
    """What the client asked for is allowed, and failed. The jail may read the message."""


def refusal(
    host: str, port: int | None, reason: str, hint: str, method: str | None = None, path: str | None = None
) -> Decision:
    target = host if port is None else f"{host}:{port}"
    if method is not None:
        target = f"{method} {target}{path or ''}"
    return Decision(False, target, reason, hint, host, port, method, path)


def printable(data: bytes) -> str:
    """Bytes from the jail as short ASCII text with no space, quote or control character."""
    text = "".join(chr(b) if 32 < b < 127 and b not in b"\"'\\" else f"%{b:02X}" for b in data[:_LONGEST])
    return text if len(data) <= _LONGEST else text + "..."
