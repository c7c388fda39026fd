"""Ordinary work with git in a jail arrives on the host, and is shown first."""

import os

import pytest
from history.history_rig import (
    COMMIT,
    IDENTITY,
    apply_all,
    apply_quietly,
    apply_some,
    copy_only,
    every_format,
    inside,
    listed,
    modes_in_turn,
    outside_git,
    sh,
)

import jailer

SIDE = "git switch -qc side; echo side >b; git commit -qam side; git switch -q main"

WORK = {
    "amend": "echo jail >a; git commit -qa --amend -m again",
    "switch": f"git switch -qc topic/deep; {COMMIT}",
    "branch named config": f"git switch -qc config; {COMMIT}; git gc -q",
    "detach": f"git switch -q --detach; {COMMIT}",
    "orphan": "git switch -q --orphan empty",
    "rename a branch": "git branch -m trunk",
    "delete a branch": "git branch -qD side",
    "branch becomes a folder": "git branch -m side side/inner",
    "merge": f"{COMMIT}; git merge -q --no-edit side",
    "rebase": f"{COMMIT}; git rebase -q side",
    "reset": "git reset -q --hard side",
    "tags": "git tag light; git tag -am words heavy; git tag -d old",
    "notes": "git notes add -m remark",
    "remote-tracking": "git update-ref refs/remotes/origin/main side",
    "stash": "echo 1 >a; git stash -q; echo 2 >a; echo u >u; git stash push -qum named",
    "staged": "echo staged >a; echo n >n; git add .; echo later >a; git rm -q b",
    "staged mode and link": "chmod +x a; ln -s a l; git add .",
    "intent to add": "echo n >n; git add -N n",
    "unmerged stages": "echo stash >b; git stash -q; git merge -q side; git stash pop || :",
    "split index": "echo staged >a; git add a; git update-index --split-index",
    "index version 4": "git update-index --index-version 4; echo staged >src/d; git add src",
    "repack": f"{COMMIT}; git repack -qadb; git pack-refs --all; git commit-graph write --reachable",
}


@every_format
def test_a_commit_is_shown_and_arrives(project, format_):
    old = project.init(format_).id("HEAD")
    result = project.run(f"{COMMIT}; git rev-parse HEAD")
    changes, new = result.changes, result.stdout.strip()
    assert dict(changes.refs) == {"refs/heads/main": (old, new)}
    assert ".git/index" in changes.modified
    assert any(path.startswith(".git/objects/") for path in changes.added)
    assert ".git" not in changes.diff()
    for words in ("refs/heads/main", new, "second", "-a\n", "+jail\n"):
        assert words in changes.log()
    assert project.id("HEAD") == old
    apply_all(changes)
    assert project.id("HEAD") == new
    assert project.sh("git status --porcelain") == ""
    project.assert_sound()
    apply_all(changes)
    assert project.subjects() == ["second", "first"]


@pytest.mark.parametrize("work", WORK)
@modes_in_turn
def test_the_host_ends_where_the_jail_did(project, work):
    project.init(then=f"{SIDE}; git tag old")
    changes, state = project.changes_and_state(WORK[work])
    apply_all(changes)
    assert project.state() == state
    project.assert_sound()


@copy_only
@every_format
def test_packed_refs_and_objects_move_and_go(project, format_):
    project.init(format_, f"{SIDE}; git tag -am words old; git gc -q")
    changes, state = project.changes_and_state(
        f"{COMMIT}; git branch -qD side; git tag -d old; echo s >a; git stash -q; git gc -q --prune=now"
    )
    apply_all(changes)
    assert project.state() == state
    project.assert_sound()


def test_the_first_commit_of_an_empty_repository(project):
    project.sh("git init -q -b main")
    changes, state = project.changes_and_state("echo a >a; git add a; git commit -qm first")
    assert changes.refs["refs/heads/main"][0] is None
    apply_all(changes)
    assert project.state() == state


