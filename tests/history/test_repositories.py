"""New and nested repositories, submodules, linked worktrees and LFS, inside a workspace and around it."""

import os

import pytest
from history.history_rig import (
    COMMIT,
    FIRST_COMMIT,
    STATE,
    SUBMODULE,
    apply_all,
    apply_quietly,
    apply_some,
    assert_sound,
    copy_only,
    every_format,
    files_holding,
    modes_in_turn,
    needs_lfs,
    sh,
)

LIBRARY = f"git init -q -b main ../library; (cd ../library; {FIRST_COMMIT})"
WITH_SUBMODULE = f"{LIBRARY}; {SUBMODULE} add ../library sub; git commit -qm submodule"
LFS = (
    """git lfs install --skip-repo; git lfs track '*.bin'; seq 5000 >old.bin; git add .; git commit -qm lfs"""
)
CREDENTIALS = """git remote add private https://user:TOKEN@git.example.test/x
    git config http.extraHeader 'Authorization: TOKEN'; git config credential.helper '!echo TOKEN'
    git config url.https://TOKEN@git.example.test/.insteadOf https://git.example.test/
    echo 'https://TOKEN@git.example.test' >"$(git rev-parse --git-path FETCH_HEAD)" """


@every_format
@pytest.mark.parametrize("folder", [".", "deep/er"])
@modes_in_turn
def test_a_new_repository_arrives(project, format_, folder):
    script = f"git init -q -b trunk {format_} {folder}; cd {folder}; {FIRST_COMMIT}; git tag v1; touch n; git add n"
    changes, state = project.changes_and_state(script)
    assert set(changes.refs) >= ({"refs/heads/trunk", "refs/tags/v1"} if folder == "." else set())
    apply_all(changes)
    assert sh(project.path / folder, STATE) == state
    project.assert_sound(folder)


def test_a_new_repository_arrives_without_its_hooks_and_settings(project):
    script = f"""git init -q -b main; {FIRST_COMMIT}; git config core.fsmonitor PLANTED
        echo PLANTED >.git/hooks/pre-commit; echo PLANTED >.git/hooks/update.sample"""
    changes = project.changes(script)
    assert {".git/config", ".git/hooks/pre-commit"} <= set(changes.held_back)
    apply_some(changes)
    assert files_holding(project.path, b"PLANTED") == []
    assert project.subjects() == ["first"]


def test_a_clone_arrives_with_its_remote(repo):
    url = "https://git.example.test/x.git"
    changes, state = repo.changes_and_state(
        f"git clone -q --no-hardlinks . clone; cd clone; git remote set-url origin {url}"
    )
    assert url in changes.log()
    apply_all(changes)
    assert sh(repo.path / "clone", STATE) == state
    assert repo.sh("cd clone; git remote get-url origin; git rev-parse --abbrev-ref @{u}") == (
        f"{url}\norigin/main\n"
    )


@copy_only
@pytest.mark.parametrize("url", ["ext::PLANTED", "PLANTED::x", "-oProxyCommand=PLANTED", "ssh://-oPLANTED/x"])
def test_a_remote_that_could_run_a_program_stays_out(repo, url):
    apply_some(repo.changes(f"git clone -q . clone; git -C clone config -- remote.origin.url '{url}'"))
    assert files_holding(repo.path, b"PLANTED") == []
    assert repo.sh("git -C clone log --format=%s") == "first\n"


def test_a_shallow_clone_arrives(repo):
    repo.sh(COMMIT)
    apply_quietly(repo.changes("git clone -q --depth 1 file://$PWD clone"))
    assert repo.sh("cd clone; git log --format=%s; git rev-parse --is-shallow-repository") == "second\ntrue\n"
    repo.assert_sound("clone")


def test_a_commit_in_a_shallow_workspace(project):
    project.sh(f"{LIBRARY}; git -C ../library commit -q --allow-empty -m tip")
    project.sh(f"git clone -q --depth 1 file://{project.outside}/library .")
    apply_all(project.changes(COMMIT))
    assert project.subjects() == ["second", "tip"]
    project.assert_sound()


