"""History that moved on both sides is merged where that is safe, and is otherwise a conflict before any write."""

import pytest
from history.history_rig import (
    COMMIT,
    apply_all,
    apply_quietly,
    copy_only,
    every_format,
    inside,
    modes_in_turn,
)

import jailer

DIVERGED = """git switch -qc side; echo side >a; git commit -qam side; git switch -q main
    echo main >a; git commit -qam main; echo later >a; git commit -qam later"""
# The command that stops at a conflict, by operation.
BEGIN = {
    "merge": "git merge side",
    "rebase": "git rebase side",
    "cherry-pick": "git cherry-pick side",
    "revert": "git revert --no-edit HEAD~",
    "am": "git format-patch -1 --stdout side | git am -3",
}
every_operation = pytest.mark.parametrize("operation", BEGIN)


def begin(operation):
    return f"if {BEGIN[operation]}; then exit 1; fi"


def finish(operation):
    return f"for n in 1 2 3; do echo solved $n >a; git add a; git {operation} --continue && break; done"


@every_format
@modes_in_turn
def test_a_branch_that_both_sides_moved(project, format_):
    changes = project.init(format_).changes(f"{COMMIT}; git tag v1")
    project.sh("git commit -q --allow-empty -m host")
    table = [".git/reftable/tables.list"] if "reftable" in str(format_) else []
    assert project.conflicts(changes.apply) == [".git/refs/heads/main", *table]
    apply_all(changes, ["a"])
    assert (project.read("a"), project.subjects()) == ("jail\n", ["host", "first"])


@pytest.mark.parametrize(
    ("jail", "host", "path"),
    [
        ("git branch x", "git branch x side", ".git/refs/heads/x"),
        ("git branch -qD side", "git branch -f side main", ".git/refs/heads/side"),
        ("git branch -f side main", "git branch -qD side", ".git/refs/heads/side"),
        ("git branch x/y", "git branch x", ".git/refs/heads/x/y"),
        ("git tag v1", "git tag v1 side; git pack-refs --all", ".git/refs/tags/v1"),
        ("git switch -qc x", "git switch -qc y", ".git/HEAD"),
        ("echo 1 >b; git add b; echo b >b", "echo 2 >b; git add b; echo b >b", ".git/index"),
        ("git branch -f side main", "git worktree add -q ../other side", ".git/refs/heads/side"),
        ("git branch -qD side", "git worktree add -q ../other side", ".git/refs/heads/side"),
    ],
)
@modes_in_turn
def test_what_both_sides_changed_is_a_conflict(project, jail, host, path):
    changes = project.init(then=DIVERGED).changes(f"{jail}; touch new")
    project.sh(host)
    assert project.conflicts(changes.apply) == [path]


def test_a_branch_that_the_host_moved_while_the_jail_ran(repo):
    with repo.sandbox() as box:
        inside(box, COMMIT)
        repo.sh("git commit -q --allow-empty -m host")
        changes = box.changes()
    assert repo.conflicts(changes.apply) == [".git/refs/heads/main"]


def test_a_conflict_in_a_file_moves_no_history(repo):
    changes = repo.changes(COMMIT)
    repo.sh("echo host >a")
    assert repo.conflicts(changes.apply) == ["a"]


def test_a_branch_that_another_worktree_had_checked_out_from_the_start(repo):
    repo.sh("git worktree add -q ../other")
    changes = repo.changes(f"{COMMIT}; git update-ref refs/heads/other HEAD")
    assert repo.conflicts(changes.apply) == [".git/refs/heads/other"]


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(
    "host",
    ["touch b; git status", "git gc -q --prune=now", "git branch other $(git commit-tree -m other HEAD:)"],
)
def test_the_host_s_own_use_of_git_is_no_conflict(repo, host, when):
    with repo.sandbox() as box:
        inside(box, f"git status; {COMMIT}")
        repo.sh(host if when == "during" else "")
        changes = box.changes()
    repo.sh(host if when == "after" else "")
    assert set(changes.refs) == {"refs/heads/main"}
    apply_all(changes)
    assert repo.subjects() == ["second", "first"]
    assert repo.sh("git status --porcelain") == ""
    assert ("other" in repo.sh("git branch")) == ("other" in host)
    repo.assert_sound()


