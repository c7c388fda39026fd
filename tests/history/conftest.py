import os
from collections import Counter

import pytest
from history.history_rig import IDENTITY, Project
from host import HAS_OVERLAY

MODES = ["overlay", "copy"]


def pytest_collection_modifyitems(items):
    """A table with modes_in_turn runs its cases in the two modes by turns. JAILER_TEST_BOTH_MODES=1 runs all."""
    if os.environ.get("JAILER_TEST_BOTH_MODES"):
        return
    counts, kept = Counter(), []
    for item in items:
        if "modes_in_turn" in getattr(item, "fixturenames", ()):
            mode = item.callspec.params["mode"]
            counts[item.function, mode] += 1
            if MODES[counts[item.function, mode] % 2] != mode:
                continue
        kept.append(item)
    items[:] = kept


@pytest.fixture
def modes_in_turn():
    """Only marks a test for the hook above."""


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def project(tmp_path, monkeypatch, mode):
    """An empty workspace, for a user whose git reads no settings but those in a home folder of the test's."""
    if mode == "overlay" and not HAS_OVERLAY:
        pytest.skip("an overlay on tmpfs needs Linux 6.6")
    for name in [name for name in os.environ if name.startswith("GIT_") or name == "XDG_CONFIG_HOME"]:
        monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    (home / ".gitconfig").write_text("[maintenance]\nauto = false\n[gc]\nautoDetach = false\n")
    own = {"HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1", "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
    for name, value in (IDENTITY | own).items():
        monkeypatch.setenv(name, value)
    umask = os.umask(0o022)
    yield Project(tmp_path, mode)
    os.umask(umask)


@pytest.fixture
def repo(project):
    """A workspace with one commit on main, which holds a, b and src/c."""
    return project.init()