def test_the_jail_cannot_cut_the_host_s_history_short(repo):
    repo.sh(COMMIT)
    apply_quietly(repo.changes("git rev-parse HEAD >.git/shallow; git commit -q --allow-empty -m third"))
    assert repo.subjects()[-2:] == ["second", "first"]


def test_a_bare_repository_arrives_and_takes_a_push(repo):
    apply_quietly(
        repo.changes("git clone -q --no-hardlinks --bare . store.git; echo PLANTED >store.git/hooks/update")
    )
    assert repo.sh("cd store.git; git rev-parse --is-bare-repository; git log --format=%s") == "true\nfirst\n"
    apply_all(repo.changes(f"{COMMIT}; git push -q store.git main"))
    assert repo.sh("git -C store.git log --format=%s") == "second\nfirst\n"
    assert files_holding(repo.path, b"PLANTED") == []
    repo.assert_sound("store.git")


def test_a_commit_in_a_nested_repository(repo):
    repo.sh("git clone -q . deep/clone")
    changes, state = repo.changes_and_state(f"cd deep/clone; {COMMIT}")
    assert "+jail" in changes.log()
    apply_all(changes)
    assert sh(repo.path / "deep/clone", STATE) == state


def test_a_conflict_in_one_repository_stops_them_all(repo):
    repo.sh("git clone -q . clone")
    changes = repo.changes(f"{COMMIT}; cd clone; {COMMIT}")
    repo.sh("git -C clone commit -q --allow-empty -m host")
    assert repo.conflicts(changes.apply) == ["clone/.git/refs/heads/main"]


def test_a_commit_in_a_submodule(repo):
    repo.sh(WITH_SUBMODULE)
    changes, state = repo.changes_and_state(f"(cd sub; {COMMIT}); git commit -qam bump")
    assert "+jail" in changes.log()
    apply_all(changes)
    assert repo.state() == state
    assert repo.sh("git -C sub log --format=%s; git status --porcelain") == "second\nfirst\n"
    repo.assert_sound("sub")


def test_a_new_submodule_arrives(repo):
    script = f"git clone -q . /tmp/library; {SUBMODULE} add /tmp/library deps/sub; git commit -qm submodule"
    changes, state = repo.changes_and_state(script)
    apply_quietly(changes)
    assert repo.state() == state
    assert repo.sh("cd deps/sub; git rev-parse --show-toplevel; git log --format=%s; git status -s") == (
        f"{repo.path}/deps/sub\nfirst\n"
    )
    repo.assert_sound("deps/sub")


def test_a_new_linked_worktree_arrives(repo):
    changes, state = repo.changes_and_state(f"git worktree add -q trees/topic; cd trees/topic; {COMMIT}")
    apply_all(changes)
    assert sh(repo.path / "trees/topic", STATE) == state
    assert f"worktree {repo.path}/trees/topic\n" in repo.sh("git worktree list --porcelain")
    assert repo.subjects("topic") == ["second", "first"]
    repo.assert_sound()


def test_a_commit_in_a_linked_worktree_inside_the_workspace(repo):
    repo.sh("git worktree add -q topic")
    changes, state = repo.changes_and_state(f"cd topic; {COMMIT}")
    apply_all(changes)
    assert sh(repo.path / "topic", STATE) == state


@pytest.mark.parametrize(
    "script", ["git worktree prune", "git -c gc.worktreePruneExpire=now gc -q --prune=now"]
)
@modes_in_turn
def test_the_host_s_other_worktrees_survive_the_jail_s_housekeeping(repo, script):
    repo.sh("git worktree add -q --detach ../other; cd ../other; git commit -q --allow-empty -m detached")
    state = sh(repo.outside / "other", f"echo staged >a; git add a; {STATE}")
    apply_quietly(repo.changes(script))
    assert sh(repo.outside / "other", STATE) == state
    assert_sound(repo.outside / "other")


