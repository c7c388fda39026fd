"""No program that a repository's own settings name runs on the host while jailer works on it."""

import os
import subprocess

import pytest
from history.history_rig import COMMIT, apply_quietly, inside, modes_in_turn, needs_git

import jailer

HOOKS = "reference-transaction post-index-change post-checkout post-commit pre-auto-gc post-rewrite"
ATTRIBUTES = "echo '* filter=x diff=x' >.git/info/attributes"
MISSING = "1" * 40

# The settings, and a command with which the host's own git does run the canary.
TRAPS = [
    pytest.param(
        f"for hook in {HOOKS}; do cp $CANARY .git/hooks/$hook; done", "git branch proof", id="hooks"
    ),
    pytest.param(
        f"mkdir ../hooks; for hook in {HOOKS}; do cp $CANARY ../hooks/$hook; done; git config core.hooksPath ../hooks",
        "git branch proof",
        id="hooksPath",
    ),
    pytest.param("git config core.fsmonitor $CANARY", "git status", id="fsmonitor"),
    pytest.param(
        "git config -f .git/more core.fsmonitor $CANARY; git config include.path more",
        "git status",
        id="include",
    ),
    pytest.param(
        f"{ATTRIBUTES}; git config filter.x.clean $CANARY; git config filter.x.smudge $CANARY",
        "echo proof >a; git add a",
        id="filter",
    ),
    pytest.param(
        f"{ATTRIBUTES}; git config filter.x.process $CANARY", "echo proof >a; git add a", id="process"
    ),
    pytest.param(
        f"{ATTRIBUTES}; git config diff.x.textconv $CANARY; git config diff.external $CANARY",
        "git show",
        id="textconv",
    ),
    pytest.param(
        "git config core.repositoryFormatVersion 1; git config extensions.partialClone origin; "
        "git remote add origin .; git config remote.origin.promisor true; git config remote.origin.uploadpack $CANARY",
        f"git cat-file -e {MISSING}",
        id="promisor",
    ),
    pytest.param(
        "git config hook.x.command $CANARY; git config hook.x.event reference-transaction; "
        "git config --add hook.x.event post-index-change",
        "git branch proof",
        id="hook.command",
        marks=needs_git((2, 54), "a hook in the settings"),
    ),
]
# The jail sets the traps aside for its own git, and asks for an object that nobody has.
WORK = f"""mv .git/config /tmp; mv .git/hooks /tmp; {COMMIT}; git tag -am words v1; echo s >b; git stash -q
    echo staged >b; git add b; mv /tmp/config /tmp/hooks .git; echo {MISSING} >.git/refs/heads/missing; touch x.log"""


@pytest.mark.parametrize(("trap", "proof"), TRAPS)
@modes_in_turn
def test_no_program_of_the_repository_s_runs(repo, trap, proof):
    # A file as new as the index makes git look at its content, through the filters.
    repo.sh(f"echo '*.log' >.gitignore; CANARY={repo.canary}; {trap}; touch -r .git/index a b src/c")
    with repo.sandbox(hide=["src/c"], gitignore=True) as box:
        inside(box, WORK)
        box.snapshot(repo.outside / "snapshot")
        changes = box.changes()
        assert "refs/heads/main" in changes.refs
        assert "+jail" in changes.log()
        assert "+jail" in changes.diff()
        if repo.mode == "copy":
            repo.sh("echo host >new; cp .git/refs/heads/main .git/refs/heads/host")
            box.sync()
    changes.save(repo.outside / "saved")
    apply_quietly(jailer.Changes.load(repo.outside / "saved", workspace=repo.path))
    assert repo.canary_runs() == []
    assert repo.subjects() == ["second", "first"]
    subprocess.run(proof, shell=True, cwd=repo.path, capture_output=True)
    assert repo.canary_runs(), "the trap does not work"


def test_no_program_of_the_jail_s_settings_runs(repo):
    script = f"""{COMMIT}; git clone -q --no-hardlinks . clone; export CANARY={repo.canary}
        for folder in . clone; do (cd $folder; {ATTRIBUTES}
            for key in core.fsmonitor filter.x.clean diff.x.textconv diff.external; do git config $key $CANARY; done
            for hook in {HOOKS}; do ln -s $CANARY .git/hooks/$hook; done)
        done"""
    changes = repo.changes(script, gitignore=True)
    assert "+jail" in changes.log()
    apply_quietly(changes)
    repo.sh(
        "for folder in . clone; do (cd $folder; echo x >a; git status; git commit -qam x; git show); done"
    )
    assert repo.canary_runs() == []


def test_a_git_in_the_workspace_is_not_the_host_s_git(repo, monkeypatch):
    repo.sh(f"cp {repo.canary} git")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", ".", prepend=":")
        apply_quietly(repo.changes(COMMIT))
    assert repo.canary_runs() == []
    assert repo.subjects() == ["second", "first"]


def test_a_git_that_an_earlier_jail_left_on_the_path_is_passed_over(repo, monkeypatch):
    repo.sh(f"mkdir bin; cp {repo.canary} bin/git")
    changes = repo.changes(COMMIT)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{repo.path}/bin:{os.environ['PATH']}")
        changes.apply()
    assert (repo.canary_runs(), repo.subjects()) == ([], ["second", "first"])
