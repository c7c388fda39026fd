"""History on the command line, the changes that --apply saves, and `jailer changes`."""

import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cli.cli_rig import PATIENCE, cli, started
from leftovers import eventually

import jailer
from jailer._workspace import recovery

COMMIT = "echo jail > old; git commit -qam 'From the jail'"
DEEP = "import os\nfor _ in range(400): os.mkdir('d'); os.chdir('d')\nprint('made')"


def git(folder, *arguments):
    identity = ["-c", "user.name=T", "-c", "user.email=t@a.test"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "old").write_text("old\n")
    git(folder, "init", "-qb", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "First")
    return folder


def run(project, script, *flags):
    return ["run", "--workspace", project, *flags, "--", "sh", "-c", script]


def follow(stderr, action):
    """Run the command that the message gives."""
    return cli(*shlex.split(re.search(f"jailer (changes {action} .*)", stderr)[1]))


def assert_recovers(project, stderr):
    assert git(project, "log", "-1", "--format=%s") == "First"
    done = follow(stderr, "apply")
    assert done.returncode == 0, done.stderr
    assert git(project, "log", "-1", "--format=%s") == "From the jail"
    assert ((project / "old").read_text(), git(project, "status", "--short")) == ("jail\n", "")


@pytest.mark.parametrize("flags", [(), ("--apply",)])
def test_json_shows_refs_and_the_log(project, saved_folder, flags):
    first = git(project, "rev-parse", "HEAD")
    result = json.loads(cli(*run(project, f"{COMMIT}; git rev-parse HEAD", "--json", *flags)).stdout)
    assert result["changes"]["refs"]["refs/heads/main"] == [first, result["stdout"].strip()]
    assert "From the jail" in result["log"] and "+jail" in result["log"]
    assert (result["applied"], result["saved"], saved_folder.exists()) == (bool(flags), None, False)


@pytest.mark.parametrize("flags", [(), ("--apply",)])
def test_diff_keeps_the_log_out_of_the_patch(project, flags):
    script = "echo jail > old; git commit -qam \"$(printf 'Subject\\033[2J')\""
    done = cli(*run(project, script, "--diff", *flags))
    assert done.stdout.startswith("diff --git a/old b/old\n") and done.stdout.endswith("-old\n+jail\n")
    assert re.search(r"^\| .*Subject", done.stderr, re.MULTILINE) and "\x1b" not in done.stderr
    assert "main" in done.stderr


