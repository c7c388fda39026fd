"""What a reader must know of the machine, and nothing that identifies it."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Any

import jailer

_PATH = re.compile(r"(?<![\w.)])/(?:[\w.@+~-]+/)*[\w.@+~-]+")
_PUBLIC_PATHS = {"/bin/true", "/dev/null", "/proc", "/dev"}


def describe() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "architecture": platform.machine(),
        "memory_gib": round(kibibytes("/proc/meminfo")["MemTotal"] / 2**20),
        # What follows the numbers is chosen by whoever built the kernel, and may name a host.
        "linux": re.split(r"[^\d.]", platform.release())[0],
        "distribution": _distribution(),
        "python": platform.python_version(),
        "jailer": jailer.__version__,
        "root": os.geteuid() == 0,
        "load_before": round(os.getloadavg()[0], 2),
        "enforced": dict(jailer.run(["/bin/true"], check=True).enforced),
    }


def in_words(machine: dict[str, Any]) -> str:
    return "{cores} cores of {cpu}, {memory_gib} GiB, Linux {linux}, Python {python}, jailer {jailer}".format(
        **machine
    ) + (", as root" if machine["root"] else ", as an ordinary user")


def kibibytes(path: str) -> dict[str, int]:
    """The sizes in a file like /proc/meminfo."""
    found = re.findall(r"^(\S+):\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return {name: int(size) for name, size in found}


def anonymous(text: str) -> str:
    """For words that come from errors and other programs, before they are published."""
    text = _PATH.sub(lambda path: path[0] if path[0] in _PUBLIC_PATHS else "PATH", text)
    host = platform.node()
    return re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "HOST", text) if host else text


def _distribution() -> str | None:
    try:
        return platform.freedesktop_os_release().get("PRETTY_NAME")
    except OSError:
        return None
