"""History survives snapshots, pickles and saved files, and those of the last release obey today's rules."""

import gc
import hashlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from history.history_rig import (
    COMMIT,
    STATE,
    apply_all,
    apply_some,
    copy_only,
    every_format,
    files_holding,
    inside,
    listed,
    modes_in_turn,
    sh,
)

import jailer

WORK = f"{COMMIT}; git tag -am words v1; echo stashed >b; git stash -q; echo staged >b; git add b"

# The samples were made by a release that copied files beneath .git. Its jail worked in /srv/project, on the
# repository that SAMPLE_HOST builds byte for byte. It committed "jail" as the file a, and wrote PLANTED to
# .git/MERGE_RR and .git/rr-cache.
SAMPLES = Path(__file__).parent
SAMPLE_HOST = """export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'
    git init -q -b main --template= --object-format=sha1; echo a >a; git add a; git commit -qm first
    rm .git/index; git read-tree HEAD"""


def sample_pickle(folder):
    def as_pickled(path):
        return b"X" + len(bytes(path)).to_bytes(4, "little") + bytes(path)

    data = (SAMPLES / "file-history.pickle").read_bytes()
    return pickle.loads(data.replace(as_pickled(Path("/srv/project")), as_pickled(folder)))


def sample_snapshot(project):
    with project.sandbox(snapshot=SAMPLES / "file-history.snapshot") as box:
        assert inside(box, "git log --format=%s") == "second\nfirst\n"
        return box.changes()


@pytest.mark.parametrize(
    "sample", [lambda project: sample_pickle(project.path), sample_snapshot], ids=["pickle", "snapshot"]
)
class TestSamplesOfAnEarlierRelease:
    @pytest.mark.parametrize("host", ["", "git status"])
    def test_the_commit_arrives_and_the_planted_files_do_not(self, project, sample, host):
        project.sh(f"{SAMPLE_HOST}; {host}")
        changes = sample(project)
        assert set(changes.refs) == {"refs/heads/main"}
        assert "+jail" in changes.log()
        assert ".git/MERGE_RR" in changes.held_back
        apply_some(changes, "MERGE_RR")
        assert files_holding(project.path, b"PLANTED") == []
        assert project.subjects() == ["second", "first"]
        assert project.sh("git status --porcelain") == ""
        project.assert_sound()

    def test_a_branch_that_the_host_moved_since_is_a_conflict(self, project, sample):
        project.sh(f"{SAMPLE_HOST}; git commit -q --allow-empty -m host")
        assert ".git/refs/heads/main" in project.conflicts(sample(project).apply)


@pytest.mark.parametrize(
    "host",
    [
        "",
        "touch a; git status",
        "git gc -q --prune=now",
        "git switch -qc other; git commit -q --allow-empty -m other; git switch -q main",
    ],
)
def test_a_snapshot_carries_history(repo, host):
    with repo.sandbox() as box:
        inside(box, WORK)
        box.snapshot(repo.outside / "snapshot")
    repo.sh(host)
    with repo.sandbox(snapshot=repo.outside / "snapshot") as box:
        state = inside(box, f"git fsck --strict >&2; git commit -qm third; {STATE}")
        changes = box.changes()
    assert set(changes.refs) == {"refs/heads/main", "refs/tags/v1", "refs/stash"}
    apply_all(changes)
    assert repo.state() == state
    assert repo.subjects() == ["third", "second", "first"]
    repo.assert_sound()


def test_a_snapshot_of_a_resumed_jail_still_knows_where_the_branch_was(repo):
    snapshot = repo.outside / "snapshot"
    with repo.sandbox() as box:
        inside(box, COMMIT)
        box.snapshot(snapshot)
    repo.sh("git commit -q --allow-empty -m host")
    with repo.sandbox(snapshot=snapshot) as box:
        box.snapshot(snapshot)
    with repo.sandbox(snapshot=snapshot) as box:
        changes = box.changes()
    assert repo.conflicts(changes.apply) == [".git/refs/heads/main"]


