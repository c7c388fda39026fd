"""Finds a user in the text of a jail's or an image's /etc/passwd and /etc/group, both untrusted."""

from __future__ import annotations

import os
from collections.abc import Iterator

from .._base.errors import PolicyError
from .._base.names import SANDBOX, Account
from .._base.wording import show
from .ids import ID_COUNT

MAX_SIZE = 4 << 20  # of each file
_MAX_GROUPS, _MAX_FIELD = 1024, 4095
_BUILT_IN = (Account("root", 0, 0, "/root"), SANDBOX)


def find_account(user: str, passwd: bytes, group: bytes) -> Account:
    """`user` is USER or USER:GROUP, each a name or a number. As in Docker, a number needs no entry."""
    name, _, group_name = user.partition(":")
    listed = (_account(row) for row in _rows(passwd, 7) if _is_number(row[3]))
    matches = (each for each in (*listed, *_BUILT_IN) if name in (each.name, str(each.uid)))
    account = next(matches, Account(name, int(name), 0, "/") if _is_number(name) else None)
    if account is None:
        raise PolicyError(f"user: the jail's /etc/passwd has no user {show(name)}")
    groups = list(_rows(group, 4))
    if group_name:
        named = (int(row[2]) for row in groups if row[0] == group_name)
        built_in = (each.gid for each in _BUILT_IN if each.name == group_name)
        gid = int(group_name) if _is_number(group_name) else next(named, next(built_in, None))
        if gid is None:
            raise PolicyError(f"user: the jail's /etc/group has no group {show(group_name)}")
        account = account._replace(gid=gid)
    else:
        joined = {int(row[2]) for row in groups if account.name in row[3].split(",")}
        account = account._replace(groups=tuple(sorted(g for g in joined if g < ID_COUNT)[:_MAX_GROUPS]))
    if max(account.uid, account.gid) >= ID_COUNT:
        raise PolicyError(f"user: {show(user)} has an id above {ID_COUNT - 1}, the highest in a jail")
    return account


def _account(row: list[str]) -> Account:
    return Account(row[0], int(row[2]), int(row[3]), os.path.normpath("/" + row[5].lstrip("/")))


def _rows(text: bytes, length: int) -> Iterator[list[str]]:
    for line in text.decode("utf-8", "surrogateescape").split("\n"):
        row = line.strip().split(":")
        is_sound = len(row) == length and _is_number(row[2]) and "\0" not in line
        if is_sound and (length == 4 or len(line) <= _MAX_FIELD):
            yield row


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10
