"""jailer ps"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from .._base.units import format_size
from .messages import print_json, print_table

if TYPE_CHECKING:
    from .._host.running import RunningJail

_COMMAND_SHOWN = 60


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "list this user's live sandboxes, with their usage"
    parser = subparsers.add_parser("ps", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=_ps)


def own_jails() -> list[RunningJail]:
    from .._jail.wire import native

    native.require()
    from .._host.running import find_jails
    from .._jail.setup.plan import NAME_PREFIX

    return find_jails(NAME_PREFIX)


def _ps(args: argparse.Namespace) -> int:
    jails = own_jails()
    from .._host.running import measure

    activities = measure(jails).items()
    if args.json:
        entries = [{"id": jail.id, "caller": jail.caller, **now._asdict()} for jail, now in activities]
        print_json({"sandboxes": entries})
        return 0
    rows = [("ID", "CALLER", "STATE", "AGE", "CPU", "MEMORY", "PIDS", "COMMAND")]
    for jail, now in activities:
        state = "paused" if now.paused else "running" if now.command else "idle"
        usage = (f"{now.cpu_seconds:.1f}s", format_size(now.memory), str(now.pids))
        command = " ".join(now.command)[:_COMMAND_SHOWN]
        minutes, seconds = divmod(int(now.seconds), 60)
        age = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        rows.append((jail.id, str(jail.caller), state, age, *usage, command))
    print_table(rows)
    return 0
