"""Images that are made here: their names, the caches of builds, and saving them."""

import json
import os
import subprocess
import sys
import tempfile

import pytest
from images.image_building import contents, file, left_in, root_of, tar
from images.image_fixtures import need, skopeo_copy
from interrupts import interrupted

import jailer
from jailer._base.errors import PolicyError, SetupError
from jailer._cli import main
from jailer._host.stored_ids import stored_ids
from jailer._images.derive import cache_folder, cached_step, derive, name_image, remember_step
from jailer._images.pack import pack
from jailer._images.store import open_image
from jailer._images.upkeep import disk_usage, list_images, prune, remove_image


def writing(*entries):
    return lambda out: os.write(out, tar(*entries))


@pytest.fixture
def base(layout):
    with open_image(layout.write(tar(file("a", "1"), file("old")), settings={"Cmd": ["x"]})) as image:
        yield image


@pytest.fixture
def app(base):
    with derive(base, base.config, writing(file("b", "2", uid=5), file(".wh.old")), "a step") as image:
        return name_image(image, "localhost/app:1")


def test_an_image_without_a_name_runs_and_lasts_while_it_is_held(image_store, programs):
    with derive(None, {}, lambda out: os.write(out, programs), "") as first:
        image = derive(first, {"config": {"Env": ["A=1"]}}, None, "ENV A=1")
    with image:
        assert [listed.name for listed in list_images()] == [None]
        assert jailer.run("echo $A", image=image.digest).stdout == "1\n"
        assert [step.get("empty_layer") for step in image.config["history"]] == [None, True]
    assert list_images() == left_in(image_store) == []
    with pytest.raises(PolicyError, match="has none with this digest"):
        open_image(image.digest)


@pytest.mark.parametrize("name", ["app", "app:1", "localhost/app"])
def test_a_name_needs_no_network_and_outlasts_the_base(base, layout, name):
    with derive(base, base.config, writing(file("b", "2")), "") as image:
        digest = name_image(image, name)
    base.close()
    remove_image(str(layout.path))
    with open_image(name) as image:
        assert (image.digest, contents(root_of(image))) == (digest, {"a": "1", "old": "", "b": "2"})


@pytest.mark.parametrize(
    "name", ["./app", "app.tar", "App", "", "sha256:" + "0" * 64, "a@sha256:" + "0" * 64]
)
def test_bad_names(base, name):
    with pytest.raises(PolicyError, match="name must be"):
        name_image(base, name)


def test_a_failed_step_leaves_nothing(image_store):
    def failing(out):
        raise FileNotFoundError("the writer's own")

    for error, config, write in [
        (FileNotFoundError, {}, failing),
        (SetupError, {}, writing(file("../out"))),
        (SetupError, {"config": {"Env": 5}}, writing(file("a"))),
    ]:
        with pytest.raises(error):
            derive(None, config, write, "")
        assert left_in(image_store) == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupt_leaves_a_sound_store(image_store):
    def work():
        with derive(None, {}, writing(file("a", "1")), "") as image:
            image.view(None)
            name_image(image, "app")

    def forget():
        for listed in list_images():
            with open_image(listed.name) as image:
                assert contents(root_of(image)) == {"a": "1"}
            remove_image(listed.name)

    for place in interrupted(work, before=forget, sample=20):
        forget()
        assert left_in(image_store) == [], place


