"""Files in and out, as the jail's user and within its limits."""

import errno
import os
import stat
import zipfile

import pytest
from probes import out

import jailer
from jailer._jail import files


def test_write_and_read(box):
    box.write_file("a/b/c.txt", "é\r\n")
    box.write_file("/tmp/big", big := os.urandom(7 << 20))
    box.write_file("empty", b"")
    assert (box.read_file("a/b/c.txt"), box.read_file("/tmp/big", text=False)) == ("é\r\n", big)
    assert out(box.run("stat -c '%U %a %s' a a/b/c.txt empty")).split("\n")[1:] == [
        "sandbox 644 4",
        "sandbox 644 0",
    ]
    assert box.list_files() == ["a", "empty"] and box.list_files("a", recursive=True) == ["b", "b/c.txt"]


def test_a_write_keeps_the_files_mode(box):
    box.run("echo old old >a; chmod 700 a")
    box.write_file("a", "new")
    assert out(box.run("stat -c %a a; cat a")) == "700\nnew"


def test_failures_are_the_builtin_errors():
    with jailer.Sandbox(disk="1M", file_size="2M") as box:
        box.run("mkfifo fifo; mkdir folder; echo abc >closed; chmod 0 closed; echo abc >open")
        for call, error in [
            (lambda: box.read_file("missing"), errno.ENOENT),
            (lambda: box.read_file("folder"), errno.EISDIR),
            (lambda: box.read_file("closed"), errno.EACCES),
            (lambda: box.read_file("fifo"), errno.EINVAL),
            (lambda: box.read_file("/dev/zero"), errno.EINVAL),
            (lambda: box.read_file("open", max_size=3), errno.EFBIG),
            (lambda: box.read_file("/proc/1/environ"), errno.EACCES),
            (lambda: box.read_file("/proc/self/mem"), errno.EACCES),
            (lambda: box.list_files("open"), errno.ENOTDIR),
            (lambda: box.write_file("fifo", "x"), errno.ENXIO),
            (lambda: box.write_file("folder", "x"), errno.EISDIR),
            (lambda: box.write_file("closed", "x"), errno.EACCES),
            (lambda: box.write_file("/usr/x", "x"), errno.EROFS),
            (lambda: box.write_file("/tmp/large", bytes(3 << 20)), errno.EFBIG),
            (lambda: box.write_file("large", bytes(3 << 19)), errno.ENOSPC),
        ]:
            with pytest.raises(OSError) as caught:
                call()
            assert caught.value.errno == error and caught.value.filename.startswith("/")


def test_a_planted_link_leads_nowhere_outside(box, tmp_path):
    (tmp_path / "secret").write_text("canary")
    box.run(f"ln -s {tmp_path}/secret file; ln -s {tmp_path} folder; mkdir out; cp -P file folder out")
    for call in (
        box.read_file,
        lambda path: box.write_file(path, "x"),
        lambda path: box.download(path, tmp_path / "d"),
    ):
        for path in ("file", "folder/secret"):
            with pytest.raises(FileNotFoundError):
                call(path)
    assert box.run("true", collect=["file", "*", "folder/*", "**/secret"]).files == {}
    box.download("out", tmp_path / "copy")
    assert (tmp_path / "copy/file").is_symlink() and (tmp_path / "secret").read_text() == "canary"


def test_upload_and_download_keep_modes_and_links(box, tmp_path):
    source = tmp_path / "source"
    (source / "sub").mkdir(parents=True)
    (source / "sub/run").write_text("#!/bin/sh\necho ran")
    (source / "sub/run").chmod(0o750)
    (source / "link").symlink_to("sub/run")
    box.upload(source)
    box.upload(source / "sub/run", "/tmp/bin/")
    box.upload(source, "other")
    assert (
        out(box.run("source/link; /tmp/bin/run; other/sub/run; chmod u+s source/sub/run")) == "ran\nran\nran"
    )
    box.download("source", tmp_path / "back")
    box.download("source/sub/run", tmp_path / "one")
    for path in (tmp_path / "back/sub/run", tmp_path / "one"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o750 and path.stat().st_uid == os.geteuid()
    assert os.readlink(tmp_path / "back/link") == "sub/run"
    with pytest.raises(FileNotFoundError):
        box.upload(tmp_path / "missing", "new/x")


def test_files_and_collect(tmp_path):
    (tmp_path / "tool").write_text(
        "#!/bin/sh\nmkdir -p o/d; cat a d/b >o/d/c.txt; touch o/e.txt o/f.png /tmp/g"
    )
    (tmp_path / "tool").chmod(0o755)
    given = {"tool": tmp_path / "tool", "a": "text ", "d/b": b"bytes"}
    result = jailer.run(
        ["./tool"], files=given, collect=["o/**/*.txt", "*/*.png", "/tmp/g", "missing", "no/*"]
    )
    assert result.files == {"o/d/c.txt": b"text bytes", "o/e.txt": b"", "o/f.png": b"", "/tmp/g": b""}


def test_files_are_collected_after_a_timeout_too():
    assert jailer.run("echo a >a; sleep 9", timeout=0.3, collect=["a"]).files == {"a": b"a\n"}


def test_collect_is_bounded(monkeypatch):
    monkeypatch.setattr(files, "MAX_COLLECTED_FILES", 50)
    result = jailer.run("mkfifo a; truncate -s 1T b; touch c{1..60}", collect=["a", "*"])
    assert len(result.files) == 48 and [denial.target for denial in result.denials] == ["collect"]


def test_a_venv_takes_a_local_wheel_and_leaves_the_callers_alone(tmp_path):
    wheel = tmp_path / "tiny-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "def main(): print('tiny')")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr(
            "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.0.dist-info/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    with jailer.Sandbox(venv=True, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) as box:
        assert (
            out(box.run(f"pip install -q --no-index {wheel.name} && tiny", files={wheel.name: wheel}))
            == "tiny"
        )
        assert "1 passed" in out(box.run("pytest -q", files={"test_a.py": "def test(): import tiny"}))
        box.snapshot(tmp_path / "snapshot")
    assert "No module named 'tiny'" in jailer.run_python("import tiny").stderr
    with jailer.Sandbox(snapshot=tmp_path / "snapshot") as box:
        assert out(box.run_python("import tiny, pytest; tiny.main()")) == "tiny"
