"""The walls, as seen by an executed command, by one in a lasting sandbox, and by a preloaded fork."""

import os
import socket
import stat
import sys

import pytest
from host import landlock_abi
from leftovers import marker
from probes import CALL, caller, out

import jailer
from jailer._jail.setup import filesystem
from jailer._jail.wire import linux

NAMESPACES = ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup")


def in_sandbox(code, **options):
    with jailer.Sandbox(**options) as box:
        box.run(["true"])
        return box.run_python(code)


def in_fork(code, **options):
    with jailer.Pool(1, preload=["json"], **options) as pool:
        return pool.run_python(code)


@pytest.fixture(params=[jailer.run_python, in_sandbox, in_fork], ids=["run", "sandbox", "fork"])
def ask(request):
    return lambda code, **options: out(request.param(CALL + code, **options))


@pytest.mark.guest
def test_every_namespace_is_new(ask):
    inside = ask(f"for name in {NAMESPACES}: print(os.readlink('/proc/self/ns/' + name))").split()
    assert len(inside) == 7 and not set(inside) & {
        os.readlink(f"/proc/self/ns/{name}") for name in NAMESPACES
    }


@pytest.mark.guest
def test_no_capability_and_no_way_to_gain_one(ask):
    code = """
import prctl
sets = (prctl.cap_effective, prctl.cap_permitted, prctl.cap_inheritable, prctl.capbset)
print([name for name in prctl.ALL_CAP_NAMES for held in sets if getattr(held, name)])
bits = prctl.securebits
print(bits.noroot, bits.noroot_locked, bits.no_setuid_fixup, bits.no_setuid_fixup_locked, bits.keep_caps_locked)
print(bits.keep_caps, prctl.get_no_new_privs())
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith(("Cap", "Seccomp:"))))
"""
    assert ask(code).splitlines() == ["[]", "True " * 4 + "True", "False 1", f"{0:016} " * 5 + "2"]


def test_the_jail_is_never_root_on_the_host(ask):
    inside, outside, count = map(int, ask("print(open('/proc/self/uid_map').read())").split())
    assert (inside, count) == (10001, 1) and outside != 0
    if os.geteuid() == 0:
        assert ask("print(os.getgroups())") == "[]"


def test_each_jail_of_a_root_caller_has_an_id_of_its_own():
    ids = {out(jailer.run(["cat", "/proc/self/uid_map"])).split()[1] for _ in range(3)}
    assert len(ids) == 3 if os.geteuid() == 0 else ids == {str(os.geteuid())}


def test_only_the_private_folders_are_writable(ask):
    code = """
for line in open("/proc/self/mountinfo"):
    point, flags = line.split()[4:6]
    if "ro" not in flags.split(",") or "nosuid" not in flags: print(point)
"""
    writable = {
        "/tmp",
        "/var/tmp",
        "/dev/shm",
        "/home/sandbox",
        "/workspace",
        "/.jailer",
        "/proc",
        "/dev/pts",
    }
    assert set(ask(code).split()) == writable
    paths = ["/x", "/etc/passwd", "/usr/x", "/dev/x", f"{sys.prefix}/x", "/proc/sys/kernel/hostname"]
    assert set(ask(f"for path in {paths}: print(attempt(open, path, 'a'))").split()) <= {"EROFS", "EACCES"}


def test_landlock_holds_where_a_mount_does_not(planned_anew, ask, monkeypatch):
    if not landlock_abi():
        pytest.skip("this kernel has no Landlock")
    monkeypatch.setattr(filesystem, "_READ_ONLY", linux.MS_NOSUID | linux.MS_NODEV)
    monkeypatch.setattr(filesystem, "build", filesystem.build.__wrapped__)
    assert (
        ask("print(os.statvfs('/').f_flag & os.ST_RDONLY, attempt(open, '/etc/passwd', 'a'))") == "0 EACCES"
    )


def test_little_of_the_host_is_there(ask):
    paths = [
        "/etc/shadow",
        "/etc/ssl/private",
        "/etc/ssh",
        "/etc/pip.conf",
        "/etc/maven/settings.xml",
        "/run/user",
        "/run/dbus",
        "/run/systemd",
        "/var/lib/dbus",
        "/var/lib/postgresql",
        "/sys/class",
        "/sys/firmware",
    ]
    assert ask(f"print([path for path in {[*paths, '/var/log', __file__]} if os.path.exists(path)])") == "[]"
    devices = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero"
    assert ask("print(*sorted(os.listdir('/dev')))") == devices
    assert ask("print(repr(open('/proc/cmdline').read() + open('/proc/keys').read()))") == "''"


def test_the_callers_canaries_are_not_visible(ask, tmp_path, monkeypatch):
    canary = marker()
    monkeypatch.setenv("CANARY", canary)
    (tmp_path / "work").mkdir()
    (tmp_path / "sibling").write_text(canary)
    code = f"""
import glob
print(os.listdir("..") , sorted(os.listdir("/proc/self/fd")), len(glob.glob("/proc/[0-9]*")) <= 3)
for path in glob.glob("/proc/*/environ") + glob.glob("/proc/*/cmdline"):
    if attempt(open, path) == "ok" and {canary[::-1]!r}[::-1].encode() in open(path, "rb").read(): print(path)
"""
    with open(tmp_path / "sibling") as held:
        os.set_inheritable(held.fileno(), True)
        assert ask(code, workspace=tmp_path / "work") == "['work'] ['0', '1', '2', '3'] True"


