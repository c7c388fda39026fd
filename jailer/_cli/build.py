"""jailer image build"""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from .._base.errors import PolicyError
from .build_progress import ShownProgress
from .messages import say
from .policy_flags import add_policy_arguments, policy_from


def add_parser(actions: argparse._SubParsersAction[Any]) -> None:
    summary = "build an image from a Dockerfile"
    description = f"{summary}. Each RUN is a jail under the policy, with no network unless hosts are allowed."
    parser = actions.add_parser("build", help=summary, description=description)
    parser.add_argument("context", metavar="CONTEXT", help="the folder that COPY reads from")
    parser.add_argument(
        "--tag", "-t", action="append", required=True, metavar="NAME", help="the image's name"
    )
    parser.add_argument(
        "--file", "-f", metavar="PATH", help="the Dockerfile, or - for stdin (CONTEXT/Dockerfile)"
    )
    parser.add_argument("--target", metavar="STAGE", help="the stage to build (the last)")
    parser.add_argument(
        "--build-arg",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set an ARG; a bare NAME copies the caller's variable",
    )
    parser.add_argument("--no-cache", action="store_true", help="run every step again")
    parser.add_argument("--quiet", "-q", action="store_true", help="print only the digest")
    add_policy_arguments(parser)
    parser.set_defaults(handler=_build)


def _build(args: argparse.Namespace) -> int:
    from .._build.builder import build_recipe
    from .._build.failure import StepError
    from .._build.jails import refuse_unused
    from .._build.recipe import MAX_SIZE, decoded, load

    policy = policy_from(args)
    refuse_unused({name: value for name, value in vars(args).items() if value is not None})
    build_args = {}
    for name, equals, value in (item.partition("=") for item in args.build_arg):
        if equals or name in os.environ:
            build_args[name] = value if equals else os.environ[name]
    text = decoded(sys.stdin.buffer.read(MAX_SIZE + 1), "the Dockerfile") if args.file == "-" else None
    path = os.path.abspath(args.file) if args.file and text is None else None  # as in Docker
    progress = None if args.quiet else ShownProgress()
    try:
        recipe = load(args.context, dockerfile=path, text=text, target=args.target, build_args=build_args)
        digest = build_recipe(recipe, tags=args.tag, policy=policy, no_cache=args.no_cache, progress=progress)
    except (PolicyError, StepError) as error:
        message = error.summary if progress and isinstance(error, StepError) else str(error)
        if progress:
            progress.end_line()
        for line in message.split("\n"):
            say(line)
        return 1
    if progress:
        progress.end_line()
    print(digest)
    return 0
