"""The store over time, under several processes, and through the command line."""

import argparse
import contextlib
import json
import os
import pty
import shutil
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from images.image_building import Layout, contents, file, left_in, root_of, tar

import jailer
from jailer._base.errors import PolicyError, SetupError
from jailer._cli.image import add_parser
from jailer._images.folders import Folders
from jailer._images.pull import pull_image
from jailer._images.store import open_image
from jailer._images.upkeep import list_images, remove_image

ONE, TWO = tar(file("a", "1")), tar(file("b", "2"))

PAUSED_PULL = """
import contextlib, sys
from jailer._images.pull import pull_image
def progress(label, size):
    if label.startswith("layer 2"):
        print("ready", flush=True)
        sys.stdin.readline()
    return contextlib.nullcontext(lambda count: None)
pull_image(sys.argv[1], progress)
"""
HOLDER = """
import sys
from jailer._images.store import open_image
image = open_image(sys.argv[1])
print("ready", flush=True)
sys.stdin.readline()
"""


@contextlib.contextmanager
def running(code, *arguments):
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        cwd=Path(jailer.__file__).parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def entries(store, part):
    return os.listdir(store / "v2" / part)


def command(*arguments):
    parser = argparse.ArgumentParser()
    add_parser(parser.add_subparsers())
    args = parser.parse_args(["image", *arguments])
    return args.handler(args)


def test_a_stored_image_needs_no_blob_and_no_heavy_module(layout):
    path = layout.write(ONE)
    open_image(path).close()
    shutil.rmtree(layout.path / "blobs")
    report = "print(sorted({'tarfile', 'requests', 'oras', 'jailer._images.pull'} & set(sys.modules)))"
    with running(HOLDER + report, path) as process:
        assert process.communicate("\n")[0] == "[]\n"


def test_the_place_of_the_store(image_store, monkeypatch):
    monkeypatch.delenv("JAILER_IMAGE_STORE")
    monkeypatch.setenv("HOME", "/home/someone")
    for data, expected in (("/data", "/data"), ("relative", "/home/someone/.local/share")):
        monkeypatch.setenv("XDG_DATA_HOME", data)
        assert Folders().top == f"{expected}/jailer/images"


def test_the_store_is_closed_to_others_but_a_foreign_folder_is_left_alone(layout, image_store):
    path = layout.write(ONE)
    open_image(path).close()
    image_store.chmod(0o755)
    open_image(path).close()
    assert image_store.stat().st_mode & 0o777 == 0o700
    image_store.chmod(0o755)
    (image_store / "notes.txt").touch()
    with pytest.raises(SetupError, match="must have mode 700"):
        open_image(path)
    assert image_store.stat().st_mode & 0o777 == 0o755


def test_another_users_store_is_refused(layout, monkeypatch):
    path = layout.write(ONE)
    open_image(path).close()
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(SetupError, match="another user"):
        open_image(path)


def test_a_rewritten_layout_replaces_its_image_once_that_is_free(layout, image_store):
    with open_image(layout.write(ONE)) as old, open_image(layout.write(TWO)) as new:
        assert (contents(root_of(old)), contents(root_of(new))) == ({"a": "1"}, {"b": "2"})
    assert len(list_images()) == len(entries(image_store, "images")) == 1


def test_two_names_share_one_tree(layout, tmp_path):
    first, second = layout.write(ONE), Layout(tmp_path / "other").write(ONE, compress=bytes)
    with open_image(first) as one, open_image(second) as two:
        assert one.view(None) == two.view(None)
    assert remove_image(first) == ([first], False)
    assert contents(two.view(None).paths[0]) == {"a": "1"}


def test_removal_waits_for_the_last_close(layout):
    path = layout.write(ONE)
    first, second = open_image(path), open_image(path)
    assert remove_image(path).in_use
    first.close()
    first.close()
    assert [image.name for image in list_images()] == [None]
    assert contents(root_of(second)) == {"a": "1"}
    (layer,) = second.view(None).paths
    second.close()
    assert list_images() == []
    assert not os.path.exists(layer)


