"""Measure jailer beside the alternatives, and hold the figures against their targets.

The exit code is 1 if a group failed to run. A missed target is reported, and is no failure.

Peers are looked for on PATH, and first in the venv that JAILER_BENCH_PEERS names. All but bubblewrap and
Docker need root. Docker is used only if DOCKER_HOST and JAILER_BENCH_DOCKER_IMAGE are both set.
"""

from __future__ import annotations

import argparse
import datetime
import importlib
import importlib.util
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from . import chart, machine, markdown
from .groups import NAMES
from .harness import Bench, Skip

FORMAT_VERSION = 1


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(argv)
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "quick": arguments.quick,
        "machine": machine.describe(),
        "groups": {},
    }
    print(f"# Benchmarks\n\n{machine.in_words(report['machine'])}.\n")
    if arguments.quick:
        print("A quick run, with few samples and small sizes: its figures are only a rough guide.\n")
    for name in dict.fromkeys(arguments.names or NAMES):
        report["groups"][name] = run_group(name, arguments.quick)
        if arguments.json:  # after each group, so that an interrupted run keeps what it has
            arguments.json.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", "utf-8")
    print(markdown.summary(report["groups"]))
    if arguments.chart and not any(report["groups"]["peers"][how] for how in ("skipped", "failed")):
        chart.draw(report, arguments.chart)
    return int(any(group["failed"] for group in report["groups"].values()))


def run_group(name: str, quick: bool) -> dict[str, Any]:
    group: dict[str, Any] = {"tables": [], "skipped": None, "failed": None}
    print(f"## {name}\n", flush=True)
    began = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="jailer-bench-") as folder:
            module = importlib.import_module(f"{__package__}.groups.{name}")
            for table in module.measure(Bench(quick, Path(folder))):
                data = table.to_dict()
                data["skipped"] = {what: machine.anonymous(why) for what, why in data["skipped"].items()}
                group["tables"].append(data)
                print(markdown.table(data), flush=True)
    except Skip as reason:
        group["skipped"] = machine.anonymous(str(reason))
        print(f"Skipped: {group['skipped']}\n")
    except Exception as error:  # one group's failure must not cost the others' figures
        traceback.print_exc()
        group["failed"] = machine.anonymous(f"{type(error).__name__}: {error}")
        print(f"Failed: {group['failed']}\n")
    group["seconds"] = round(time.monotonic() - began, 1)
    return group


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="few samples and small sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure to this file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the group peers, as SVG and PNG")
    arguments = parser.parse_intermixed_args(argv)
    for name in arguments.names:
        if name not in NAMES:
            parser.error(f"there is no group {name!r}; choose from {', '.join(NAMES)}")
    # Found out now, not after minutes of measuring.
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    if arguments.chart and "peers" not in (arguments.names or NAMES):
        parser.error("--chart draws the group peers: name it too")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
