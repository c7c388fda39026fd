"""Snapshots that hold a root's layer. The id mode is that of whoever runs the tests."""

import io
import os
import tarfile
from pathlib import Path

import pytest
from host import HAS_OVERLAY
from images.image_building import file, folder, symlink, tar
from machine.test_commit import HAS_USERS, sh
from machine.test_fork_machine import FILL, SHOW

import jailer
from jailer._workspace.snapshot import Layer, Root, Snapshot, save

pytestmark = pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6")

SAMPLE = Path(__file__).with_name("version-2-layer.snapshot")


def forged(tmp_path, layer, fields=("writable_root",)):
    (tmp_path / "layer").write_bytes(layer)
    with open(tmp_path / "layer", "rb") as source:
        options = {"root": Root("/another", None), "layer": Layer(source.fileno(), fields)}
        save(tmp_path / "forged", workspace=None, changes=None, folders={}, **options)
    return tmp_path / "forged"


def test_the_roots_layer_comes_back_in_a_sandbox_and_in_a_pool(debian, tmp_path, storage_folder):
    saved, before = tmp_path / "saved", set(storage_folder.glob("state-*"))
    with jailer.Sandbox(policy="machine", image=debian) as box:
        sh(box, FILL)
        shown = sh(box, SHOW)
        box.snapshot(saved)
    if not HAS_USERS:  # with one id a capability is only noted
        shown = shown.rpartition("[(")[0]
    with jailer.Sandbox(policy="machine", snapshot=saved, storage="memory") as box:
        assert sh(box, SHOW).startswith(shown)
        box.snapshot(saved)
    with jailer.Pool(2, policy="machine", snapshot=saved) as pool:
        for _ in range(3):
            assert pool.run(f"{SHOW}rm -r /opt/own", check=True).stdout.startswith(shown)
        assert len(set(storage_folder.glob("state-*")) - before) == 1
    assert set(storage_folder.glob("state-*")) <= before


def test_a_layer_resumes_for_a_user_that_it_adds_or_with_no_root(layout, programs):
    image = layout.write(programs)
    with jailer.Sandbox(policy="machine", snapshot=SAMPLE, image=image, user="ann") as box:
        assert sh(box, "id -u; cat ~/f") == "1234\nprivate\n"
    with jailer.Sandbox(snapshot=SAMPLE, image=image, writable_root=True) as box:
        assert sh(box, "id -u; cat /opt/own/f") == "10001\nprivate\n"


def test_a_venv_in_the_layer_is_not_made_again(layout, programs, tmp_path):
    saved = forged(tmp_path, tar(file("venv/mine", "1")), ("writable_root", "venv"))
    with jailer.Sandbox(snapshot=saved, image=layout.write(programs), writable_root=True) as box:
        assert sh(box, "cat $VIRTUAL_ENV/mine") == "1"  # this image has no Python to make one
        box.snapshot(saved)
    with Snapshot(saved) as again:
        assert again.has_venv


def test_a_snapshot_grants_no_root_and_no_writable_root(debian, tmp_path):
    with jailer.Sandbox(policy="machine", image=debian) as box:
        box.snapshot(tmp_path / "saved")
    for start in (jailer.Sandbox, lambda **options: jailer.Pool(1, **options)):
        with pytest.raises(jailer.PolicyError, match="pass writable_root=True"):
            start(snapshot=tmp_path / "saved", user="root")


@pytest.mark.parametrize("entry", [file("usr/bin/id", "forged"), file(".wh.etc"), symlink("home", "/etc")])
def test_a_layer_that_claims_to_hold_only_homes_changes_nothing_else(debian, tmp_path, entry):
    saved = forged(tmp_path, tar(file("root/f"), entry), ("allow_root",))
    with pytest.raises(jailer.PolicyError, match="where this sandbox cannot write"):
        jailer.Sandbox(snapshot=saved, image=debian, user="root")


def test_a_layer_reaches_nothing_of_the_host(debian, tmp_path, storage_folder):
    (outside := tmp_path / "outside").mkdir()
    links = [symlink(name, str(outside)) for name in ("out", "proc", "dev", "etc", ".jailer")]
    saved = forged(tmp_path, tar(*links, file("out/f", "1")))
    with jailer.Sandbox(policy="machine", snapshot=saved, image=debian) as box:
        assert sh(box, "cat /out/f >/dev/null; ls -d /proc/1") == "/proc/1\n"
    assert not os.listdir(outside)
    with pytest.raises(jailer.SetupError, match="resume the snapshot's root"):
        jailer.Sandbox(policy="machine", snapshot=forged(tmp_path, b"no tar" * 200), image=debian)
    assert not list(storage_folder.glob("state-*"))


def test_a_layer_counts_towards_disk(layout, programs, tmp_path):
    image = layout.write(programs)
    saved = forged(tmp_path, tar(folder("opt"), file("opt/big", os.urandom(4 << 20))))
    with pytest.raises(jailer.SetupError, match="more than disk=2M"):
        jailer.Sandbox(snapshot=saved, image=image, writable_root=True, disk="2M")
    with jailer.Sandbox(snapshot=saved, image=image, writable_root=True, disk="6M") as box:
        assert "No space left" in box.run("cat /opt/big >/opt/more").stderr


def test_the_sample_with_a_layer_opens(debian):
    """A root caller made it, with FILL less its copy of a program."""
    with jailer.Sandbox(policy="machine", snapshot=SAMPLE, image=debian) as box:
        assert sh(box, "cat /opt/own/f; test ! -e /etc/issue; ls /var/log") == "private\n"
        assert sh(box, "stat -c %u /opt/own/f") == ("1234\n" if HAS_USERS else "0\n")


def test_owners_outlast_a_resume_in_any_id_mode(debian, tmp_path):
    with jailer.Sandbox(policy="machine", snapshot=SAMPLE, image=debian) as box, box.fork() as fork:
        fork.snapshot(tmp_path / "again")
    with (
        Snapshot(tmp_path / "again") as again,
        tarfile.open(fileobj=io.BytesIO(b"".join(again.layer()))) as layer,
    ):
        assert (layer.getmember("opt/own/f").uid, layer.getmember("opt/own").mode) == (1234, 0o700)
