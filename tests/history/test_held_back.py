"""No file of the jail's is written into a git directory, and history that fails git's check stays out."""

import os
import shlex

import pytest
from history.history_rig import (
    COMMIT,
    apply_all,
    apply_quietly,
    apply_some,
    copy_only,
    files_holding,
    modes_in_turn,
    sh,
)
from workspace.workspace_rig import picture

PLANTED = [
    ".git/config.worktree",
    ".git/hooks/pre-commit",
    ".git/hooks/HEAD",
    ".git/info/attributes",
    ".git/info/exclude",
    ".git/info/grafts",
    ".git/info/sparse-checkout",
    ".git/objects/info/alternates",
    ".git/MERGE_RR",
    ".git/MERGE_AUTOSTASH",
    f".git/rr-cache/{'a' * 40}/postimage",
    ".git/rebase-merge/git-rebase-todo",
    ".git/refs/heads/garbage",
    ".git/refs/unknown/x",
    ".git/something-new",
    ".git/modules/a/b/config",
    ".git/modules/a/refs/hooks/post-checkout",
    ".git/worktrees/w/commondir",
    ".GIT/x",
    ".GIT/logs/x",
    ".git./x",
    ".g\u200cit/x",
    "git~1/x",
    "git~1/refs/x",
    r"a\.git\b",
    r"a\.git\refs\b.mk",
    "deep/er/.git/hooks/pre-commit",
    "deep/.git",
]

# Each leaves the id of a commit that `git fsck --strict` refuses in $bad.
MALFORMED = {
    "a tree with .git": """tree=$(printf '100644 blob %s\\t.git\\n' $(git rev-parse HEAD:a) | git mktree)
        bad=$(git commit-tree -m bad $tree)""",
    "a tree with ..": """tree=$(printf '040000 tree %s\\t..\\n' $(git rev-parse HEAD:src) | git mktree)
        bad=$(git commit-tree -m bad $tree)""",
    "no author": """bad=$(printf 'tree %s\\n\\nbad\\n' $(git rev-parse HEAD:) |
        git hash-object -w -t commit --literally --stdin)""",
    "a submodule's URL is an option": """blob=$(printf '[submodule "s"]\\npath = s\\nurl = -oX\\n' | git hash-object -w --stdin)
        bad=$(git commit-tree -m bad $(printf '100644 blob %s\\t.gitmodules\\n' $blob | git mktree))""",
    "a missing blob": """tree=$(printf '100644 blob %040d\\tx\\n' 1 | git mktree --missing)
        bad=$(git commit-tree -m bad $tree)""",
    "a blob under another's name": """one=$(echo one | git hash-object -w --stdin); two=$(echo two | git hash-object -w --stdin)
        bad=$(git commit-tree -m bad $(printf '100644 blob %s\\tx\\n' $one | git mktree))
        mv -f .git/objects/${two:0:2}/${two:2} .git/objects/${one:0:2}/${one:2}""",
    "a branch at a blob": "bad=$(git rev-parse HEAD:a)",
}


def plant(paths):
    return "\n".join(
        f"mkdir -p {shlex.quote(os.path.dirname(path) or '.')}; echo PLANTED >>{shlex.quote(path)}"
        for path in paths
    )


def test_planted_files_are_held_back_and_the_commit_beside_them_arrives(repo):
    changes = repo.changes(f"{COMMIT}\n{plant(PLANTED)}")
    assert changes.held_back == sorted(PLANTED)
    assert "PLANTED" not in changes.diff()
    assert ".git/hooks/pre-commit" in changes.log()
    apply_some(changes)
    assert files_holding(repo.path, b"PLANTED") == []
    assert repo.subjects() == ["second", "first"]
    assert repo.sh("git status --porcelain") == ""
    repo.assert_sound()


@pytest.mark.parametrize(
    "path", [".git/config", ".git/commondir", ".git/HEAD", ".git/index", ".git/packed-refs", ".git/shallow"]
)
@modes_in_turn
def test_damage_to_a_file_that_git_needs_stays_in_the_jail(repo, path):
    state, changes = repo.state(), repo.changes(f"echo PLANTED >{path}; echo jail >a")
    assert changes.held_back == [path]
    with pytest.warns(UserWarning, match=path):
        changes.apply([path, "a"])
    assert files_holding(repo.path, b"PLANTED") == []
    assert repo.state() == state + " M a\n"


def test_bookkeeping_is_left_out_without_a_warning(repo):
    notes = [".git/logs/HEAD", ".git/ORIG_HEAD", ".git/FETCH_HEAD", ".git/COMMIT_EDITMSG", ".git/index.lock"]
    # What is left when the jail ends in the middle of git's maintenance.
    notes += [".git/objects/maintenance.lock", ".git/objects/pack/tmp_pack_x1Y2z3", ".git/packed-refs.new"]
    apply_all(repo.changes(f"{COMMIT}\n{plant(notes)}"))
    assert files_holding(repo.path, b"PLANTED") == []


