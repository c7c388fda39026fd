"""Small images that ask for much time or memory. Work is counted in system calls, not by a clock."""

import gzip
import json
import os
import random
import subprocess
import tarfile
import tracemalloc

import pytest
from images.image_building import (
    INDEX,
    contents,
    entry,
    file,
    folder,
    gzipped,
    hardlink,
    left_in,
    root_of,
    symlink,
    tar,
)

from jailer._base.errors import JailerError, SetupError
from jailer._images.store import open_image

ONE = tar(file("a", "1"))


def unpack(name):
    with open_image(str(name)) as image:
        return root_of(image)


def raw(*entries):
    """A layer of exactly these headers, which tarfile would not write."""
    return b"".join(info.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512) for info, data in entries)


def pax(data, kind=tarfile.XHDTYPE):
    return entry("pax", kind, data)


def peak_of(call):
    tracemalloc.start()
    try:
        with pytest.raises(JailerError) as caught:
            call()
        assert len(str(caught.value)) < 2500
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("whiteout", ["d/.wh..wh..opq", ".wh.d", ".wh..wh..opq", "link/.wh..wh..opq"])
def test_repeated_whiteouts_take_linear_time(layout, monkeypatch, whiteout):
    calls, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda *given, **more: calls.append(1) or lstat(*given, **more))
    pairs = [item for n in range(200) for item in (file(f"d/sub/{n}"), file(whiteout))]
    root = unpack(layout.write(tar(file("d/sub/old")), tar(symlink("link", "d"), *pairs)))
    assert len(calls) < 10 * len(pairs)
    assert len(os.listdir(root / "d/sub")) == 200


def test_each_layer_may_empty_a_folder_again(layout):
    layers = [tar(file(f"d/{n}"), file("d/.wh..wh..opq")) for n in range(3)]
    assert contents(unpack(layout.write(*layers))) == {"d": "/", "d/2": ""}


CHAIN = [folder("a"), file("a/f"), *(symlink(f"l{n}", "a/../" * 800 + f"l{n + 1}") for n in range(9))]
CHAIN.append(symlink("l9", "a"))
RECORD = b"6 a=b\n"


