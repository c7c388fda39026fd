"""The rules of the lasting launcher. Most tests use a caller of their own, whose state they may change."""

import os
import signal
import textwrap
from pathlib import Path

import pytest
from leftovers import eventually, jails, launchers
from probes import caller, in_own_mounts, out

import jailer
from jailer._jail import launcher
from jailer._jail.setup import plan
from jailer._jail.setup.layout import WorkspaceNeeds
from jailer._jail.setup.template import Template
from jailer._jail.spec import JailSpec

is_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its ids and the system's mounts")

PRELUDE = f"""
import os, subprocess, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from leftovers import eventually, jails, launchers
def started_by():
    '''The lasting launcher that starts a jail now, or None if the caller does it.'''
    before = jails()
    with jailer.Sandbox():
        (init,) = jails() - before
        parent = int(open(f"/proc/{{init}}/stat").read().rpartition(")")[2].split()[1])
    return None if parent == os.getpid() else parent
def warm():
    pids = [started_by() for _ in range(4)]
    assert pids[-1] and pids[-1] == pids[-2], pids
    return pids[-1]
"""


def said(code, **options):
    with caller(PRELUDE + textwrap.dedent(code), **options) as process:
        text = process.stdout.read().strip()
    assert process.returncode == 0
    return text


def said_in_own_mounts(code):
    return in_own_mounts(PRELUDE + textwrap.dedent(code))


@pytest.fixture
def warm():
    """This process's launcher, with a prepared tree for the default policy."""
    for _ in range(4):
        jailer.run(["true"])
    assert eventually(lambda: len(launchers()) == 1)
    return launchers().pop()


@pytest.mark.guest
def test_the_second_start_brings_one_launcher():
    code = """
        print(started_by(), launchers())
        second = started_by()
        print(second == started_by(), eventually(lambda: launchers() == {second}))
    """
    assert said(code).splitlines() == ["None set()", "True True"]


def test_a_pool_brings_it_at_once():
    assert said("with jailer.Pool(1): print(len(launchers()))") == "1"


def test_the_variable_turns_it_off():
    code = """
        warm()
        os.environ["JAILER_LAUNCHER"] = "0"
        with jailer.Pool(2):
            print([started_by() for _ in range(3)], eventually(lambda: not launchers()))
    """
    assert said(code) == "[None, None, None] True"


@pytest.mark.guest
@pytest.mark.parametrize("shares", [False, True])
def test_a_jail_is_the_same_with_it_and_without(tmp_path, shares):
    look = (
        "cut -d' ' -f5,6 /proc/self/mountinfo | sort; cat /proc/self/cgroup /proc/self/limits; env; pwd; umask;"
        "grep -E '^(Uid|Gid|Groups|Cap|NoNew|Seccomp|Sig[BI])' /proc/self/status; ls -A / /etc /dev /proc/self/fd"
    )
    (tmp_path / "data").mkdir()
    options = {"workspace": str(tmp_path / "data"), "workspace_mode": "rw"} if shares else {}
    code = f"""
        import re
        from jailer._jail import launcher
        results = [jailer.run({look!r}, check=True, **{options!r}) for _ in range(4)]
        seen = {{(re.sub("0::.*", "", each.stdout), str(each.enforced)) for each in results}}
        print(len(seen), len(launcher._current._trees), len(launcher._current.templates))
    """
    assert said(code) == "1 1 1"


@pytest.mark.guest
def test_each_jail_has_namespaces_and_files_of_its_own(warm):
    look = "cd /proc/self/ns; readlink user pid mnt net ipc uts cgroup; ls -A /tmp /dev/shm ~ /workspace"
    with jailer.Sandbox() as one, jailer.Sandbox() as other:
        before = out(one.run(look)).split()
        out(one.run("touch /tmp/a /dev/shm/a ~/a /workspace/a; ! touch /etc/a && ! echo >>/etc/hosts"))
        after = out(other.run(look)).split()
    assert set(before[:7]).isdisjoint(after[:7]) and before[7:] == after[7:]


@is_root
def test_each_of_roots_jails_has_a_user_of_its_own(warm):
    assert len({out(jailer.run(["cat", "/proc/self/uid_map"])) for _ in range(4)}) == 4


@pytest.mark.guest
@pytest.mark.parametrize("lasting", [False, True])
def test_a_repeated_plan_is_what_planning_anew_would_give(lasting):
    spec = JailSpec(jailer.Policy(), lasting)
    first = plan.Plan(spec)
    template = Template(first, first.program(None), None)
    again, program = template.repeat(spec, WorkspaceNeeds(), None)
    assert again.id != first.id and program.data == again.program(None).data
    assert template.repeat(JailSpec(jailer.Policy(pids=9), lasting), WorkspaceNeeds(), None) is None


