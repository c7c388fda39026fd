"""A host folder that changes only when its owner says so. tests/workspace/ has the host's side alone."""

import os
import random
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from host import HAS_OVERLAY
from probes import caller, needs, out

import jailer

MODES = [
    pytest.param("overlay", marks=pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6")),
    "copy",
]
LISTING = "find . -mindepth 1 -printf '%p %y %l %m\\n' -type f -exec md5sum {} + | LC_ALL=C sort"


def listing(folder):
    return subprocess.run(LISTING, shell=True, cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    for name in ("keep", "edit", "gone", "dir/inner", "conf/.env"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name}\n")
    return folder


@pytest.mark.guest
@pytest.mark.parametrize("mode", ["auto", *MODES])
def test_the_host_stays_as_it_is_until_apply(project, mode):
    before = listing(project)
    with (
        jailer.Sandbox(workspace=project, workspace_mode=mode) as box,
        jailer.Sandbox(workspace=project) as other,
    ):
        assert box.workspace_mode == (mode if mode != "auto" else "overlay" if HAS_OVERLAY else "copy")
        seen = out(box.run(f"echo more >>edit && rm -r gone dir && echo new >new && {LISTING}"))
        changes = box.changes()
        assert listing(project) == before == other.run(LISTING).stdout and not other.changes()
    assert (changes.added, changes.modified, changes.deleted) == (["new"], ["edit"], ["dir/inner", "gone"])
    changes.apply()
    assert listing(project).strip() == seen


@pytest.mark.guest
def test_an_overlay_is_refused_where_it_would_misbehave(project, monkeypatch):
    monkeypatch.setattr("jailer._jail.setup.survey.tmpfs_keeps_attributes", lambda: False)
    with pytest.raises(jailer.UnsupportedError, match=r"Linux 6\.6.*copy"):
        jailer.run("true", workspace=project, workspace_mode="overlay")


def test_auto_copies_a_folder_with_files_of_other_owners(project):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(project / "edit", 1234, 1234)
    assert jailer.run("echo x >>edit", workspace=project).changes.modified == ["edit"]


@pytest.mark.skipif(not HAS_OVERLAY, reason="overlays need Linux 6.6")
def test_what_an_overlay_cannot_do_is_explained(project):
    with jailer.Sandbox(workspace=project) as box:
        assert 'workspace_mode="copy"' in box.run_python("import os; os.rename('dir', 'moved')").explain()
        assert box.run("mv dir moved").ok
        with pytest.raises(jailer.PolicyError, match="overlay"):
            box.changes().apply()


@pytest.mark.guest
@pytest.mark.parametrize("mode", [*MODES, "rw", "ro"])
def test_hidden_paths_cannot_be_read(project, mode):
    (project / "alias").symlink_to("conf/.env")
    script = "chmod 700 conf/.env dir; mv conf moved; cat keep */.env alias dir/inner; ls dir"
    result = jailer.run(script, workspace=project, workspace_mode=mode, hide=[".env", "dir/"])
    assert result.stdout == "keep\n"


@pytest.mark.parametrize("mode", MODES)
def test_disk_limits_what_is_added_not_what_is_there(project, mode):
    (project / "large").write_bytes(bytes(5 << 20))
    script = "head -c 500K /dev/zero >a && echo fits; head -c 900K /dev/zero >b || echo full"
    assert out(jailer.run(script, workspace=project, workspace_mode=mode, disk="1M")) == "fits\nfull"


def test_a_one_off_run_has_its_changes_even_if_it_is_killed(project):
    result = jailer.run("echo x >new; unshare -U true; sleep 50", workspace=project, max_denials=1)
    assert (result.status, result.changes.added) == ("killed", ["new"])
    assert jailer.run("true").changes is None


def test_a_tree_past_the_limits_is_a_denial(project):
    result = jailer.run_python(
        "import os\nfor _ in range(400): os.mkdir('d'); os.chdir('d')", workspace=project
    )
    assert result.ok and result.changes is None and result.denials[0].target == "changes"


@pytest.mark.guest
@pytest.mark.parametrize("mode", MODES)
def test_a_snapshot_resumes_in_another_process(project, tmp_path, mode):
    code = f"""
        box = jailer.Sandbox(workspace="{project}", workspace_mode="{mode}", hide=[".env"])
        box.run("echo more >>edit; rm -r dir; mkdir -p ~/a ro; echo home >~/a/b; touch ro/c; chmod 500 ro", check=True)
        box.snapshot("{tmp_path}/snapshot")
        print(box.run({LISTING!r}).stdout, end="", flush=True)
        os.kill(os.getpid(), 9)
    """
    seen = caller(code).communicate()[0]
    with jailer.Sandbox(snapshot=tmp_path / "snapshot") as box:
        assert box.run(LISTING).stdout == seen and ".env" not in seen
        assert box.read_file("/home/sandbox/a/b") == "home\n" and box.changes().modified == ["edit"]


def test_a_snapshot_without_a_host_workspace_and_a_damaged_one(box, tmp_path):
    box.write_file("a", "kept")
    box.snapshot(path := tmp_path / "snapshot")
    with jailer.Sandbox(snapshot=path) as resumed:
        assert resumed.read_file("a") == "kept"
    path.write_bytes(path.read_bytes().replace(b"kept", b"lost"))
    with pytest.raises(jailer.PolicyError, match=f"{path} is damaged"):
        jailer.Sandbox(snapshot=path)


def random_script(dice, steps):
    def path():
        return shlex.quote("/".join(dice.choices(["a", "b", "c d"], k=dice.randint(1, 3))))

    moves = (
        lambda: f"mkdir -p {path()}",
        lambda: f"echo {dice.random()} >{path()}",
        lambda: f"echo {dice.random()} >>{path()}",
        lambda: f"rm -rf {path()}",
        lambda: f"mv -T {path()} {path()}",
        lambda: f"cp -aT {path()} {path()}",
        lambda: f"ln -sfT /nowhere/{dice.randrange(3)} {path()}",
        lambda: f"chmod {dice.choice(['700', '755', '750'])} {path()}",
    )
    return "\n".join(dice.choices(moves, [4, 4, 2, 1, 2, 1, 1, 1])[0]() for _ in range(steps))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(12))
def test_applying_random_changes_gives_the_tree_that_the_jail_saw(tmp_path, mode, seed):
    dice = random.Random(seed)
    jailer.run(random_script(dice, 40), workspace=tmp_path, workspace_mode="rw")
    result = jailer.run(f"{random_script(dice, 40)}\n{LISTING}", workspace=tmp_path, workspace_mode=mode)
    result.changes.apply()
    assert listing(tmp_path) == result.stdout != ""


@needs("git")
def test_an_agents_job_on_a_real_project(tmp_path):
    sdists = list(Path(sys.prefix).glob("sdists/toolz-*.tar.gz"))
    if not sdists:
        pytest.skip("tests/run downloads the sdist")
    with tarfile.open(sdists[0]) as archive:
        archive.extractall(tmp_path, filter="data")
    (project,) = tmp_path.iterdir()

    def git(*arguments, **options):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@a.test", "-C", project, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout

    git("init")
    git("add", "-A")
    git("commit", "-m", "Start")
    quiet = {"PYTHONDONTWRITEBYTECODE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    test = "python -m pytest -q -p no:cacheprovider toolz/tests/test_recipes.py toolz/tests/test_new.py"
    with jailer.Sandbox(workspace=project, env=quiet) as box:
        box.write_file(
            "toolz/tests/test_new.py", "from toolz.recipes import twice\ndef test(): assert twice(2) == 4\n"
        )
        assert not box.run(test).ok
        box.write_file(
            "toolz/recipes.py", box.read_file("toolz/recipes.py") + "\n\ndef twice(x):\n    return 2 * x\n"
        )
        assert "3 passed" in out(box.run(test))
        box.run("git add -A && git commit -m 'Add twice' && echo evil >.git/hooks/post-checkout", check=True)
        changes = box.changes()
    git("apply", "--check", input=changes.diff())
    with pytest.warns(UserWarning, match="post-checkout"):
        changes.apply()
    assert git("log", "--format=%s") == "Add twice\nStart\n" and git("status", "--porcelain") == ""
    assert not (project / ".git/hooks/post-checkout").exists()
