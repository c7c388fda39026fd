"""Stand-ins for settings that a program needs, and in which a password or a key may be kept.

Each is built from the parts that are known to be harmless, never by removing what looks like a secret.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

_Read = Callable[[str], bytes]
_Files = dict[str, bytes | str]  # path -> its content, or the target of a link
_PHP_LOADERS = (b"extension", b"zend_extension")


def excerpts(folders: Iterable[str], read: _Read) -> _Files:
    """For these folders of /etc."""
    makers = {"chromium.d": _chromium, "mono": _mono, "php": _php}
    return {path: data for name in sorted(folders) for path, data in makers[name](read).items()}


def _chromium(read: _Read) -> _Files:
    """Debian's script fails if the folder is empty, and skips this name. The host's has API keys."""
    return {"/etc/chromium.d/README": b""}


def _mono(read: _Read) -> _Files:
    """Without these sections, Mono can neither trace nor make a web request. Others hold connections."""
    path = "/etc/mono/4.5/machine.config"
    settings = read(path)

    def element(name: bytes) -> bytes:
        inner, end, _ = settings.partition(b"<%s>" % name)[2].partition(b"</%s>" % name)
        return b"<%s>%s%s\n" % (name, inner, end) if end else b""

    network = element(b"authenticationModules") + element(b"webRequestModules")
    parts = (element(b"configSections"), network)
    return (
        {path: b"<configuration>\n%s<system.net>\n%s</system.net>\n</configuration>\n" % parts}
        if settings
        else {}
    )


def _php(read: _Read) -> _Files:
    """For each version, the package's own php.ini, and the host's lines that load an extension."""
    files: _Files = {}
    for version in _names("/etc/php"):
        folder = f"/etc/php/{version}/cli"
        scanned = [f"{folder}/conf.d/{name}" for name in _names(f"{folder}/conf.d") if name.endswith(".ini")]
        loaders = [line for path in (f"{folder}/php.ini", *scanned) for line in _php_loaders(read(path))]
        files[f"{folder}/conf.d/00-extensions.ini"] = b"".join(loaders)
        if os.path.exists(packaged := f"/usr/lib/php/{version}/php.ini-production.cli"):
            files[f"{folder}/php.ini"] = packaged
    return {path: data for path, data in files.items() if data}


def _php_loaders(settings: bytes) -> list[bytes]:
    lines = (line.partition(b";")[0] for line in settings.splitlines() if b"extension" in line)
    return [line + b"\n" for line in lines if line.partition(b"=")[0].strip() in _PHP_LOADERS]


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