def test_rerere_s_files_cannot_make_the_next_commit_run_a_program_or_copy_a_hidden_file(repo):
    repo.sh("echo SECRET >.env")
    one, two = "1" * 40, "2" * 40
    script = rf"""echo jail >a; mkdir -p .git/rr-cache/{{{one},{two}}}; cd .git; touch rr-cache/{two}/preimage
        tee rr-cache/{one}/{{pre,post}}image <config; git config -f rr-cache/{one}/postimage core.fsmonitor {repo.canary}
        printf '%s\t%s\0' {one}.-1 .git/config {two} .env >MERGE_RR"""
    apply_some(repo.changes(script, hide=[".env"]), "MERGE_RR")
    repo.sh("git commit -qam second; git status")
    assert repo.canary_runs() == []
    assert files_holding(repo.path, b"SECRET") == [".env"]


@copy_only
@pytest.mark.parametrize(
    ("setup", "script", "path"),
    [
        ("", "git config user.name Other", ".git/config"),
        ("", "rm .git/config", ".git/config"),
        ("", "rm -r .git/hooks; ln -s .. .git/hooks", ".git/hooks"),
        ("", "ln -s ../../../a .git/refs/heads/link", ".git/refs/heads/link"),
        ("", "git rev-parse HEAD >.git/refs/heads/-option", ".git/refs/heads/-option"),
        ("", "git rev-parse HEAD >.git/refs/heads/a..b", ".git/refs/heads/a..b"),
        ("", "echo 'ref: refs/../config' >.git/HEAD", ".git/HEAD"),
        ("", "echo 'ref: ../../outside' >.git/refs/heads/x", ".git/refs/heads/x"),
        ("", "echo garbage >.git/refs/heads/main", ".git/refs/heads/main"),
        ("", "mkdir d; touch d/HEAD d/config", "d/config"),
        ("", "mkdir -p d/head; touch d/HEAD d/commondir", "d/commondir"),
        ("mkdir d; touch d/f", "mkdir d/objects d/refs; touch d/HEAD", "d/HEAD"),
        ("", "git symbolic-ref refs/heads/x refs/heads/main", ".git/refs/heads/x"),
        ("", "ln -s a .gitmodules", ".gitmodules"),
        ("git init -q --bare d", "touch d/hooks/update", "d/hooks/update"),
        ("mkdir d; touch d/config", "touch d/HEAD", "d/HEAD"),
        ("mkdir s; echo 'gitdir: x' >s/.git", "rm s/.git; mkdir s/.git; touch s/.git/index", "s/.git/index"),
        ("git config core.hooksPath ci/hooks", "ln -s elsewhere ci", "ci"),
        ("git config include.path ../shared", "touch shared", "shared"),
        ("ln -s ../../a .git/hooks/pre-commit", "echo jail >a", "a"),
    ],
)
def test_other_ways_to_steer_git(repo, setup, script, path):
    repo.sh(setup)
    before = picture(repo.path).get(path)
    changes = repo.changes(script)
    assert path in changes.held_back
    apply_some(changes)
    assert picture(repo.path).get(path) == before
    repo.assert_sound()


@copy_only
def test_ordinary_files_with_git_s_names_pass(repo):
    names = ["config", "index", "hooks/use.js", "refs/x", ".gitignore", ".gitattributes", ".github/ci.yml"]
    apply_all(repo.changes(plant(names)))
    assert sorted(files_holding(repo.path, b"PLANTED")) == sorted(names)


@pytest.mark.parametrize("packed", ["", "git pack-refs --all"])
@modes_in_turn
def test_a_replacement_does_not_cross(repo, packed):
    changes = repo.changes(f"{COMMIT}; git replace HEAD HEAD~; {packed}")
    assert set(changes.refs) == {"refs/heads/main"}
    apply_some(changes)
    assert repo.sh("git replace -l") == ""
    assert repo.subjects() == ["second", "first"]


@copy_only
@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_object_holds_back_only_the_refs_that_need_it(repo, fault):
    changes = repo.changes(f"{COMMIT}\n{MALFORMED[fault]}\necho $bad >.git/refs/heads/bad")
    assert set(changes.refs) == {"refs/heads/main"}
    assert ".git/refs/heads/bad" in changes.held_back
    assert "refs/heads/bad" in changes.log()
    apply_some(changes)
    assert repo.sh("git branch --format='%(refname:short)'") == "main\n"
    assert repo.subjects() == ["second", "first"]
    repo.assert_sound()


@copy_only
def test_head_does_not_follow_a_branch_that_is_held_back(repo):
    script = (
        f"{MALFORMED['no author']}\necho $bad >.git/refs/heads/bad; echo 'ref: refs/heads/bad' >.git/HEAD"
    )
    apply_some(repo.changes(script))
    assert repo.subjects() == ["first"]


@copy_only
def test_a_staged_blob_that_is_missing_does_not_reach_the_index(repo):
    apply_some(repo.changes(f"git update-index --add --cacheinfo 100644,{'1' * 40},ghost"))
    assert repo.sh("git ls-files ghost") == ""
    repo.assert_sound()