def test_a_repeated_plan_sees_that_a_shared_path_has_changed(warm, tmp_path):
    for name in ("one", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "name").write_text(name)
    link, shares = tmp_path / "link", [jailer.Mount(tmp_path / "link", "/d")]
    for name in ("one", "one", "one", "other"):
        link.unlink(missing_ok=True)
        link.symlink_to(name)
        assert out(jailer.run(["cat", "/d/name"], read_only=shares)) == name


def test_an_overlay_is_made_for_each_jail(warm, tmp_path):
    for number in range(5):
        (tmp_path / "new").write_text(str(number))
        (tmp_path / "new").rename(tmp_path / "file")
        assert out(jailer.run(["cat", "file"], workspace=tmp_path)) == str(number)


def test_it_holds_nothing_of_the_caller(tmp_path):
    code = """
        os.environ["WORD"] = word = os.urandom(12).hex()
        kept = os.open(".", os.O_RDONLY); os.set_inheritable(kept, True)
        pid = warm()
        jailer.run(["echo", word], env={"WORD": word})
        memory = b""
        with open(f"/proc/{pid}/mem", "rb", 0) as file:
            for row in open(f"/proc/{pid}/maps"):
                start, end = (int(number, 16) for number in row.split()[0].split("-"))
                if row.split()[1].startswith("rw"):
                    memory += os.pread(file.fileno(), end - start, start)
        links = [os.readlink(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")]
        print(b"jailer-init" in memory, word.encode() in memory, repr(open(f"/proc/{pid}/environ").read()))
        print(os.getcwd() in [*links, os.readlink(f"/proc/{pid}/cwd")])
    """
    assert said(code, cwd=tmp_path).splitlines() == ["True False ''", "False"]


def test_no_jail_sees_it_or_holds_its_trees(warm):
    with jailer.Sandbox() as box:
        assert launcher.NAME not in out(box.run("cat /proc/[0-9]*/comm; :"))
        if os.geteuid() == 0:
            (init,) = jails()
            assert not any(os.readlink(fd).startswith("mnt:") for fd in Path(f"/proc/{init}/fd").iterdir())
    assert warm in launchers()


def test_it_is_not_the_callers_child():
    code = """
        warm()
        try:
            os.waitpid(-1, os.WNOHANG | 0x40000000)  # __WALL
        except ChildProcessError:
            print("no child")
    """
    assert said(code) == "no child"


def test_a_caller_that_would_adopt_it_gets_none():
    code = "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); print([started_by() for _ in range(3)])"
    assert said(code) == "[None, None, None]"


def test_it_ends_with_its_caller():
    code = """
        from jailer._jail import launcher
        launcher.IDLE_SECONDS = 600
        warm()
        import ctypes
        if ctypes.PyDLL(None).fork() == 0:  # a fork that Python does not know of keeps the socket open
            os.close(1); sys.stdin.read(); os._exit(0)
        print(flush=True)
        time.sleep(60)
    """
    with caller(PRELUDE + textwrap.dedent(code), stdin=-1) as process:
        process.stdout.readline()
        assert launchers(process.pid)
        process.kill()
        assert eventually(lambda: not launchers(process.pid))


def test_it_ends_when_idle_but_not_while_it_has_a_jail():
    code = """
        from jailer._jail import launcher
        launcher.IDLE_SECONDS = 1
        with jailer.Pool(1):
            first = launchers()
            time.sleep(2.5)
            print(len(first & launchers()))
        print(eventually(lambda: not launchers()), started_by())
    """
    assert said(code).splitlines() == ["1", "True None"]


CHANGES = {
    "rlimit": ("import resource; resource.setrlimit(resource.RLIMIT_MSGQUEUE, (1, 1))", False),
    "nice": ("os.nice(1)", False),
    "oom": ("open('/proc/self/oom_score_adj', 'w').write('777')", False),
    "no_new_privs": ("import ctypes; ctypes.CDLL(None).prctl(38, 1, 0, 0, 0)", False),
    "groups": ("os.setgroups([4242])", True),
    "gid": ("os.setresgid(0, 0, 4242)", True),
    "uid": ("os.setresuid(0, 0, 4242)", True),
    "mounts": ("import ctypes; assert ctypes.CDLL(None).unshare(0x20000) == 0", True),
    "network": ("import ctypes; assert ctypes.CDLL(None).unshare(0x40000000) == 0", True),
}


