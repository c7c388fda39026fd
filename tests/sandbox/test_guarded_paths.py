"""Hidden and read-only paths hold against other shares and against renames, and failures are explained."""

import os
import shutil
import subprocess

import pytest

import jailer
from jailer import Mount
from jailer._host.identity import choose_identity
from jailer._jail.setup.layout import WorkspaceNeeds, make_layout
from jailer._jail.spec import JailSpec
from jailer._policy.limits import limits_of

MODES = ["overlay", "copy", "ro", "rw"]
HIDE = ["*.pem", "keys/"]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "outer/project"
    for path in ("a/b/k.pem", "a/b/keys/inner/k", "a/b/open", "a/c/open"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("shown\n" if path.endswith("open") else "canary\n")
    return folder


def git(folder, *arguments):
    who = ["-c", "user.name=Tester", "-c", "user.email=tester@example.test"]
    subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)


def rename(old, new):
    return f'python3 -c \'import os; os.rename("{old}", "{new}")\''


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("field", ["read_only", "writable"])
@pytest.mark.parametrize(
    ("source", "dst"), [("a", None), ("..", None), ("a", "/x"), (".", "/x"), ("..", "/x")]
)
def test_no_other_share_shows_a_hidden_path(project, mode, field, source, dst):
    share = Mount(project / source, dst)
    options = {"workspace": project, "workspace_mode": mode, "hide": HIDE, field: [share]}
    result = jailer.run(["grep", "-rh", ".", share.dst, str(project)], **options)
    assert result.stdout.split() == ["shown"] * 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["a/b/k.pem", "a/b/keys", "a/b/keys/inner"])
def test_a_share_of_a_hidden_path_shows_only_outside_the_workspace(project, mode, source):
    shares = [project / source, Mount(project / source, project / "a/c"), Mount(project / source, "/chosen")]
    script = "grep -rh . . | sort -u; echo outside; grep -rh . /chosen"
    result = jailer.run(script, workspace=project, workspace_mode=mode, hide=HIDE, read_only=shares)
    assert result.stdout.split() == ["shown", "outside", "canary"]


def test_a_workspace_named_by_a_link_is_hidden_at_its_real_path_too(project, tmp_path):
    (tmp_path / "link").symlink_to(project)
    options = {"workspace": tmp_path / "link", "hide": HIDE, "read_only": [project.parent]}
    assert jailer.run(["grep", "-rh", ".", str(project)], **options).stdout.split() == ["shown"] * 2


@pytest.mark.parametrize("mode", ["overlay", "copy", "rw"])
def test_the_folders_above_a_read_only_path_stay_and_files_move_freely(project, mode):
    with jailer.Sandbox(workspace=project, workspace_mode=mode, read_only=[project / "a/b/open"]) as box:
        for folder in ("a", "a/b", project.parent):
            assert "busy" in box.run(rename(folder, f"{folder}2")).stderr
        assert box.run(f"{rename('a/c/open', 'a/b/moved')} && {rename('a/b/moved', 'top')}").ok
        assert box.run(f"mkdir a/new && {rename('a/new', 'new')}").ok
        assert "Read-only" in box.run("echo >a/b/open").stderr


def test_the_folders_above_a_hidden_path_stay(project):
    with jailer.Sandbox(workspace=project, workspace_mode="rw", hide=HIDE) as box:
        assert not any(box.run(["mv", folder, "z"]).ok for folder in ("a", "a/b"))
        assert box.run(rename("a/c", "c")).ok
    assert (project / "a/b/k.pem").exists()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dst", [None, "/x"])
def test_a_writable_parent_cannot_move_the_workspace(project, tmp_path, mode, dst):
    share, hide = Mount(tmp_path, dst), HIDE if dst else []
    options = {"workspace": project, "workspace_mode": mode, "hide": hide, "writable": [share]}
    assert "busy" in jailer.run(f"cd {share.dst}; mv outer moved", **options).stderr
    assert project.exists()


