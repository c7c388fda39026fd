"""An overlay's upper layer becomes a tar file, and comes back."""

import io
import os
import socket
import stat
import subprocess
import tarfile
import tempfile

import pytest
from host import has_subordinate_ids
from images.image_building import CAPABILITY, contents, file, folder, hardlink, symlink, tar, with_attributes

from jailer._base.errors import SetupError
from jailer._host.stored_ids import stored_ids
from jailer._host.trees import remove_tree
from jailer._images.pack import pack, unpack_layer
from jailer._images.store import open_image


@pytest.fixture
def upper(tmp_path):
    (path := tmp_path / "upper").mkdir()
    yield path
    remove_tree(str(path))


def packed(path, ids=None, **options) -> bytes:
    top = os.open(path, os.O_PATH)
    try:
        with tempfile.TemporaryFile() as out:
            pack(top, out.fileno(), ids=ids, **options)
            out.seek(0)
            return out.read()
    finally:
        os.close(top)


def unpacked(data, path, ids, **options):
    with tempfile.TemporaryFile() as source:
        source.write(data)
        source.seek(0)
        unpack_layer(source.fileno(), str(path), ids=ids, **options)


def members(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {member.name: member for member in archive}


def test_deletions_links_and_what_is_left_out(upper, tmp_path, monkeypatch):
    for name in ("opaque", "tmp", "run"):
        (upper / name).mkdir()
        (upper / name / "x").write_text("1")
    os.setxattr(upper / "opaque", "user.overlay.opaque", b"y")
    os.setxattr(upper / "opaque/x", "user.overlay.origin", b"")
    os.mknod(upper / "gone", stat.S_IFCHR, 0)
    os.link(upper / "gone", upper / "gone-too")  # as overlayfs makes them
    os.link(upper / "opaque/x", upper / "twin")
    os.symlink(tmp_path, upper / "out")
    os.mkfifo(upper / "pipe")
    monkeypatch.chdir(upper)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    found = members(data := packed(upper, stored_ids(several=False), leave_out=["/tmp/*", "/run"]))
    assert " ".join(found) == ".wh.gone .wh.gone-too opaque opaque/.wh..wh..opq opaque/x out pipe tmp twin"
    assert (found["twin"].linkname, found["out"].linkname) == ("opaque/x", str(tmp_path))
    assert b"overlay" not in data


def test_a_range_of_ids_makes_the_round_trip(upper, layout):
    if os.geteuid() and not has_subordinate_ids():
        pytest.skip("only root can own files as others where there are no subordinate ids")
    ids, attributes = stored_ids(several=True), {"security.capability": CAPABILITY, "user.a": b"\xff\0"}
    ping = file("d/ping", "x", mode=0o4500, uid=5, gid=6, **with_attributes(attributes))
    ping[0].pax_headers["mtime"] = "1600000000.123456789"
    with open_image(layout.write(tar(folder("d", 0o700, uid=7), file("old"))), flat=False) as image:
        unpacked(tar(ping, file(".wh.old")), upper, ids, lowers=image.view(ids).paths)
    found = members(data := packed(upper, ids))
    assert {name: (item.uid, item.gid, item.mode) for name, item in found.items()} == {
        "d": (7, 0, 0o700),
        "d/ping": (5, 6, 0o4500),
        ".wh.old": (0, 0, 0),
    }
    assert found["d/ping"].pax_headers.items() >= ping[0].pax_headers.items()
    assert packed(upper, ids) == data


def test_with_one_id_the_lower_layers_give_owners_and_modes_back(upper, layout):
    ids, capable = stored_ids(several=False), with_attributes({"security.capability": CAPABILITY})
    owned = [file(name, mode=0o4111, uid=5, gid=6, **capable) for name in ("same", "written", "chmod")]
    with open_image(layout.write(tar(*owned)), flat=False) as image:
        lowers = image.view(ids).paths
        subprocess.run(["cp", "-a", f"{lowers[0]}/.", upper], check=True)
        os.utime(upper / "written")
        (upper / "chmod").chmod(0)
        (upper / "new").touch(0o600)
        os.setxattr(upper / "new", "user.jailer.true", b"1 0 0 4755 ")
        found = members(packed(upper, ids, lowers=lowers, new_owner=(8, 9)))
    assert {
        name: (item.uid, item.gid, item.mode, "SCHILY.xattr.security.capability" in item.pax_headers)
        for name, item in found.items()
    } == {
        "same": (5, 6, 0o4111, True),
        "written": (5, 6, 0o4111, False),
        "chmod": (5, 6, 0, False),
        "new": (8, 9, 0o600, False),
    }


@pytest.mark.parametrize("places", [[], [0], [70_000, 5_000_000, 5_010_000], [19_999_999]])
def test_holes_take_no_room(upper, tmp_path, places):
    name = "é" * 120
    with open(upper / name, "wb") as sparse:
        sparse.truncate(20_000_000)
        for place in places:
            os.pwrite(sparse.fileno(), b"x", place)
    (upper / "ü").write_text("after")
    data = packed(upper)
    assert len(data) < 100_000
    unpacked(data, tmp_path / "ours", stored_ids(several=False))
    (tmp_path / "gnu").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "gnu"], input=data, check=True, capture_output=True)
    assert contents(tmp_path / "ours") == contents(tmp_path / "gnu") == contents(upper)


