"""A KeyboardInterrupt at any line of loading, pulling or removing an image leaves a sound store."""

import contextlib
import fcntl
import os
import shutil
import stat
from pathlib import Path

import pytest
from images.image_building import contents, file, gzipped, hardlink, left_in, root_of, symlink, tar
from interrupts import interrupted

from jailer._base.errors import PolicyError
from jailer._images.pull import pull_image
from jailer._images.store import open_image, open_stored
from jailer._images.upkeep import remove_image

LAYERS = (
    tar(file("d/old"), symlink("l", "d")),
    tar(file("l/a", "1"), file("d/.wh..wh..opq"), hardlink("h", "d/a")),
)
EXPECTED = {"d": "/", "d/a": "1", "h": "1", "l": "-> d"}
# A file that is closed by being collected is not lost.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def open_files():
    """But for sockets, since the test's own registry has some."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(path.stat().st_mode):
                found.append(os.readlink(path))
    return sorted(found)


def try_each_line(call, store, name, expected, before):
    def checked():
        try:
            call()
        except KeyboardInterrupt as place:  # an interactive Python keeps the traceback, and all that it holds
            assert list(store.glob("v2/work/*")) == [], place
            for path in store.glob("v2/images/*"):
                folder = os.open(path, os.O_RDONLY)
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.close(folder)
            raise

    usual = open_files()
    for place in interrupted(checked, before=before, sample=20):
        assert open_files() == usual, place
        names, images = (list(store.glob(f"v2/{part}/*")) for part in ("names", "images"))
        assert len(names) == len(images) <= 1, place
        if names:
            with open_stored(name) as image:
                assert contents(root_of(image)) == expected, place


@pytest.mark.parametrize("kind", ["layout", "archive", "registry"])
def test_bringing_an_image_into_the_store(layout, image_store, tmp_path, request, kind):
    name, expected = layout.write(*LAYERS), EXPECTED
    if kind == "archive":
        files = [path for path in layout.path.rglob("*") if path.is_file()]
        data = tar(*(file(str(path.relative_to(layout.path)), path.read_bytes()) for path in files))
        Path(name := f"{tmp_path}/saved.tgz").write_bytes(gzipped(data))
    elif kind == "registry":
        pytest.importorskip("oras.defaults", reason="needs jailer[images]")
        scripted = request.getfixturevalue("scripted")
        name, expected = f"{scripted(lambda *_: False)}/app:1", scripted.expected

    def empty():
        shutil.rmtree(image_store, ignore_errors=True)

    try_each_line(lambda: open_image(name).close(), image_store, name, expected, empty)


def test_pulling_an_image_that_is_stored(layout, image_store):
    name = layout.write(*LAYERS)
    try_each_line(lambda: pull_image(name).close(), image_store, name, EXPECTED, lambda: None)
    assert open_stored(name)


def test_removing(layout, image_store):
    name = layout.write(*LAYERS)
    try_each_line(lambda: remove_image(name), image_store, name, EXPECTED, lambda: open_image(name).close())
    with contextlib.suppress(PolicyError):
        remove_image(name)
    assert left_in(image_store) == []
