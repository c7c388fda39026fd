"""Which layers a sandbox has on, as a program inside it sees them."""

from __future__ import annotations

import re

_NAMESPACES = ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup")

PROBE_PROGRAMS = ["/bin/sh", "/bin/cat", "/bin/readlink"]
PROBE = [
    "/bin/sh",
    "-c",
    f"for n in {' '.join(_NAMESPACES)}; do /bin/readlink /proc/self/ns/$n; done; /bin/cat /proc/self/status",
]


def describe_layers(outside: str, inside: str) -> str:
    """Takes what PROBE printed in both places."""
    own = {line.partition(":")[0] for line in set(inside.splitlines()) - set(outside.splitlines())}
    namespaces = [name for name in _NAMESPACES if name in own]
    status, before = (dict(re.findall(r"^(\w+):\t(\S+)", text, re.MULTILINE)) for text in (inside, outside))
    if len(namespaces) == len(_NAMESPACES):
        layers = ["all 7 namespaces"]
    else:
        layers = [f"namespaces: {', '.join(namespaces)}" if namespaces else "no namespaces"]
    if "CapEff" in status:
        layers.append(f"{int(status['CapEff'], 16).bit_count() or 'no'} capabilities")
    if status.get("NoNewPrivs") == "1":
        layers.append("no_new_privs")
    filtered = int(status.get("Seccomp_filters", 0)) > int(before.get("Seccomp_filters", 0))
    return "; ".join([*layers, "seccomp" if filtered else "no seccomp"])
