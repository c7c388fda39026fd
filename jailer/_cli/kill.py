"""jailer kill ID... | --all"""

from __future__ import annotations

import argparse
from typing import Any

from .messages import say
from .ps import own_jails


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "end sandboxes of this user, with every process in them"
    parser = subparsers.add_parser("kill", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("ids", nargs="*", metavar="ID", help="as `jailer ps` shows it, or its start")
    parser.add_argument("--all", action="store_true", help="all that `jailer ps` shows")
    parser.set_defaults(handler=_kill, usage_error=parser.error)


def _kill(args: argparse.Namespace) -> int:
    if bool(args.ids) == args.all:
        args.usage_error("give either ids or --all")
    jails = own_jails()
    from .._host.running import kill

    chosen, failed = dict.fromkeys(jails if args.all else ()), False
    # One wrong id must not spare the others.
    for start in args.ids:
        matches = [jail for jail in jails if start and jail.id.startswith(start)]
        if len(matches) == 1:
            chosen[matches[0]] = None
        else:
            failed = True
            say(f"{len(matches) or 'no'} live sandboxes of this user have an id that starts with {start!r}")
    stuck = kill(chosen)
    for jail in chosen:
        if jail in stuck:
            say(f"{jail.id} was killed, but one of its processes is stuck in the kernel")
        else:
            print(jail.id)
    return int(failed or bool(stuck))
