"""storage="disk": where the files lie, how `disk` bounds them, and that none is left."""

import os
import signal
import stat
import warnings

import pytest
from leftovers import eventually
from probes import caller, in_own_mounts, out

import jailer
from jailer._host import trees
from jailer._host.trees import remove_tree, tree_size
from jailer._jail.storage import _Watch

SMALL = {"storage": "disk", "disk": "8M", "allow_weaker": ["disk"], "timeout": 20}


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch, nothing_left):
    monkeypatch.setenv("JAILER_STORAGE", str(tmp_path / "storage"))
    yield (folder := tmp_path / "storage/v1")
    assert not folder.exists() or os.listdir(folder) == []


@pytest.mark.cgroup
def test_files_on_disk_do_not_count_as_memory(storage):
    script = "for n in 1 2 3; do head -c 32M /dev/zero >$n && sync $n; done"
    with jailer.Sandbox(storage="disk", memory="48M") as box:
        assert out(box.run(script + "; head -c 1M /dev/zero >~/a")) == ""
        assert sum(path.stat().st_size for path in storage.rglob("*") if path.is_file()) == 97 << 20
        assert (box.enforced["disk"], stat.S_IMODE(storage.parent.stat().st_mode)) == ("polled", 0o700)
    assert not jailer.run(script, memory="48M").ok


@pytest.mark.parametrize("mode", ["overlay", "copy"])
def test_a_workspaces_changes_can_lie_on_disk(tmp_path, mode):
    (work := tmp_path / "work/old").mkdir(parents=True)
    (work / "a").write_text("a")
    changes = jailer.run(
        "rm -r old; mkdir old; echo b >b", workspace=work.parent, workspace_mode=mode, storage="disk"
    ).changes
    assert (changes.added, changes.deleted) == (["b"], ["old/a"])


def test_a_disk_that_was_set_needs_consent_to_be_polled():
    with pytest.raises(jailer.UnsupportedError, match=r'allow_weaker=\["disk"\]'):
        jailer.run("true", storage="disk", disk="1G")
    assert jailer.run("true", storage="disk", disk=None).enforced["disk"] == "none"
    assert jailer.run("true").enforced["disk"] == "tmpfs"