@pytest.mark.parametrize("change", ["link", "pipe", "shorter", "longer"])
def test_a_file_that_changes_meanwhile(upper, tmp_path, monkeypatch, change):
    (tmp_path / "secret").write_text("of the host")
    (victim := upper / "a").write_text("12345")
    (upper / "b").write_text("after")
    hook = "lstat" if change in ("link", "pipe") else "fstat"
    original, inode = getattr(os, hook), victim.stat().st_ino

    def then_change(*arguments, **options):
        status = original(*arguments, **options)
        if status.st_ino == inode:
            monkeypatch.setattr(os, hook, original)
            if hook == "lstat":
                victim.unlink()
                victim.symlink_to(tmp_path / "secret") if change == "link" else os.mkfifo(victim)
            else:
                victim.write_text("1" if change == "shorter" else "1" * 5000)
        return status

    monkeypatch.setattr(os, hook, then_change)
    found = members(data := packed(upper))
    assert getattr(os, hook) is original and b"of the host" not in data
    sizes = {"link": {}, "pipe": {"a": 0}}.get(change, {"a": 5})
    assert {name: item.size for name, item in found.items()} == sizes | {"b": 5}


@pytest.mark.parametrize(
    ("message", "script"),
    [
        ("means a deletion", "touch .wh.etc"),
        ("128 folders deep", "mkdir -p " + "d/" * 129),
        ("over 4095 bytes", "mkdir -p " + ("d" * 200 + "/") * 21),
        ("JAILER_IMAGE_MAX_SIZE", "truncate -s 2M a"),
        ("JAILER_IMAGE_MAX_ENTRIES", "touch $(seq 201)"),
    ],
    ids=lambda value: value[:22],
)
def test_a_tree_that_no_image_can_hold(upper, monkeypatch, message, script):
    monkeypatch.setenv("JAILER_IMAGE_MAX_SIZE", "1M")
    monkeypatch.setenv("JAILER_IMAGE_MAX_ENTRIES", "200")
    subprocess.run(["sh", "-c", script], cwd=upper, check=True)
    with pytest.raises(SetupError, match=message):
        packed(upper)


def test_an_upper_layer_never_shares_a_file_with_the_store(upper, layout, tmp_path):
    ids = stored_ids(several=False)
    with open_image(layout.write(tar(file("f", "1"), symlink("out", tmp_path))), flat=False) as image:
        lowers = image.view(ids).paths
        with pytest.raises(SetupError, match="no file in the layer"):
            unpacked(tar(file("out/escaped"), hardlink("h", "f")), upper, ids, lowers=lowers)
    assert (os.stat(f"{lowers[0]}/f").st_nlink, (tmp_path / "escaped").exists()) == (1, False)