def test_a_jail_that_only_looked_does_not_undo_the_host_s_commit(repo):
    with repo.sandbox() as box:
        inside(box, "touch a; git status; git pack-refs --all")
        repo.sh("echo host >b; git commit -qam host")
        changes = box.changes()
    state = repo.state()
    apply_all(changes)
    assert repo.state() == state


def test_the_same_move_on_both_sides_is_no_conflict(repo):
    script = "git switch -qc topic; echo same >a; git add a"
    changes, state = repo.changes_and_state(script)
    repo.sh(script)
    apply_all(changes)
    assert repo.state() == state


def test_two_jails_commit_on_two_branches(repo):
    script = "git switch -qc {0}; echo {0} >a; git commit -qam {0}; git switch -q main"
    for changes in [repo.changes(script.format(name)) for name in ("one", "two")]:
        apply_all(changes)
    assert (repo.subjects("one"), repo.subjects("two")) == (["one", "first"], ["two", "first"])
    assert repo.sh("git status --porcelain --branch") == "## main\n"


def test_what_each_side_staged_is_kept(repo):
    changes = repo.changes("echo jail >a; git add a")
    repo.sh("echo host >b; touch n; git add b; git add -N n")
    apply_all(changes)
    assert repo.sh("git status --porcelain") == "M  a\nM  b\n A n\n"


@every_format
@modes_in_turn
def test_the_stashes_of_both_sides_are_merged(project, format_):
    stash = "echo {0} >b; git stash push -qm {0}".format
    project.init(format_, f"{stash('kept')}; {stash('dropped')}")
    changes = project.changes(f"git stash drop -q; {stash('jail')}")
    project.sh(stash("host"))
    for _ in range(2):
        apply_all(changes)
        entries = project.sh("git stash list --format=%gs").replace("On main: ", "").split()
        assert sorted(entries) == ["host", "jail", "kept"]
    project.assert_sound()


def test_popping_the_last_stash_entry(repo):
    repo.sh("echo stashed >b; git stash -q")
    changes, state = repo.changes_and_state("git stash pop -q")
    apply_all(changes)
    assert repo.state() == state


@every_operation
@pytest.mark.parametrize("end", ["finished", "aborted"])
@modes_in_turn
def test_an_operation_that_the_host_began_and_the_jail_ended(project, operation, end):
    project.init(then=f"{DIVERGED}; {begin(operation)}")
    changes, state = project.changes_and_state(
        finish(operation) if end == "finished" else f"git {operation} --abort"
    )
    apply_all(changes)
    assert project.state() == state
    assert project.sh("LC_ALL=C git status") == "On branch main\nnothing to commit, working tree clean\n"
    project.assert_sound()


@every_operation
@modes_in_turn
def test_an_operation_that_the_jail_leaves_unfinished_is_a_conflict(project, operation):
    changes = project.init(then=DIVERGED).changes(begin(operation))
    assert all(path.startswith(".git/") for path in project.conflicts(changes.apply))


@copy_only
@every_operation
def test_an_operation_under_way_on_the_host_when_the_jail_moves_its_branch(project, operation):
    changes = project.init(then=DIVERGED).changes("git commit -q --allow-empty -m jail")
    project.sh(begin(operation))
    assert project.conflicts(changes.apply)
    project.sh(f"git {operation} --abort")
    apply_all(changes)
    assert project.subjects()[0] == "jail"


def test_an_operation_under_way_on_the_host_lets_files_and_other_branches_pass(project):
    project.init(then=f"{DIVERGED}; {begin('merge')}")
    apply_all(project.changes("echo solved >a; git add a; git branch other"))
    project.sh("git merge --continue")
    assert (project.id("HEAD^2"), project.id("HEAD^1")) == (project.id("side"), project.id("other"))


@copy_only
@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_a_lock_of_the_host_s_git_is_respected(repo, lock):
    changes = repo.changes(COMMIT)
    (repo.path / ".git" / lock).write_text("in use")
    with pytest.raises(jailer.JailerError, match="lock"):
        changes.apply()
    assert repo.read(f".git/{lock}") == "in use"
    (repo.path / ".git" / lock).unlink()
    apply_quietly(changes)
    assert repo.subjects() == ["second", "first"]
    assert repo.sh("git status --porcelain") == ""
