"""fork(), for sandboxes on the host's root. test_fork_machine.py has those with a writable root."""

import asyncio
import json
import random
import signal
import subprocess
import sys
import threading

import pytest
from host import HAS_OVERLAY
from interrupts import interrupted

import jailer

pytestmark = [
    pytest.mark.usefixtures("nothing_left", "no_state_left"),
    pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6"),
]
either_storage = pytest.mark.parametrize("storage", ["memory", "disk"])
either_mode = pytest.mark.parametrize("mode", ["overlay", "copy"])

LISTING = (
    r"find . -type d -printf '%p %m\n' -o -printf '%p %y %m %l\n' | sort; "
    "find . -type f -exec md5sum {} + | sort"
)


@pytest.fixture
def no_state_left(storage_folder):
    before = states(storage_folder)
    yield
    assert states(storage_folder) <= before


@pytest.fixture
def host(tmp_path):
    for name in ("a.txt", "b.txt", "src/one.py", "src/deep/two.py", "docs/index.md"):
        (tmp_path / "host" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "host" / name).write_text(f"{name}\n")
    return tmp_path / "host"


def states(storage_folder):
    return set(storage_folder.glob("state-*"))


def sh(box, script):
    return box.run(script, check=True).stdout


def lists(changes):
    return changes.added, changes.modified, changes.deleted


@either_storage
def test_a_fork_has_the_files_and_none_of_the_processes(storage):
    with jailer.Sandbox(storage=storage, venv=True, env={"NAME": "kept"}) as box:
        sh(
            box,
            "mkdir -p d/e; echo one >d/f; ln d/f same; ln -s /etc out; mkfifo pipe; chmod 0 d/e; chmod 750 .",
        )
        sh(box, "echo home >~/h; echo venv >/venv/v; touch -d @1000 ~/h; truncate -s 1G sparse")
        box.spawn("sleep 987")
        with box.fork() as fork:
            assert type(fork) is jailer.Sandbox and fork.id != box.id and fork.policy == box.policy
            assert (
                sh(fork, "cat d/f ~/h /venv/v; echo $NAME; readlink out") == "one\nhome\nvenv\nkept\n/etc\n"
            )
            assert sh(fork, "stat -c '%a %F' . d/e pipe") == "750 directory\n0 directory\n644 fifo\n"
            assert (
                sh(fork, "stat -c %h same; stat -c %Y ~/h; stat -c '%s %b' sparse")
                == "2\n1000\n1073741824 0\n"
            )
            assert fork.run_python("import sys; print(sys.prefix)").stdout == "/venv\n"
            assert "987" not in sh(fork, "cat /proc/[0-9]*/cmdline")
        assert "987" in sh(box, "cat /proc/[0-9]*/cmdline")


@either_storage
def test_forks_and_their_origin_are_independent_and_close_in_any_order(storage, storage_folder):
    with jailer.Sandbox(storage=storage) as box:
        sh(box, "mkdir d; echo start >d/f")
        with box.fork() as first, box.fork() as second:
            sh(box, "echo origin >>d/f")
            sh(first, "rm -r d; mkdir d; echo first >d/g")
            assert sh(box, "ls d; cat d/f") == "f\nstart\norigin\n"
            box.close()
            assert sh(first, "ls d") == "g\n"
            first.close()
            assert sh(second, "echo second >>d/f; cat d/f") == "start\nsecond\n"
        assert not states(storage_folder)


def test_the_state_is_copied_again_only_when_it_may_have_changed(storage_folder):
    def forked():
        with box.fork() as fork:
            return fork.read_file("f"), states(storage_folder)

    with jailer.Sandbox() as box:
        sh(box, "echo 1 >f")
        first = forked()
        box.read_file("f")
        assert forked() == first and len(first[1]) == 1
        box.write_file("f", "2")
        assert forked()[0] == "2"
        sh(box, "printf 3 >f")
        assert forked()[0] == "3"
        with box.spawn("read line; printf 4 >f; echo written; exec sleep 60") as waiting:
            assert forked()[0] == "3"
            waiting.stdin.write("\n")
            waiting.stdout.readline()
            assert forked()[0] == "4"