def test_removal_waits_for_the_death_of_another_process(layout):
    path = layout.write(ONE)
    with running(HOLDER, path):
        assert remove_image(path).in_use
    assert list_images() == []


def test_a_killed_pull_publishes_nothing_and_is_swept(layout, image_store):
    path = layout.write(ONE, TWO)
    with running(PAUSED_PULL, path):
        assert list_images() == []
        assert list(image_store.glob("v2/work/*/*/a")), "a live pull was swept"
    assert list_images() == entries(image_store, "work") == []
    with open_image(path) as image:
        assert contents(root_of(image)) == {"a": "1", "b": "2"}


def test_ctrl_c_leaves_nothing(layout, image_store):
    def interrupt(label, size):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pull_image(layout.write(ONE), interrupt)
    assert left_in(image_store) == []


@pytest.mark.parametrize("first_dies", [False, True])
def test_concurrent_pulls_unpack_once(layout, image_store, first_dies):
    path = layout.write(ONE, TWO)
    unpacked = []

    def pull():
        def note(label, size):
            unpacked.append(label)
            return contextlib.nullcontext(lambda count: None)

        with pull_image(path, note) as image:
            return contents(root_of(image))

    with ThreadPoolExecutor(4) as threads, running(PAUSED_PULL, path) as first:
        waiting = [threads.submit(pull) for _ in range(4)]
        with pytest.raises(TimeoutError):
            waiting[0].result(timeout=0.3)
        if first_dies:
            first.kill()
        first.communicate("\n")
        assert [future.result() for future in waiting] == [{"a": "1", "b": "2"}] * 4
    assert len(unpacked) == (2 if first_dies else 0)
    assert entries(image_store, "work") == []


def test_opening_while_removing_always_gives_a_whole_image(layout):
    path = layout.write(ONE)
    descriptors = len(os.listdir("/proc/self/fd"))

    def churn(_):
        for _ in range(8):
            with open_image(path) as image:
                with contextlib.suppress(PolicyError):
                    remove_image(path)
                assert contents(root_of(image)) == {"a": "1"}
            list_images()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize(
    "victim",
    ["names/*", "images/*/image.json", "images/*/view-flat", "images/*", "views/*/*", "views/*", "blobs/*"],
)
def test_a_damaged_store_mends_itself(layout, image_store, victim):
    path = layout.write(ONE)
    open_image(path).close()
    (damaged,) = image_store.glob(f"v2/{victim}")
    shutil.rmtree(damaged) if damaged.is_dir() else damaged.write_text("")
    with open_image(path) as image:
        assert contents(root_of(image)) == {"a": "1"}


def test_pull_list_and_remove(layout, image_store, capsys, monkeypatch):
    assert command("list") == 0
    assert not image_store.exists()
    capsys.readouterr()
    manifest = layout.image(ONE)
    path, digest = layout.publish(latest=manifest), manifest["digest"]
    monkeypatch.chdir(layout.path.parent)
    assert command("pull", "./layout") == 0
    assert capsys.readouterr() == (f"{digest}\n", "")
    command("list")
    assert capsys.readouterr().out.split() == ["NAME", "DIGEST", "SIZE", path, digest[:19], "1B"]
    command("list", "--json")
    assert json.loads(capsys.readouterr().out)["images"] == [{"name": path, "digest": digest, "size": 1}]
    command("remove", digest[:19])
    assert capsys.readouterr().out == f"removed {path}\n"
    assert entries(image_store, "images") == []
    with pytest.raises(PolicyError, match="no stored image"):
        command("remove", "./layout")


def test_a_terminal_gets_bars(layout, monkeypatch):
    pytest.importorskip("tqdm")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        command("pull", layout.write(ONE, TWO))
    shown = b""
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert b"layer 2 of 2: 100%" in shown
