import os
import pickle
import signal
import subprocess
import sys
import time

import pytest
from workspace.workspace_rig import Rig, both_modes, bound_by_modes, changes_of, descriptors, picture, sh

from jailer._base.errors import ConflictError, JailerError, PolicyError
from jailer._workspace import locks
from jailer._workspace.timestamps import Timestamp
from jailer._workspace.workspace import Workspace

START = "mkdir d other; echo a >a; echo f >d/f; echo theirs >other/f; echo b >b"


@both_modes
@pytest.mark.parametrize("early", [True, False], ids=["before changes()", "after changes()"])
@pytest.mark.parametrize(
    ("in_jail", "on_host", "path"),
    [
        ("echo j >a", "echo h >a", "a"),
        ("echo j >a", "echo h >a; touch -d @5 a", "a"),
        ("echo j >a", "chmod 600 a", "a"),
        ("echo j >a", "rm a", "a"),
        ("rm a", "echo h >a", "a"),
        ("echo j >n", "echo h >n", "n"),
        ("rm -r d", "echo h >d/new", "d/new"),
        ("rm -r d", "echo h >d/f", "d/f"),
        ("echo j >d/f", "mv d old; mv other d", "d/f"),
        ("echo j >d/n", "rm -r d", "d"),
        ("echo j >d/f", "mv d ../outside; ln -s ../outside d", "d"),
    ],
)
def test_a_conflict_stops_everything(host, mode, early, in_jail, on_host, path):
    sh(host, START)
    with Rig(host, mode) as jail:
        jail.sh(f"echo new >0; {in_jail}")
        changes = None if early else jail.changes()
        sh(host, on_host)
        changes = changes or jail.changes()
    before = picture(host.parent)
    with pytest.raises(ConflictError) as caught:
        changes.apply()
    assert any(named.startswith(path) for named in caught.value.paths)
    assert picture(host.parent) == before


@both_modes
def test_other_work_on_the_host_is_no_conflict(host, mode):
    sh(host, START)
    with Rig(host, mode) as jail:
        jail.sh("echo j >d/f; mv a moved; echo same >n; mkdir both; touch both/j")
        sh(host, "echo h >b; touch d/h; echo same >n; mkdir both; touch both/h")
        changes = jail.changes()
    changes.apply()
    changes.apply()
    assert sh(host, "cat b d/f moved n d/h both/j both/h; test ! -e a") == "h\nj\na\nsame\n"


