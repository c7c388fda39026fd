"""Layers are stored once, and each view gives them the owners that its jail needs."""

import errno
import io
import os
import random
import shutil
import stat
import struct
import tarfile
from pathlib import Path

import pytest
from host import has_subordinate_ids
from images.image_building import (
    CAPABILITY,
    TIME,
    Layout,
    contents,
    describe,
    entry,
    file,
    folder,
    hardlink,
    left_in,
    merged,
    root_of,
    symlink,
    tar,
    with_attributes,
)

import jailer
from jailer._base.errors import SetupError, UnsupportedError
from jailer._host.as_owner import as_owner
from jailer._host.stored_ids import stored_ids
from jailer._images import views
from jailer._images.blobs import read_layer
from jailer._images.bounds import Budget
from jailer._images.pull import no_progress, pull_image
from jailer._images.reading import ImageTree
from jailer._images.stack import Stack
from jailer._images.store import open_image
from jailer._images.unpack import Tree
from jailer._images.upkeep import list_images, remove_image

OWNED = tar(
    folder("closed", mode=0o2000, uid=7, gid=8, **with_attributes({"user.on": b"folder"})),
    file("closed/secret", "s", mode=0, uid=5, gid=6),
    file("su", mode=0o6711),
    file("ping", mode=0o555, **with_attributes({"security.capability": CAPABILITY, "user.a": b"\xff\0"})),
    file("far", uid=70_000, gid=70_001),
    entry("pipe", tarfile.FIFOTYPE, mode=0o620),
)
ABOVE = tar(file("closed/new", uid=9))


@pytest.fixture
def several():
    if os.geteuid() and not has_subordinate_ids():
        pytest.skip("only root can own files as others where there are no subordinate ids")
    return stored_ids(several=True)


def on_disk(path, ids):
    status = as_owner(os.lstat, path)
    return *ids.inside(status.st_uid, status.st_gid), stat.S_IMODE(status.st_mode)


def test_a_range_has_the_true_owners_modes_and_capabilities(layout, several, image_store):
    with open_image(layout.write(OWNED, ABOVE), flat=False) as image:
        upper, lower = image.view(several).paths
        found = {name: on_disk(f"{lower}/{name}", several) for name in ("closed/secret", "su", "far", "pipe")}
        assert found == {
            "closed/secret": (5, 6, 0),
            "su": (0, 0, 0o6711),
            "far": (65534, 65534, 0o644),
            "pipe": (0, 0, 0o620),
        }
        assert on_disk(f"{upper}/closed", several) == (7, 8, 0o2000)
        assert as_owner(os.getxattr, f"{upper}/closed", "user.on") == b"folder"
        assert os.getxattr(f"{lower}/ping", "user.a") == b"\xff\0"
        root = struct.pack("<I", several.outside(0, 0)[0])
        assert os.getxattr(f"{lower}/ping", "security.capability") == b"\1\0\0\3" + CAPABILITY[4:] + root
    assert os.listdir(image_store / "v2/views") == [several.name]
    remove_image(str(layout.path))
    assert left_in(image_store) == []


def test_one_id_can_read_everything_and_gains_no_right(layout):
    ids = stored_ids(several=False)
    with open_image(layout.write(OWNED)) as image:
        (layer,) = image.view(ids).paths
    found = {name: on_disk(f"{layer}/{name}", ids) for name in ("closed", "closed/secret", "su")}
    assert found == {"closed": (0, 0, 0o2700), "closed/secret": (0, 0, 0o400), "su": (0, 0, 0o711)}
    assert "security.capability" not in os.listxattr(f"{layer}/ping")


@pytest.mark.parametrize("one_id", [False, True])
def test_the_merged_tree_is_read_with_its_true_owners(layout, monkeypatch, one_id):
    if one_id:
        monkeypatch.setattr("jailer._images.reading.roots_ids", lambda: None)
    links = tar(
        symlink("up", "../../closed"), symlink("loop", "loop"), file(".wh.far"), hardlink("twin", "su")
    )
    with open_image(layout.write(OWNED, ABOVE, links), flat=False) as image:
        tree = ImageTree(image)
        found = {item.path: (stat.filemode(item.mode), item.uid, item.gid) for item in tree.walk("/")}
        assert found == {
            "/closed": ("d-----S---", 7, 8),
            "/closed/new": ("-rw-r--r--", 9, 0),
            "/closed/secret": ("----------", 5, 6),
            "/loop": ("lrwxrwxrwx", 0, 0),
            "/ping": ("-r-xr-xr-x", 0, 0),
            "/pipe": ("prw--w----", 0, 0),
            "/su": ("-rws--s--x", 0, 0),
            "/twin": ("-rws--s--x", 0, 0),
            "/up": ("lrwxrwxrwx", 0, 0),
        }
        assert tree.entry("ping").attributes == {"security.capability": CAPABILITY, "user.a": b"\xff\0"}
        assert tree.entry("su").inode == tree.entry("twin").inode
        assert (tree.resolve("/up/no/such"), tree.entry("far")) == ("/closed/no/such", None)
        with tree.open("up/secret") as secret:
            assert secret.read() == b"s"
        for path, number in {"loop": errno.ELOOP, "su/x": errno.ENOTDIR, "pipe": errno.EINVAL}.items():
            with pytest.raises(OSError, match=os.strerror(number)):
                tree.open(path)


