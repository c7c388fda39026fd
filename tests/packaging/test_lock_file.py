"""tests/constraints.txt works on any machine, and leaves no test tool unpinned."""

import re
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PINS = [line for line in (CHECKOUT / "tests/constraints.txt").read_text().splitlines() if line[:1] != "#"]


def names(requirements):
    return {re.sub(r"[._]", "-", re.match(r"[\w.-]+", line)[0]).lower() for line in requirements}


def test_each_line_is_a_name_and_a_version_with_no_path_or_host():
    assert [line for line in PINS if not re.fullmatch(r"\w[\w.-]*==\d[\w.]*", line)] == []


def test_all_that_the_project_names_is_pinned():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    project = settings["project"]
    lists = [settings["build-system"]["requires"], project["dependencies"]]
    lists += project["optional-dependencies"].values()
    assert names(line for lines in lists for line in lines) - names(PINS) == {"jailer"}