def test_a_moment_divides_changes_exactly(host):
    for _ in range(50):
        (host / "before").write_text("x")
        moment = Timestamp()
        moment.settle()
        (host / "after").write_text("x")
        assert not moment.passed_by((host / "before").stat().st_ctime_ns)
        assert moment.passed_by((host / "after").stat().st_ctime_ns)
        (host / "after").unlink()
    assert moment.passed_by((time.time_ns() // 10**9 - 1) * 10**9)


def test_a_copy_can_be_applied_again_and_again(host):
    sh(host, START)
    with Rig(host, "copy") as jail:
        for script in ("echo 1 >a; touch n", "echo 2 >a; rm n", "echo a >a"):
            jail.sh(script)
            jail.changes().apply()
            assert picture(host) == picture(jail.view)
        assert not jail.changes()


def test_chosen_paths(host):
    sh(host, START)
    changes = changes_of(host, "copy", "mkdir -p n/m; touch n/m/x n/y; echo j >a; rm -r d other")
    for wrong in ("a", ["a", "b"], ["../a"]):
        with pytest.raises(PolicyError):
            changes.apply(wrong)
    sh(host, "echo h >a")
    changes.apply([])
    changes.apply(["./n/m/x", "d/f", host / "other"])
    assert set(picture(host)) == {"a", "b", "n", "n/m", "n/m/x"}


@both_modes
def test_no_link_is_followed_and_no_setuid_bit_arrives(host, mode):
    sh(
        host,
        "mkdir ../outside; echo old >../outside/f; ln -s ../outside d; ln -s d/f f; ln ../outside/f hard",
    )
    script = "rm d f; mkdir d; echo j | tee d/f f hard; chmod 6755 f d"
    changes_of(host, mode, script).apply()
    assert picture(host.parent / "outside") == {"f": ("file", 0o644, b"old\n")}
    assert [picture(host)[path][:2] for path in "df"] == [("folder", 0o755), ("file", 0o755)]


def test_read_only_folders_are_written_and_stay_read_only(host):
    sh(host, START + "; chmod 555 d other")
    changes = changes_of(host, "copy", "chmod 755 d other; echo j >d/f; chmod 555 d; rm -r other")
    with bound_by_modes():
        changes.apply()
    assert picture(host)["d"][1] == 0o555
    assert sh(host, "cat d/f; test ! -e other") == "j\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_owners_when_root_applies(host):
    sh(host, START)
    changes = changes_of(host, "copy", "echo j >d/f; mkdir d/n; touch d/n/x; ln -s f d/l")
    sh(host, "chown 1234:1235 d; chown 77:78 d/f")
    with bound_by_modes(), pytest.raises(PermissionError, match="nothing was applied"):
        changes.apply()
    changes.apply()
    assert sh(host, "stat -c %u:%g d/f d/n d/n/x d/l").split() == ["77:78", *["1234:1235"] * 3]


def test_apply_refuses_under_any_overlay(host):
    changes = changes_of(host, "copy", "touch n")
    before = descriptors()
    workspaces = [Workspace(str(host), ()) for _ in range(20)]
    for workspace in workspaces:
        workspace.mounted()
    assert descriptors() == before + 1
    for workspace in workspaces:
        with pytest.raises(PolicyError, match="close every sandbox"):
            changes.apply()
        workspace.released()
        workspace.released()
    assert descriptors() == before
    changes.apply()
    assert (host / "n").exists()


_OVERLAY_OWNER = """
import os, sys
from jailer._workspace.workspace import Workspace
workspace = Workspace(sys.argv[1], ())
workspace.mounted()
if os.fork() == 0:
    workspace.released()
    print(flush=True)
sys.stdin.read()
"""


def test_the_lock_is_its_own_process_s_and_not_its_forks(host):
    changes = changes_of(host, "copy", "touch n")
    command = [sys.executable, "-c", _OVERLAY_OWNER, host]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"\n"
        with pytest.raises(PolicyError, match="overlay"):
            changes.apply()
        owner.kill()
        owner.wait()
        changes.apply()
    assert (host / "n").exists()


def test_an_overlay_waits_for_an_apply_but_not_for_ever(host, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE", 0.05)
    with locks.alone(str(host)), pytest.raises(JailerError, match="has been locked"):
        Workspace(str(host), ()).mounted()


_KILLED_APPLY = """
import os, pickle, signal, sys
changes, left = pickle.load(sys.stdin.buffer), int(sys.argv[1])
def counted(call):
    def step(*args, **options):
        global left
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **options)
    return step
for name in "write rename unlink rmdir mkdir chmod fchmod".split():
    setattr(os, name, counted(getattr(os, name)))
changes.apply()
"""


def test_killed_at_any_step_each_file_is_whole_and_a_second_apply_finishes(host):
    start = "find . -mindepth 1 -delete; " + START
    sh(host, start)
    old = picture(host)
    with Rig(host, "copy") as jail:
        jail.sh("yes | head -c 2500K >a; rm -r b d other; mkdir b; echo x >b/x; chmod 500 b; ln -s a d")
        new, changes = picture(jail.view), jail.changes()
    for steps in range(100):
        sh(host, f"chmod -R u+w .; {start}")
        done = subprocess.run([sys.executable, "-c", _KILLED_APPLY, str(steps)], input=pickle.dumps(changes))
        for path, state in picture(host).items():
            if path.rpartition("/")[2].startswith(".jailer-"):
                (host / path).unlink()
            elif state[0] != "folder":
                assert state in (old.get(path), new.get(path))
        assert (host / "a").exists()
        changes.apply()
        assert picture(host) == new
        if done.returncode != -signal.SIGKILL:
            break
    assert done.returncode == 0
    assert steps > 10