def test_a_hidden_path_beneath_another_mount_cannot_be_moved_out(project, tmp_path):
    (tmp_path / "other").mkdir()
    share = Mount(tmp_path / "other", project / "a/b")
    result = jailer.run("mv a z", workspace=project, workspace_mode="rw", hide=HIDE, writable=[share])
    assert "busy" in result.stderr


@pytest.mark.parametrize("mode", ["overlay", "copy"])
def test_generated_files_get_room_of_their_own(project, mode):
    policy = jailer.Policy(workspace=project, workspace_mode=mode, disk=8192)
    needs = WorkspaceNeeds(generated=(4096, 3))
    layout = make_layout(JailSpec(policy), needs, limits_of(policy), choose_identity(), frozenset())
    assert layout.disk == (12288, 3)


def test_git_in_a_subfolder_of_a_repository_is_explained(project):
    assert "subfolder" not in jailer.run("git status", workspace=project / "a/b").explain()
    git(project, "init")
    explanation = jailer.run("git status", workspace=project / "a/b").explain()
    assert "root as the workspace, with cwd=" in explanation
    assert "a/b" in explanation
    assert jailer.run("git status; true", workspace=project / "a/b").explain() == "The command succeeded."


def test_git_in_a_linked_worktree_is_explained(project, tmp_path):
    git(project, "init")
    git(project, "commit", "--allow-empty", "-m", "first")
    git(project, "worktree", "add", tmp_path / "linked")
    result = jailer.run("git status", workspace=tmp_path / "linked", workspace_mode="rw")
    assert "points back at the workspace" in result.explain()


@pytest.mark.parametrize(
    ("mode", "command"), [("rw", "git add -u"), ("rw", "git reset --hard"), ("ro", "git diff")]
)
def test_git_failing_on_a_hidden_file_is_explained(project, mode, command):
    git(project, "init")
    git(project, "add", "a/b/k.pem")
    git(project, "commit", "-m", "first")
    explanation = jailer.run(command, workspace=project, workspace_mode=mode, hide=["*.pem"]).explain()
    assert "a/b/k.pem" in explanation
    assert '"overlay" or "copy"' in explanation


@pytest.mark.parametrize(
    "command", ["cat 'a/la te'", "python3 -c 'open(\"/workspace/a/la te\")'", ["a/la te"]]
)
def test_a_file_that_the_host_made_too_late_is_explained(project, command):
    with jailer.Sandbox(workspace=project, workspace_mode="overlay") as box:
        assert "sync()" not in box.run(command).explain()
        (project / "a/la te").write_text("here")
        assert 'workspace_mode="copy" and sync()' in box.run(command).explain()


def test_the_hint_says_nothing_of_hidden_paths_or_of_those_outside(project):
    (project / "link").symlink_to(project.parent)
    (project / "alias").symlink_to("a/b/keys")
    paths = [
        "new.pem",
        "a/b/keys/new",
        "alias/new",
        "a/../new.pem",
        "../new",
        "link/new",
        f"{project.parent}/new",
    ]
    with jailer.Sandbox(workspace=project, workspace_mode="overlay", hide=HIDE) as box:
        before = [box.run(["cat", path]).explain() for path in paths]
        for path in paths:
            (project / path).write_text("canary")
        assert [box.run(["cat", path]).explain() for path in paths] == before


def test_a_file_that_is_older_than_the_jail_gets_no_hint(project):
    jailer.run("sleep 0.02")  # longer than a tick of the clock that stamps files
    result = jailer.run("rm a/c/open; cat a/c/open", workspace=project, workspace_mode="overlay")
    assert result.explain() == "The command exited with code 1."


def test_missing_git_lfs_is_explained(project):
    git(project, "init")
    git(project, "config", "filter.lfs.process", "git-lfs filter-process")
    git(project, "config", "filter.lfs.required", "true")
    (project / ".gitattributes").write_text("open filter=lfs\n")
    result = jailer.run(
        [shutil.which("git", path=os.defpath), "add", "."], workspace=project, env={"PATH": "/none"}
    )
    assert "no git-lfs program" in result.explain()