@pytest.mark.parametrize("script", ["git status", "touch a; git status", "git gc -q --prune=now"])
@modes_in_turn
def test_housekeeping_moves_nothing(repo, script):
    state, changes = repo.state(), repo.changes(script)
    assert (dict(changes.refs), changes.diff()) == ({}, "")
    apply_all(changes)
    assert repo.state() == state
    repo.assert_sound()


def test_gc_in_the_jail_removes_no_object_of_the_host(repo):
    loose = repo.sh("echo unreachable | git hash-object -w --stdin").strip()
    apply_all(repo.changes(f"{COMMIT}; git gc -q --prune=now"))
    assert repo.sh(f"git cat-file blob {loose}") == "unreachable\n"


@copy_only
@pytest.mark.parametrize(
    ("script", "names"),
    [
        (COMMIT, {"refs/heads/main"}),
        ("git switch -qc topic", {"HEAD", "refs/heads/topic"}),
        (f"git switch -q --detach; {COMMIT}", {"HEAD"}),
        (f"git switch -qc topic; {COMMIT}; git switch -q main", {"refs/heads/topic"}),
        ("git tag v1; echo s >a; git stash -q", {"refs/tags/v1", "refs/stash"}),
        ("git init -q -b main sub; git -C sub commit -q --allow-empty -m inner", set()),
    ],
)
def test_refs_names_what_moves_in_the_workspace_s_own_repository(repo, script, names):
    assert set(repo.changes(script).refs) == names


@copy_only
def test_refs_has_none_for_the_side_on_which_a_ref_is_absent(repo):
    first = repo.sh("git branch gone; git rev-parse HEAD").strip()
    changes = repo.changes("git branch -m gone new")
    assert dict(changes.refs) == {"refs/heads/gone": (first, None), "refs/heads/new": (None, first)}


def test_without_a_repository_there_is_no_history(project):
    changes = project.changes("echo a >a")
    assert (dict(changes.refs), changes.log()) == ({}, "")


@copy_only
@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("echo brief >a; git commit -qam x; git revert --no-edit HEAD", ["+brief", "-brief"]),
        (
            f"{SIDE}; {COMMIT}; git merge -q --no-commit side; echo slipped >src/c; git commit -qam merged",
            ["+side", "+jail", "+slipped", "merged"],
        ),
        ("echo older >a; git stash -q; echo newer >a; git stash -q", ["+older", "+newer"]),
        ("echo untracked >u; git stash -qu", ["+untracked"]),
        ("echo stashed-index >a; git add a; echo x >a; git stash -q", ["+stashed-index"]),
        ("echo staged >a; git add a; echo a >a", ["+staged"]),
        ("git tag -am tag-words v1", ["v1", "tag-words"]),
        ("git notes add -m remark", ["+remark"]),
        (f"git switch -q --detach; {COMMIT}", ["+jail"]),
        ("git switch -q --orphan root; echo rootless >r; git add r; git commit -qm root", ["+rootless"]),
        (f"echo '* -diff' >.gitattributes; git add .; {COMMIT}", ["+jail"]),
        (f"echo '* binary' >.git/info/attributes; {COMMIT}", ["+jail", ".git/info/attributes"]),
        (f"{COMMIT}; git replace HEAD HEAD~", ["+jail", "refs/replace"]),
        (f"{COMMIT}; git commit -q --allow-empty -m third; git rev-parse HEAD >.git/info/grafts", ["+jail"]),
        (
            "git init -q -b main sub; cd sub; echo inner >i; git add i; git commit -qm nested; "
            "git remote add origin https://git.example.test/sub",
            ["sub", "+inner", "https://git.example.test/sub"],
        ),
    ],
)
def test_the_log_shows_all_that_would_arrive(repo, script, shown):
    log = repo.changes(script).log()
    assert [words for words in shown if words not in log] == [], log


