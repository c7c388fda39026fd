"""A KeyboardInterrupt at any line of a workspace's calls leaves nothing behind, and nothing half done."""

import fcntl
import gc
import os
import shutil
import signal
import time

import pytest
from history.history_rig import COMMIT, STATE, copy_only, overlay_only, succeeded
from interrupts import interrupted
from leftovers import Leftovers, children, descriptors, processes_with
from workspace.workspace_rig import picture

import jailer
from jailer._workspace import apply, content, sync

WORK = f"{COMMIT}; echo staged >b; git add b; rm -r src; mkdir -p d/e; head -c 70000 /dev/urandom >d/e/f; ln -s a l"


@pytest.fixture
def tidy(repo, monkeypatch):
    """Makes a check that all is as when it was made."""
    scratch = repo.outside / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr(content, "IN_MEMORY", 1000)

    def from_now_on():
        gc.collect()
        before = Leftovers.now()

        def check(place):
            assert descriptors() >= before.descriptors, f"{place} closed what was not its own"
            assert descriptors() <= before.descriptors and children() <= before.children, place
            assert not os.listdir(scratch), place
            assert not [*repo.outside.rglob(".jailer-*"), *repo.path.rglob("*.lock")], place

        return check

    return from_now_on


def settled(box):
    """A sandbox holds descriptors for its next command, and reads large files of git's when it needs them."""
    box.changes()
    succeeded(box.run("true"))


def is_unlocked(folder):
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    finally:
        os.close(fd)


def working_tree(repo):
    return {path: what for path, what in picture(repo.path).items() if not path.startswith(".git")}


def test_reading_changes(repo, tidy):
    with repo.sandbox() as box:
        succeeded(box.run(f"{WORK}; echo x >d/shut; chmod 0 d/shut d/e"))
        settled(box)
        whole = box.changes()
        check = tidy()
        for place in interrupted(box.changes, sample=25):
            check(place)
            assert box.changes() == whole, place
        succeeded(box.run("true"))


@overlay_only
def test_a_look_that_is_cut_short_hides_no_conflict(repo, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with repo.sandbox() as box:
        succeeded(box.run("echo more >>a"))
        repo.sh("rm a")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("jailer._workspace.compare._Comparison._mark_deleted_by_host", interrupt)
            box.changes()
        changes = box.changes()
    with pytest.raises(jailer.ConflictError):
        changes.apply()


@copy_only
@pytest.mark.parametrize("call", ["diff", "log"])
def test_showing_them(repo, tidy, call):
    repo.changes(WORK).save(saved := repo.outside / "saved")
    loaded = []

    def load():
        loaded[:] = [jailer.Changes.load(saved, workspace=repo.path)]

    load()
    whole = getattr(loaded[0], call)()
    loaded.clear()
    check = tidy()
    for place in interrupted(lambda: getattr(loaded[0], call)(), before=load, after=loaded.clear, sample=5):
        check(place)
    load()
    assert getattr(loaded[0], call)() == whole != ""


@copy_only
def test_saving_and_loading_them(repo, tidy):
    changes, saved = repo.changes(WORK), repo.outside / "saved"
    changes.save(saved)
    whole, check = saved.read_bytes(), tidy()

    def save_and_load():
        changes.save(saved)
        jailer.Changes.load(saved, workspace=repo.path)

    for place in interrupted(save_and_load, sample=25):
        check(place)
        assert saved.read_bytes() == whole, place


@copy_only
def test_a_snapshot(repo, tidy):
    saved = repo.outside / "saved"
    with repo.sandbox() as box:
        succeeded(box.run(f"{WORK}; echo home >~/h"))
        box.snapshot(saved)
        settled(box)
        whole, check = saved.read_bytes(), tidy()
        for place in interrupted(lambda: box.snapshot(saved), sample=20):
            check(place)
            assert saved.read_bytes() == whole, place
        succeeded(box.run("true"))


@copy_only
def test_apply_writes_all_or_nothing(repo, tidy):
    changes = repo.changes(WORK)
    shutil.copytree(repo.path, first := repo.outside / "first", symlinks=True)
    nothing = working_tree(repo), repo.sh(STATE)
    changes.apply()
    everything, check = (working_tree(repo), repo.sh(STATE)), tidy()

    def reset():
        shutil.rmtree(repo.path)
        shutil.copytree(first, repo.path, symlinks=True)

    for place in interrupted(changes.apply, before=reset, sample=6):
        check(place)
        assert is_unlocked(repo.path) and (working_tree(repo), repo.sh(STATE)) in (nothing, everything), place


@copy_only
@pytest.mark.parametrize("call", ["apply", "sync"])
def test_edits_move_together_or_not_at_all(repo, tidy, call):
    with repo.sandbox() as box:
        sides = [lambda script: succeeded(box.run(script)).stdout, repo.sh]
        source, target = sides if call == "apply" else sides[::-1]
        look = "cat a src/c; ls -A"

        def edit():
            source("echo x >>a; echo x >>src/c")

        move = getattr(box, call)
        for place in interrupted(move, before=edit, sample=15):
            assert target("wc -l <a") == target("wc -l <src/c") and is_unlocked(repo.path), place
            move()
            assert source(look) == target(look) and not box.changes(), place
            assert not os.listdir(repo.outside / "scratch"), place


@copy_only
@pytest.mark.parametrize("call", ["apply", "sync"])
def test_a_signal_between_two_writes_waits_for_the_last(repo, monkeypatch, call):
    module, name = (apply, "_write") if call == "apply" else (sync, "write_into")
    write = getattr(module, name)
    signals = [signal.SIGINT]

    def write_and_signal(*arguments):
        write(*arguments)
        if signals:
            os.kill(os.getpid(), signals.pop())
            time.sleep(0.05)

    with repo.sandbox() as box:
        (repo.sh if call == "sync" else box.run)(f"{COMMIT}; echo new >b")
        monkeypatch.setattr(module, name, write_and_signal)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                getattr(box, call)()
        finally:
            signal.signal(signal.SIGINT, previous)
        assert box.run(STATE).stdout == repo.sh(STATE) and repo.subjects() == ["second", "first"]


@copy_only
def test_a_git_that_is_at_work_ends_with_the_call(repo, tidy, monkeypatch):
    changes = repo.changes(COMMIT)
    (repo.outside / "bin").mkdir()
    stand_in, mark = repo.outside / "bin/git", f"30.{os.getpid()}"
    stand_in.write_text(f"#!/bin/sh\nsleep 0.1; kill -INT {os.getpid()}; exec sleep {mark}\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    check, previous = tidy(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            changes.log()
    finally:
        signal.signal(signal.SIGINT, previous)
    check("log()")
    assert not processes_with(mark)
