"""A store of version 1 opens. store-version-1.tar.gz is one that release 0.1.0 wrote."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from images.image_building import contents, file, left_in, root_of, tar

import jailer
from jailer._cli import main
from jailer._images.derive import derive, name_image
from jailer._images.names import stamp_of
from jailer._images.pull import pull_image
from jailer._images.reading import ImageTree
from jailer._images.store import open_image, open_stored
from jailer._images.upkeep import list_images, prune, remove_image

NAME = "images.test/app:1"
DIGEST = "sha256:3c9d82402e40f2c91b7c12e67be6e28057f9660950c740f6a55d8c27ed468a4f"
FILES = {"app": "/", "app/tool": "#!/bin/sh\n", "etc": "/", "etc/motd": "hi", "link": "-> etc", "twin": "hi"}


def install(store, *names, digest=DIGEST) -> Path:
    """The sample, under these names: a record's own name depends on the machine. Returns its root folder."""
    store.mkdir(mode=0o700)
    subprocess.run(
        ["tar", "-xf", Path(__file__).with_name("store-version-1.tar.gz"), "-C", store], check=True
    )
    (sample,) = store.glob("v1/names/*")
    record = json.loads(sample.read_text())
    sample.unlink()
    for name in names:
        key = hashlib.sha256(f"{os.uname().machine} {name}".encode()).hexdigest()
        sample.with_name(key).write_text(json.dumps(record | {"name": name, "digest": digest}))
    return store / "v1/images" / record["id"] / "rootfs"


@pytest.mark.parametrize("asked", [NAME, DIGEST])
def test_names_and_digests_open_offline(image_store, asked):
    install(image_store, NAME, "other:1")
    (image_store / "v3").mkdir()
    listed = [(NAME, DIGEST, 12), ("other:1", DIGEST, 12)]
    assert list_images() == listed
    with open_image(asked) as image:
        assert (image.digest, image.env, image.working_dir) == (DIGEST, {"A": "1", "PATH": "/bin"}, "/app")
        assert contents(root_of(image)) == FILES
        tree = ImageTree(image)
        assert (tree.entry("twin").inode, tree.entry("twin").uid) == (tree.entry("etc/motd").inode, 0)
    assert list_images() == listed and (image_store / "v3").exists()


def test_the_old_copy_stays_until_a_prune_or_a_removal(image_store):
    old = install(image_store, NAME)
    prune()
    open_image(NAME).close()
    assert list_images() and contents(old) == FILES
    prune()
    assert not old.exists() and contents(root_of(open_stored(NAME))) == FILES


@pytest.mark.parametrize("opened", [False, True])
def test_a_removal_covers_both_versions(image_store, opened):
    install(image_store, NAME)
    if opened:
        open_image(NAME).close()
    assert remove_image(NAME) == ([NAME], False)
    assert (open_stored(NAME), left_in(image_store), list(image_store.glob("v1/*/*"))) == (None, [], [])


def test_a_name_that_was_given_anew_does_not_come_back(image_store):
    install(image_store, NAME)
    with derive(None, {}, None, "") as image:
        digest = name_image(image, NAME)
    assert [listed.digest for listed in list_images()] == [digest]
    remove_image(digest)
    assert open_stored(NAME) is None


def test_root_jails_and_snapshots(image_store, programs, tmp_path):
    def fresh(*names):
        shutil.rmtree(image_store, ignore_errors=True)
        root = install(image_store, *names)
        (root / "tmp").mkdir()
        subprocess.run(["tar", "-xC", root], input=programs, check=True)

    fresh(NAME)
    result = jailer.run(
        "echo $A >>/twin; cat /twin; ls -dn tool /tmp", image=NAME, user="root", writable_root=True
    )
    words = [line.split()[:3:2] for line in result.stdout.splitlines()]
    assert words == [["hi1"], ["drwxrwxrwt", "0"], ["-rwxr-xr-x", "0"]]
    with open_image(NAME) as image:
        assert ImageTree(image).entry("tmp").mode & 0o7777 == 0o1777
    assert jailer.run("cat /twin", image=NAME).stdout == "hi"
    with jailer.Sandbox(image=NAME) as box:
        box.snapshot(tmp_path / "saved")
    prune()
    remove_image(DIGEST)
    fresh(DIGEST)
    with jailer.Sandbox(snapshot=tmp_path / "saved") as box:
        assert box.run("cat /twin").stdout == "hi"


def test_building_on_it_and_saving(image_store, tmp_path):
    install(image_store, NAME)
    with (
        open_image(NAME) as old,
        derive(old, old.config, lambda out: os.write(out, tar(file("b"))), "") as new,
    ):
        assert main(["image", "save", new.digest, f"{tmp_path}/new.tar"]) == 0
    with open_image(f"{tmp_path}/new.tar") as image:
        assert (contents(root_of(image)), image.working_dir) == (FILES | {"b": ""}, "/app")


def test_a_new_pull_brings_the_true_owners_to_the_digest_too(image_store, layout):
    manifest = layout.image(tar(file("twin", uid=5)))
    install(image_store, manifest["digest"], digest=manifest["digest"])
    open_image(manifest["digest"]).close()
    pull_image(layout.publish(latest=manifest)).close()
    with open_image(manifest["digest"]) as image:
        assert ImageTree(image).entry("twin").uid == 5


@pytest.mark.parametrize("has_blobs", [True, False])
def test_a_layout_that_is_at_hand_gives_the_true_owners(image_store, layout, has_blobs):
    path = layout.write(tar(file("twin", uid=5)))
    install(image_store, path)
    (record,) = image_store.glob("v1/names/*")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"stamp": stamp_of(path)}))
    if not has_blobs:
        shutil.rmtree(layout.path / "blobs")
    with open_image(path, flat=False) as image:
        assert ImageTree(image).entry("twin").uid == (5 if has_blobs else 0)