@copy_only
def test_a_tag_on_a_blob_is_shown_or_held_back(repo):
    changes = repo.changes("git tag bare $(echo tagged-blob | git hash-object -w --stdin)")
    shown = "tagged-blob" in changes.log()
    assert changes.held_back == ([] if shown else [".git/refs/tags/bare"])
    apply_quietly(changes)
    assert repo.sh("git tag") == ("bare\n" if shown else "")


@copy_only
def test_the_log_leaves_out_commits_that_the_host_has(repo):
    repo.sh(SIDE)
    log = repo.changes(f"git merge -q side; {COMMIT}").log()
    assert "+jail" in log
    assert "+side" not in log


@copy_only
def test_the_log_shows_a_commit_that_the_host_holds_but_no_ref_reaches(repo):
    lost = repo.sh("echo lost >a; git commit -qam lost; git rev-parse HEAD; git reset -q --hard HEAD~")
    assert "+lost" in repo.changes(f"git branch found {lost}").log()


def test_paths_choose_between_files_and_history(repo):
    first = repo.id("HEAD")
    changes = repo.changes(
        "echo jail >src/c; echo jail >a; git commit -qam second; git branch x; git branch y"
    )
    apply_all(changes, ["src"])
    assert (repo.read("src/c"), repo.read("a"), repo.id("HEAD")) == ("jail\n", "a\n", first)
    assert repo.sh("git branch --format='%(refname:short)'; git diff --cached") == "main\n"
    apply_all(changes, [".git/refs/heads/x"])
    assert (repo.subjects("x"), repo.id("HEAD")) == (["second", "first"], first)
    assert repo.sh("git branch --format='%(refname:short)'; git diff --cached") == "main\nx\n"
    repo.assert_sound()
    apply_all(changes, [".git"])
    assert (repo.read("a"), repo.id("HEAD")) == ("a\n", repo.id("y"))
    assert repo.sh("git status --porcelain") == " M a\n"


def test_the_jail_s_index_flags_do_not_cross(repo):
    script = """echo jail >a; echo jail >b; git add a b; echo hidden >a; echo hidden >b
        git update-index --assume-unchanged a; git update-index --skip-worktree b"""
    repo.changes(script).apply()
    assert repo.sh("git ls-files -v") == "H a\nH b\nH src/c\n"
    assert repo.sh("git status --porcelain") == "MM a\nMM b\n"


def test_the_host_s_index_flags_stay(repo):
    repo.sh("git update-index --assume-unchanged b; git update-index --skip-worktree src/c")
    apply_all(repo.changes(COMMIT))
    assert repo.sh("git ls-files -v") == "H a\nh b\nS src/c\n"


@copy_only
def test_a_sparse_checkout_stays_sparse(repo):
    repo.sh("git sparse-checkout set --sparse-index other")
    changes, state = repo.changes_and_state(COMMIT)
    apply_all(changes)
    assert repo.state() == state
    assert repo.sh("git status --porcelain; git ls-files -v src") == "S src/c\n"


def test_a_hidden_tracked_file_stays_in_the_jail_s_commits(repo):
    repo.sh("echo secret >.env; git add .env; git commit -qm env")
    result = repo.run(f"test ! -e .env; git status --porcelain; {COMMIT}; git add -A", hide=[".env"])
    assert result.stdout == ""
    assert outside_git(listed(result.changes)) == ["a"]
    apply_all(result.changes)
    assert repo.sh("git show --format= --name-status; git status --porcelain") == "M\ta\n"
    assert repo.sh("git ls-files -v .env; cat .env") == "H .env\nsecret\n"


def test_hiding_a_tracked_file_is_no_change(repo):
    assert not repo.changes("true", hide=["a"])


