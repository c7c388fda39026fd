"""What a jail's root does to its files harms neither the host nor the caller, in this user's id mode."""

import os
import shutil
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from images.image_building import file, folder, symlink, tar, walk
from probes import CALL, out

import jailer

pytestmark = pytest.mark.usefixtures("nothing_left")

PATIENCE = 20
CAPABILITY = struct.pack("<5I", 2 << 24, 1 << 10, 0, 0, 0)  # CAP_NET_BIND_SERVICE

LEAVE_PRIVILEGED_FILES = f"""{CALL}
import stat, sys
os.chdir(sys.argv[1])
for name in ("setuid", "setgid", "capability", "moved"):
    open(name, "x").close()
attempt(os.chmod, "setuid", 0o4755)
attempt(os.chmod, "setgid", 0o2755)
attempt(os.open, "opened", os.O_CREAT, 0o6755)
attempt(os.mknod, "made", stat.S_IFREG | 0o6755)
attempt(os.mknod, "null", stat.S_IFCHR, os.makedev(1, 3))
attempt(os.mknod, "block", stat.S_IFBLK, os.makedev(4095, 0))
for target in ("capability", os.open("capability", os.O_RDONLY), "existing"):
    attempt(os.setxattr, target, "security.capability", {CAPABILITY!r})
attempt(os.setxattr, "capability", "trusted.mark", b"1")
"""

HARD_TO_DELETE = """
mkdir -p shut/deep sticky/theirs; touch shut/deep/file sticky/theirs/file
chown -R 1234:4321 shut sticky/theirs
chmod 1777 sticky; chmod 700 sticky/theirs; chmod 0 shut/deep/file shut/deep shut; true
"""

# A step that the kernel refuses is fine. Where it refuses to rename a folder, `mv` copies and deletes it.
CHANGES = {
    "the root is shut": "chmod 0 /; chown 1234:1234 /",
    "/dev is moved": "mv /dev /old; rm -f /dev/null /dev/ptmx; mkdir /dev; mkfifo /dev/null /dev/ptmx; chmod 0 /dev",
    "/proc is moved": "mv /proc /old; mkdir -p /proc/self/fd; mkfifo /proc/self/oom_score_adj /proc/self/cgroup",
    "/sys is moved": "mv /sys /old; mv /sys/fs /sys/old; ln -s /etc /sys",
    "/workspace leads elsewhere": "rm /workspace; ln -s /etc /workspace",
    "the workspace and its parents are shut": "chown 1234 new ../.. .. .; chmod 0 new ../.. .. .",
    "a share's parent is a link": "mv /srv /old; ln -s /etc /srv",
    "/.jailer is replaced": "chmod -R 0 /.jailer; rm -rf /.jailer/*; mv /.jailer /old; mkfifo /.jailer",
    "/run and the home are FIFOs": "rm -rf /run /root; mkfifo /run /root",
    "/etc is a loop": "rm -rf /etc/*; mv /etc /old; ln -s /etc /etc",
    "/etc/passwd is a FIFO": "rm /etc/passwd /etc/group; mkfifo /etc/passwd /etc/group",
    "/etc/passwd never ends": "ln -sf /dev/zero /etc/passwd; ln -sf /dev/zero /etc/group",
    "/etc/passwd is a terminal": "ln -sf /dev/ptmx /etc/passwd",
    "/etc/passwd is huge": "truncate -s 1G /etc/passwd",
    "/etc/passwd is a link to the host": "ln -sf {host}/passwd /etc/passwd",
    "/etc/passwd is a link through init": "ln -sf /proc/1/root/../..{host}/passwd /etc/passwd",
}


@pytest.fixture(scope="session")
def busybox_layer():
    program = shutil.which("busybox") or pytest.skip("needs busybox")
    names = set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}
    return tar(
        file("bin/busybox", Path(program).read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in sorted(names)),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\n", mode=0o644),
        file("etc/group", "root:x:0:\n", mode=0o644),
        folder("root", 0o700),
    )


@pytest.fixture
def machine(layout, busybox_layer):
    return jailer.Policy.load("machine").replace(image=layout.write(busybox_layer), timeout=PATIENCE)


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/existing").write_text("the host's")
    return tmp_path / "shared"


def privileged(top):
    def is_privileged(path):
        mode = path.lstat().st_mode
        marks = [name for name in os.listxattr(path) if name == "security.capability" or "trusted" in name]
        return mode & (stat.S_ISUID | stat.S_ISGID) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or marks

    return [path.name for path in walk(top) if is_privileged(path)]


@pytest.mark.parametrize("how", ["writable", "rw", "overlay", "copy"])
def test_root_leaves_nothing_privileged_in_a_host_folder(shared, how):
    is_workspace = how != "writable"
    options = {"workspace": shared, "workspace_mode": how} if is_workspace else {"writable": [shared]}
    place = "/workspace" if is_workspace else str(shared)
    result = jailer.run(["python3", "-c", LEAVE_PRIVILEGED_FILES, place], user="root", **options)
    out(result)
    if how in ("overlay", "copy"):
        result.changes.apply()
    assert (shared / "setuid").exists() and privileged(shared) == []