def test_the_state_is_reused_after_more_forks_than_keep_a_standby(storage_folder):
    with jailer.Sandbox() as box:
        sh(box, "echo 1 >f")
        forks = [box.fork() for _ in range(12)]
        copies = len(states(storage_folder))
        for fork in forks:
            fork.close()
        assert copies == 1


def test_a_background_process_is_still_while_the_state_is_copied():
    with jailer.Sandbox() as box:
        count = "import os\nfor n in range(10**7):\n  for f in 'az': open('t','w').write(str(n)); os.rename('t', f)"
        sh(box, "for n in $(seq 200); do echo >m$n; done")
        box.spawn(["python3", "-c", count])
        sh(box, "until [ -e z ]; do :; done")
        for _ in range(4):
            with box.fork() as fork:
                assert int(fork.read_file("a")) - int(fork.read_file("z")) in (0, 1)


def test_other_threads_go_on_while_a_sandbox_is_forked():
    with jailer.Sandbox() as box:
        results, done = [], threading.Event()

        def work():
            while not done.is_set():
                try:
                    results.append(box.run("echo x >>f").ok)
                except jailer.JailerError as error:
                    results.append(error)

        thread = threading.Thread(target=work)
        thread.start()
        try:
            for _ in range(10):
                box.fork().close()
        finally:
            done.set()
            thread.join()
        assert set(results) == {True}


def test_a_paused_sandbox_forks_and_stays_paused_and_a_closed_one_does_not():
    with jailer.Sandbox() as box:
        box.write_file("f", "1")
        box.pause()
        with box.fork() as fork:
            assert sh(fork, "cat f") == "1"
        with pytest.raises(jailer.PolicyError, match="paused"):
            box.run("true")
    with pytest.raises(jailer.SandboxClosedError):
        box.fork()


def test_what_looks_like_a_mark_of_overlayfs_hides_nothing():
    with jailer.Sandbox() as box:
        marks = "os.setxattr('d', 'user.overlay.redirect', b'/e'); os.setxattr('d/f', 'user.overlay.metacopy', b'')"
        sh(box, "mkdir d e; echo 1 >d/f")
        box.run_python(f"import os; {marks}; os.setxattr('d/f', 'user.mine', b'kept')", check=True)
        with box.fork() as fork:
            assert sh(fork, "cat d/f") == "1\n"
            assert fork.run_python("import os; print(os.getxattr('d/f', 'user.mine'))").stdout == "b'kept'\n"


def test_the_state_counts_towards_disk():
    with jailer.Sandbox(disk="8M") as box:
        sh(box, "head -c 5M /dev/zero >~/big")
        with box.fork() as fork:
            sh(fork, "head -c 2M /dev/zero >more")
            with fork.fork() as second:
                assert "No space left" in second.run("head -c 2M /dev/zero >most").stderr
        box.run("head -c 9M /dev/zero >full")
        with box.fork() as fork:
            assert "No space left" in fork.run("head -c 1M /dev/zero >more").stderr


def test_a_tree_that_is_too_deep_is_refused_and_the_origin_goes_on():
    with jailer.Sandbox() as box:
        sh(box, "mkdir -p " + "d/" * 300)
        with pytest.raises(jailer.SetupError, match="more than 256 deep"):
            box.fork()
        sh(box, "rm -r d")
        box.fork().close()


@either_mode
@either_storage
def test_a_forks_changes_include_its_origins(host, mode, storage):
    with jailer.Sandbox(workspace=host, workspace_mode=mode, storage=storage) as box:
        sh(box, "echo origin >a.txt; echo new >new; echo brief >brief; rm -r src/deep")
        with box.fork() as fork:
            assert fork.workspace_mode == mode and fork.changes() == box.changes()
            sh(fork, "echo fork >>new; rm brief; echo fork >b.txt; rm -r docs; mkdir docs")
            changes = fork.changes()
        assert box.changes().added == ["brief", "new"]
    assert lists(changes) == (["new"], ["a.txt", "b.txt"], ["docs/index.md", "src/deep/two.py"])
    changes.apply()
    assert (host / "new").read_text() == "new\nfork\n" and not (host / "src/deep").exists()


