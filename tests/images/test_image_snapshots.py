"""A snapshot resumes on the image or rootfs that its jail had, and cannot choose another."""

import re
import shutil

import pytest
from images.image_building import Layout, file, root_of, tar

import jailer
from jailer._images.store import open_image
from jailer._images.upkeep import list_images, remove_image
from jailer._workspace.snapshot import Root, save


@pytest.fixture
def publish(layout, programs):
    return lambda text, to=layout: to.write(programs, tar(file("which", text)))


@pytest.fixture
def saved(publish, tmp_path):
    with jailer.Sandbox(image=publish("first")) as box:
        box.write_file("/workspace/work", "done")
        box.snapshot(tmp_path / "saved")
    return tmp_path / "saved"


def seen(snapshot, **options):
    with jailer.Sandbox(snapshot=snapshot, **options) as box:
        return box.run(["cat", "/which", "/workspace/work"], check=True).stdout


def test_the_same_image_although_its_name_has_moved_or_gone(saved, publish):
    assert seen(saved) == "firstdone"
    open_image(name := publish("second")).close()
    with jailer.Sandbox(snapshot=saved, image=name) as box:
        box.snapshot(saved)  # the second generation knows the name too
    assert seen(saved, image=name) == "firstdone"
    remove_image(name)
    with jailer.Pool(1, snapshot=saved) as pool:
        assert pool.run(["cat", "/which"]).stdout == "first"
    (kept,) = list_images()
    assert remove_image(kept.name).names == [kept.digest] and list_images() == []


def test_a_store_without_the_image(saved, publish, layout, image_store):
    shutil.rmtree(image_store)
    with pytest.raises(jailer.PolicyError, match=re.escape(f"pass image='{layout.path}'")):
        seen(saved)
    assert not image_store.exists()
    with pytest.raises(jailer.PolicyError, match="is now sha256"):
        seen(saved, image=publish("second"))
    assert seen(saved, image=publish("first")) == "firstdone"


def test_the_caller_may_name_another_image(saved, publish, tmp_path):
    assert seen(saved, image=publish("other", Layout(tmp_path / "other"))) == "otherdone"


def test_a_rootfs_must_be_given_again(publish, tmp_path):
    with open_image(publish("root")) as image:
        root = root_of(image)
    with jailer.Sandbox(rootfs=root) as box:
        box.write_file("/workspace/work", "done")
        box.snapshot(tmp_path / "saved")
    with pytest.raises(jailer.PolicyError, match=re.escape(f"pass rootfs='{root}'")):
        seen(tmp_path / "saved")
    assert seen(tmp_path / "saved", rootfs=root) == "rootdone"


def test_a_written_name_is_neither_opened_nor_pulled(publish, scripted, tmp_path):
    asked = []
    address = scripted(lambda request, body: asked.append(request.path))
    with open_image(stored := publish("private")) as image:
        digest = image.digest
    for root, message in [
        (Root(f"{address}/app:1", digest), f"pass image='{address}/app@{digest}'"),
        (Root(stored, digest), "starts no pull"),
        (Root(stored, None), "pass rootfs="),
    ]:
        save(tmp_path / "written", workspace=None, changes=None, folders={}, root=root)
        with pytest.raises(jailer.PolicyError, match=re.escape(message)):
            seen(tmp_path / "written")
    remove_image(stored)
    with pytest.raises(jailer.PolicyError, match="a digest alone"):
        open_image(digest)
    assert asked == []


@pytest.mark.parametrize(
    "root", [("a", "/layout"), ("a", "app:1"), ("", None), (1, None), ("a" * 5000, None)]
)
def test_a_malformed_root(tmp_path, root):
    with pytest.raises(jailer.JailerError, match="heading of its index is malformed"):
        save(tmp_path / "written", workspace=None, changes=None, folders={}, root=Root(*root))
