"""Host paths in the jail: read_only, writable, rootfs, and the direct workspace modes."""

import os
import shutil
import socket

import pytest
from probes import CALL, in_own_mounts, needs, out

import jailer
from jailer import Mount


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "da ta,1:2"
    folder.mkdir(mode=0o700)
    (folder / "a").write_text("host")
    (folder / "a").chmod(0o600)
    return folder


def test_read_only_folders_and_files(data):
    shared = [data, Mount(data, "/data"), Mount(data / "a", "/etc/one"), Mount(data, "/workspace/in")]
    result = jailer.run(
        f"cat '{data}/a' /data/a /etc/one in/a; echo x >/data/a; echo x >/etc/one", read_only=shared
    )
    assert result.stdout == "host" * 4 and result.stderr.count("Read-only file system") == 2
    assert result.enforced["rootfs"] == "read-only; bound: /etc/one"


def test_writable_paths_are_the_hosts_and_keep_their_owner(data):
    result = jailer.run(
        "echo -n new >/out/b; echo -n ! >>/one", writable=[Mount(data, "/out"), Mount(data / "a", "/one")]
    )
    assert result.ok and "writable: /out, /one" in result.enforced["rootfs"]
    assert [(path.read_text(), path.stat().st_uid) for path in sorted(data.iterdir())] == [
        ("host!", os.geteuid()),
        ("new", os.geteuid()),
    ]


def test_a_read_only_part_of_a_writable_folder(data):
    (data / "keep").mkdir()
    result = jailer.run(
        "touch b; touch keep/c", workspace=data, workspace_mode="rw", read_only=[data / "keep"]
    )
    assert "Read-only" in result.stderr and (data / "b").exists() and not (data / "keep/c").exists()


@pytest.mark.parametrize("mode", ["rw", "ro", "auto", "copy"])
def test_a_workspace_is_at_its_own_path(data, mode):
    result = jailer.run("pwd; readlink /workspace; cat a; touch b", workspace=data, workspace_mode=mode)
    assert result.stdout == f"{data}\n{data}\nhost"
    assert (result.ok, (data / "b").exists()) == (mode != "ro", mode == "rw")


def test_a_socket_in_a_read_only_folder_leads_nowhere(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    reader = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    code = """
import socket
print(attempt(socket.socket(socket.AF_UNIX).connect, "/data/s"), attempt(os.open, "/data/fifo", os.O_WRONLY | os.O_NONBLOCK))
"""
    with socket.socket(socket.AF_UNIX) as server, open(reader):
        server.bind(str(tmp_path / "s"))
        server.listen()
        result = jailer.run_python(CALL + code, read_only=[Mount(tmp_path, "/data")])
    assert "ok" not in out(result).split() and result.enforced["rootfs"] == "read-only"


def test_mounts_inside_a_shared_folder_are_read_only_too(tmp_path):
    (tmp_path / "in side").mkdir()
    tmp_path.chmod(0o755)  # before Linux 6.3, the tmpfs inside keeps it from being id-mapped
    said = in_own_mounts(f"""
        subprocess.run(["mount", "-t", "tmpfs", "x", "{tmp_path}/in side"], check=True)
        open("{tmp_path}/in side/a", "w").write("inner")
        os.chmod("{tmp_path}/in side/a", 0o666)  # so that only the mount stands in the way
        result = jailer.run("cat /d/in*/a; touch /d/b /d/in*/a", read_only=[jailer.Mount("{tmp_path}", "/d")])
        print(result.stdout, result.stderr.count("Read-only"), result.enforced["rootfs"])
        with jailer.Sandbox(workspace="{tmp_path}") as box:
            print(box.workspace_mode, box.run("cat in*/a").stdout)
    """)
    assert said.splitlines() == ["inner 2 read-only; bound: /d", "copy inner"]


def test_the_flags_of_the_hosts_mount_are_kept(tmp_path):
    said = in_own_mounts(f"""
        subprocess.run("mount -t tmpfs -o noexec x {tmp_path} && cp /bin/true {tmp_path}", shell=True, check=True)
        for options in ({{"read_only": ["{tmp_path}"]}}, {{"writable": ["{tmp_path}"]}}, {{"workspace": "{tmp_path}"}}):
            print(jailer.run(["{tmp_path}/true"], **options).exit_code)
        print(jailer.run(["./true"], workspace="{tmp_path}", workspace_mode="copy").exit_code)
        subprocess.run("mount -o remount,bind,ro,noexec {tmp_path}", shell=True, check=True)
        print("Read-only" in jailer.run("touch {tmp_path}/x", writable=["{tmp_path}"]).stderr)
    """)
    assert said.split() == ["126", "126", "126", "126", "True"]


def test_a_filesystem_that_cannot_be_id_mapped_falls_back(tmp_path):
    said = in_own_mounts(f"""
        subprocess.run("mount -t ramfs -o mode=755 x {tmp_path} && echo -n a >{tmp_path}/a", shell=True, check=True)
        print(jailer.run("cat {tmp_path}/a", read_only=["{tmp_path}"]).stdout)
        print(jailer.run("echo b >a", workspace="{tmp_path}").changes.modified)
    """)
    assert said.split() == ["a", "['a']"]


def test_a_link_in_the_workspace_cannot_redirect_a_mount(tmp_path):
    work, outside = tmp_path / "work", tmp_path / "outside"
    work.mkdir()
    outside.mkdir()
    (work / "link").symlink_to(outside)
    with pytest.raises(jailer.JailerError):
        jailer.run(["true"], workspace=work, read_only=[Mount(outside, work / "link/new")])
    assert list(outside.iterdir()) == []


def test_no_mount_point_is_made_on_the_host(tmp_path, data):
    with pytest.raises(jailer.PolicyError, match="must exist already"):
        jailer.run(["true"], workspace=data, workspace_mode="rw", read_only=[Mount(tmp_path, data / "new")])
    assert not (data / "new").exists()


def test_paths_are_resolved_at_every_launch(tmp_path):
    policy = jailer.Policy(read_only=[Mount(tmp_path / "current", "/d")])
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).touch()
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(name)
        assert out(jailer.run("ls /d", policy=policy)) == name


@needs("busybox")
def test_rootfs(tmp_path):
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), tmp_path / "bin")
    for name in ("sh", "ls", "id", "touch"):
        (tmp_path / "bin" / name).symlink_to("busybox")
    before = sorted(tmp_path.rglob("*"))
    result = jailer.run("ls /; id -un; touch /tmp/a a && touch /bin/a", rootfs=tmp_path)
    assert "usr" not in result.stdout.split() and result.stdout.endswith("sandbox\n")
    assert result.stderr == "touch: /bin/a: Read-only file system\n" and sorted(tmp_path.rglob("*")) == before
    assert jailer.run_python("1", rootfs=tmp_path).exit_code == 127