@either_mode
def test_a_fork_is_judged_against_what_its_origin_found(host, mode):
    with jailer.Sandbox(workspace=host, workspace_mode=mode) as box:
        sh(box, "echo origin >a.txt; echo origin >new")
        (host / "a.txt").write_text("host\n")
        (host / "unrelated").touch()
        with box.fork() as fork:
            sh(fork, "echo fork >>new")
            changes = fork.changes()
    with pytest.raises(jailer.ConflictError) as raised:
        changes.apply()
    assert list(raised.value.paths) == ["a.txt"]


@either_mode
def test_history_of_origin_and_fork_arrives(host, mode):
    git = "git -c user.name=T -c user.email=t@example.test"
    subprocess.run(f"git init -q; git add .; {git} commit -qm host", shell=True, cwd=host, check=True)
    with jailer.Sandbox(workspace=host, workspace_mode=mode) as box:
        sh(box, f"echo 1 >a.txt; {git} commit -qam origin")
        with box.fork() as fork:
            sh(fork, f"echo 2 >a.txt; {git} commit -qam fork")
            changes = fork.changes()
    changes.apply()
    shown = subprocess.check_output("git log --format=%s; git status -s", shell=True, cwd=host, text=True)
    assert shown == "fork\norigin\nhost\n"


@either_mode
def test_hide_holds_in_a_fork(host, mode):
    for name in ("src/old.key", "own.key"):
        (host / name).write_text("secret")
    with jailer.Sandbox(workspace=host, workspace_mode=mode, hide=["*.key"]) as box:
        sh(box, "echo mine >own.key; rm -r docs")
        for name in ("src/new.key", "docs/new.key"):
            (host / name).write_text("secret")
        with box.fork() as fork, fork.fork() as second:
            for each in (fork, second):
                assert sh(each, "find . -name '*.key' -o -name docs; cat own.key") == "./own.key\nmine\n"
                assert each.changes().held_back[-1] == "own.key"
                assert "src/new.key" not in each.changes().deleted


def test_a_fork_of_a_copy_applies_syncs_and_is_saved(host, tmp_path):
    with jailer.Sandbox(workspace=host, workspace_mode="copy") as box:
        sh(box, "echo origin >a.txt; echo home >~/h")
        with box.fork() as fork:
            fork.apply()
            assert (host / "a.txt").read_text() == "origin\n" and not fork.changes()
            (host / "b.txt").write_text("host\n")
            (host / "docs/index.md").unlink()
            fork.sync()
            assert sh(fork, "cat b.txt; ls docs") == "host\n" and not fork.changes()
            sh(fork, "rm src/one.py")
            fork.snapshot(tmp_path / "saved")
        assert sh(box, "cat b.txt") == "b.txt\n"
    with jailer.Sandbox(snapshot=tmp_path / "saved") as box:
        assert box.changes().deleted == ["src/one.py"] and sh(box, "cat ~/h") == "home\n"


def test_a_fork_of_a_copy_reads_only_the_files_that_changed(host, monkeypatch):
    from jailer._workspace import compare

    read, read_file = [], compare.read_file
    monkeypatch.setattr(compare, "read_file", lambda *given: read.append(given) or read_file(*given))
    with jailer.Sandbox(workspace=host, workspace_mode="copy") as box:
        sh(box, "echo origin >a.txt")
        with box.fork() as fork, fork.fork() as second:
            assert second.changes().modified == ["a.txt"]
    assert len(read) == 1


