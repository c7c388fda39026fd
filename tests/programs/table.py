"""Reads table.toml. As a script it prints the Debian packages of the chosen rows, so it must not import jailer."""

import os
import tomllib
from pathlib import Path


def chosen_rows():
    """Those that CI runs, or with JAILER_TEST_PROGRAMS=all each that Debian has for this machine."""
    rows = tomllib.loads(Path(__file__).with_name("table.toml").read_text())
    everything, machine = os.environ.get("JAILER_TEST_PROGRAMS") == "all", os.uname().machine
    return {
        name: row
        for name, row in rows.items()
        if (everything or row.get("ci")) and row.get("machine", machine) == machine
    }


if __name__ == "__main__":
    print(*sorted({package for row in chosen_rows().values() for package in row["packages"].split()}))
