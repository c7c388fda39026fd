import json
import mmap
import os
import pickle
import subprocess
import tracemalloc

import pytest
from workspace.workspace_rig import Rig, both_modes, bound_by_modes, changes_of, lists, picture, sh

from jailer._base.errors import PolicyError
from jailer._workspace.cursor import Cursor, TreeError
from jailer._workspace.workspace import Workspace

START = "mkdir -p d/e empty; echo a >a; echo f >d/f; echo g >d/e/g; ln -s a l"


@both_modes
@pytest.mark.parametrize(
    ("script", "added", "modified", "deleted"),
    [
        ("touch a d d/f; echo g >d/e/g; chmod 644 a; rm l; ln -s a l; touch x; rm x", "", "", ""),
        ("rm -r d; mkdir -p d/e; echo f >d/f; echo g >d/e/g", "", "", ""),
        ("mkfifo pipe; chmod u+s a", "", "", ""),
        ("echo b >a; touch n; rm d/f", "n", "a", "d/f"),
        ("mkdir -p n/m o; touch n/m/x; rmdir empty", "n/m/x o", "", "empty"),
        ("rm -r d", "", "", "d/e/g d/f"),
        ("rm -r d; mkdir -p d/e; echo f >d/f", "", "", "d/e/g"),
        ("rm -r d; echo x >d", "", "d", "d/e/g d/f"),
        ("rm a; mkdir a; touch a/x", "a/x", "a", ""),
        ("ln -sf d l; rm a; ln -s d a", "", "a l", ""),
        ("rm l; mkdir l; touch l/x", "l/x", "l", ""),
        ("chmod 600 a; chmod 700 d", "", "a d", ""),
        ("mv d z; ln a b", "b z/e/g z/f", "", "d/e/g d/f"),
        ("rm a; mkfifo a", "", "", "a"),
        ("touch -r a t; echo b >a; touch -r t a; rm t", "", "a", ""),
    ],
)
def test_what_is_listed(host, mode, script, added, modified, deleted):
    sh(host, START)
    before = picture(host)
    changes = changes_of(host, mode, script)
    assert lists(changes) == (added.split(), modified.split(), deleted.split())
    assert bool(changes) == bool(added or modified or deleted)
    assert picture(host) == before