def test_a_workspace_that_borrows_objects(project):
    project.sh(f"{LIBRARY}; git clone -q --shared ../library .")
    shared = [*project.options().get("read_only", []), project.outside / "library"]
    apply_all(project.changes(COMMIT, read_only=shared))
    assert project.subjects() == ["second", "first"]


@pytest.fixture(params=["linked worktree", "submodule"])
def outer(request, project):
    """Makes the workspace a checkout whose git directory lies outside it, and gives that repository's top."""

    def make(format_=""):
        top = project.outside / "outer"
        sh(project.outside, f"git init -q -b main {format_} outer; cd outer; {FIRST_COMMIT}")
        if request.param == "submodule":
            sh(top, f"git clone -q . ../origin; {SUBMODULE} add ../origin sub; git commit -qm submodule")
            project.path = top / "sub"
        else:
            sh(top, f"git worktree add -q -b topic {project.path}")
        return top

    return make


@every_format
def test_a_workspace_whose_git_directory_is_outside(project, outer, format_):
    top = outer(format_)
    branch, outer_head = (
        project.sh("git symbolic-ref HEAD").strip(),
        sh(top, "git rev-parse HEAD; git ls-files -s"),
    )
    with project.untouched(project.outside):
        changes, state = project.changes_and_state(f"{COMMIT}; git tag v1; echo staged >b; git add b")
        assert set(changes.refs) == {branch, "refs/tags/v1"}
        assert "+jail" in changes.log()
        assert ".git" not in changes.diff()
    apply_all(changes)
    assert project.state() == state
    assert (project.path / ".git").is_file()
    assert sh(top, "git rev-parse HEAD; git ls-files -s") == outer_head
    project.assert_sound()


def test_an_outside_git_directory_is_no_change_by_itself(project, outer):
    outer()
    assert not project.changes("git log")


def test_an_outside_git_directory_shows_no_credential_and_takes_no_file(project, outer):
    top = outer()
    project.sh(CREDENTIALS)
    result = project.run(
        f"""git config -l; git remote -v; own=$(git rev-parse --git-dir); common=$(git rev-parse --git-common-dir)
        grep -rs TOKEN . "$own" "$common" {project.outside} ~ || :; test ! -e {top}/a; {COMMIT}
        mkdir -p "$common/hooks"; echo PLANTED | tee "$common/hooks/pre-commit" "$own/MERGE_RR" || :
        git config core.fsmonitor PLANTED || :"""
    )
    assert "TOKEN" not in result.stdout + result.stderr
    apply_quietly(result.changes)
    assert files_holding(project.outside, b"PLANTED") == []
    assert project.subjects() == ["second", "first"]


@modes_in_turn
def test_an_outside_branch_that_both_sides_moved(project, outer):
    outer()
    changes = project.changes(COMMIT)
    branch = project.sh("git commit -q --allow-empty -m host; git symbolic-ref HEAD").strip()
    shared = ".git/common" if "worktrees" in project.read(".git") else ".git"
    with project.untouched(project.outside):
        assert project.conflicts(changes.apply) == [f"{shared}/{branch}"]


def test_a_submodule_beneath_an_outside_git_directory(project, outer):
    outer()
    project.sh(f"git clone -q {project.outside}/outer {project.outside}/inner")
    project.sh(f"{SUBMODULE} add {project.outside}/inner inner; git commit -qm inner")
    changes, state = project.changes_and_state(f"(cd inner; {COMMIT}); git commit -qam bump")
    apply_all(changes)
    assert project.state() == state
    assert project.sh("git -C inner log -1 --format=%s; git status --porcelain") == "second\n"


def test_a_linked_worktree_cannot_move_the_main_checkout_s_branch(repo):
    repo.sh("git worktree add -q ../topic")
    changes = repo.changes(f"{COMMIT}; git update-ref refs/heads/main HEAD", workspace=repo.outside / "topic")
    assert repo.conflicts(changes.apply) == [".git/common/refs/heads/main"]


