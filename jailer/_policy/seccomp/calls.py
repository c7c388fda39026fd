"""The system calls of each supported architecture, from tables that ship with jailer."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping

from ..._base.errors import UnsupportedError
from ..profiles import read_compiled

# Docker's name for each architecture, and the AUDIT_ARCH value by which a filter knows it.
AUDIT_ARCHES = {"amd64": 0xC000_003E, "arm64": 0xC000_00B7}
ARCH_ALIASES = {"x86_64": "amd64", "aarch64": "arm64"}

# From this number on, every architecture numbers new calls alike.
FIRST_COMMON_CALL = 424


def native_arch() -> str:
    machine = os.uname().machine
    if machine not in ARCH_ALIASES or sys.maxsize < 2**32:
        raise UnsupportedError(
            f"jailer needs a 64-bit Python on x86-64 or arm64; this is another kind, on {machine}"
        )
    return ARCH_ALIASES[machine]


@functools.cache
def call_names(arch: str) -> Mapping[int, str]:
    rows = map(str.split, read_compiled(f"{arch}.calls").decode().splitlines())
    return {int(number): name for number, name in rows}


def call_numbers(arch: str) -> Mapping[str, int]:
    return {name: number for number, name in call_names(arch).items()}
