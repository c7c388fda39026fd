"""Placeholders for the jail, and the real values that replace them in request headers."""

from __future__ import annotations

import asyncio
import base64
import binascii
import os
from collections.abc import Mapping
from typing import TypeAlias, TypeVar

from .._base.wording import prefix_errors
from .._policy.network import Secret
from .decision import Unreachable
from .loop import Workers, log
from .masking import spellings

Headers: TypeAlias = list[tuple[bytes, bytes]]

FUNCTION_TIMEOUT = 30.0
_MASKED_VALUES = 10  # for each of: recent values of functions, recent Basic credentials
_REMEMBERED_VALUES = 4096
_V = TypeVar("_V")


class Credentials:
    """A broker's secrets, their placeholders, and the values to mask in replies."""

    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._secrets = dict(secrets)
        self.placeholders = {name: f"jailer-placeholder-{os.urandom(16).hex()}" for name in secrets}
        self._fixed: dict[str, str] = {}
        for name, secret in secrets.items():
            if not secret._is_function:
                with prefix_errors(f"secrets[{name!r}]"):
                    self._fixed[name] = secret._reveal()
        self._always_masked = {form for value in self._fixed.values() for form in spellings(value)}
        self._recent: dict[str, set[bytes]] = {}
        self._recent_basic: dict[str, set[bytes]] = {}
        self._returned: dict[str, None] = {}
        self._workers = Workers(4)

    def values(self) -> frozenset[str]:
        return frozenset(self._fixed.values()).union(self._returned.copy())

    def masked(self) -> set[bytes]:
        return self._always_masked.union(*self._recent.copy().values(), *self._recent_basic.copy().values())

    def covers(self, host: str, port: int) -> bool:
        return any(secret._covers(host, port) for secret in self._secrets.values())

    def wanted(self, host: str, port: int, headers: Headers) -> list[str]:
        """The secrets of this host whose placeholders stand in the headers."""
        names = [name for name, secret in self._secrets.items() if secret._covers(host, port)]
        if not names:
            return []
        text = b"\n".join(_basic(*header) or header[1] for header in headers)
        return [name for name in names if self.placeholders[name].encode() in text]

    async def insert(self, names: list[str], headers: Headers) -> tuple[Headers, set[bytes]]:
        """The headers with real values in them, and the spellings to mask in the reply."""
        values = {self.placeholders[name].encode(): await self._value(name) for name in names}
        used = {form for value in values.values() for form in spellings(value)}
        result = []
        for key, text in headers:
            basic = _basic(key, text)
            filled = basic or text
            for placeholder, value in values.items():
                filled = filled.replace(placeholder, value.encode())
            if basic is None:
                text = filled
            elif filled != basic:
                token = base64.b64encode(filled)
                text = b"Basic " + token
                forms = spellings(bare := token.rstrip(b"=").decode())
                used |= forms
                _remember(self._recent_basic, bare, forms, _MASKED_VALUES)
            result.append((key, text))
        return result, used

    async def _value(self, name: str) -> str:
        if name in self._fixed:
            return self._fixed[name]
        try:
            async with asyncio.timeout(FUNCTION_TIMEOUT):
                value = await self._workers.run(self._secrets[name]._reveal)
        except Exception as error:
            # Only the type: the message may quote the value, or what it is made from.
            message = f"the function of the secret {name} gave no usable value ({type(error).__name__})"
            log.warning("%s", message)
            raise Unreachable(message) from None
        _remember(self._returned, value, None, _REMEMBERED_VALUES)
        _remember(self._recent, value, spellings(value), _MASKED_VALUES)
        return value


def _basic(key: bytes, text: bytes) -> bytes | None:
    """The user and password of a Basic Authorization header."""
    scheme, _, token = text.partition(b" ")
    if key.lower() != b"authorization" or scheme.lower() != b"basic":
        return None
    try:
        return base64.b64decode(token.strip(), validate=True) or None
    except binascii.Error:
        return None


def _remember(recent: dict[str, _V], key: str, item: _V, limit: int) -> None:
    if key in recent and len(recent) >= limit:
        del recent[key]
    recent[key] = item
    if len(recent) > limit:
        del recent[next(iter(recent))]
