import hashlib
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from workspace.workspace_rig import Rig, both_modes, descriptors, lists, opened, picture, sh

from jailer._base.errors import ConflictError, PolicyError
from jailer._workspace.content import Spool
from jailer._workspace.cursor import TreeError
from jailer._workspace.entries import write_tree
from jailer._workspace.snapshot import Snapshot, save

# Written once, from START and WORK. Every later release must open them, so they are never written again.
VERSION_1 = Path(__file__).with_name("version-1.snapshot")
VERSION_2 = Path(__file__).with_name("version-2.snapshot")
START = "mkdir d e; echo a >a; echo f >d/f; echo b >b"
WORK = "echo j >a; rm -r d; ln -s a l; echo n >e/n"


def take(host, mode, script, snapshot=None):
    with Rig(host, mode, snapshot=snapshot) as jail:
        jail.sh(script)
        save(host.parent / "saved", workspace=jail.workspace, changes=jail.changes(), folders={})
    return Snapshot(host.parent / "saved")


def save_folder(path, folder):
    with opened(folder) as fd:
        save(path, workspace=None, changes=None, folders={"home": fd})


def test_version_1_opens_and_its_baseline_holds_on_other_inodes(host):
    sh(host, START)
    with Snapshot(VERSION_1) as snapshot, Rig(host, "copy", snapshot=snapshot) as jail:
        assert (snapshot.workspace, snapshot.names) == ("/srv/project", ("home",))
        home = [(e.path, e.kind, e.mode, b"".join(e.chunks())) for e in snapshot.entries("home")]
        assert (snapshot.version, snapshot.git_start(Spool())) == (1, {})
        assert (snapshot.ignore_changes, snapshot.gitignore) == ((), False)
        changes = jail.changes()
    assert home == [(".cache", "folder", 0o700, b""), (".cache/note", "file", 0o644, b"kept\n")]
    assert lists(changes) == (["e/n", "l"], ["a"], ["d/f"])
    changes.apply()
    assert sh(host, "cat l e/n") == "j\nn\n"


def test_version_2_opens(host, tmp_path):
    sh(host, START)
    with Snapshot(VERSION_2) as snapshot, Rig(host, "copy", snapshot=snapshot) as jail:
        assert (snapshot.version, snapshot.workspace, snapshot.names) == (2, "/srv/project", ("home",))
        assert (snapshot.hide, snapshot.ignore_changes, snapshot.gitignore) == ((".env",), ("build/",), True)
        assert snapshot.git_start(Spool())[".git/HEAD"].data() == b"ref: refs/heads/main\n"
        write_tree((e for e in snapshot.entries("home") if e.kind != "hardlink"), str(tmp_path / "home"))
        links = [(e.path, e.target) for e in snapshot.entries("home") if e.kind == "hardlink"]
        assert lists(jail.changes()) == (["e/n", "l"], ["a"], ["d/f"])
    assert (tmp_path / "home/holes").read_bytes() == bytes(2 << 20) + b"end"
    assert links == [("same", "holes")]


def test_a_filter_splits_the_workspace_s_records(host):
    with take(host, "copy", "echo x >a; ln a b; ln a c") as snapshot, Rig(host, "copy") as jail:
        entries = list(snapshot.resume(jail.workspace, lambda path: path != "a"))
        assert [(e.path, e.kind, e.target) for e in entries] == [("b", "file", ""), ("c", "hardlink", "b")]
        assert list(entries[0].chunks()) == [b"x\n"]
        assert set(jail.workspace.baseline.resumed) == {"b", "c"}
        (change,) = snapshot.saved_changes(Spool(), lambda path: path == "c")
    assert (change.path, change.old, change.new.data()) == ("c", None, b"x\n")


@pytest.mark.parametrize(("on_host", "linked"), [(":", True), ("echo h >a", False), ("rm a", False)])
def test_a_hard_link_to_an_unchanged_file_of_a_copy_stays_one(host, tmp_path, on_host, linked):
    sh(host, START)
    with Rig(host, "copy") as jail:
        jail.sh("ln a new; cp -p a other")
        save(tmp_path / "saved", workspace=jail.workspace, changes=jail.changes(), folders={}, copy=jail.fd)
    sh(host, on_host)
    with Snapshot(tmp_path / "saved") as snapshot, Rig(host, "copy") as jail:
        jail.replay(snapshot.resume(jail.workspace))
        assert sh(jail.view, "cat new; stat -c %h new other").split() == ["a", "2" if linked else "1", "1"]


