import os
import subprocess

import pytest


@pytest.fixture
def host(tmp_path, monkeypatch):
    """An empty workspace, with a known umask and with git deaf to the machine's settings."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Tester")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "tester@example.test")
    umask = os.umask(0o022)
    (tmp_path / "host").mkdir()
    yield tmp_path / "host"
    os.umask(umask)
    subprocess.run(["chmod", "-R", "u+rwX", tmp_path], check=True)