@pytest.mark.parametrize(
    "forgery",
    [
        "echo 'gitdir: ../private/.git' >.git",
        "echo 'gitdir: ../private/.git/worktrees/real' >.git",
        "ln -s ../private/.git .git",
        "mkdir .git; echo 'ref: refs/heads/main' >.git/HEAD; echo ../../private/.git >.git/commondir",
        "mkdir -p w; echo 'gitdir: w' >.git; echo $PWD/.git >w/gitdir; echo ../../private/.git >w/commondir; "
        "echo 'ref: refs/heads/main' >w/HEAD",
        "git init -q -b main; rm -r .git/{objects,refs}; ln -s ../../private/.git/{objects,refs} .git",
        "git init -q -b main; rm -r .git/refs/heads; ln -s ../../../private/.git/refs/heads .git/refs",
    ],
)
def test_a_forged_pointer_shares_nothing_and_is_never_written_through(project, forgery):
    private = project.outside / "private"
    sh(project.outside, "git init -q -b main private; cd private; git commit -q --allow-empty -m PRIVATE")
    sh(private, "git worktree add -q ../real")
    project.sh(forgery)
    with project.untouched(private):
        result = project.run(
            f"""git log --all || :; test ! -e {private}; rm -rf .git
            git init -q -b planted; touch n; git add n; git commit -qm jail"""
        )
        assert "PRIVATE" not in result.stdout + result.changes.log()
        apply_quietly(result.changes)
    assert (project.path / "n").exists()


@pytest.mark.parametrize(
    "forgery",
    [
        # The directory points back, but it does not lie in the repository that it names.
        """cp -a .git/worktrees/topic ../elsewhere; echo $PWD/.git >../elsewhere/commondir
        echo "gitdir: $(realpath ../elsewhere)" >../topic/.git""",
        "mv .git/objects ../objects; ln -s ../../objects .git/objects",
        pytest.param(
            "chown 1234 .git/worktrees/topic/gitdir",
            marks=pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away"),
        ),
    ],
)
@modes_in_turn
def test_a_forged_back_pointer_shares_no_objects(repo, forgery):
    repo.sh(f"git worktree add -q ../topic; {forgery}")
    result = repo.run(f"ls {repo.path}/.git/objects || :", workspace=repo.outside / "topic")
    assert result.stdout == ""


@modes_in_turn
def test_a_jail_s_shallow_list_cannot_name_a_commit_of_the_host(repo):
    repo.sh("git commit -q --allow-empty -m host")
    apply_some(repo.changes(f"git rev-parse HEAD >.git/shallow; {COMMIT}"), "shallow")
    assert repo.subjects() == ["second", "host", "first"]


@needs_lfs
def test_lfs_content_arrives_and_commits_hold_pointers(repo):
    repo.sh(LFS)
    script = "rm old.bin; git checkout -q old.bin; wc -l <old.bin; seq 6000 >new.bin; git add .; git commit -qm new"
    result = repo.run(script)
    assert result.stdout == "5000\n"
    apply_all(result.changes)
    assert repo.sh("git diff --name-only HEAD~ HEAD; git status --porcelain") == "new.bin\n"
    assert repo.sh("git cat-file blob HEAD:new.bin").startswith("version ")
    assert repo.sh("rm new.bin; git checkout -q new.bin; wc -l <new.bin") == "6000\n"


@needs_lfs
@copy_only
def test_lfs_content_under_a_wrong_name_is_held_back(repo):
    repo.sh(LFS)
    script = """seq 6000 >new.bin; git add .; git commit -qm new
        for file in $(find .git/lfs/objects -type f); do rm -f $file; echo PLANTED >$file; done"""
    apply_some(repo.changes(script))
    assert files_holding(repo.path / ".git/lfs/objects", b"PLANTED") == []


@needs_lfs
def test_lfs_with_an_outside_git_directory(project, outer):
    outer()
    project.sh(LFS)
    result = project.run(
        "rm old.bin; git checkout -q old.bin; wc -l <old.bin; seq 6000 >old.bin; git commit -qam new"
    )
    assert result.stdout == "5000\n"
    apply_all(result.changes)
    assert project.sh("rm old.bin; git checkout -q old.bin; wc -l <old.bin") == "6000\n"