@pytest.mark.parametrize(
    "change",
    [pytest.param(code, id=name, marks=[is_root] if root else []) for name, (code, root) in CHANGES.items()],
)
def test_it_is_dropped_when_the_caller_changes(change):
    code = f"""
        old = warm()
        {change}
        print(started_by(), eventually(lambda: old not in launchers()), warm() != old)
    """
    assert said(code) == "None True True"


@pytest.mark.guest
@pytest.mark.cgroup("pids")
def test_it_is_dropped_when_the_caller_moves_to_another_cgroup():
    from host import cgroups

    if os.environ.get("JAILER_TEST_HOST") == "login":
        pytest.skip("needs a cgroup v2 subtree of its own, as in the guest")
    folder = Path(cgroups().folders["pids"], f"moved-{os.getpid()}")
    folder.mkdir()
    try:
        code = f"""
            old = warm()
            open("{folder}/cgroup.procs", "w").write("0")
            print(started_by(), "/{folder.name}" in open(f"/proc/{{warm()}}/cgroup").read())
        """
        assert said(code) == "None True"
    finally:
        assert eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def test_a_fork_does_not_use_its_parents():
    code = """
        from jailer._jail import launcher
        old = warm()
        socket = os.readlink(f"/proc/self/fd/{launcher._current.socket.number}")
        if os.fork() == 0:
            held = subprocess.getoutput(f"readlink /proc/{os.getpid()}/fd/*").split()
            print(socket in held, started_by(), warm() != old, flush=True)
            os._exit(0)
        os.wait()
        print(started_by() == old)
    """
    assert said(code).splitlines() == ["False None True", "True"]


@pytest.mark.parametrize("who", ["the caller", "a fork", pytest.param("another user", marks=is_root)])
def test_it_obeys_only_the_caller_that_started_it(who):
    code = f"""
        from jailer._base import descriptors
        from jailer._jail import launcher
        from jailer._jail.wire import channel
        from jailer._jail.wire.steps import Steps, encode
        warm()
        socket = launcher._current.socket.duplicate()
        if {who!r} == "a fork" and os.fork():
            os.wait(); sys.exit()
        if {who!r} == "another user":
            os.setuid(4242)
        ours, theirs = descriptors.socket_pair()
        channel.send(socket, encode(Steps().do("SEND", 0, 0)), [theirs])
        theirs.close()
        print(channel.wait_for_record(ours).kind == channel.SENT)
    """
    assert said(code) == str(who == "the caller")


def test_a_descriptor_that_the_program_closed_is_left_alone(tmp_path):
    code = f"""
        from jailer._jail import launcher
        warm()
        number = launcher._current.socket.number
        os.dup2(os.open("{tmp_path}/file", os.O_CREAT | os.O_WRONLY), number)
        warm()
        print(os.write(number, b"mine"))
    """
    assert said(code) == "4" and (tmp_path / "file").read_text() == "mine"


@is_root
def test_a_file_that_the_host_replaces_is_seen(tmp_path):
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    code = f"""
        layers = "lowerdir=/etc,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", "/etc"], check=True)
        for word in ("one", "two", "three"):
            open("/etc/new", "w").write(word); os.rename("/etc/new", "/etc/services")
            print(*{{jailer.run(["cat", "/etc/services"]).stdout for _ in range(5)}})
    """
    assert said_in_own_mounts(code).split() == ["one", "two", "three"]


@is_root
def test_a_mount_that_the_host_adds_or_removes_is_seen():
    code = """
        look = lambda: {"latecomer" in jailer.run(["cat", "/proc/mounts"]).stdout for _ in range(5)}
        print(look())
        subprocess.run(["mount", "-t", "tmpfs", "latecomer", "/usr/games"], check=True)
        print(look())
        subprocess.run(["umount", "/usr/games"], check=True)
        print(look())
    """
    assert said_in_own_mounts(code).split() == ["{False}", "{True}", "{False}"]


def test_more_policies_than_it_has_room_for(warm):
    for number in [*range(7)] * 2:
        shares = [jailer.Mount("/usr/lib", f"/shared-{number}")]
        assert {out(jailer.run("ls -d /shared-*", read_only=shares)) for _ in range(3)} == {
            f"/shared-{number}"
        }


@pytest.mark.guest
def test_if_it_dies_its_jails_live_and_the_next_start_does_without(warm):
    with jailer.Sandbox() as box:
        os.kill(warm, signal.SIGKILL)
        assert [out(jailer.run("echo new")) for _ in range(3)] == ["new"] * 3
        assert out(box.run("echo old")) == "old"
    assert eventually(lambda: launchers() and warm not in launchers())
