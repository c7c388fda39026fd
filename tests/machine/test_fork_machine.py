"""Forks and workspaces of sandboxes with a root. The id mode is that of whoever runs the tests."""

import io
import os
import stat
import tarfile

import pytest
from host import HAS_OVERLAY
from machine.test_commit import HAS_USERS, sh

import jailer

pytestmark = pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6")
either_mode = pytest.mark.parametrize("mode", ["overlay", "copy"])

CAPABILITY = "bytes([1, 0, 0, 2, 0, 32]) + bytes(14)"  # cap_net_raw=ep
FILL = f"""
mkdir /opt/own; echo private >/opt/own/f; cp /bin/true /opt/tool; chown -R 1234:99 /opt/own; chmod 700 /opt/own
chmod 2751 /opt; rm /etc/issue; rm -r /var/log; mkdir /var/log; echo 1 >/tmp/t; echo 1 >/root/r
echo ann:x:1234:99::/opt/own:/bin/sh >>/etc/passwd; echo 127.0.0.9 db >>/etc/hosts
python3 -c "import os; os.setxattr('/opt/tool', 'user.note', b'kept')
os.setxattr('/opt/tool', 'security.capability', {CAPABILITY})"
"""
SHOW = """
stat -c '%n %a %u:%g %Y' /opt/own /opt/own/f /opt/tool; stat -c '%n %a %u:%g' /opt /tmp /root
cat /opt/own/f /tmp/t /root/r /etc/hosts; ls /var/log; test ! -e /etc/issue; id ann
python3 -c "import os; print([(n, os.getxattr('/opt/tool', n)) for n in sorted(os.listxattr('/opt/tool'))])"
"""


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_fork_has_the_roots_layer_and_can_change_it(debian, storage):
    with jailer.Sandbox(policy="machine", image=debian, storage=storage) as box:
        sh(box, FILL)
        shown = sh(box, SHOW)
        assert "security.capability" in shown and ("700 1234:99" in shown) == HAS_USERS
        with box.fork() as fork, fork.fork() as second:
            assert sh(fork, SHOW) == shown
            sh(fork, "echo more >>/opt/own/f; rm /opt/tool")
            box.close()
            fork.close()
            assert sh(second, SHOW) == shown


def test_links_that_the_origin_left_lead_no_mount_astray(debian, tmp_path):
    (tmp_path / "shared").mkdir()
    with jailer.Sandbox(policy="machine", image=debian) as box:
        sh(
            box,
            f"rm -r /workspace /home /var/tmp; for to in /workspace /home /var/tmp; do ln -s {tmp_path} $to; done",
        )
        box.snapshot(tmp_path / "saved")
    shared = [jailer.Mount(tmp_path / "shared", "/home/inner/shared")]
    with (
        jailer.Sandbox(policy="machine", snapshot=tmp_path / "saved", read_only=shared) as box,
        box.fork() as fork,
    ):
        assert sh(fork, "ls /home/inner") == "shared\n"
    assert sorted(os.listdir(tmp_path)) == ["saved", "shared"]


def test_a_fork_keeps_its_image_when_the_name_has_moved(layout, programs):
    with jailer.Sandbox(policy="machine", image=layout.write(programs)) as first:
        first.commit_image("moving")
        with jailer.Sandbox(image="moving") as box:
            sh(first, "echo >/later")
            first.commit_image("moving")
            with box.fork() as fork:
                assert fork.policy.image == box.policy.image and not fork.run("ls /later").ok


@pytest.mark.parametrize("on_image", [False, True])
def test_roots_home_is_forked_and_saved_without_a_writable_root(debian, tmp_path, on_image):
    with jailer.Sandbox(user="root", image=debian if on_image else None) as box:
        sh(box, "mkdir ~/d; echo 1 >~/d/f; chown -R 1234 ~/d; chmod 700 ~/d")
        with box.fork() as fork:
            assert sh(fork, "echo 2 >>~/d/f; cat ~/d/f") == "1\n2\n" and not fork.run("touch /usr/f").ok
            fork.snapshot(tmp_path / "saved")
    with pytest.raises(jailer.PolicyError, match="allow_root=True"):
        jailer.Sandbox(snapshot=tmp_path / "saved")
    with jailer.Sandbox(snapshot=tmp_path / "saved", user="root") as box:
        assert sh(box, "cat ~/d/f") == "1\n2\n"