def test_a_timeout_saves_files_and_history(project, saved_folder):
    done = cli(*run(project, f"{COMMIT}; sleep 50", "--apply", "--json", "--timeout", "2"))
    (file,) = saved_folder.iterdir()
    assert (done.returncode, json.loads(done.stdout)["saved"]) == (124, str(file))
    assert saved_folder.stat().st_mode & 0o777 == 0o700
    assert cli("changes", "list").stdout == f"{file}\n"
    shown = follow(done.stderr, "show")
    assert shown.stdout.endswith("-old\n+jail\n") and "From the jail" not in shown.stdout
    assert "From the jail" in shown.stderr and "1 modified: old" in shown.stderr
    assert cli("changes", "show", file, cwd=project).stdout == shown.stdout
    assert_recovers(project, done.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves(project, number):
    with started(*run(project, f"{COMMIT}; echo ready; exec sleep 50", "--apply"), text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 128 + number
    assert_recovers(project, errors)


def test_a_closed_terminal_saves(project, saved_folder):
    master, slave = os.openpty()
    with started(
        *run(project, f"{COMMIT}; echo ready; exec sleep 50", "--apply", "-it"),
        **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        os.close(slave)
        assert b"ready" in os.read(master, 100)
        os.close(master)
        process.wait(PATIENCE)
    (file,) = saved_folder.iterdir()
    assert_recovers(project, f"jailer changes apply {file} '{project}'")


def test_a_reader_that_went_away_saves(project):
    with started(*run(project, f"{COMMIT}; exec yes", "--apply", "--diff"), text=True) as process:
        process.stdout.read(2)
        process.stdout.close()
        assert_recovers(project, process.stderr.read())


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT])
def test_a_stuck_reader_saves(project, saved_folder, stderr):
    with started(*run(project, f"{COMMIT}; yes", "--apply", "--timeout", "2"), stderr=stderr) as process:
        assert process.wait(PATIENCE) == 124
        (file,) = saved_folder.iterdir()
        assert process.stderr is None or bytes(file) in process.stderr.read()


def test_a_signal_while_the_reader_is_slow_saves(project):
    def jail_has_ended():
        return all(
            box["caller"] != process.pid for box in json.loads(cli("ps", "--json").stdout)["sandboxes"]
        )

    with started(*run(project, f"{COMMIT}; seq 200000", "--apply"), text=True) as process:
        process.stdout.read(1)
        assert eventually(jail_has_ended)
        process.terminate()
        assert process.wait(PATIENCE) == 143
        assert_recovers(project, process.stderr.read())


def test_output_that_cannot_be_written_saves(project):
    with open("/dev/full", "w") as full:
        done = cli(*run(project, f"{COMMIT}; echo x", "--apply"), stdout=full)
    assert done.returncode == 125
    assert_recovers(project, done.stderr)


def test_a_conflict_names_the_file_and_ends_with_the_patch(project):
    flags = ["--apply", "--workspace-mode", "copy"]
    with started(*run(project, f"{COMMIT}; echo ready; cat", *flags), stdin=-1, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        (project / "old").write_text("host\n")
        _, errors = process.communicate(timeout=PATIENCE)
    (patch,) = re.findall(r"saved in (.*)", errors)
    assert process.returncode == 125 and errors.endswith(f". The changes are saved in {patch}\n")
    assert "+jail" in Path(patch).read_text()
    refused = follow(errors, "apply")
    assert (refused.returncode, (project / "old").read_text()) == (1, "host\n")
    (project / "old").write_text("old\n")
    assert_recovers(project, errors)


def test_history_that_is_held_back_is_saved(project, tmp_path):
    done = cli(*run(project, COMMIT, "--apply"), env=os.environ | {"PATH": str(tmp_path)})
    assert (done.returncode, (project / "old").read_text()) == (0, "jail\n")
    assert "holds back" in done.stderr
    assert_recovers(project, done.stderr)


def test_a_setting_that_is_held_back_saves_nothing(project, saved_folder):
    done = cli(*run(project, f"git config core.pager less; {COMMIT}", "--apply"))
    assert "were applied" in done.stderr and not saved_folder.exists()


def test_apply_takes_paths_and_bad_input_is_one_line(project, tmp_path):
    file = tmp_path / "file"
    jailer.run("touch a b", workspace=project).changes.save(file)
    for arguments in ([file, project, "c"], [file, tmp_path / "none"], [project / "old", project]):
        done = cli("changes", "apply", *arguments)
        assert done.returncode == 1 and re.fullmatch(r"jailer: .+\n", done.stderr)
    assert cli("changes", "apply", file, project, "b").returncode == 0
    assert git(project, "status", "--short") == "?? b"


@pytest.mark.parametrize("flag", ["--diff", "--apply"])
def test_changes_that_cannot_be_read_are_a_failure(project, flag):
    done = cli("run", "--workspace", project, flag, "--", "python3", "-c", DEEP)
    assert (done.returncode, done.stdout) == (125, "made\n")
    assert "the changes could not be read" in done.stderr


def test_a_one_off_run_explains_changes_that_cannot_be_read(project):
    result = jailer.run_python(DEEP, workspace=project)
    assert result.ok and result.changes is None and "changes is None" in result.explain()


@pytest.fixture
def save(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    changes = jailer.run("touch new", workspace=project).changes
    return lambda **options: Path(recovery.save(changes, jailer.Policy(workspace=project, **options)))


def test_the_latest_ten_are_kept(save, saved_folder):
    files = []
    for age in range(12):
        files.append(save())
        os.utime(files[-1], (age, age))
    assert recovery.saved_files()[:10] == files[2:]
    (saved_folder / "notes").touch()
    with ThreadPoolExecutor(8) as pool:
        latest = list(pool.map(lambda _: save(), range(8)))
    assert set(saved_folder.iterdir()) == {saved_folder / "notes", *files[-2:], *latest}


@pytest.mark.parametrize("fault", ["readable", "link", "file", "open parent", "foreign", "shared"])
def test_an_unsafe_folder_is_passed_over(save, saved_folder, tmp_path, fault):
    saved_folder.parent.mkdir(parents=True)
    if fault == "link":
        (tmp_path / "elsewhere").mkdir(0o700)
        saved_folder.symlink_to(tmp_path / "elsewhere")
    elif fault == "file":
        saved_folder.touch(0o600)
    else:
        saved_folder.mkdir(0o755 if fault == "readable" else 0o700)
    if fault == "open parent":
        saved_folder.parent.chmod(0o777)
    if fault == "foreign":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(saved_folder, 12345, 12345)
    file = save(writable=[saved_folder.parent] * (fault == "shared"))
    assert file.parent == tmp_path / "home/.local/state/jailer/changes"


def test_nothing_is_saved_inside_the_workspace(save, project, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(project)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "link/state"))
    monkeypatch.setenv("HOME", str(project))
    assert save().parent == tmp_path / f"jailer-changes-{os.geteuid()}"
    assert sorted(os.listdir(project)) == [".git", "old"]
