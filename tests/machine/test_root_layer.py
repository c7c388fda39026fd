"""An image beneath a jail that has root, a writable root, or both."""

import io
import os
import tarfile

import pytest
from host import HAS_OVERLAY, has_subordinate_ids
from images.image_building import file, folder, symlink, tar
from probes import out

import jailer
from jailer._jail.setup import plan

pytestmark = pytest.mark.usefixtures("nothing_left")
HAS_USERS = os.geteuid() == 0 or has_subordinate_ids()
SYSTEM = (
    folder("etc"),
    file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv/app:/bin/sh\n"),
    file("etc/group", "root:x:0:\napp:x:1000:\nextra:x:44:app\n"),
    file("etc/shadow", "secret\n", mode=0o600),
    folder("root", 0o700),
    file("root/.profile", "echo started\n"),
    folder("tmp", 0o1777),
    file("tmp/kept", "kept\n"),
    folder("srv/app", 0o750, uid=1000, gid=1000),
)


@pytest.fixture
def image(layout, programs):
    return layout.write(programs, tar(*SYSTEM))


@pytest.mark.parametrize("storage", ["disk", "memory"])
def test_the_root_is_writable_and_the_image_stays_as_it_was(image, storage, tmp_path):
    options = {"policy": "machine", "image": image, "storage": storage}
    if storage == "memory" and not HAS_OVERLAY:
        with pytest.raises(jailer.UnsupportedError, match='storage="disk"'):
            jailer.run("true", **options)
        return
    for _ in range(4):  # the later ones start from the first one's plan
        script = "cat /etc/shadow /tmp/kept; ls /new; echo >/new; echo x >/etc/shadow; echo >/tmp/kept; pwd"
        result = jailer.run(script, **options)
        assert out(result).split() == ["secret", "kept", "/workspace"]
    assert result.enforced["rootfs"] == "private layer"


def test_what_is_shared_stays_read_only_beneath_a_writable_root(image, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a").write_text("a")
    with jailer.Sandbox(
        policy="machine", image=image, read_only=[data, jailer.Mount(data / "a", "/a")]
    ) as box:
        for path in (data / "a", data / "b", "/a"):
            assert "Read-only" in box.run(f"echo >{path}").stderr
        assert out(box.run("ls -ld /tmp")).startswith("drwxrwxrwt")
        mounts = [line.split() for line in out(box.run("cat /proc/mounts")).splitlines()]
    writable = {point for _, point, _, options, *_ in mounts if options.startswith("rw")}
    assert writable == {"/", "/proc", "/dev/pts", "/dev/shm", "/.jailer"}


def test_without_a_writable_root_only_the_home_is_writable(image):
    result = jailer.run(["sh", "-lc", "echo >~/a && echo >/etc/a"], user="root", image=image)
    assert result.stdout == "started\n" and "/etc/a: Read-only" in result.stderr


def test_without_root_every_file_is_the_users(image):
    script = "id -u; cat /etc/shadow; echo x >/etc/shadow; echo >/bin/new"
    assert out(jailer.run(script, writable_root=True, storage="disk", image=image)).split() == [
        "10001",
        "secret",
    ]


def test_with_root_the_images_owners_count(image):
    with jailer.Sandbox(policy="machine", image=image, user="app") as box:
        assert out(box.run("id -un; echo >~/a; echo $HOME; echo >b")).split() == ["app", "/srv/app"]
        if HAS_USERS:
            assert out(box.run("id -G")) == "1000 44"
            assert "Permission denied" in box.run("cat /etc/shadow").stderr
            assert "Permission denied" in box.run("echo >/etc/a").stderr
            assert "Permission denied" in box.run("echo >/etc/hosts").stderr
            assert out(box.run("echo new:x:5:5::/: >>/etc/passwd; cat /etc/shadow", user="root")) == "secret"
            assert out(box.run("id -un", user="new")) == "new"


def test_the_default_user_is_added_to_the_image_and_reaches_its_workspace(image, tmp_path):
    (tmp_path / "data").mkdir()
    shared = [jailer.Mount(tmp_path / "data", "/root/data")]
    result = jailer.run("id -un; echo >~/a; cd /root/data", allow_root=True, image=image, read_only=shared)
    assert out(result) == "sandbox"


def test_an_unknown_user_is_named_before_anything_runs(image):
    with pytest.raises(jailer.PolicyError, match="no user 'absent'"):
        jailer.run("id", user="absent", image=image)


@pytest.mark.parametrize(
    "home", ["/sys/devices/system/cpu", "/dev", "/proc/x", "/etc/passwd", "/../../data", "/way"]
)
def test_an_images_home_folder_makes_nothing_of_the_hosts_writable(layout, programs, tmp_path, home):
    (data := tmp_path / "data").mkdir()
    passwd = file("etc/passwd", f"root:x:0:0::{home}:/bin/sh\n")
    image = layout.write(programs, tar(passwd, symlink("way", "/data")))
    with jailer.Sandbox(user="root", image=image, read_only=[jailer.Mount(data, "/data")]) as box:
        assert not box.run("echo >~/a").ok
    assert os.listdir(data) == []


def test_a_set_size_keeps_the_temporary_folders_in_memory(image):
    result = jailer.run("ls /tmp; cat /proc/mounts", policy="machine", image=image, tmp_size="1M")
    assert "kept" not in out(result) and "tmpfs /tmp " in result.stdout


@pytest.mark.parametrize("policy", ["default", "machine"])
def test_a_missing_working_folder_is_made_through_the_images_links(layout, programs, policy):
    image = layout.write(
        programs, tar(folder("real"), symlink("app", "real")), settings={"WorkingDir": "/app/src"}
    )
    assert out(jailer.run("pwd -P", image=image, policy=policy)) == "/real/src"


def test_init_needs_no_way_through_the_root(debian):
    with jailer.Sandbox(policy="machine", image=debian) as box:
        box.spawn("python3 -m http.server 80 --bind 127.0.0.1")
        out(box.run("chmod 0 /"))
        box.wait_for_port(80)
        assert box.spawn("tty", tty=True).wait().stdout.startswith("/dev/pts/")
        assert out(box.run_python("pass")) == "" and out(box.run("ls /.jailer")).split() == [
            "machine-id",
            "run",
        ]


def test_a_writable_root_needs_an_image():
    with pytest.raises(jailer.PolicyError, match="names neither"):
        jailer.run("true", policy="machine")


def test_a_root_folder_can_be_written_over(programs, tmp_path):

    with tarfile.open(fileobj=io.BytesIO(programs)) as archive:
        archive.extractall(tmp_path / "root", filter="data")
    result = jailer.run("id -u; echo x >/bin/ls; cat /bin/ls", policy="machine", rootfs=tmp_path / "root")
    assert out(result).split() == ["0", "x"]
    assert (tmp_path / "root/bin/ls").stat().st_size > 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can map ids")
@pytest.mark.parametrize("user", ["root", "sandbox"])
def test_where_the_store_cannot_be_mapped_the_jail_takes_its_ids(image, monkeypatch, planned_anew, user):
    real = plan.Plan.__init__

    def refusing_maps(self, spec, needs, *, avoid, **options):
        real(self, spec, needs, avoid=avoid | {("idmap", os.path.realpath(spec.rootfs))}, **options)

    monkeypatch.setattr(plan.Plan, "__init__", refusing_maps)
    with jailer.Sandbox(writable_root=True, storage="disk", user=user, image=image) as box:
        assert out(box.run("echo x >/etc/shadow; cat /etc/shadow")) == "x"
        assert box._session.jail.instance.plan.identity.uid == 0x7000_0000
