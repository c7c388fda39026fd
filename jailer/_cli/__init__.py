"""The jailer command. Each subcommand is a module whose `add_parser(subparsers)` sets a `handler`."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._base.errors import JailerError
from .messages import say

_COMMANDS = (
    *("run", "changes", "doctor", "selftest", "ps", "kill"),
    *("check", "audit", "suggest", "image", "mcp"),
)
_MODULES = {"selftest": "selftest.command"}

_FAILURE, _USAGE = 1, 2
# `jailer run` passes on its command's exit code, so its own failures need one that programs rarely use.
_RUN_FAILURE = 125


class _UsageError(Exception):
    """The command line is wrong."""


class _Parser(argparse.ArgumentParser):
    """A parser that raises an error, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    name = arguments[0] if arguments else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: say(f"warning: {message}")
            code = _dispatch(_parser(name), arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
        return code
    except _UsageError as error:
        say(str(error))
        return _RUN_FAILURE if name == "run" else _USAGE
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + 13  # SIGPIPE, which Windows has no name for
    except (JailerError, OSError) as error:
        say(" ".join(str(error).splitlines()))
        return _RUN_FAILURE if name == "run" else _FAILURE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    try:
        args = parser.parse_args(arguments)
        return int(args.handler(args))
    except SystemExit as stop:  # such as after --help
        return int(stop.code or 0)


def _parser(name: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jailer", description="Run code that no one has reviewed in a Linux jail.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"jailer {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    # Only the command that was named is imported, so that `jailer run` starts sooner.
    for command in [name] if name in _COMMANDS else _COMMANDS:
        importlib.import_module(f"{__name__}.{_MODULES.get(command, command)}").add_parser(subparsers)
    return parser
