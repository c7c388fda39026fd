"""Names, layouts, archives and their documents."""

import json
import lzma
import os
import subprocess
from pathlib import Path

import pytest
from images import debian_image
from images.image_building import (
    ARCHITECTURE,
    INDEX,
    MANIFEST,
    configuration,
    contents,
    describe,
    digest,
    file,
    gzipped,
    left_in,
    root_of,
    symlink,
    tar,
    walk,
)
from images.image_fixtures import need, skopeo_copy

from jailer._base.errors import PolicyError, SetupError, UnsupportedError
from jailer._images.store import open_image
from jailer._policy.converters import optional_image
from jailer._policy.image_reference import check_reference, parse_reference
from jailer._policy.values import Origin

ONE, TWO = tar(file("a", "1")), tar(file("a", "2"))
PIN = "sha256:" + "0" * 64


def read(name) -> dict:
    with open_image(str(name)) as image:
        return contents(root_of(image))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("app", (None, "app", "latest")),
        ("app:v1.tar", (None, "app", "v1.tar")),
        ("team/my_app:1.0", (None, "team/my_app", "1.0")),
        ("localhost/app", ("localhost", "app", "latest")),
        ("Images.Test:5000/a/b.c:V1", ("images.test:5000", "a/b.c", "V1")),
        (f"[::1]:5000/app:1@{PIN}", ("[::1]:5000", "app", PIN)),
    ],
)
def test_references(text, parts):
    assert check_reference(text) == text
    assert parse_reference(text) == parts == parse_reference(str(parse_reference(text)))


def test_paths():
    for given in ("./app", "app.tar", "out/app.tar.gz", Path("app"), "./app:v1"):
        assert optional_image(given, Origin("image", "/base")) == os.path.normpath(f"/base/{given}")
    assert optional_image(None, Origin("image", None)) is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "App",
        "a b",
        "app\n",
        "app:",
        "app@sha256:12",
        "https://a.test/b",
        "a.test/../b",
        "me:hunter2@a.test/b",
        3,
    ],
)
def test_bad_names(text):
    with pytest.raises(PolicyError, match="image must be") as caught:
        check_reference(text)
    assert "hunter2" not in str(caught.value)


def test_a_layout_typed_like_a_reference_is_not_fetched(layout, monkeypatch):
    layout.write(ONE)
    monkeypatch.chdir(layout.path.parent)
    with pytest.raises(PolicyError, match=r"layout at \./layout"):
        open_image("layout")


def test_settings_and_digest(layout):
    settings = {"Env": ["A=1", "B=x=y", "A=2", "BARE"], "WorkingDir": "srv/../app/", "User": "0"}
    manifest = layout.image(ONE, settings=settings)
    for _ in ("unpacked", "stored"):
        with open_image(layout.publish(latest=manifest)) as image:
            assert (image.env, image.working_dir, image.digest) == (
                {"A": "2", "B": "x=y"},
                "/app",
                manifest["digest"],
            )
    with open_image(layout.write(ONE, config=None)) as image:
        assert (image.env, image.working_dir) == ({}, None)


def test_one_image_of_several(layout):
    path = layout.publish(one=layout.image(ONE), two=layout.image(TWO))
    assert (read(f"{path}:one"), read(f"{path}:two")) == ({"a": "1"}, {"a": "2"})
    with pytest.raises(PolicyError, match=r"several images.*'one', 'two'"):
        read(path)
    with pytest.raises(PolicyError, match="no image called 'three'"):
        read(f"{path}:three")


def test_the_platform_is_chosen(layout):
    def built(layer, architecture, **more):
        return layout.image(layer) | {"platform": {"os": "linux", "architecture": architecture, **more}}

    others = [built(TWO, "s390x"), built(TWO, "unknown"), built(TWO, ARCHITECTURE, os="windows")]
    manifests = [*others, built(TWO, ARCHITECTURE, variant="v4"), built(ONE, ARCHITECTURE)]
    assert read(layout.publish(latest=layout.document(INDEX, manifests=manifests))) == {"a": "1"}
    with pytest.raises(UnsupportedError, match="linux/s390x"):
        read(layout.publish(latest=layout.document(INDEX, manifests=others)))
    with pytest.raises(UnsupportedError, match="linux/s390x"):
        read(layout.write(ONE, architecture="s390x"))