@either_mode
def test_a_long_line_of_forks_matches_one_sandbox_that_did_the_same(host, mode, storage_folder):
    chance, names = (
        random.Random(7),
        ["a.txt", "src", "src/deep", "src/one.py", "docs", "new", "new/x", "docs/y"],
    )
    edits = ["rm -rf {0}", "mkdir -p {0}", "echo {1} >>{0}", "rm -rf {0}; mkdir {0}; echo {1} >{0}/n{1}"]
    edits += ["rm -rf {0}; echo {1} >{0}", "rm -rf {0}; ln -s gone {0}", "chmod 750 {0}"]
    with jailer.Sandbox(workspace=host, workspace_mode=mode) as plain:
        box = plain.fork()
        try:
            for number in range(20):
                script = "; ".join(chance.choice(edits).format(chance.choice(names), number) for _ in "123")
                plain.run(script), box.run(script)
                with box:
                    box = box.fork()
                assert sh(box, LISTING) == sh(plain, LISTING)
                assert lists(box.changes()) == lists(plain.changes())
                assert len(states(storage_folder)) <= 10
        finally:
            box.close()


def test_a_fork_has_the_mounts_inside_its_inherited_folders(host, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/f").write_text("shared")
    with jailer.Sandbox(read_only=[jailer.Mount(tmp_path / "shared", "/workspace/in/shared")]) as box:
        assert not box.run("mv in away").ok
        sh(box, f"ln -s {host} link")
        with box.fork() as fork:
            assert sh(fork, "cat in/shared/f") == "shared"
            assert not fork.run("ls link/").ok


def test_a_live_workspace_is_shared_with_the_fork(host):
    with jailer.Sandbox(workspace=host, workspace_mode="rw", hide=["b.txt"]) as box, box.fork() as fork:
        sh(fork, "echo fork >a.txt")
        assert sh(box, "cat a.txt") == "fork\n" and not fork.run("cat b.txt").ok


def test_a_fork_keeps_the_hooks_and_the_networks_state_and_goes_on_record():
    events = []
    options = {"before_run": lambda command, files: command != "no", "on_event": events.append}
    with jailer.Sandbox(allow_hosts=["one.test"], **options) as box:
        box.disconnect()
        with box.fork() as fork:
            assert fork.enforced["network"] == "loopback only"
            with pytest.raises(jailer.PolicyError, match="before_run refused"):
                fork.run("no")
        box.allow("two.test")
        with box.fork() as second, second.fork() as third:
            assert third.enforced["network"] == "allowlist"
    text = json.dumps([event for event in events if event.get("name") in ("fork", "forked_from")])
    assert f'"id": "{fork.id}"' in text and f'"id": "{box.id}"' in text


def test_an_async_sandbox_forks():
    async def main():
        async with jailer.AsyncSandbox() as box:
            await box.write_file("f", "1")
            for fork in await asyncio.gather(box.fork(), box.fork()):
                async with fork:
                    assert type(fork) is jailer.AsyncSandbox and await fork.read_file("f") == "1"

    asyncio.run(main())


def test_a_pools_sandbox_forks():
    with jailer.Pool(1) as pool, pool.sandbox() as box:
        box.write_file("f", "1")
        with box.fork() as fork:
            assert sh(fork, "echo 2 >>f; cat f") == "12\n"


def test_the_state_of_a_killed_caller_is_swept(storage_folder):
    start = "import jailer, os; box = jailer.Sandbox(); box.write_file('f', '1'); fork = box.fork()"
    assert (
        subprocess.run([sys.executable, "-c", f"{start}; os.kill(os.getpid(), 9)"]).returncode
        == -signal.SIGKILL
    )
    assert states(storage_folder)
    subprocess.run([sys.executable, "-c", start], check=True)
    assert not states(storage_folder)


def test_an_interrupted_fork_leaves_the_origin_running(storage_folder):
    forks = []

    def close_forks():
        while forks:
            forks.pop().close()

    with jailer.Sandbox() as box:
        tries = interrupted(
            lambda: forks.append(box.fork()),
            before=lambda: box.write_file("f", "1"),
            after=close_forks,
            sample=25,
        )
        for place in tries:
            assert box.run("cat f", timeout=5).stdout == "1", place
