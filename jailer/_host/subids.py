"""The subordinate ids that an ordinary user has on this host."""

from __future__ import annotations

import contextlib
import functools

from .ids import ID_COUNT


@functools.cache
def listed_ids(uid: int) -> tuple[int, int] | None:
    """As /etc/subuid and /etc/subgid give them. The caller's own id is the last one of a range."""
    import pwd

    names = {str(uid)}
    with contextlib.suppress(KeyError):
        names.add(pwd.getpwuid(uid).pw_name)
    first_uid, first_gid = (_first_of(f"/etc/sub{kind}id", names) for kind in "ug")
    return None if first_uid is None or first_gid is None else (first_uid, first_gid)


def _first_of(path: str, names: set[str]) -> int | None:
    try:
        with open(path, errors="replace") as file:
            rows = [line.strip().split(":") for line in file]
    except OSError:
        return None
    for name, first, count in (row for row in rows if len(row) == 3):
        if name in names and first.isdecimal() and count.isdecimal() and int(count) >= ID_COUNT - 1:
            return int(first)
    return None
