"""commit_image(). Each id mode is reached by running these as root, and through as_user.py."""

import asyncio
import os
import tarfile

import pytest
from host import HAS_OVERLAY, has_subordinate_ids
from images.image_building import file, tar

import jailer
from jailer._images.blobs import blob_folder
from jailer._images.store import open_image

pytestmark = pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6")
HAS_USERS = os.geteuid() == 0 or has_subordinate_ids()


def sh(box, script, **options):
    return box.run(f"set -e; {script}", check=True, **options).stdout


def last_layer(name):
    with open_image(name, flat=False) as image:
        folder = blob_folder(image.folders.blobs, image.diff_ids[-1])
    with tarfile.open(f"{folder}/data") as layer:
        return {entry.name: entry for entry in layer}


@pytest.fixture
def tiny(layout, programs):
    return layout.write(programs, tar(file("old", b"old\n")))


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_commit_keeps_modes_owners_and_deletions(debian, storage):
    with jailer.Sandbox(policy="machine", image=debian, storage=storage) as box:
        sh(box, "echo hi >/opt/f; chown 1234:99 /opt/f; chmod 640 /opt/f; ln /opt/f /opt/g")
        sh(box, "rm /etc/issue; rm -r /var/log; mkdir /var/log; touch /var/log/new")
        server = box.spawn("cat")
        digest = box.commit_image("made:1")
        assert sh(box, "cat /opt/f") == "hi\n" and server.poll() is None
    for name in ("made:1", digest):
        with jailer.Sandbox(policy="machine", image=name) as box:
            assert sh(box, "stat -c '%a %h' /opt/g; ls /var/log; test ! -e /etc/issue") == "640 2\nnew\n"
            assert sh(box, "stat -c %u:%g /opt/f") == ("1234:99\n" if HAS_USERS else "0:0\n")
    with open_image(debian, flat=False) as base, open_image("made:1", flat=False) as made:
        assert made.config["config"] == base.config["config"] and made.diff_ids[:-1] == base.diff_ids


@pytest.mark.parametrize("user", ["root", "sandbox"])
def test_a_commit_leaves_out_what_jailer_adds(tiny, tmp_path, user):
    (tmp_path / "shared").mkdir()
    options = {
        "read_only": [jailer.Mount(tmp_path / "shared", "/made/up/shared")],
        "secrets": {"KEY": jailer.Secret("value", hosts=["api.test"])},
    }
    with jailer.Sandbox(image=tiny, writable_root=True, user=user, **options) as box:
        edited = "hosts hostname resolv.conf gitconfig jailer/ca-bundle.pem jailer/new"
        sh(box, f"for name in {edited}; do echo >>/etc/$name; done; echo >/dev/new || :; echo >/dev/shm/new")
        sh(box, "echo new >/workspace/new")
        box.commit_image("made")
    assert last_layer("made").keys() == {"workspace", "workspace/new"}


def test_a_made_up_folder_is_committed_only_with_content(debian, tmp_path):
    (tmp_path / "shared").mkdir()
    mounts = [jailer.Mount(tmp_path / "shared", f"/{name}/up/shared") for name in ("used", "emptied")]
    with jailer.Sandbox(policy="machine", image=debian, read_only=mounts) as box:
        sh(box, "touch /used/f /emptied/up/f /used/up/f; rm /emptied/up/f /used/up/f")
        box.commit_image("made")
    assert last_layer("made").keys() == {"used", "used/f"}


def test_the_commit_of_a_fork_or_a_resumed_sandbox_has_what_it_inherited(debian, tmp_path):
    with jailer.Sandbox(policy="machine", image=debian) as box:
        sh(box, "echo 1 >/one; echo secret >/brief; rm /etc/issue")
        box.snapshot(tmp_path / "saved")
    with jailer.Sandbox(policy="machine", snapshot=tmp_path / "saved") as box:
        sh(box, "echo 2 >/two; rm /brief")
        with box.fork() as fork:
            sh(fork, "echo 3 >/three")
            fork.commit_image("made")
    layer = last_layer("made")
    assert layer.keys() - {".wh.brief"} == {"one", "two", "three", "etc", "etc/.wh.issue"}
    assert {(entry.uid, entry.gid) for entry in layer.values()} == {(0, 0)}


def test_what_cannot_be_committed_is_refused_by_name(tiny, tmp_path):
    with (
        jailer.Sandbox(image=tiny, user="root") as box,
        pytest.raises(jailer.PolicyError, match="writable_root=True"),
    ):
        box.commit_image("made")
    with jailer.Sandbox(image=tiny, writable_root=True) as box:
        with pytest.raises(jailer.PolicyError, match="name"):
            box.commit_image("/a/path")
        sh(box, "echo >/.wh.old")
        with pytest.raises(jailer.SetupError, match="means a deletion"):
            box.commit_image("made")
        assert sh(box, "cat /old") == "old\n"
    (tmp_path / "root").mkdir()
    with (
        jailer.Sandbox(rootfs=tmp_path / "root", writable_root=True) as box,
        pytest.raises(jailer.PolicyError, match="has a rootfs"),
    ):
        box.commit_image("made")


def test_an_async_sandbox_commits_while_paused_and_goes_on_record(tiny):
    events = []

    async def main():
        async with jailer.AsyncSandbox(image=tiny, writable_root=True, on_event=events.append) as box:
            await box.write_file("/new", "new")
            await box.pause()
            digest = await box.commit_image("made")
            with pytest.raises(jailer.PolicyError, match="paused"):
                await box.run("cat /new")
            return digest

    digest = asyncio.run(main())
    assert jailer.run("cat /new", image="made").stdout == "new"
    assert [e["details"] for e in events if e.get("name") == "commit_image"] == [
        {"image": "made", "digest": digest}
    ]