def test_the_user_s_ignore_list_attributes_and_line_endings_hold_in_the_jail(repo):
    repo.sh(
        """mkdir -p ~/.config/git; echo '*.swp' >~/.config/git/ignore; echo '*.raw -text' >~/attributes
        git config --global core.attributesFile '~/attributes'; git config --global core.autocrlf input
        git config --global credential.helper 'store --file=TOKEN'"""
    )
    result = repo.run(
        r"""touch x.swp; printf 'x\r\n' | tee x.txt >x.raw; git add -A; git commit -qm more; git config -l"""
    )
    assert "TOKEN" not in result.stdout
    apply_all(result.changes)
    assert repo.sh("git ls-files 'x.*'; git show HEAD:x.txt HEAD:x.raw") == "x.raw\nx.txt\nx\nx\r\n"


@copy_only
def test_the_git_toolchain_signs_commits_with_the_user_s_name(repo, monkeypatch):
    for name in IDENTITY:
        monkeypatch.delenv(name)
    repo.sh("git config --global user.name 'Ada L'; git config --global user.email ada@example.test")
    env = {name: value for name, value in repo.options()["env"].items() if name == "PATH"}
    assert "Ada" not in repo.run("git config -l", env=env).stdout
    apply_all(repo.changes(COMMIT, env=env, toolchains=["git"]))
    assert repo.sh("git log -1 --format='%an %ae'") == "Ada L ada@example.test\n"


@copy_only
def test_a_sandbox_on_a_copy_can_be_applied_many_times(repo):
    with repo.sandbox() as box:
        for number in range(3):
            inside(box, f"echo {number} >a; git commit -qam {number}")
            apply_all(box.changes())
    assert repo.subjects() == ["2", "1", "0", "first"]
    assert repo.sh("git status --porcelain") == ""


@copy_only
def test_no_descriptor_process_or_temporary_file_is_left(repo, nothing_left, monkeypatch):
    (scratch := repo.outside / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    changes = repo.changes(COMMIT)
    assert changes.log()
    apply_all(changes)
    del changes
    assert list(scratch.iterdir()) == []
    assert repo.sh("find .git -name '*.lock' -o -name '*jailer*' -o -name 'tmp_*' -o -name '*.keep'") == ""


@copy_only
def test_git_s_variables_in_the_caller_s_environment_do_not_redirect_history(repo, monkeypatch):
    sh(repo.outside, "git init -q other")
    other = repo.outside / "other/.git"
    with repo.untouched(other), monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", str(other))
        patch.setenv("GIT_INDEX_FILE", str(other / "index"))
        patch.setenv("GIT_OBJECT_DIRECTORY", str(other / "objects"))
        apply_all(repo.changes(COMMIT))
    assert repo.subjects() == ["second", "first"]
    assert repo.sh("git status --porcelain") == ""


def test_with_no_git_on_the_host_history_is_held_back_and_that_is_said(repo, monkeypatch):
    with monkeypatch.context() as patch, repo.untouched(repo.path / ".git"):
        patch.setenv("PATH", str(repo.outside / "nowhere"))
        changes = repo.changes(COMMIT)
        assert ".git/refs/heads/main" in changes.held_back
        assert dict(changes.refs) == {}
        apply_some(changes, r"(?i)no git|git (is|was) not|PATH")
    assert repo.read("a") == "jail\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write as another user")
def test_what_root_applies_belongs_to_the_repository_s_owner(repo):
    repo.sh("chown -R 4321:4321 .")
    script = f"""git switch -qc topic/deep; {COMMIT}; git tag v1; echo s >a; git stash -q
        git init -q -b main sub; git -C sub commit -q --allow-empty -m inner"""
    apply_all(repo.changes(script))
    assert repo.sh("find . ! -uid 4321 -o ! -gid 4321") == ""
    repo.sh("chown -R 0:0 .")
    assert repo.subjects() == ["second", "first"]
    assert repo.sh("git -C sub log --format=%s") == "inner\n"


@copy_only
def test_a_path_with_no_change_moves_no_history(repo):
    changes = repo.changes(COMMIT)
    with repo.untouched(), pytest.raises(jailer.PolicyError, match="no change at"):
        changes.apply([".git/refs/heads/main", ".git/refs/heads/absent"])
