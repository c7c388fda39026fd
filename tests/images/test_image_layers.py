"""What layers do to the tree, and what they cannot do."""

import os
import random
import stat
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pytest
from images.image_building import (
    TIME,
    contents,
    describe,
    entry,
    file,
    folder,
    gzipped,
    hardlink,
    left_in,
    root_of,
    symlink,
    tar,
    walk,
)
from images.image_fixtures import need

from jailer._base.errors import SetupError, UnsupportedError
from jailer._images.store import open_image


@pytest.fixture
def unpack(layout):
    def run(*layers, **options) -> Path:
        data = [layer if isinstance(layer, bytes) else tar(*layer) for layer in layers]
        with open_image(layout.write(*data, **options)) as image:
            return root_of(image)

    return run


@pytest.fixture
def refused(unpack, image_store):
    def run(message, *layers, **options):
        with pytest.raises(SetupError, match=message):
            unpack(*layers, **options)
        assert left_in(image_store) == []

    return run


@pytest.fixture
def outside(tmp_path):
    """A folder beside the store, which must come through untouched."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "canary").write_text("alive")
    (path / "canary").chmod(0o600)

    def state():
        return contents(path), path.stat().st_ctime_ns, (path / "canary").stat().st_ctime_ns

    before = state()
    yield path
    assert state() == before


LOWER = [folder("d"), file("d/old", "1"), folder("d/sub"), file("d/sub/old", "2"), file("f", "3")]
UNCHANGED = {"d": "/", "d/old": "1", "d/sub": "/", "d/sub/old": "2", "f": "3"}
ONLY_NEW = {"d": "/", "d/sub": "/", "d/sub/new": "4", "f": "3"}


@pytest.mark.parametrize(
    ("upper", "expected"),
    [
        ([file(".wh.d")], {"f": "3"}),
        ([file(".wh.missing"), file("no/such/.wh.folder"), file("f/.wh.below")], UNCHANGED),
        ([file("d/.wh..wh..opq")], {"d": "/", "f": "3"}),
        ([file("d/.wh..wh..opq"), file("d/sub/new", "4")], ONLY_NEW),
        ([file("d/sub/new", "4"), file("d/.wh..wh..opq")], ONLY_NEW),
        ([file("d/sub/new", "4"), file(".wh.d")], ONLY_NEW),
        ([file("f", "4"), file(".wh.f")], UNCHANGED | {"f": "4"}),
        ([file(".wh..wh..opq"), file("g", "4")], {"g": "4"}),
        ([file("d", "4"), folder("f")], {"d": "4", "f": "/"}),
        ([folder("d"), folder("./"), file(".wh..wh.plnk/1")], UNCHANGED),
        ([entry("d", tarfile.CHRTYPE), entry("f", tarfile.FIFOTYPE), hardlink("g", "d")], {}),
        ([hardlink("g", "/f"), file("f", "4")], UNCHANGED | {"f": "4", "g": "3"}),
        ([hardlink("f", "./f")], UNCHANGED),
        ([symlink("l", "/d/sub"), file("l/new", "4")], UNCHANGED | {"l": "-> /d/sub", "d/sub/new": "4"}),
    ],
)
def test_an_upper_layer(unpack, upper, expected):
    assert contents(unpack(LOWER, upper)) == expected


def test_a_whiteout_of_a_link_spares_its_target(unpack):
    assert contents(unpack([*LOWER, symlink("l", "d")], [file(".wh.l")])) == UNCHANGED


def test_random_layers_give_the_tree_that_umoci_gives(unpack, layout, tmp_path):
    need("umoci")
    chance = random.Random(7)
    for attempt in range(12):
        layers = []
        for _ in range(4):
            entries = []
            for top in chance.sample("abcd", 3):
                if chance.random() < 0.3:
                    entries.append(chance.choice([file(f".wh.{top}"), file(top, "x"), symlink(top, "none")]))
                    continue
                inner = [file(f"{top}/{name}", str(chance.random())) for name in chance.sample("pqrs", 2)]
                inner.insert(chance.randrange(3), file(f"{top}/.wh.{chance.choice(['.wh..opq', *'pqrs'])}"))
                entries += [folder(top), *inner]
            layers.append(entries)
        ours, theirs = unpack(*layers), tmp_path / f"umoci-{attempt}"
        subprocess.run(
            ["umoci", "raw", "unpack", "--rootless", "--image", f"{layout.path}:latest", theirs], check=True
        )
        assert describe(ours) == describe(theirs)


def test_everything_is_open_to_others_and_nothing_is_special(unpack, image_store):
    marks = {"SCHILY.xattr.user.overlay.opaque": "y", "SCHILY.xattr.trusted.overlay.redirect": "/x"}
    previous = os.umask(0o077)
    try:
        root = unpack(
            [
                folder("closed", mode=0, pax_headers=marks),
                file("closed/secret", mode=0, uid=5),
                file("implied/su", mode=0o6710),
                folder("tmp", mode=0o3777),
                entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
            ]
        )
    finally:
        os.umask(previous)
    modes = {str(path.relative_to(root)): stat.filemode(path.lstat().st_mode) for path in [root, *walk(root)]}
    assert modes == {
        **dict.fromkeys([".", "closed", "implied", "tmp"], "drwxr-xr-x"),
        "closed/secret": "-rw-r--r--",
        "implied/su": "-rwxr-xr-x",
    }
    assert not [name for name in os.listxattr(root / "closed") if "overlay" in name]
    assert (root / "closed/secret").stat().st_uid == os.geteuid()
    assert stat.S_IMODE(image_store.stat().st_mode) == 0o700


def test_times_are_kept_and_absurd_ones_dropped(unpack):
    root = unpack(
        [*LOWER, file("far", mtime=1e30), file("nan", pax_headers={"mtime": "nan"})], [file("d/new")]
    )
    assert [(root / name).stat().st_mtime for name in ("d", "d/old", "far", "nan")] == [TIME, TIME, 0, 0]


def test_odd_names_are_kept(unpack):
    names = ["é" * 100, "not-utf8-\udcff", "line\nbreak", "back\\slash", "..."]
    assert set(os.listdir(unpack([file(name) for name in names]))) == set(names)


@pytest.mark.parametrize("climb", ["", "../" * 40])
def test_links_lead_nowhere_but_into_the_image(unpack, outside, climb):
    way_out = f"{climb}{outside}"
    root = unpack(
        [symlink("out", way_out), symlink("final", f"{way_out}/canary"), symlink("dir", way_out)],
        [
            file("out/.wh.canary"),
            file("out/.wh..wh..opq"),
            file("out/new", "1"),
            file(f"{outside}/absolute", "2"),
        ],
        [hardlink("twin", "final"), file("final", "3"), folder("dir")],
    )
    assert contents(root / outside.relative_to("/")) == {"new": "1", "absolute": "2"}
    assert (root / "final").read_text() == "3"
    assert (root / "twin").is_symlink()


def test_a_folder_swapped_for_a_link_is_looked_up_again(unpack, outside):
    root = unpack([file("d/a"), symlink("d", outside), file("d/canary", "mine")])
    assert (root / outside.relative_to("/") / "canary").read_text() == "mine"


def test_hard_links_cannot_reach_out(refused, outside):
    refused("no file in the image", [hardlink("h", outside / "canary")])
    refused("no file in the image", [symlink("out", outside), hardlink("h", "out/canary")])
    refused("neither", [hardlink("h", "../../../../../../outside/canary")])


def test_dot_dot_is_refused(refused, outside):
    refused("neither", [file("../../../../../../outside/canary", "dead")])
    refused("neither", [folder("..")])


@pytest.mark.parametrize(
    ("message", "entries"),
    [
        ("names no file", [file(".wh...")]),
        ("names no file", [file(".wh..")]),
        ("names no file", [file("d/.wh.")]),
        ("replace the root", [symlink(".", "x")]),
        ("Too many levels", [symlink("a", "b"), symlink("b", "a"), file("a/x")]),
        ("Not a directory", [file("f"), file("f/x")]),
        ("too long", [file("n" * 300)]),
        ("NUL", [file("x", pax_headers={"path": "a\0b"})]),
        ("NUL", [entry("x", tarfile.SYMTYPE, pax_headers={"linkpath": "a\0b"})]),
        ("unknown type", [entry("x", b"Z")]),
        ("no file in the image", [folder("d"), hardlink("h", "d")]),
        ("deeper than the limit", [file("d/" * 129 + "f")]),
        ("header is larger", [file("x", pax_headers={"comment": "c" * 200_000})]),
        ("negative size", [file("x", pax_headers={"size": "-512"})]),
    ],
)
def test_bad_entries(refused, message, entries):
    refused(message, entries)


def test_damaged_layers(refused):
    sound = tar(file("a", "1"), file("b", "x" * 2000))
    refused("header is damaged", sound[:1024] + b"!" + sound[1025:])
    refused("middle of a file", sound[:2000])
    refused("not a sound tar", b"hello" * 200)
    refused("gzip data is damaged", sound, compress=lambda data: gzipped(data)[:-20])


def test_layers_without_padding_or_without_anything(unpack):
    assert contents(unpack(b"", tar(), tar(file("a", "1"))[:513], tar(file("b", "2"))[:1024])) == {
        "a": "1",
        "b": "2",
    }


def test_zstd_in_several_frames_and_no_compression(unpack):
    zstd = pytest.importorskip("backports.zstd")
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi"

    def frames(data):
        return skippable + zstd.compress(data[:700]) + skippable + zstd.compress(data[700:]) + skippable

    assert contents(unpack(LOWER, compress=frames)) == UNCHANGED
    assert contents(unpack([file("plain", "1")], compress=bytes)) == {"plain": "1"}


def test_zstd_without_the_extra(unpack, monkeypatch):
    monkeypatch.setitem(sys.modules, "backports", None)
    with pytest.raises(UnsupportedError, match=r"jailer\[images\]"):
        unpack(LOWER, compress=lambda data: b"\x28\xb5\x2f\xfd")


def test_limits_count_all_layers(refused, unpack, monkeypatch):
    monkeypatch.setenv("JAILER_IMAGE_MAX_SIZE", "1M")
    monkeypatch.setenv("JAILER_IMAGE_MAX_ENTRIES", "10")
    refused("JAILER_IMAGE_MAX_SIZE", [file("a", bytes(600_000))], [file("a", bytes(600_001))])
    refused("JAILER_IMAGE_MAX_SIZE", tar() + bytes(2_000_000))
    refused("JAILER_IMAGE_MAX_ENTRIES", [file(f"a{n}") for n in range(6)], [file(f"b{n}") for n in range(5)])
    refused("JAILER_IMAGE_MAX_ENTRIES", [file("d/" * 10 + "f")])
    refused("256 layers", *[b""] * 257)
    assert len(contents(unpack([file(f"a{n}") for n in range(10)]))) == 10


def test_sparse_files_are_filled_and_counted(refused, unpack, tmp_path, monkeypatch):
    with open(tmp_path / "sparse", "wb") as sparse:
        sparse.seek(3_000_000)
        sparse.write(b"end")
    layer = subprocess.check_output(["tar", "-cS", "--format=pax", "-C", tmp_path, "sparse"])
    with monkeypatch.context() as patch:
        patch.setenv("JAILER_IMAGE_MAX_SIZE", "1M")
        refused("JAILER_IMAGE_MAX_SIZE", layer)
    assert (unpack(layer) / "sparse").read_bytes() == bytes(3_000_000) + b"end"


def test_neither_files_nor_headers_are_held_in_memory(layout):
    notes = [file(f"f{n}", pax_headers={"comment": "c" * 50_000}) for n in range(300)]
    path = layout.write(tar(file("big", bytes(30_000_000)), *notes))
    tracemalloc.start()
    try:
        open_image(path).close()
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