@pytest.mark.parametrize("how", ["writable", "rw"])
def test_what_root_writes_to_a_host_folder_belongs_to_the_caller(machine, shared, how):
    options = {"workspace": shared, "workspace_mode": how} if how == "rw" else {"writable": [shared]}
    out(
        jailer.run(
            f"cd {'/workspace' if how == 'rw' else shared}\n{HARD_TO_DELETE}", policy=machine, **options
        )
    )
    subprocess.run(["chmod", "-R", "u+rwx", shared], check=True)
    assert (shared / "shut/deep/file").exists()
    assert {path.lstat().st_uid for path in walk(shared)} == {os.geteuid()}
    shutil.rmtree(shared)


@pytest.mark.parametrize("mode", ["overlay", "copy", "rw", "ro"])
def test_hide_holds_against_root_and_a_mode_does_not(machine, shared, mode):
    (shared / "keys").mkdir()
    for name in ("secret", "keys/secret"):
        (shared / name).write_text("hidden text")
    (shared / "existing").chmod(0o400 if mode == "copy" else 0)  # the caller itself makes a copy
    script = "cat existing; chmod 777 secret keys; umount secret keys; mv secret a; mv keys b; cat * */*"
    result = jailer.run(
        script, policy=machine, workspace=shared, workspace_mode=mode, hide=["/secret", "keys"]
    )
    assert result.stdout.startswith("the host's") and "hidden" not in result.stdout


@pytest.mark.guest
def test_the_storage_is_emptied_whatever_root_did_to_it(machine, storage_folder):
    with jailer.Sandbox(policy=machine) as box:
        out(box.run(f"for top in / /tmp /workspace /root; do cd $top\n{HARD_TO_DELETE} done; chmod 0 /"))
        assert list(storage_folder.iterdir())
    assert not list(storage_folder.iterdir())


@pytest.mark.guest
@pytest.mark.cgroup
def test_root_stays_within_its_limits_and_the_disk_is_no_memory(machine):
    with jailer.Sandbox(policy=machine, memory="32M", pids=8) as box:
        out(box.run("dd if=/dev/zero of=/large bs=1M count=64 conv=fsync"))
        box.run("for file in $(find /sys/fs/cgroup -name 'pids.max'); do echo max > $file; done")
        assert "can't fork" in box.run("for n in $(seq 16); do sleep 5 & done").stderr
    result = jailer.run("dd if=/dev/zero of=/dev/null bs=96M count=1", policy=machine, memory="32M")
    assert result.status is jailer.Status.OOM


@pytest.mark.parametrize("change", CHANGES)
def test_changed_folders_neither_mislead_nor_hang_the_caller(
    machine, shared, tmp_path, storage_folder, change
):
    """Each call may fail, but only with one of jailer's errors or an OSError, and soon."""
    host, project = tmp_path / "host", tmp_path / "project"
    host.mkdir()
    (host / "passwd").write_text("stranger:x:0:0::/from-the-host:/bin/sh\n")
    project.mkdir()
    (project / "kept").write_text("kept")
    outcomes = {}

    def work():
        with jailer.Sandbox(
            policy=machine, workspace=project, read_only=[jailer.Mount(shared, "/srv/share")]
        ) as box:
            out(box.run(f"echo new > new; {CHANGES[change].format(host=host)}; true"))
            for name, call in {
                "run": lambda: box.run(["/bin/echo", "alive"], cwd="/").stdout,
                "as a user": lambda: box.run("echo $HOME", user="stranger").stdout,
                "terminal": lambda: box.spawn(["/bin/true"], tty=True).wait().ok,
                "write": lambda: box.write_file("/bin/written", "text"),
                "read": lambda: box.read_file("/bin/written"),
                "read passwd": lambda: box.read_file("/etc/passwd"),
                "changes": lambda: box.changes(),
                "timeout": lambda: box.run(["/bin/sleep", "5"], cwd="/", timeout=0.05).status,
            }.items():
                try:
                    outcomes[name] = call()
                except (jailer.JailerError, OSError) as error:
                    outcomes[name] = error

    executor = ThreadPoolExecutor(1)
    executor.submit(work).result(PATIENCE)
    executor.shutdown()
    assert (outcomes["run"], outcomes["timeout"]) == ("alive\n", jailer.Status.TIMEOUT), outcomes
    assert isinstance(outcomes["as a user"], jailer.JailerError), outcomes
    assert "from-the-host" not in str(outcomes["read passwd"])
    assert outcomes["read"] == "text", outcomes
    assert (list(outcomes["changes"].added), list(outcomes["changes"].deleted)) == (["new"], []), outcomes
    assert [path.name for path in project.iterdir()] == ["kept"]
    assert not list(storage_folder.iterdir())