@pytest.mark.parametrize("ranged", [False, True])
def test_a_layer_cannot_speak_to_overlayfs(layout, ranged):
    names = ("user.overlay.opaque", "trusted.overlay.opaque", "user.jailer.true", "security.other")
    upper = tar(
        folder("d", **with_attributes(dict.fromkeys(names, b"y"))),
        entry("d/hides-nothing", tarfile.CHRTYPE),
        entry("d/null", tarfile.CHRTYPE, devmajor=1, devminor=3),
    )
    with open_image(layout.write(tar(file("d/old")), upper), flat=False) as image:
        top = image.view(stored_ids(several=ranged)).paths[0]
    assert (set(os.listxattr(f"{top}/d")) & set(names), os.listdir(f"{top}/d")) == (set(), [])


def test_images_share_layers_and_a_layer_goes_with_its_last_image(layout, tmp_path, image_store):
    base, extra = tar(file("base", "1")), tar(file("extra", "2"))
    first, other = layout.write(base, extra), Layout(tmp_path / "other")
    second = other.write(base, tar(file("more")), extra)
    for shared in other.layers[::2]:
        other.blob_path(shared["digest"]).unlink()
    with open_image(first) as one, open_image(second) as two:
        assert len(set(one.view(None).layers) & set(two.view(None).layers)) == 1
    assert [len(os.listdir(image_store / "v2" / part)) for part in ("blobs", "views/flat")] == [3, 4]
    remove_image(second)
    assert [len(os.listdir(image_store / "v2" / part)) for part in ("blobs", "views/flat")] == [2, 2]
    with open_image(first) as one:
        assert contents(root_of(one)) == {"base": "1", "extra": "2"}


def test_a_pull_keeps_the_layers_that_it_reuses_from_a_sweep(layout, tmp_path):
    base = tar(file("base", "1"))
    open_image(first := layout.write(base)).close()

    def remove_meanwhile(label, size):
        remove_image(first)
        return no_progress(label, size)

    with pull_image(Layout(tmp_path / "other").write(base, tar(file("a", "2"))), remove_meanwhile) as image:
        assert contents(root_of(image)) == {"base": "1", "a": "2"}


def test_shared_layers_count_towards_the_limits(layout, tmp_path, monkeypatch):
    base = tar(*(file(f"a{n}") for n in range(6)))
    open_image(layout.write(base)).close()
    monkeypatch.setenv("JAILER_IMAGE_MAX_ENTRIES", "10")
    for flat in (False, True):
        with pytest.raises(SetupError, match="JAILER_IMAGE_MAX_ENTRIES"):
            open_image(Layout(tmp_path / "other").write(base, base), flat=flat)


def test_a_pull_without_a_view_still_verifies(layout, image_store):
    wrong = {"type": "layers", "diff_ids": ["sha256:" + "0" * 64]}
    with pytest.raises(SetupError, match="does not match its digest"):
        open_image(layout.write(tar(file("a")), rootfs=wrong), flat=False)
    assert left_in(image_store) == []


@pytest.mark.parametrize("ranged", [False, True])
def test_a_view_that_cannot_be_unpacked_leaves_nothing(layout, image_store, ranged):
    image = open_image(layout.write(OWNED, tar(hardlink("h", "none"))), flat=False)
    with image, pytest.raises(SetupError, match=r"layer 2 of 2.*no file in the image"):
        image.view(stored_ids(several=ranged))
    assert [*image_store.glob("v2/views/*/*"), *image_store.glob("v2/work/*")] == []


def test_a_blob_that_changed_on_disk_is_pulled_again(layout, image_store):
    with open_image(path := layout.write(tar(file("a", "1")), compress=bytes), flat=False) as image:
        (data,) = image_store.glob("v2/blobs/*/data")
        data.write_bytes(tar(file("a", "2")))
        with pytest.raises(SetupError, match="missing or damaged: pull"):
            image.view(None)
        pull_image(path).close()
        assert contents(root_of(image)) == {"a": "1"}


