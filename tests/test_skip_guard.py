"""CI fails on a skip that its stage does not expect, and names it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import expected_skips
import pytest

EXPECTED = """
import pytest
def test_passes(): pass
def test_for_root(): pytest.skip("only root can give a file away")
@pytest.mark.xfail(reason="known", strict=True)
def test_fails(): assert False
"""
UNEXPECTED = """
import pytest
@pytest.mark.skipif(True, reason="by a mark")
def test_mark(): pass
def test_body(): pytest.skip("not only root can do this")
@pytest.fixture
def absent(): pytest.skip("by a fixture")
def test_fixture(absent): pass
"""
WHOLE_FILE = "import pytest; pytest.importorskip('no_such_module', reason='at collection')"


def run_guarded(folder, *arguments, **files):
    """The exit code, and the skips that the guard named."""
    for name, text in files.items():
        (folder / f"test_{name}.py").write_text(text)
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "skip_guard", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, re.findall(r"^UNEXPECTED SKIP (.*)", done.stdout, re.M)


@pytest.mark.parametrize("workers", [(), ("-p", "xdist.plugin", "-n", "2")], ids=["alone", "xdist"])
def test_every_unexpected_skip_is_named_once(tmp_path, workers):
    assert run_guarded(tmp_path, "--ci-stage=user", *workers, a=EXPECTED, b=UNEXPECTED, c=WHOLE_FILE) == (
        1,
        [
            "test_b.py::test_body: not only root can do this",
            "test_b.py::test_fixture: by a fixture",
            "test_b.py::test_mark: by a mark",
            "test_c.py: at collection",
        ],
    )


def test_a_skip_passes_only_in_a_stage_that_expects_it(tmp_path):
    assert run_guarded(tmp_path, "--ci-stage=user", a=EXPECTED) == (0, [])
    named = ["test_a.py::test_for_root: only root can give a file away"]
    assert run_guarded(tmp_path, "--ci-stage=root") == (1, named)


def test_the_guard_does_not_run_without_a_stage(tmp_path):
    assert run_guarded(tmp_path, a=EXPECTED) == (pytest.ExitCode.USAGE_ERROR, [])


@pytest.mark.parametrize("scenario", ["root", "delegated", "user-manager", "login", "no-cgroup"])
def test_a_guest_may_lack_cgroups_only_if_its_scenario_says_so(monkeypatch, scenario):
    monkeypatch.setenv("JAILER_TEST_HOST", scenario)
    reason = "this user has no memory or pids cgroup on this host"
    is_expected = any(re.fullmatch(pattern, reason) for pattern in expected_skips.patterns("guests"))
    assert is_expected == (scenario == "no-cgroup")
