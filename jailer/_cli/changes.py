"""jailer changes list | show | apply"""

from __future__ import annotations

import argparse
from typing import Any

from .._workspace.changes import Changes
from .._workspace.recovery import saved_files
from .messages import harmless, print_log, print_patch, say


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "review and apply changes that were saved to a file"
    parser = subparsers.add_parser("changes", help=summary, description=summary)
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    folder = "the workspace that the changes were made to"

    listing = actions.add_parser("list", help="name the files that jailer has saved, oldest first")
    listing.set_defaults(handler=_list)

    show = actions.add_parser("show", help="print the patch on stdout, and the history on stderr")
    show.add_argument("file", metavar="FILE")
    show.add_argument("folder", metavar="FOLDER", nargs="?", default=".", help=f"{folder} (the current one)")
    show.set_defaults(handler=_show)

    apply = actions.add_parser("apply", help="write the changes to a folder")
    apply.add_argument("file", metavar="FILE")
    apply.add_argument("folder", metavar="FOLDER", help=folder)
    apply.add_argument("paths", metavar="PATH", nargs="*", default=[], help="only these, relative to FOLDER")
    apply.set_defaults(handler=_apply)


def _list(args: argparse.Namespace) -> int:
    for path in saved_files():
        print(harmless(str(path)))
    return 0


def _show(args: argparse.Namespace) -> int:
    changes = Changes.load(args.file, workspace=args.folder)
    print_patch(changes._patch())
    print_log(changes.log())
    for line in changes._summary().splitlines():
        say(f"workspace: {line}")
    return 0


def _apply(args: argparse.Namespace) -> int:
    Changes.load(args.file, workspace=args.folder).apply(args.paths or None)
    say("the changes at those paths were applied" if args.paths else "the changes were applied")
    return 0
