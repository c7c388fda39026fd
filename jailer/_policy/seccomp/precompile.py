"""Writes profiles/seccomp/compiled/: `python -m jailer._policy.seccomp.precompile`.

Run it after a change to a built-in seccomp profile, the guard or the compiler. One machine writes the files
of every architecture.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..formats.documents import parse_json, read_file
from ..profiles import BUILT_IN, filter_name, profile_path
from .calls import AUDIT_ARCHES, call_numbers
from .docker import Host, read_profile
from .guard import guard_rules
from .libseccomp import list_calls
from .program import build_program
from .rules import Profile, Rule

_FORMAT_VERSION = 1
_OLDEST_KERNEL = "5.15"


class Source(NamedTuple):
    """Everything that one filter is compiled from."""

    guard: list[Rule]
    profile: Profile
    arch: str


def sources() -> Iterator[tuple[str, Source]]:
    """Each shipped filter's file name and source."""
    for name, arch, host_writable in itertools.product(BUILT_IN, AUDIT_ARCHES, (False, True)):
        document = parse_json(read_file(profile_path("seccomp", f"{name}.json")))
        profile = read_profile(document, Host(arch, _OLDEST_KERNEL))
        guard = guard_rules(host_writable=host_writable)
        yield filter_name(name, arch, host_writable), Source(guard, profile, arch)


def manifest() -> dict[str, object]:
    """Digests of the sources. Those of the filters would differ from one libseccomp to the next."""
    digests = {
        name: hashlib.sha256(json.dumps([source, call_numbers(source.arch)]).encode()).hexdigest()
        for name, source in sources()
    }
    return {"version": _FORMAT_VERSION, "sources": digests}


def main() -> None:
    folder = Path(profile_path("seccomp", "compiled"))
    folder.mkdir(exist_ok=True)
    for arch in AUDIT_ARCHES:
        rows = (f"{number} {name}\n" for number, name in list_calls(arch))
        (folder / f"{arch}.calls").write_text("".join(rows))
    for name, source in sources():
        (folder / name).write_bytes(build_program(*source))
    (folder / "manifest.json").write_text(json.dumps(manifest(), indent=2) + "\n")


if __name__ == "__main__":
    main()