@pytest.mark.parametrize("part", ["manifest", "config", "layer", "gzip header", "content"])
def test_every_digest_is_checked(layout, image_store, part):
    manifest = layout.image(ONE)
    if part == "content":
        manifest = layout.image(ONE, compress=lambda data: gzipped(TWO))
    else:
        blob = {"manifest": manifest, "config": layout.config}.get(part, layout.layers[0])
        data = bytearray(layout.blob_path(blob["digest"]).read_bytes())
        data[4 if part == "gzip header" else 20] ^= 1
        layout.blob_path(blob["digest"]).write_bytes(data)
    with pytest.raises(SetupError, match="does not match its digest"):
        read(layout.publish(latest=manifest))
    assert left_in(image_store) == []


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("not a SHA-256", {"digest": "sha256:../../oci-layout"}),
        ("is missing", {"digest": PIN}),
        ("longer than", {"size": 5}),
        ("larger than the limit", {"size": 2**50}),
        ("size is malformed", {"size": "5"}),
    ],
)
def test_bad_descriptors(layout, message, change):
    layout.image(ONE)
    manifest = layout.document(MANIFEST, config=layout.config, layers=[layout.layers[0] | change])
    with pytest.raises(SetupError, match=message):
        read(layout.publish(latest=manifest))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 9999,
        '{"manifests": 1}',
        '{"manifests": [1]}',
        '{"manifests": [{}]}',
        "{}" + " " * 5_000_000,
    ],
    ids=lambda text: text[:20],
)
def test_bad_indexes(layout, text):
    (layout.path / "index.json").write_text(text)
    with pytest.raises(SetupError, match=str(layout.path)):
        read(layout.path)


def test_bad_configurations(layout):
    with pytest.raises(SetupError, match="NUL"):
        read(layout.write(ONE, settings={"Env": ["A=\0"]}))
    with pytest.raises(SetupError, match="lists 1 layers"):
        read(layout.write(ONE, rootfs={"diff_ids": []}))