def test_a_prune_takes_the_caches_but_not_what_is_named_or_in_use(image_store, capsys):
    ids = stored_ids(several=True)
    assert cached_step("key") is None
    with derive(None, {}, writing(file("big", bytes(2_000_000))), "") as step:
        remember_step("key", step)
    with cache_folder("idle", ids, owner=(5, 5), mode=0o700) as idle:
        assert os.stat(idle).st_uid == ids.outside(5, 5)[0]
    assert main(["image", "list"]) == 0
    shown = capsys.readouterr()
    assert (len(shown.out.splitlines()), "the store takes 2" in shown.err.replace("1.9", "2")) == (1, True)
    with cached_step("key") as again:
        assert again.digest == step.digest
    with derive(None, {}, writing(file("a")), "") as image:
        name_image(image, "app")
    with cache_folder("busy", ids) as busy:
        assert main(["image", "prune"]) == 0
        assert (os.path.isdir(busy), os.path.isdir(idle), cached_step("key")) == (True, False, None)
    assert disk_usage() < 500_000 and [listed.name for listed in list_images()] == ["app:latest"]
    remove_image("app")
    prune()
    assert left_in(image_store) == []


def test_skopeo_and_jailer_read_a_saved_image(app, tmp_path, monkeypatch):
    assert main(["image", "save", "localhost/app:1", "-o", f"{tmp_path}/app.tar"]) == 0
    skopeo_copy(f"oci-archive:{tmp_path}/app.tar:localhost/app:1", f"docker-archive:{tmp_path}/docker.tar")
    monkeypatch.setenv("JAILER_IMAGE_STORE", str(tmp_path / "second"))
    with open_image(f"{tmp_path}/app.tar") as ours, open_image(f"{tmp_path}/docker.tar") as theirs:
        assert contents(root_of(ours)) == contents(root_of(theirs)) == {"a": "1", "b": "2"}
        assert (ours.digest, theirs.config["config"]["Cmd"]) == (app, ["x"])


def test_podman_loads_a_saved_image(base, tmp_path):
    if os.geteuid():
        pytest.skip("only root can run podman without an account and subordinate ids")
    need("podman")
    (tmp_path / "upper").mkdir()
    with open(tmp_path / "upper/sparse", "wb") as sparse:
        os.pwrite(sparse.fileno(), b"end", 3_000_000)
    upper = os.open(tmp_path / "upper", os.O_PATH)
    with derive(base, base.config, lambda out: pack(upper, out, ids=None), "") as image:
        name_image(image, "app:1")
    os.close(upper)
    assert main(["image", "save", "app:1", f"{tmp_path}/app.tar"]) == 0
    places = [f"--{place}={tmp_path}/{place}" for place in ("root", "tmpdir", "network-config-dir")]
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # podman refuses a long runroot
        podman = ["podman", *places, f"--runroot={short}", "--storage-driver=vfs", "--events-backend=none"]
        podman += ["--cgroup-manager=cgroupfs"]
        subprocess.run([*podman, "load", "-qi", tmp_path / "app.tar"], check=True)
        (seen,) = json.loads(subprocess.check_output([*podman, "image", "inspect", "app:1"]))
    assert (seen["Id"], seen["Digest"], seen["RepoTags"]) == (image.id, image.digest, ["localhost/app:1"])
    assert [path.read_bytes() for path in tmp_path.glob("root/vfs/dir/*/sparse")] == [
        bytes(3_000_000) + b"end"
    ]


def test_saving_to_stdout_but_not_to_a_terminal(app, tmp_path, capsysbinary, monkeypatch):
    assert main(["image", "save", app, f"{tmp_path}/app.tar"]) == main(["image", "save", app]) == 0
    assert capsysbinary.readouterr().out == (tmp_path / "app.tar").read_bytes()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["image", "save", app]) != 0
    assert capsysbinary.readouterr().out == b""


def test_a_failed_save_leaves_the_old_file(app, image_store, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "app.tar").write_text("old")
    for data in image_store.glob("v2/blobs/*/data"):
        data.write_bytes(bytes(data.stat().st_size))
    assert main(["image", "save", app, f"{out}/app.tar"]) != 0
    assert (contents(out), "missing or damaged" in capsys.readouterr().err) == ({"app.tar": "old"}, True)
    assert main(["image", "save", app, f"{out}/no/app.tar"]) != 0
    assert f"cannot write {out}/no/app.tar" in capsys.readouterr().err
