"""The parts of the host that ordinary programs need. They are looked up once per process."""

from __future__ import annotations

import functools
import os
import stat
from typing import NamedTuple

_TOP = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "nix/store")

# Only parts of ssl, pki and maven are listed, since the rest may hold private keys or passwords.
_ETC = (
    *("alternatives", "ld.so.cache", "localtime", "os-release", "debian_version", "redhat-release"),
    *("fonts", "mime.types", "protocols", "services", "terminfo", "R", "texmf", "libreoffice"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ssl/ca-bundle.pem", "ca-certificates/extracted"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/ca-trust/extracted", "pki/java"),
    *("crypto-policies", "maven/m2.conf", "maven/logging", "m2.conf", "java"),
)
_ETC_PREFIXES = ("java-", "python3.", "ImageMagick-", "ld-musl-")
_MAY_HOLD_PASSWORDS = ("/usr/pip.conf", "/usr/local/pip.conf", "/usr/etc/npmrc", "/usr/local/etc/npmrc")

_PROC_READ_ONLY = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "asound")
_PROC_MASKED = ("kcore", "keys", "key-users", "cmdline", "timer_list", "sched_debug", "latency_stats")


class System(NamedTuple):
    """The host's paths that every jail on the host's root sees, and those that it must not read."""

    folders: tuple[str, ...]
    files: tuple[str, ...]
    links: tuple[tuple[str, str], ...]  # (path, target)
    masked: tuple[str, ...]


@functools.cache
def host_system() -> System:
    versioned = sorted(name for name in os.listdir("/etc") if name.startswith(_ETC_PREFIXES))
    paths = [f"/{name}" for name in _TOP] + [f"/etc/{name}" for name in (*_ETC, *versioned)]
    folders, files, links = [], [], []
    for path in paths:
        try:
            mode = os.stat(path).st_mode
        except OSError:
            continue
        real = os.path.realpath(path)
        if os.path.islink(path) and real.startswith("/usr/") and "/usr" in folders:
            links.append((path, real))
        elif stat.S_ISDIR(mode):
            folders.append(path)
        elif stat.S_ISREG(mode):
            files.append(path)
    secrets = [*_MAY_HOLD_PASSWORDS, *(f"/etc/{name}/management/jmxremote.password" for name in versioned)]
    return System(tuple(folders), tuple(files), tuple(links), tuple(filter(is_plain_file, secrets)))


def is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path


@functools.cache
def proc_knobs() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The entries of this kernel's /proc to make read-only, and those to mask."""
    read_only, masked = (
        tuple(name for name in names if os.path.exists(f"/proc/{name}"))
        for names in (_PROC_READ_ONLY, _PROC_MASKED)
    )
    return read_only, masked


@functools.cache
def kernel_version() -> tuple[int, int]:
    major, minor = os.uname().release.replace("-", ".").replace("+", ".").split(".")[:2]
    return int(major), int(minor)


@functools.cache
def cpu_count() -> int:
    return os.cpu_count() or 1