def test_what_is_no_image(layout, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "export.tar").write_bytes(ONE)
    (tmp_path / "text.tar").write_text("hello")
    (tmp_path / "short.tar").write_bytes(tar(file("index.json", "x" * 5000))[:2000])
    (tmp_path / "image.tar.xz").write_bytes(lzma.compress(ONE))
    for name, error, message in [
        ("missing", PolicyError, "no such file"),
        ("layout", PolicyError, "use rootfs"),
        ("fifo", PolicyError, "pipe"),
        ("export.tar", PolicyError, "docker export"),
        ("text.tar", SetupError, "image archive"),
        ("short.tar", SetupError, "cut short"),
        ("image.tar.xz", UnsupportedError, "xz"),
    ]:
        with pytest.raises(error, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize("transport", ["docker-archive", "oci-archive"])
@pytest.mark.parametrize("compress", [bytes, gzipped])
def test_archives_as_podman_saves_them(layout, tmp_path, transport, compress):
    source = layout.write(ONE, tar(file("b", "2")), ONE, settings={"Env": ["A=1"]})
    archive = tmp_path / "saved.tar"
    skopeo_copy(f"oci:{source}:latest", f"{transport}:{archive}:images.test/app:1")
    archive.write_bytes(compress(archive.read_bytes()))
    assert read(archive) == read(f"{archive}:images.test/app:1") == {"a": "1", "b": "2"}


def containerd_archive(layout, path, images):
    """As `docker save` writes from containerd's store: full names, and what is attached to each image."""
    entries = []
    for name, layer in images.items():
        image = layout.image(layer) | {"platform": {"os": "linux", "architecture": ARCHITECTURE}}
        absent = {"digest": PIN, "size": 1, "platform": {"os": "linux", "architecture": "s390x"}}
        attached = layout.image(tar(), os="unknown", architecture="unknown", author=name)
        names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.split(":")[-1]}
        signature = f"{name.split(':')[0]}:{image['digest'].replace(':', '-')}.sig"
        entries += [
            attached | {"annotations": {"io.containerd.manifest.subject": image["digest"]}},
            attached | {"artifactType": "application/spdx+json"},
            attached | {"annotations": {"io.containerd.image.name": signature}},
            layout.document(INDEX, manifests=[absent, image]) | {"annotations": names},
        ]
    (layout.path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    subprocess.run(["tar", "-cf", path, "-C", layout.path, "."], check=True)
    return path


def test_an_archive_from_containerd(layout, tmp_path):
    path = containerd_archive(layout, tmp_path / "one.tar", {"images.test/library/app:latest": ONE})
    for name in ("", ":app", ":app:latest", ":library/app", ":latest", ":images.test/library/app:latest"):
        assert read(f"{path}{name}") == {"a": "1"}
    for name in ("app:1", "other.test/app", "team/app", "pp"):
        with pytest.raises(PolicyError, match="no image called"):
            read(f"{path}:{name}")


def test_a_short_name_must_fit_one_image(layout, tmp_path):
    images = {"a.test/app:1": ONE, "b.test/app:1": TWO, "b.test/tool:1": TWO}
    path = containerd_archive(layout, tmp_path / "all.tar", images)
    assert (read(f"{path}:a.test/app:1"), read(f"{path}:tool:1")) == ({"a": "1"}, {"a": "2"})
    for name in ("", ":1", ":app:1"):
        with pytest.raises(PolicyError, match="several images"):
            read(f"{path}{name}")


def docker_archive(layer: bytes) -> bytes:
    """As Docker wrote them before version 25, with a repeated layer as a link."""
    config = configuration([layer, layer])
    name = f"{digest(config)[7:]}.json"
    manifest = json.dumps([{"Config": name, "RepoTags": None, "Layers": ["x/layer.tar", "y/layer.tar"]}])
    link = symlink("y/layer.tar", "../x/layer.tar")
    return tar(file("x/layer.tar", layer), link, file(name, config), file("manifest.json", manifest))


def test_a_rewritten_archive_is_noticed_even_with_its_old_size_and_time(image_store, tmp_path):
    archive = tmp_path / "saved.tar"
    archive.write_bytes(docker_archive(ONE))
    assert read(archive) == {"a": "1"}
    before = archive.stat()
    archive.write_bytes(docker_archive(TWO))
    os.utime(archive, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert archive.stat().st_size == before.st_size
    assert read(archive) == {"a": "2"}


def test_an_altered_or_swollen_archive_is_refused(image_store, tmp_path, monkeypatch):
    archive = tmp_path / "saved.tar"
    for old, new in ((ONE, TWO), (b'"config": {}', b'"config":{ }')):
        archive.write_bytes(docker_archive(ONE).replace(old, new))
        with pytest.raises(SetupError, match="does not match its digest"):
            read(archive)
    monkeypatch.setenv("JAILER_IMAGE_MAX_SIZE", "1M")
    archive.write_bytes(gzipped(docker_archive(ONE) + bytes(2_000_000)))
    with pytest.raises(SetupError, match="JAILER_IMAGE_MAX_SIZE"):
        read(archive)


def test_debian_matches_umoci_file_by_file(debian_layout, image_store, tmp_path):
    need("umoci")
    theirs = tmp_path / "umoci"
    command = [
        "umoci",
        "raw",
        "unpack",
        "--rootless",
        "--image",
        f"{debian_layout}:{debian_image.TAG}",
        theirs,
    ]
    subprocess.run(command, check=True, capture_output=True)
    # Without root, umoci leaves an empty file for each device.
    devices = {
        f"dev/{path.name}" for path in (theirs / "dev").iterdir() if path.is_file() and not path.is_symlink()
    }
    expected = {name: details for name, details in describe(theirs).items() if name not in devices}
    assert len(expected) > 3000

    with open_image(debian_layout) as image:
        assert describe(root_of(image)) == expected
        assert {path.lstat().st_mode & 0o7777 for path in walk(root_of(image)) if not path.is_symlink()} == {
            0o644,
            0o755,
        }
        assert (image.env, image.working_dir) == (debian_image.ENV, debian_image.WORKING_DIR)