@pytest.mark.parametrize(
    ("message", "layer"),
    [
        ("symbolic links take more work", lambda: tar(*CHAIN, *(file(f"l{n % 2}/f") for n in range(10)))),
        ("symbolic links take more work", lambda: tar(*CHAIN, *[hardlink("h", "l0/f")] * 10)),
        ("symbolic links take more work", lambda: tar(*CHAIN, *[file("l0/.wh.x")] * 10)),
        (
            "no entry lists take more work",
            lambda: tar(*[file("d/" * 120 + "f"), symlink("d", "x"), folder("d")] * 80),
        ),
        ("deeper than the limit", lambda: tar(symlink("l", "."), file("l/" * 2000 + ".wh.f"))),
        ("damaged pax record", lambda: raw(pax(b"1" * 120_000), file("f"))),
        ("damaged pax record", lambda: raw(pax(b"2 " * 5000 + b"=\n"), file("f"))),
        ("headers take more work", lambda: tar(file("f", pax_headers={"comment": "1" * 20_000}))),
        ("headers take more work", lambda: raw(pax(RECORD + b"\0" + b"1" * 20_000), file("f"))),
        ("headers take more work", lambda: raw(*[pax(RECORD * 20_000, tarfile.XGLTYPE), file("f")] * 4)),
        ("8 extended headers", lambda: raw(*[pax(RECORD)] * 80, file("f"))),
        (
            "header is larger",
            lambda: raw(entry("name", tarfile.GNUTYPE_LONGNAME, b"a" * 1_300_000), file("f")),
        ),
        (
            "sparse files take",
            lambda: tar(*[file("f", pax_headers={"GNU.sparse.map": "0," * 59_999 + "0"})] * 3),
        ),
        ("out of order", lambda: tar(file("f", "ab", pax_headers={"GNU.sparse.map": "1,1,0,1"}))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_costly_layers_are_refused(layout, image_store, message, layer):
    with pytest.raises(SetupError, match=message):
        unpack(layout.write(layer()))
    assert left_in(image_store) == []


def test_ordinary_entries_earn_the_work_that_they_need(layout, monkeypatch):
    monkeypatch.setattr("jailer._images.bounds._FREE_STEPS", 100)
    notes = {"atime": "1.5", "ctime": "1.5", "SCHILY.xattr.user.a": "b"}
    files = [file(f"lib/{n}/unlisted/{'n' * 120}", "x", pax_headers=notes) for n in range(300)]

    def by_entry(data):  # as eStargz does
        return b"".join(gzipped(data[at : at + 1024]) for at in range(0, len(data), 1024))

    root = unpack(layout.write(tar(symlink("lib", "usr/share/../lib"), *files), compress=by_entry))
    assert len(os.listdir(root / "usr/lib")) == 300


@pytest.mark.parametrize("kind", ["gzip", "zstd"])
def test_empty_frames_are_counted(layout, kind):
    compress = gzip.compress if kind == "gzip" else pytest.importorskip("backports.zstd").compress
    with pytest.raises(SetupError, match=f"{kind} frames take more work"):
        unpack(layout.write(ONE, compress=lambda data: compress(b"") * 60_000 + compress(data)))


def test_a_long_gzip_name_and_padding(layout):
    def swollen(data):
        plain = gzipped(data)
        return plain[:3] + b"\x08" + plain[4:10] + b"n" * 10_000_000 + b"\0" + plain[10:] + bytes(10_000_000)

    assert contents(unpack(layout.write(ONE, compress=swollen))) == {"a": "1"}


def test_a_zstd_window_over_128_megabytes_is_refused(layout):
    pytest.importorskip("backports.zstd")

    def frame(exponent):  # one last block, stored as it is
        start = b"\x28\xb5\x2f\xfd\0" + bytes([(exponent - 10) << 3])
        return lambda data: start + (len(data) << 3 | 1).to_bytes(3, "little") + data

    with pytest.raises(SetupError, match="too much memory"):
        unpack(layout.write(ONE, compress=frame(31)))
    assert contents(unpack(layout.write(ONE, compress=frame(27)))) == {"a": "1"}


@pytest.mark.parametrize(
    "options", ["--format=gnu", *(f"--format=pax --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
)
def test_each_format_of_a_sparse_file(layout, tmp_path, options):
    with open(tmp_path / "sparse", "wb") as sparse:
        for number in range(40):
            sparse.seek(number * 40_000 + 9000)
            sparse.write(b"%d" % number)
        sparse.truncate(2_000_000)
    layer = subprocess.check_output(["tar", "-cS", *options.split(), "-C", tmp_path, "sparse", "docker"])
    assert (unpack(layout.write(layer)) / "sparse").read_bytes() == (tmp_path / "sparse").read_bytes()


def test_holes_are_not_written(layout):
    hollow = file("f", "x", pax_headers={"GNU.sparse.map": "5,1", "GNU.sparse.realsize": str(100 << 20)})
    status = (unpack(layout.write(tar(hollow))) / "f").stat()
    assert status.st_size == 100 << 20 and status.st_blocks < 100


@pytest.mark.parametrize(
    ("message", "text", "megabytes"),
    [
        ("larger than the limit", lambda: " " * 40_000_000, 12),
        ("100000 lists and objects", lambda: "[" + "[]," * 1_000_000 + "0]", 12),
        ("is malformed", lambda: "[" + '"abcdefghijklmnopqr",' * 199_000 + "0]", 40),
    ],
    ids=["long", "lists", "strings"],
)
def test_the_memory_for_a_document(layout, message, text, megabytes):
    path = layout.publish(latest=layout.blob(text().encode(), INDEX))
    said, peak = peak_of(lambda: unpack(path))
    assert message in said and peak < megabytes << 20


def test_a_document_at_any_depth_gives_a_clear_error(layout):
    for depth in range(900, 1000, 2):
        (layout.path / "index.json").write_text("[" * depth + "]" * depth)
        with pytest.raises(SetupError, match=r"index\.json is"):
            unpack(layout.path)


def test_nested_indexes_have_an_end(layout):
    top = layout.image(ONE)
    for _ in range(40):
        top = layout.document(INDEX, manifests=[top])
    with pytest.raises(SetupError, match="nested more than 4 deep"):
        unpack(layout.publish(latest=top))


@pytest.mark.parametrize(
    ("message", "manifest", "members"),
    [
        ("256 layers", {"Config": "c", "Layers": ["loop"] * 2560}, 0),
        ("10000 names", {"RepoTags": ["a"] * 100_000}, 0),
        ("over 10000 files", {}, 100_000),
    ],
)
def test_the_counts_in_an_archive(image_store, tmp_path, message, manifest, members):
    start = raw(file("manifest.json", json.dumps([manifest])), symlink("loop", "loop"))
    (tmp_path / "saved.tar").write_bytes(start + raw(file("f")) * members)
    with pytest.raises(SetupError, match=message):
        unpack(tmp_path / "saved.tar")


def test_a_layer_with_changed_bytes_unpacks_or_gives_a_clear_error(layout):
    chance = random.Random(14)
    sparse = {"GNU.sparse.map": "2,1,7,1", "GNU.sparse.realsize": "9", "size": "2", "mtime": "1.5"}
    sound = tar(file("s", "ab", pax_headers=sparse), symlink("l" * 120, "t" * 120), hardlink("h", "s"))
    places = [at for at, byte in enumerate(sound) if byte and at // 512 in (1, 5)]  # the pax records
    refused = 0
    for _ in range(60):
        layer = bytearray(sound)
        layer[chance.choice(places)] = chance.choice(b"-09,= \n\0\xff")
        try:
            unpack(layout.write(bytes(layer)))
        except SetupError:
            refused += 1
    assert 0 < refused < 60
