"""jailer audit show | verify"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Collection
from typing import Any

from .._audit.display import lines
from .._audit.reading import Record, find_records
from .._base.errors import PolicyError
from .messages import harmless

_BROKEN, _UNFINISHED = 1, 3  # argparse has 2


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "read and verify audit records"
    parser = subparsers.add_parser("audit", help=summary, description=summary)
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    show = actions.add_parser("show", help="print what happened, safely for a terminal")
    show.add_argument("paths", nargs="+", metavar="PATH", help="a record, or a folder of them")
    show.set_defaults(handler=_show)

    verify = actions.add_parser(
        "verify",
        help="check that no line was edited, dropped or moved",
        epilog="The exit code is 0 if all are finished, 1 if one is broken or unreadable, "
        "and otherwise 3: one is unfinished.",
    )
    verify.add_argument("paths", nargs="+", metavar="PATH", help="a record, or a folder of them")
    verify.add_argument("--hash", help="the last hash that the one record must have, as kept elsewhere")
    verify.set_defaults(handler=_verify)


def _show(args: argparse.Namespace) -> int:
    states = set()
    for position, path in enumerate(_records(args.paths)):
        if position:
            print()
        _print(f"record {harmless(path)}")
        record = Record(path)
        for event in record.events():
            for line in lines(event):
                _print(line)
        _print(record.verdict())
        states.add(record.state)
    return _exit_code(states - {"unfinished"})


def _verify(args: argparse.Namespace) -> int:
    paths = _records(args.paths)
    if args.hash is not None and len(paths) != 1:
        raise PolicyError(f"--hash belongs to one record, and there are {len(paths)}")
    states = set()
    for path in paths:
        record = Record(path)
        record.verify(args.hash)
        _print(f"{harmless(path)}: {record.verdict()}")
        states.add(record.state)
    return _exit_code(states)


def _records(paths: list[str]) -> list[str]:
    return [record for path in paths for record in find_records(path)]


def _print(line: str) -> None:
    """A character that the locale lacks must not hide the rest of a record."""
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def _exit_code(states: Collection[str]) -> int:
    if "broken" in states or "unreadable" in states:
        return _BROKEN
    return _UNFINISHED if "unfinished" in states else 0