@either_mode
def test_files_that_other_users_closed_are_among_the_changes(tmp_path, mode):
    (host := tmp_path / "host").mkdir()
    with jailer.Sandbox(user="root", workspace=host, workspace_mode=mode) as box:
        sh(box, "mkdir d; echo 1 >d/f; chmod 600 d/f; chmod 700 d; chown -R 1234 d")
        box.snapshot(tmp_path / "saved")
        with box.fork() as fork:
            assert fork.changes() == box.changes()
            changes = fork.changes()
    with jailer.Sandbox(snapshot=tmp_path / "saved") as box:
        assert box.read_file("d/f") == "1\n"
    changes.apply()
    assert (host / "d/f").read_text() == "1\n" and (host / "d/f").stat().st_uid == os.geteuid()


def test_apply_and_sync_reach_into_another_users_folder(tmp_path):
    with jailer.Sandbox(allow_root=True, workspace=tmp_path, workspace_mode="copy") as box:
        as_root = {"user": "root"} if HAS_USERS else {}
        sh(box, "mkdir -m 700 d; echo jail >d/f; echo jail >d/gone", **as_root)
        owner = sh(box, "stat -c %u d")
        box.apply()
        (tmp_path / "d/f").write_text("host\n")
        (tmp_path / "d/gone").unlink()
        box.sync()
        assert sh(box, "cat d/*; stat -c %u d", **as_root) == f"host\n{owner}" and not box.changes()


@either_mode
def test_apply_writes_no_setuid_file_capability_or_device(tmp_path, mode):
    with jailer.Sandbox(user="root", workspace=tmp_path, workspace_mode=mode, storage="disk") as box:
        sh(
            box,
            "cp /bin/true tool; chmod 6755 tool; mkdir -m 3777 d; mkfifo pipe; mknod null c 1 3 || mknod zero c 0 0 || :",
        )
        box.run_python(f"import os; os.setxattr('tool', 'security.capability', {CAPABILITY})", check=True)
        assert sh(box, "stat -c %a tool") == "6755\n"
        changes = box.changes()
    changes.apply()
    assert {path.name: stat.S_IMODE(path.lstat().st_mode) for path in tmp_path.iterdir()} == {
        "tool": 0o755,
        "d": 0o777,
    }
    assert "security.capability" not in os.listxattr(tmp_path / "tool")


@either_mode
def test_quick_rewrites_and_reused_inodes_on_disk_are_changes(tmp_path, mode):
    for name in ("same size", "mapped", "replaced", "untouched", "d/sub/f"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("old")
    edits = """
import mmap, os
for name in ("same size", "replaced"):
    times = os.stat(name)
    if name == "replaced":
        os.unlink(name)
    with open(name, "w") as file:
        file.write("new")
    os.utime(name, ns=(times.st_atime_ns, times.st_mtime_ns))
with open("mapped", "r+b") as file:
    mmap.mmap(file.fileno(), 3)[:] = b"new"
os.link("d/sub/f", "linked"), open("untouched").read()
"""
    with jailer.Sandbox(
        workspace=tmp_path, workspace_mode=mode, storage="disk", ignore_changes=["*.o"]
    ) as box:
        box.run_python(edits, check=True)
        changes = box.changes()
    assert (changes.added, changes.modified) == (["linked"], ["mapped", "replaced", "same size"])


def test_a_writable_rootfs_is_forked_and_saved(tmp_path, programs):
    with tarfile.open(fileobj=io.BytesIO(programs)) as archive:
        archive.extractall(tmp_path / "root", filter="data")
    options = {"rootfs": tmp_path / "root", "writable_root": True, "user": "root"}
    with jailer.Sandbox(**options) as box:
        sh(box, "echo 1 >/bin/new")
        with box.fork() as fork:
            sh(fork, "echo 2 >>/bin/new")
            fork.snapshot(tmp_path / "saved")
    with jailer.Sandbox(snapshot=tmp_path / "saved", **options) as box:
        assert sh(box, "echo 3 >>/bin/new; cat /bin/new") == "1\n2\n3\n"
    assert not (tmp_path / "root/bin/new").exists()
