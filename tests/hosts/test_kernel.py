"""A kernel is judged by what it can do, not by its number."""

import os

import pytest
from host import HAS_OVERLAY

from jailer._host import kernel


@pytest.mark.guest
def test_the_probe_for_overlays_agrees_with_a_real_tmpfs():
    assert kernel.tmpfs_keeps_attributes() == HAS_OVERLAY


@pytest.mark.parametrize(
    ("release", "files", "expected"),
    [
        ("5.14.0-427.13.1.el9_4.x86_64", [], True),
        ("5.13.0", ["init.scope/cgroup.procs"], False),
        ("4.18.0-553.el8", ["init.scope/cgroup.kill"], True),
        ("custom", ["cgroup.kill"], True),
    ],
)
def test_an_old_kernel_must_show_cgroup_kill(release, files, expected, tmp_path, monkeypatch):
    (tmp_path / "init.scope").mkdir()
    for name in files:
        (tmp_path / name).touch()
    real = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result([*real[:2], release, *real[3:]]))
    assert kernel.can_kill_cgroups(str(tmp_path)) is expected