@copy_only
def test_a_staged_path_that_passes_for_git_does_not_reach_the_index(repo):
    add = (
        "git -c core.protectNTFS=false update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),git~1/x"
    )
    changes = repo.changes(add)
    assert changes.held_back == [".git/index"]


@copy_only
@pytest.mark.parametrize("name", ["logs/HEAD", "logs/refs/heads/main"])
def test_git_is_not_led_through_a_link_in_the_host_s_directory(repo, name):
    changes = repo.changes(COMMIT)
    repo.sh(f"echo mine >../target; ln -sf {repo.outside}/target .git/{name}")
    apply_some(changes, "is a link")
    assert (repo.outside / "target").read_text() == "mine\n"


@copy_only
def test_a_tree_of_a_billion_paths_cuts_the_log_short(repo, monkeypatch):
    monkeypatch.setattr("jailer._workspace.git.command.MAX_MEMORY", 200 << 20)
    script = """id=$(git rev-parse HEAD:a); kind='100644 blob'
        for level in $(seq 9); do
            id=$(for n in $(seq 10); do printf '%s %s\t%s\n' "$kind" $id $n; done | git mktree); kind='040000 tree'
        done
        git branch bomb $(git commit-tree -m 'many paths' $id)"""
    log = repo.changes(script).log()
    assert "The rest is not shown" in log and "many paths" in log


@copy_only
def test_git_s_time_and_the_number_of_repositories_are_bounded(repo, monkeypatch):
    monkeypatch.setattr("jailer._workspace.git.review.MAX_REPOSITORIES", 2)
    apply_some(repo.changes("for n in 1 2 3; do git init -q $n; done"), "more than 2 repositories")
    assert [(repo.path / name / ".git").exists() for name in "123"] == [True, True, False]
    monkeypatch.setattr("jailer._workspace.git.command.PATIENCE", 1e-6)
    apply_some(repo.changes(COMMIT), "git took more than")
    assert repo.subjects() == ["first"]


@copy_only
def test_what_the_diff_left_out_stays_out_when_the_reason_is_gone(repo):
    repo.sh("git config core.hooksPath ci")
    changes = repo.changes("mkdir ci; touch ci/pre-commit")
    assert changes.diff() == ""
    repo.sh("git config --unset core.hooksPath")
    apply_some(changes)
    assert not (repo.path / "ci/pre-commit").exists()


def test_an_object_of_the_host_cannot_be_replaced(repo):
    script = """one=$(git rev-parse HEAD:a); two=$(echo forged | git hash-object -w --stdin)
        mv -f .git/objects/${two:0:2}/${two:2} .git/objects/${one:0:2}/${one:2}"""
    apply_quietly(repo.changes(script))
    assert repo.sh("git show HEAD:a") == "a\n"
    repo.assert_sound()


@pytest.mark.parametrize(
    "script",
    ["rm -rf .git", "rm -rf .git; echo 'gitdir: elsewhere' >.git", "rm -rf .git; ln -s src .git"],
)
def test_deleting_the_repository_is_held_back(repo, script):
    changes = repo.changes(f"{script}; echo jail >a")
    assert dict(changes.refs) == {}
    with repo.untouched(repo.path / ".git"):
        apply_some(changes)
    assert repo.read("a") == "jail\n"


def test_deleting_a_nested_repository_keeps_its_history(repo):
    repo.sh("git init -q -b main sub; cd sub; touch i; git add i; git commit -qm inner")
    with repo.untouched(repo.path / "sub/.git"):
        apply_some(repo.changes("rm -rf sub"))
    assert not (repo.path / "sub/i").exists()


@pytest.mark.parametrize("scope", ["repository", "worktree", "user", "submodule", "parent folder"])
@modes_in_turn
def test_a_hook_in_the_working_tree_is_held_back(repo, scope):
    setup, folder = {
        "repository": ("git config core.hooksPath ci", "."),
        "worktree": (
            "git config extensions.worktreeConfig true; git config --worktree core.hooksPath ci",
            ".",
        ),
        "user": ("git config --global core.hooksPath ci", "."),
        "submodule": (
            "git clone -q . ../origin; git -c protocol.file.allow=always submodule -q add ../origin sub; "
            "git -C sub config core.hooksPath ci",
            "sub",
        ),
        "parent folder": ("git config core.hooksPath src/ci", "src"),
    }[scope]
    repo.sh(setup)
    hook = "sub/ci/pre-commit" if scope == "submodule" else "ci/pre-commit"
    script = f"mkdir -p $(dirname {hook}); printf '#!/bin/sh\\n{repo.canary}\\n' >{hook}; chmod +x {hook}"
    changes = repo.changes(script, workspace=repo.path / "src" if scope == "parent folder" else repo.path)
    assert changes.held_back == [hook]
    apply_some(changes)
    sh(repo.path / folder, "git commit -q --allow-empty -m next")
    assert repo.canary_runs() == []