def test_a_snapshot_in_which_the_jail_packed_its_refs_does_not_undo_the_host_s(repo):
    repo.sh("git branch other; git gc -q")
    with repo.sandbox() as box:
        inside(box, f"{COMMIT}; git gc -q")
        box.snapshot(repo.outside / "snapshot")
    repo.sh("git branch -f other $(git commit-tree -p HEAD -m other HEAD:); git tag host; git gc -q")
    with repo.sandbox(snapshot=repo.outside / "snapshot") as box:
        changes = box.changes()
    apply_all(changes)
    assert (repo.subjects(), repo.subjects("other")) == (["second", "first"], ["other", "first"])
    assert repo.sh("git tag") == "host\n"


def test_a_snapshot_of_a_linked_worktree(repo):
    repo.sh("git worktree add -q ../topic")
    repo.path = repo.outside / "topic"
    with repo.sandbox() as box:
        state = inside(box, f"{WORK}; {STATE}")
        box.snapshot(repo.outside / "snapshot")
    with repo.sandbox(snapshot=repo.outside / "snapshot") as box:
        assert inside(box, STATE) == state
        changes = box.changes()
    apply_all(changes)
    assert repo.state() == state


@copy_only
def test_a_pickle_needs_nothing_of_the_process_that_made_it(repo):
    result = repo.run(f"{WORK}; head -c 40M /dev/zero | tr '\\0' x >large; sha256sum <large")
    data, digest = pickle.dumps(result.changes), result.stdout.split()[0]
    assert pickle.loads(data) == result.changes
    del result
    gc.collect()
    program = "import pickle, sys; pickle.load(sys.stdin.buffer).apply()"
    subprocess.run([sys.executable, "-W", "error", "-c", program], input=data, check=True)
    assert hashlib.sha256((repo.path / "large").read_bytes()).hexdigest() == digest
    assert repo.sh("git log --format=%s v1; git show stash:b :b") == "second\nfirst\nstashed\nstaged\n"


@every_format
@modes_in_turn
def test_save_and_load_carry_history_to_another_copy_of_the_folder(project, format_):
    changes, state = project.init(format_).changes_and_state(WORK)
    changes.save(project.outside / "saved")
    sh(project.outside, "cp -a project twin")
    with project.untouched():
        loaded = jailer.Changes.load(project.outside / "saved", workspace=project.outside / "twin")
        assert listed(loaded) == listed(changes)
        assert (loaded.refs, loaded.log(), loaded.diff()) == (changes.refs, changes.log(), changes.diff())
        apply_all(loaded)
    assert sh(project.outside / "twin", STATE) == state


def test_saved_changes_of_a_linked_worktree(repo):
    repo.sh("git worktree add -q ../topic")
    repo.path = repo.outside / "topic"
    changes, state = repo.changes_and_state(WORK)
    changes.save(repo.outside / "saved")
    repo.sh("git gc -q --prune=now")
    apply_all(jailer.Changes.load(repo.outside / "saved", workspace=repo.path))
    assert repo.state() == state


def test_load_works_out_anew_what_is_held_back(repo):
    changes = repo.changes(f"{COMMIT}; mkdir ci; touch ci/pre-commit .git/hooks/pre-push")
    assert changes.held_back == [".git/hooks/pre-push"]
    changes.save(repo.outside / "saved")
    repo.sh("git config core.hooksPath ci")
    loaded = jailer.Changes.load(repo.outside / "saved", workspace=repo.path)
    assert loaded.held_back == [".git/hooks/pre-push", "ci/pre-commit"]
    apply_some(loaded)
    assert not (repo.path / "ci/pre-commit").exists()
    assert repo.subjects() == ["second", "first"]


@copy_only
def test_history_saved_with_no_git_on_the_host_arrives_once_there_is_one(repo, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(repo.outside / "nowhere"))
        repo.changes(COMMIT).save(repo.outside / "saved")
    apply_all(jailer.Changes.load(repo.outside / "saved", workspace=repo.path))
    assert repo.subjects() == ["second", "first"]


def test_changes_saved_after_a_conflict_apply_once_it_is_gone(repo):
    changes = repo.changes(COMMIT)
    repo.sh("git commit -q --allow-empty -m host")
    assert repo.conflicts(changes.apply)
    changes.save(repo.outside / "saved")
    repo.sh("git reset -q --hard HEAD~")
    apply_all(jailer.Changes.load(repo.outside / "saved", workspace=repo.path))
    assert repo.subjects() == ["second", "first"]
