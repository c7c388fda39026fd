"""jailer run [flags] -- COMMAND"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from typing import TYPE_CHECKING, Any

from .._launch import native
from .._policy.errors import JailerError, PolicyError
from .._policy.limits import limits_of
from .._policy.policy import Policy
from .._policy.values import DEFAULT
from .._sandbox.result import Result, Status
from .messages import harmless, print_json, say
from .policy_flags import add_policy_arguments, policy_from

if TYPE_CHECKING:
    from .._sandbox.sandbox import Sandbox
    from .._workspace.changes import Changes


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "run a command in a fresh jail"
    parser = subparsers.add_parser(
        "run",
        help=summary,
        description=summary,
        usage="%(prog)s [flags] -- COMMAND [ARGUMENT ...]",
        epilog="The exit code is the command's, 124 after a timeout, and 125 if jailer itself fails.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--cwd", "--workdir", "-w", metavar="DIR", help="where in the jail it starts")
    for spellings, text in (
        ("--interactive -i", "pass on what is typed; a pipe or a file is always passed on"),
        ("--tty -t", "give it a terminal, and no timeout unless one is set"),
        ("--json", "print the result, with the output in it, as JSON"),
        ("--diff", "print what it changed in the workspace, as a patch"),
        ("--apply", "keep what it changed in the workspace, if it exits by itself"),
        ("--dry-run", "print the plan in words, and start nothing"),
    ):
        parser.add_argument(*spellings.split(), action="store_true", help=text)
    add_policy_arguments(parser)
    parser.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    native.require()
    _fill_closed_streams()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    policy = policy_from(args)
    _check(args, command, policy)
    if args.tty and policy.timeout is DEFAULT:
        policy = policy.replace(timeout=None)
    if args.dry_run:
        from .dry_run import show_plan

        show_plan(policy, command, cwd=args.cwd, as_json=args.json)
        return 0

    result, complete = _execute(args, command, policy)
    if not complete:
        return result.exit_code  # nothing reads our output, so one more word would wait for ever
    if not args.json and _jail_had_a_part(result):
        say(result.explain())
    applied = False
    try:
        applied = args.apply and _apply(result)
    finally:
        _report(args, result, applied)
    return result.exit_code


def _fill_closed_streams() -> None:
    """Or one of jailer's own descriptors would take the number, and be sent the jail's output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _keeps_changes(policy: Policy) -> bool:
    return policy.workspace is not None and policy.workspace_mode not in ("rw", "ro")


def _check(args: argparse.Namespace, command: list[str], policy: Policy) -> None:
    if not command:
        raise PolicyError("there is no command: write jailer run [flags] -- COMMAND")
    if (args.diff or args.apply) and not _keeps_changes(policy):
        raise PolicyError("--diff and --apply need a --workspace in the mode auto, overlay or copy")
    if args.tty and args.json:
        raise PolicyError("--json keeps the output back, so it cannot go with --tty")


def _execute(args: argparse.Namespace, command: list[str], policy: Policy) -> tuple[Result, bool]:
    """The result, and whether all of the output was delivered."""
    from .._sandbox.sandbox import Sandbox
    from .relay import Relay

    limits = limits_of(policy)
    is_limited = policy.max_output is not DEFAULT or policy.kill_on_max_output
    output_limit = limits.max_output if is_limited else None
    if policy.max_output is None and not args.json:  # the Result would hold all that has been streamed
        policy = policy.replace(max_output=DEFAULT, kill_on_max_output=False)

    relay = Relay(tty=args.tty, interactive=args.interactive, streaming=not args.json, limit=output_limit)
    with Sandbox(policy=policy) as box, relay:
        result = relay.run(box, command, cwd=args.cwd, timeout=limits.timeout)
        changes = _changes(box) if _keeps_changes(policy) else None
        box.close()  # what the command left running does not wait for a slow reader
        complete = relay.finish(result)
    truncated = result.truncated and (args.json or output_limit is not None)
    return dataclasses.replace(result, changes=changes, truncated=truncated), complete


def _changes(box: Sandbox) -> Changes:
    if not box.closed:  # a jail that was killed still has its changes
        box.pause()  # a process left in the background could still be writing
    return box.changes()


def _jail_had_a_part(result: Result) -> bool:
    if result.status not in (Status.EXITED, Status.SIGNALED) or result.exec_errno or result.truncated:
        return True
    ending_alone = dataclasses.replace(result, denials=[], stdout=b"", stderr=b"")
    return not result.ok and result.explain() != ending_alone.explain()


def _apply(result: Result) -> bool:
    """A command that was cut short may have left files half written."""
    if not result.changes or result.status is not Status.EXITED:
        return False
    try:
        result.changes.apply()
    except (JailerError, OSError) as error:
        import tempfile

        with tempfile.NamedTemporaryFile(prefix="jailer-", suffix=".patch", delete=False) as file:
            file.write(_encoded(result.changes.diff()))
        raise JailerError(f"{error}. The changes are saved in {file.name}") from None
    return True


def _report(args: argparse.Namespace, result: Result, applied: bool) -> None:
    changes = result.changes
    diff = changes.diff() if args.diff and changes is not None else None
    if args.json:
        print_json({**result.to_dict(), "diff": diff, "applied": applied})
        return
    if changes is None:
        return
    if diff and sys.stdout is not None:  # for `git apply` it must be exact, and for a terminal harmless
        sys.stdout.buffer.write(_encoded(harmless(diff, keep="\n\t") if sys.stdout.isatty() else diff))
        sys.stdout.flush()
    for line in changes._summary().splitlines():
        say(f"workspace: {line}")
    if applied:
        say("the changes were applied")
    elif changes and not args.apply:
        say("the changes were discarded; --diff shows them and --apply keeps them")
    elif changes and result.status is not Status.EXITED:
        say("the changes were discarded, because the command was cut short")


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
