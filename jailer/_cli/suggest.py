"""jailer suggest RECORD"""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any

from .._audit.display import MISSHAPEN
from .._audit.reading import Record, find_records
from .._audit.suggestion import suggest
from .._base.errors import PolicyError
from .messages import harmless


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "print the narrowest policy change that lifts a record's denials; nothing is applied"
    parser = subparsers.add_parser("suggest", help=summary, description=summary)
    parser.add_argument("record", metavar="RECORD", help="a record, or a folder, which means its newest")
    seccomp = "print the run's seccomp profile with the refused calls allowed"
    parser.add_argument("--seccomp", action="store_true", help=seccomp)
    parser.set_defaults(handler=_suggest)


def _suggest(args: argparse.Namespace) -> int:
    record = Record(max(find_records(args.record), key=_recency))
    name = harmless(record.path)
    try:
        suggestion = suggest(record.events())
    except PolicyError:
        raise
    except MISSHAPEN:
        raise PolicyError(f"{name}: line {record.count} lacks what its event should hold") from None
    if record.state in ("broken", "unreadable"):
        raise PolicyError(f"{name} is {record.verdict()}")
    if record.state == "unfinished":
        print(f"{name} is unfinished, so it may lack some denials", file=sys.stderr)
    if not args.seccomp:
        print(suggestion.toml(record.path), end="")
    elif suggestion.profile is None:
        raise PolicyError(f"{name} has no refused call that a seccomp profile could allow")
    else:
        print(json.dumps(suggestion.profile, indent=2))
    return 0


def _recency(path: str) -> tuple[str, float]:
    """Names tell the second of the start, and the last write decides within it."""
    return os.path.basename(path).partition("-")[0], os.path.getmtime(path) if os.path.exists(path) else 0