def test_a_disk_that_memory_cannot_hold_gets_a_warning():
    with pytest.warns(UserWarning, match='disk=1G cannot be filled.*storage="disk"'):
        jailer.run("true", disk="1G", memory="100M", allow_weaker=["memory"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "disk=")
        jailer.run("true", disk="50M", memory="100M", allow_weaker=["memory"])


@pytest.mark.parametrize(
    "script",
    [
        "head -c 16M /dev/zero >a",
        "exec 3>a; rm a; head -c 16M /dev/zero >&3",
        "mkdir a; exec 3>a/b; chmod 0 a; head -c 16M /dev/zero >&3",
        "seq 9000 | xargs touch",
    ],
    ids=["one file", "a deleted file", "a closed folder", "empty files"],
)
def test_passing_disk_kills_the_command(script):
    result = jailer.run(f"{script}; sleep 15", **SMALL)
    assert (result.status, [denial.target for denial in result.denials]) == ("killed", ["disk"])


def test_a_full_sandbox_can_be_emptied_but_not_filled_further(monkeypatch):
    sizes, measure = [], _Watch._measure
    monkeypatch.setattr(_Watch, "_measure", lambda watch: sizes.append(measure(watch)) or sizes[-1])
    fill = "head -c 12M /dev/zero >{}; sleep 15"
    with jailer.Sandbox(**SMALL) as box:
        assert box.run(fill.format("a")).status == "killed"
        assert out(box.run("sleep 0.2; rm a; echo on")) == "on"
        assert eventually(lambda: sizes[-1] < 1 << 20, 4)  # sooner than the next routine measurement
        sizes.clear()
        assert box.run(fill.format("a")).status == "killed"
        assert eventually(lambda: sum(size > 8 << 20 for size in sizes) >= 2)  # once more after the kill
        assert out(box.run("sleep 0.2; echo on")) == "on"
        assert "disk=8M" in box.run(fill.format("b")).explain()
        assert eventually(lambda: box.closed)


def test_a_tree_too_deep_to_measure_ends_the_jail_and_is_deleted():
    code = "import os, time\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\nopen('a', 'wb').write(bytes(9 << 20)); time.sleep(15)"
    assert jailer.run_python(code, **SMALL).status == "killed"


def test_what_any_user_wrote_is_deleted():
    script = "mkdir -p a/b; touch a/b/c; chown -R 7:7 a; chmod 0 a/b a; mkdir r; touch r/f; chmod 500 r"
    assert jailer.run(script, user="root", storage="disk").ok


def test_the_helper_finds_jailer_from_any_folder(tmp_path):
    (tmp_path / "pickle.py").write_text("raise SystemExit('not the standard library')")
    code = f"""
        import pickle
        from jailer._host.as_owner import as_owner
        os.chdir({str(tmp_path)!r})
        sys.path[:] = [os.getcwd(), *(path for path in sys.path if not os.path.isdir(path + "/jailer"))]
        print(as_owner(os.getcwd))
    """
    with caller(code) as process:
        assert process.stdout.read().strip() == str(tmp_path)


def test_what_a_killed_caller_left_is_swept_and_nothing_else(storage):
    code = 'box = jailer.Sandbox(storage="disk", user="root"); box.run("mkdir -m 0 a; chown 7 a"); print(box.id, flush=True); time.sleep(60)'
    with jailer.Sandbox(storage="disk") as live, caller(code) as process:
        left = process.stdout.readline().strip()
        process.send_signal(signal.SIGKILL)
        process.wait()
        assert sorted(os.listdir(storage)) == sorted([left, live.id])
        with caller('jailer.run("true", storage="disk")'):
            pass
        assert os.listdir(storage) == [live.id]


def test_the_storage_folder_is_private_and_out_of_sight(tmp_path, monkeypatch):
    with pytest.raises(jailer.PolicyError, match="JAILER_STORAGE"):
        jailer.run("true", storage="disk", read_only=[tmp_path])
    tmp_path.chmod(0o755)
    monkeypatch.setenv("JAILER_STORAGE", str(tmp_path))
    with pytest.raises(jailer.SetupError, match="holds other files"):
        jailer.run("true", storage="disk")


def test_storage_in_memory_is_refused(tmp_path):
    code = f"""
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", {str(tmp_path)!r}], check=True)
        try:
            jailer.run("true", storage="disk")
        except jailer.UnsupportedError as error:
            print(error)
    """
    assert "lies in memory" in in_own_mounts(code)


def test_deleting_stops_if_a_folder_is_moved(tmp_path, monkeypatch):
    for path in ("tree/a/b", "b"):
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "file").touch()
    unlink_files = trees._unlink_files

    def move_up(folder):
        if os.readlink(f"/proc/self/fd/{folder}").endswith("tree/a/b"):
            (tmp_path / "tree/a/b").rename(tmp_path / "moved")
        return unlink_files(folder)

    monkeypatch.setattr(trees, "_unlink_files", move_up)
    with pytest.raises(OSError, match="moved"):
        remove_tree(str(tmp_path / "tree"))
    assert (tmp_path / "b/file").exists()


def test_measuring_and_deleting_follow_no_link(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/a").write_bytes(bytes(1 << 20))
    (tree := tmp_path / "tree").mkdir()
    (tree / "link").symlink_to("../kept")
    (tree / "a").write_bytes(os.urandom(1 << 16))
    (tree / "b").hardlink_to(tree / "a")
    folder = os.open(tree, os.O_RDONLY)
    assert tree_size(folder) == (64 + 2) << 10
    os.close(folder)
    remove_tree(str(tree))
    assert not tree.exists() and (tmp_path / "kept/a").exists()
