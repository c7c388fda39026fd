import os

import pytest
from workspace.workspace_rig import both_modes, changes_of, picture, sh

REPOSITORY = "git init -q; echo a >a; git add a; git commit -qm first"


@both_modes
@pytest.mark.parametrize("tidy", ["", "git gc -q"])
@pytest.mark.filterwarnings("error")
def test_a_commit_arrives(host, mode, tidy):
    sh(host, REPOSITORY)
    changes = changes_of(host, mode, f"git checkout -qb config; echo b >a; git commit -qam second; {tidy}")
    assert changes.held_back == []
    assert ".git" not in changes.diff()
    assert "inside .git" in changes._summary()
    changes.apply()
    assert sh(host, "git fsck; git status --porcelain; git log --format=%s") == "second\nfirst\n"


@both_modes
def test_a_new_repository_arrives_without_its_settings(host, mode):
    changes = changes_of(host, mode, f"mkdir sub; cd sub; {REPOSITORY}")
    with pytest.warns(UserWarning, match="holds back sub/.git/config"):
        changes.apply()
    assert sh(host / "sub", "git log --format=%s; test ! -e .git/config") == "first\n"


@both_modes
@pytest.mark.parametrize(
    "path",
    [
        ".git/config",
        ".git/config.worktree",
        ".git/commondir",
        ".git/hooks/pre-commit",
        ".git/hooks/HEAD",
        ".git/info/attributes",
        ".git/objects/info/alternates",
        ".git/rebase-merge/git-rebase-todo",
        ".git/something-new",
        ".git/modules/a/b/config",
        ".git/modules/a/refs/hooks/post-checkout",
        ".git/worktrees/w/commondir",
        ".GIT/hooks/pre-commit",
        "deep/er/.git/hooks/pre-commit",
        "deep/.git",
    ],
)
def test_what_steers_git_is_held_back(host, mode, path):
    sh(host, REPOSITORY)
    before = picture(host).get(path)
    changes = changes_of(host, mode, f"mkdir -p {os.path.dirname(path)}; echo x >>{path}; echo b >a")
    assert changes.held_back == [path]
    assert f"held back: {path}" in changes._summary()
    with pytest.warns(UserWarning, match=path):
        changes.apply([path, "a"])
    assert picture(host).get(path) == before
    assert (host / "a").read_text() == "b\n"


@pytest.mark.parametrize(
    ("setup", "script", "path"),
    [
        ("", "rm .git/config", ".git/config"),
        ("", "rm -r .git/hooks; ln -s .. .git/hooks", ".git/hooks"),
        ("", "ln -s ../../a .git/refs/link", ".git/refs/link"),
        ("", "mkdir b; touch b/HEAD b/config", "b/config"),
        ("git init -q --bare b", "touch b/hooks/update", "b/hooks/update"),
        ("mkdir b; touch b/config", "touch b/HEAD", "b/HEAD"),
        ("mkdir s; echo 'gitdir: x' >s/.git", "rm s/.git; mkdir s/.git; touch s/.git/index", "s/.git/index"),
        ("git config core.hooksPath ci/hooks", "mkdir -p ci/hooks; touch ci/hooks/x", "ci/hooks/x"),
        ("git config core.hooksPath ci/hooks", "ln -s elsewhere ci", "ci"),
        ("git config include.path ../shared", "touch shared", "shared"),
        ("mkdir -p .git/hooks; ln -s ../../a .git/hooks/pre-commit", "echo b >a", "a"),
    ],
)
def test_other_ways_to_steer_git(host, setup, script, path):
    sh(host, f"{REPOSITORY}; {setup}")
    before = picture(host).get(path)
    changes = changes_of(host, "copy", script)
    assert path in changes.held_back
    with pytest.warns(UserWarning, match="holds back"):
        changes.apply()
    assert picture(host).get(path) == before


def test_ordinary_files_with_git_s_names_pass(host):
    sh(host, REPOSITORY)
    script = """mkdir -p hooks .github .git/modules/a/b/objects/ab
        touch config hooks/use.js .gitignore .gitattributes .github/ci.yml .git/modules/a/b/objects/ab/cd"""
    assert changes_of(host, "copy", script).held_back == []