def test_nothing_gets_out(ask):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(name := f"\0jailer-test-{marker()}")
        abstract.listen()
        code = f"""
import socket
print(attempt(socket.socket().connect, {server.getsockname()}), attempt(socket.socket(socket.AF_UNIX).connect, {name!r}))
print([line.split(":")[0].strip() for line in open("/proc/net/route")][1:])
"""
        assert ask(code).splitlines() == ["ECONNREFUSED ECONNREFUSED", "[]"]


@pytest.mark.guest
def test_init_is_out_of_reach(ask):
    code = """
import resource, signal
for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGCHLD): attempt(os.kill, 1, number)
print(
    call("ptrace", 0x4206, 1, 0, 0),
    attempt(resource.prlimit, 1, resource.RLIMIT_NOFILE, (0, 0)),
    attempt(os.setpriority, os.PRIO_PROCESS, 1, 19),
    attempt(os.sched_setaffinity, 1, {0}),
    attempt(os.sched_setscheduler, 1, os.SCHED_IDLE, os.sched_param(0)),
)
print(*(attempt(open, "/proc/1/" + name) for name in ("mem", "environ", "exe", "fd/3")))
print(attempt(open, "/proc/1/oom_score_adj", "w"))
"""
    assert ask(code).split() == ["EPERM"] * 5 + ["EACCES"] * 5


@pytest.mark.guest
def test_deadlines_hold_whatever_is_signalled():
    script = "kill -STOP 1; kill -KILL 1; trap '' TERM; sleep 50 & kill -STOP -1; kill -STOP $$"
    assert jailer.run(script, timeout=1).timed_out
    with jailer.Sandbox() as box:
        assert box.run(script, timeout=1).timed_out
        assert box.run(["true"]).ok


def test_no_new_namespace(ask):
    assert ask("print(call('unshare', 0x10000000), call('setns', -1, 0))") == "EPERM EPERM"


def test_no_setuid_file_can_be_left_on_the_host(ask, tmp_path):
    code = """
open("a", "w").close()
print(attempt(os.chmod, "a", 0o4755), attempt(os.chmod, "a", 0o2755), attempt(os.chmod, "a", 0o755))
print(attempt(os.open, "b", os.O_CREAT, 0o6755), attempt(os.mknod, "c", 0o104755))
"""
    assert ask(code, workspace=tmp_path, workspace_mode="rw").split() == [
        "EPERM",
        "EPERM",
        "ok",
        "EPERM",
        "EPERM",
    ]
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.iterdir()] == [("a", 0o755)]


def test_the_callers_terminal_is_out_of_reach():
    inside = CALL + "print(attempt(open, '/dev/tty'), os.listdir('/dev/pts'), any(map(os.isatty, range(9))))"
    inside += "\nimport fcntl, termios; print(attempt(fcntl.ioctl, os.openpty()[1], termios.TIOCSTI, b'x'))"
    code = f"""
        import fcntl, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        open("/dev/tty").close()
        print(jailer.run_python({inside!r}).stdout)
    """
    master, terminal = os.openpty()
    try:
        said = caller(code, stdin=terminal, start_new_session=True).communicate()[0]
    finally:
        os.close(master)
        os.close(terminal)
    assert said.split() == ["ENXIO", "['ptmx']", "False", "EPERM"]


def test_two_jails_do_not_see_each_other():
    holder = """
import ctypes, socket, time
for path in ("/tmp/a", "/dev/shm/a", "/home/sandbox/a", "a"): open(path, "w").close()
ctypes.CDLL(None).shmget(77, 4096, 0o1666)
abstract = socket.socket(socket.AF_UNIX); abstract.bind("\\0a"); abstract.listen()
server = socket.create_server(("127.0.0.1", 7777)); time.sleep(60)
"""
    seeker = """
import glob, socket
print([p for p in ("/tmp/a", "/dev/shm/a", "/home/sandbox/a", "a") if os.path.exists(p)], call("shmget", 77, 0, 0))
print(attempt(socket.socket(socket.AF_UNIX).connect, "\\0a"), attempt(socket.socket().connect, ("127.0.0.1", 7777)))
print(any(b"shmget" in open(path, "rb").read() for path in glob.glob("/proc/*/cmdline")))
"""
    with jailer.Sandbox() as first:
        first.spawn(["python3", "-c", holder])
        first.wait_for_port(7777)
        assert out(first.run_python(CALL + seeker)).split()[-4:] == ["ok", "ok", "ok", "True"]
        assert out(jailer.run_python(CALL + seeker)).split() == [
            "[]",
            "ENOENT",
            *["ECONNREFUSED"] * 2,
            "False",
        ]