def test_folders_are_replayed_from_many_threads(host, tmp_path):
    sh(host, START + "; seq 400000 >big; truncate -s 3M holes; ln -s /nowhere l")
    save_folder(tmp_path / "saved", host)
    assert (tmp_path / "saved").stat().st_mode & 0o777 == 0o600
    before = descriptors()
    with Snapshot(tmp_path / "saved") as snapshot, ThreadPoolExecutor(4) as threads:
        assert snapshot.workspace is None
        list(threads.map(lambda n: write_tree(snapshot.entries("home"), f"{tmp_path}/{n}"), range(8)))
        with pytest.raises(PolicyError, match="venv"):
            snapshot.entries("venv")
    assert all(picture(tmp_path / str(n)) == picture(host) for n in range(8))
    assert descriptors() == before
    with pytest.raises(PolicyError, match="is closed"):
        write_tree(snapshot.entries("home"), f"{tmp_path}/late")


@both_modes
@pytest.mark.parametrize(
    ("on_host", "path"),
    [
        ("echo h >a", "a"),
        ("rm a", "a"),
        ("touch l", "l"),
        ("touch d/new", "d/new"),
        ("rmdir e; ln -s d e", "e"),
    ],
)
def test_conflicts_outlive_two_resumes(host, mode, on_host, path):
    sh(host, START)
    first = take(host, mode, WORK)
    sh(host, on_host)
    with first, take(host, mode, "touch more", first) as second, Rig(host, mode, snapshot=second) as jail:
        assert set(picture(jail.view)) == {"a", "b", "e", "e/n", "l", "more"}
        changes = jail.changes()
    with pytest.raises(ConflictError) as caught:
        changes.apply()
    assert path in caught.value.paths


@both_modes
def test_a_resume_sees_the_host_s_other_work_and_still_holds_back(host, mode):
    sh(host, START + "; mkdir .git")
    with take(host, mode, WORK + "; echo x >.git/config") as snapshot:
        sh(host, "echo h >b; touch a")
        with Rig(host, mode, snapshot=snapshot) as jail:
            jail.sh("grep -q x .git/config; echo j >>b")
            changes = jail.changes()
    with pytest.warns(UserWarning, match=".git/config"):
        changes.apply()
    assert sh(host, "cat a b; test ! -e .git/config") == "j\nh\nj\n"


def test_any_damage_is_refused_by_name(tmp_path):
    good, path = VERSION_1.read_bytes(), tmp_path / "my.snapshot"
    before = descriptors()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :], good + good[: at + 1]):
            path.write_bytes(bad)
            with pytest.raises(PolicyError, match=r"my\.snapshot"):
                Snapshot(path)
            path.unlink()
    assert descriptors() == before


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (":", "cannot be read"),
        ("mkfifo s", "not a jailer snapshot"),
        ("mkdir s", "not a jailer snapshot"),
        ("seq 99 >s", "not a jailer snapshot"),
        (r"{ printf 'jailer snapshot\n\0\0\0\3'; seq 99; } >s", "newer jailer"),
    ],
)
def test_other_files_are_refused(host, script, reason):
    sh(host, script)
    with pytest.raises(PolicyError, match=reason):
        Snapshot(host / "s")


def forge(path, *records):
    lines = [{"workspace": "/w", "names": ["home"]}, *records]
    body = b"jailer snapshot\n\0\0\0\1" + "".join(json.dumps(line) + "\n" for line in lines).encode()
    body += struct.pack(">Q", 20)
    path.write_bytes(body + hashlib.sha256(body).digest())
    return path


def record(path, kind="file", tree="home", mode=0o644, size=0):
    return [tree, path, kind, mode, 0, size, 0, "/" if kind == "link" else "", ""]


@pytest.mark.parametrize(
    "records",
    [
        [record("../x", tree=None)],
        [record("/x", tree=None)],
        [record("l", "link"), record("l/x")],
        [record("l", "link", None), record("l/x", tree=None)],
        [record("l", "link"), record("l")],
        [record("no/parent")],
        [record("x", mode=0o4755)],
        [record("x", size=10**12)],
        [record("x", "device")],
        [record("x", tree="other")],
        [record(7)],
        [{}],
    ],
)
def test_a_right_checksum_earns_no_trust(tmp_path, records):
    Snapshot(forge(tmp_path / "good", record("x"))).close()
    with pytest.raises(PolicyError, match="bad is damaged"):
        Snapshot(forge(tmp_path / "bad", *records))


def test_a_file_that_changes_once_open_is_noticed(tmp_path):
    path = tmp_path / "s"
    path.write_bytes(VERSION_1.read_bytes())
    with Snapshot(path) as snapshot:
        path.write_bytes(path.read_bytes().replace(b"kept", b"lost"))
        with pytest.raises(PolicyError, match="changed after it was opened"):
            write_tree(snapshot.entries("home"), str(tmp_path / "out"))


def test_a_failed_save_keeps_the_old_file(host, tmp_path):
    (tmp_path / "saved").write_text("old")
    sh(host, "echo a >a; truncate -s 1200M holes; mkfifo pipe")
    with pytest.raises(TreeError):
        save_folder(tmp_path / "saved", host)
    assert (tmp_path / "saved").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["host", "saved"]
    with pytest.raises(PolicyError, match="not a regular file"):
        save_folder(host / "pipe", host)
