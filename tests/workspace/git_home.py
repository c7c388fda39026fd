"""A user whose git settings are only those that a test writes."""

import os
import subprocess

import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GIT_", "XDG_")) or name in ("EMAIL", "EDITOR", "VISUAL", "PAGER"):
            monkeypatch.delenv(name)
    folder = tmp_path.resolve() / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(folder / "system"))
    monkeypatch.setenv("GIT_ATTR_NOSYSTEM", "1")
    return folder


_FUNCTIONS = """
repo() { git init -q -b main "$1" && git -C "$1" -c user.name=T -c user.email=t@t.test commit -q --allow-empty -m 1; }
submodule() { repo ~/lib && git -C "$1" -c protocol.file.allow=always submodule add -q ~/lib "$2"; }
"""


def sh(script, folder, **variables):
    done = subprocess.run(
        ["sh", "-ec", _FUNCTIONS + script], cwd=folder, env=os.environ | variables, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)
