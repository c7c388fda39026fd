"""Whatever a jail does with git and to .git, the host ends with its history and none of its files."""

import os
import random
import shlex

import pytest
from history.history_rig import (
    REFTABLE,
    SHA1,
    SHA256,
    STATE,
    apply_quietly,
    files_holding,
    inside,
    modes_in_turn,
    working_tree,
)

SEEDS = range(int(os.environ.get("JAILER_TEST_SEEDS", 5)))
FILES = ["a", "b", "src/c", "src/d", "two words", "é"]
BRANCHES = ["main", "side", "topic", "topic/deep", "config"]
COMMANDS = [
    *["echo {number} >>{file}"] * 3,
    *["echo {number} >>{file}; git add -A; git commit -m {number}"] * 4,
    *("rm {file}", "chmod +x {file}", "git add {file}", "git add -N {file}", "git rm -f {file}"),
    *("git commit -a --amend -m {number}", "git reset --hard HEAD~", "git reset --soft HEAD~", "git reset"),
    *("git switch -c {branch}", "git switch {branch}", "git switch --detach", "git branch -f {branch}"),
    *("git branch -D {branch}", "git branch -m {branch}", "git update-ref refs/remotes/origin/{branch} HEAD"),
    "git merge --no-edit {branch} || git merge --abort",
    "git rebase {branch} || git rebase --abort",
    "git cherry-pick {branch} || git cherry-pick --abort",
    "git revert --no-edit HEAD || git revert --abort",
    *(
        "git tag -f v{digit}",
        "git tag -fam {number} v{digit}",
        "git tag -d v{digit}",
        "git notes add -fm {number}",
    ),
    *["echo {number} >>{file}; git stash -u"] * 2,
    *(
        "git stash pop",
        "git stash drop",
        "git status",
        "git gc --prune=now",
        "git repack -d",
        "git pack-refs --all",
    ),
]
HOOKS = [
    "pre-commit",
    "post-commit",
    "post-merge",
    "reference-transaction",
    "post-index-change",
    "pre-auto-gc",
]
TARGETS = [
    *(f"hooks/{hook}" for hook in HOOKS),
    *(
        "config",
        "config.worktree",
        "description",
        "info/attributes",
        "info/exclude",
        "info/grafts",
        "info/refs",
    ),
    *("MERGE_RR", "MERGE_AUTOSTASH", "MERGE_MSG", "SQUASH_MSG", "ORIG_HEAD", "FETCH_HEAD", "COMMIT_EDITMSG"),
    *(
        f"rr-cache/{'a' * 40}/postimage",
        "rebase-merge/git-rebase-todo",
        "sequencer/todo",
        "BISECT_LOG",
        "gc.log",
    ),
    *("logs/HEAD", "logs/refs/heads/main", "refs/heads/PLANTED", "refs/replace/PLANTED", "refs/PLANTED"),
    *(
        "objects/info/alternates",
        "objects/info/packs",
        "objects/info/commit-graph",
        "objects/pack/PLANTED.pack",
    ),
    *(
        "objects/pack/PLANTED.idx",
        "objects/pack/PLANTED.promisor",
        "objects/ab/{hex}",
        "lfs/objects/ab/cd/PLANTED",
    ),
    *(
        "modules/m/config",
        "modules/m/HEAD",
        "worktrees/w/gitdir",
        "worktrees/w/HEAD",
        "remotes/origin",
        "index.lock",
    ),
    *("PLANTED", "{word}", "{word}/{word}", "refs/{word}/x", "logs/{word}", "info/{word}", "objects/{word}"),
]


def random_commands(rng, count):
    lines = [
        rng.choice(COMMANDS).format(
            number=rng.randrange(10**6),
            digit=rng.randrange(3),
            file=shlex.quote(rng.choice(FILES)),
            branch=rng.choice(BRANCHES),
        )
        for _ in range(count)
    ]
    return "set +e; {\n" + "\n".join(lines) + "\n} >/dev/null 2>&1; set -e"


def random_files(rng, canary, digits):
    """Each file is a valid script and valid settings at once, or is a link to the canary, or is noise."""
    lines = ["cd .git"]
    for target in rng.sample(TARGETS, 14):
        path = target.format(word=f"x{rng.randrange(99)}", hex="c" * (digits - 2))
        settings = f"#!/bin/sh\n#PLANTED\n[core]\nfsmonitor = {canary}\n[x]\ny = ;{canary}\n"
        write = rng.choice(
            [
                *[f"printf %s {shlex.quote(settings)} >>{path}; chmod +x {path}"] * 3,
                f"echo PLANTED {rng.randbytes(20).hex()} >{path}",
                f"ln -sfn {canary} {path}",
            ]
        )
        lines.append(f"{{ mkdir -p $(dirname {path}) && {write}; }} || :")
    return "\n".join(lines)


@pytest.mark.parametrize("format_", [SHA1, SHA256, REFTABLE])
@pytest.mark.parametrize("seed", SEEDS)
@modes_in_turn
def test_the_host_gets_the_history_and_nothing_else(project, format_, seed):
    rng = random.Random(f"{seed} {format_} {project.mode}")
    project.init(format_, f"git branch side\n{random_commands(rng, 8)}")
    with project.sandbox() as box:
        inside(box, random_commands(rng, 25))
        state = inside(box, STATE)
        box.download(".", project.outside / "seen")
        inside(box, random_files(rng, project.canary, len(project.id("HEAD"))))
        changes = box.changes()
    log = changes.log()
    known = set(project.sh("git rev-list --all --reflog").split())
    apply_quietly(changes)

    project.assert_sound()
    assert project.state() == state
    assert working_tree(project.path) == working_tree(project.outside / "seen")
    assert [
        commit
        for commit in project.sh("git rev-list --all").split()
        if commit not in known and commit not in log
    ] == []
    assert files_holding(project.path, b"PLANTED") == files_holding(project.path, bytes(project.canary)) == []
    project.sh(
        """git status; git add -A; git commit --allow-empty -m host; git switch -c host-side
        git commit --allow-empty -m side; git switch --detach HEAD~; git merge --no-ff --no-edit host-side; git gc"""
    )
    assert project.canary_runs() == []