@both_modes
def test_a_write_through_mmap_is_seen(host, mode):
    sh(host, START)
    with Rig(host, mode) as jail:
        with open(jail.view / "a", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[0] = memory[0] + 1
        assert jail.changes().modified == ["a"]


def test_changes_are_a_value(host):
    sh(host, START)
    changes = changes_of(host, "copy", "echo b >a; touch \"$(printf 'n\\033')\"; rm l")
    changes.modified.clear()
    with pytest.raises(AttributeError):
        changes.added = []
    with pytest.raises(AttributeError):
        changes._items = ()
    assert changes._summary() == "1 added: 'n\\x1b'\n1 modified: a\n1 deleted: l"
    assert json.loads(json.dumps(changes._to_dict()))["modified"] == ["a"]
    diff = changes.diff()
    twin = pickle.loads(pickle.dumps(changes))
    assert twin == changes
    twin.apply()
    assert (host / "a").read_text() == "b\n"
    assert changes.diff() == twin.diff() == diff


@both_modes
def test_mode_000_loses_nothing(host, mode):
    sh(host, START)
    with Rig(host, mode) as jail:
        jail.sh("rm -r d; mkdir -p d/n; echo x >d/n/x; echo b >a; chmod 0 d/n/x d/n d a")
        with bound_by_modes():
            changes = jail.changes()
            assert jail.changes() == changes
    assert lists(changes) == (["d/n/x"], ["a", "d"], ["d/e/g", "d/f"])
    with bound_by_modes():
        changes.apply()
    assert (host / "d").stat().st_mode & 0o777 == 0
    assert sh(host, "chmod -R u+rwX .; cat a d/n/x") == "b\nx\n"


@both_modes
def test_reading_while_the_jail_works(host, mode):
    sh(host, START)
    churn = """while :; do mkdir -p w/x; seq 9999 >w/x/f; ln -s / w/l; chmod 0 w/x; chmod 700 w/x; rm -r w
        mkfifo w; rm w; echo b >t; mv t a; done"""
    with Rig(host, mode) as jail:
        jail.sh("echo b >a")
        command = ["timeout", "30", "sh", "-c", churn]
        with subprocess.Popen(command, cwd=jail.view, stderr=subprocess.DEVNULL) as worker, bound_by_modes():
            try:
                for _ in range(400):
                    changes = jail.changes()
                    assert (changes.modified, changes.deleted) == (["a"], [])
                    assert set(changes.added) <= {"t", "w", "w/x", "w/x/f", "w/l"}
            finally:
                worker.terminate()


@both_modes
def test_holes_and_hard_links_cost_the_caller_little(host, mode):
    with Rig(host, mode) as jail:
        jail.sh("truncate -s 64M holes; yes | head -c 1M >f; for i in $(seq 60); do ln f f$i; done")
        tracemalloc.start()
        try:
            assert len(jail.changes().added) == 62
            assert tracemalloc.get_traced_memory()[1] < 16 << 20
        finally:
            tracemalloc.stop()
        jail.sh("truncate -s 1200M holes")
        with pytest.raises(TreeError, match="sparse"):
            jail.changes()


@both_modes
def test_only_what_changed_is_read(host, mode, monkeypatch):
    sh(host, "mkdir many; cd many; seq 50 | xargs touch")
    touched = []
    for name in ("stat", "file") if mode == "overlay" else ("file",):
        real = getattr(Cursor, name)
        monkeypatch.setattr(
            Cursor, name, lambda self, path, real=real: touched.append(path) or real(self, path)
        )
    with Rig(host, mode) as jail:
        if mode == "copy":
            touched.clear()
        jail.sh("echo x >many/7")
        assert jail.changes().modified == ["many/7"]
    assert {path for path in touched if os.path.basename(path).isdigit()} == {"many/7"}


def test_measure(host):
    sh(host, f"mkdir d; echo >d/f; : >e; ln -s e l; ln -s {'x' * 200} long; mkfifo p; seq 9999 >.env")
    assert Workspace(str(host), (".env",)).measure() == (2 * mmap.PAGESIZE, 5)


def test_a_workspace_that_cannot_be_used_is_named(host):
    with pytest.raises(PolicyError, match="missing is not a folder"):
        Workspace(str(host / "missing"), ())
    sh(host, "touch shut; chmod 0 shut")
    with bound_by_modes(), pytest.raises(PolicyError, match=r"'shut'.*name it in hide"):
        list(Workspace(str(host), ()).copy())


def test_hide_takes_gitignore_patterns(host):
    sh(
        host,
        "mkdir -p a/keys 'n\nl' b shut; touch .env a/.env 'n\nl/.env' a/keys/k b/keys x.pem ok.pem top a/top",
    )
    (host / "shut").chmod(0o100)
    with bound_by_modes():
        hidden = Workspace(str(host), (".env", "keys/", "*.pem", "!ok.pem", "/top")).hidden()
    assert [path for path, is_folder in hidden if is_folder] == ["a/keys", "shut"]
    assert [path for path, is_folder in hidden if not is_folder] == [
        *(".env", "a/.env", "n\nl/.env", "top", "x.pem")
    ]


@both_modes
def test_hidden_paths_are_no_changes_and_stay(host, mode):
    sh(host, "mkdir -p d keys; chmod 700 d; echo canary | tee .env d/.env keys/k; touch d/f")
    before = picture(host)
    with Rig(host, mode, (".env", "keys/")) as jail:
        assert set(picture(jail.view)) == {"d", "d/f"}
        assert not jail.changes()
        jail.sh("echo mine >.env; mkdir keys n; touch keys/k n/.env; rm -r d")
        changes = jail.changes()
    assert changes.held_back == [".env", "d", "keys/k", "n/.env"]
    assert b"canary" not in pickle.dumps(changes)
    assert ".env" not in changes.diff()
    with pytest.warns(UserWarning, match=r"holds back \.env"):
        changes.apply()
    del before["d/f"]
    assert picture(host) == before | {"n": ("folder", 0o755, None)}


@both_modes
def test_special_files_of_the_host_stay(host, mode):
    sh(host, "mkdir d; mkfifo d/pipe pipe; touch d/f")
    with pytest.warns(UserWarning, match="holds back"):
        changes_of(host, mode, "rm -rf d pipe; touch pipe").apply()
    assert (host / "pipe").is_fifo()
    assert os.listdir(host / "d") == ["pipe"]