def test_an_image_without_layers(layout):
    with open_image(layout.write()) as image:
        top, layers = image.view(None)
        assert (stat.S_IMODE(os.stat(top).st_mode), layers, list_images()[0].size) == (0o755, (), 0)


def test_a_folder_keeps_its_time_under_a_layer_that_does_not_list_it(layout):
    with open_image(layout.write(tar(folder("a"), folder("a/b")), tar(file("a/b/c")))) as image:
        assert [Path(image.view(None).paths[0], name).stat().st_mtime for name in ("a", "a/b")] == [TIME] * 2


def test_lookups_in_many_layers_are_counted(layout, monkeypatch):
    monkeypatch.setattr("jailer._images.bounds._FREE_STEPS", 100)
    lowers = [tar(file(f"a/{n}")) for n in range(20)]
    link = symlink("l", "a/" + "0d/../" * 12)
    probes = tar(link, *[file("l/none/.wh.x")] * 1500)
    with pytest.raises(SetupError, match="take more work"):
        open_image(layout.write(tar(folder("a/0d")), *lowers, probes))


def refusing(*arguments, **options):
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


@pytest.mark.parametrize("lacking", ["mknod", "setxattr"])
def test_a_filesystem_that_cannot_hold_layers_gets_merged_trees(layout, programs, monkeypatch, lacking):
    path = layout.write(programs, tar(file("d/old")), tar(file("d/.wh.old"), file("d/new")))
    with monkeypatch.context() as patch:
        patch.setattr(os, lacking, refusing)
        with open_image(path) as image:
            assert len(image.view(None).layers) == 1
            if lacking == "setxattr":
                with pytest.raises(UnsupportedError, match=r"no extended attributes.*JAILER_IMAGE_STORE"):
                    image.view(stored_ids(several=False))
    list_images()
    assert jailer.run(["ls", "/d"], image=path).stdout == "new\n"


@pytest.mark.parametrize("count", [views.MAX_STACKED, 256])
def test_a_jail_starts_from_many_layers(layout, programs, count):
    path = layout.write(programs, *(tar(file(f"d/{n}")) for n in range(1, count)))
    assert len(jailer.run(["ls", "/d"], image=path).stdout.split()) == count - 1


def random_layers(chance):
    def path():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    def whiteout(name):
        return file(f"{path()[:-1]}.wh.{name}")

    makers = [
        *[lambda: folder(path()), lambda: file(path(), str(chance.random()))] * 2,
        lambda: whiteout(chance.choice("abc")),
        lambda: whiteout(".wh..opq"),
        lambda: symlink(path(), chance.choice(["/", "../", ""]) + path()),
        lambda: hardlink(path(), path()),
    ]
    return [[chance.choice(makers)() for _ in range(6)] for _ in range(4)]


def test_stacked_layers_give_the_tree_that_merged_ones_give(tmp_path):
    """An entry that the merged tree refuses is left out, so that every attempt is compared."""

    def applied(place, entries, lowers=()):
        place.mkdir(parents=True, exist_ok=True)
        tree = Tree(str(place), budget := Budget(), None, Stack(lowers, None))
        read_layer(io.BytesIO(tar(*entries)), None, None, budget, tree.apply)

    def without_times(root):
        return {name: details[:-1] for name, details in describe(root).items()}

    chance = random.Random(15)
    for attempt in range(25):
        layers, top = random_layers(chance), tmp_path / str(attempt)
        while True:
            try:
                for layer in layers:
                    applied(top / "merged", layer)
                break
            except SetupError as error:
                layer.remove(next(item for item in layer if repr(item[0].name) in str(error)))
                shutil.rmtree(top)
        stack = []
        for number, layer in enumerate(layers):
            applied(top / str(number), layer, stack)
            stack.insert(0, str(top / str(number)))
        assert without_times(merged(stack, top)) == without_times(top / "merged"), [
            [(info.name, info.type, info.linkname) for info, _ in layer] for layer in layers
        ]


def test_the_kernel_shows_what_the_layers_mean(layout, programs):
    lower = tar(
        file("t/gone"), file("t/opaque/old"), file("t/again/old"), symlink("t/l", "opaque"), file("t/f")
    )
    upper = tar(
        *(file("t/.wh.gone"), file("t/l/new"), file("t/opaque/.wh..wh..opq"), file("t/.wh.again")),
        *(folder("t/again"), file("t/fresh/.wh.never"), folder("t/fresh"), hardlink("t/h", "t/f")),
    )
    result = jailer.run("ls -A /t /t/opaque /t/again /t/fresh", image=layout.write(programs, lower, upper))
    assert (
        " ".join(result.stdout.split()) == "/t: again f fresh h l opaque /t/again: /t/fresh: /t/opaque: new"
    )
