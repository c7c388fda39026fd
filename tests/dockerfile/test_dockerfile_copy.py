"""COPY, ADD and the context. No jail runs here."""

import bz2
import gzip
import lzma
import os
import socket
import tarfile
from pathlib import Path

import pytest
from dockerfile.building import Built, Heard
from images.image_building import entry, file, folder, hardlink, symlink, tar

from jailer import Policy, PolicyError, SetupError
from jailer._build.builder import build_recipe
from jailer._build.recipe import load

FILES = {
    "a.txt": "a",
    "b.txt": "b",
    "c.md": "c",
    "src/x.py": "x",
    "src/deep/y.py": "y",
    "src/deep/z.txt": "z",
}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("COPY a.txt /new", "/new"),
        ("COPY /a.txt new/", "/new/a.txt"),
        ("WORKDIR /w\nCOPY a.txt .\nCOPY b.txt /w\nCOPY c.md ../up", "/w/a.txt /w/b.txt /up"),
        ('COPY ["a.txt", "c.md", "/with space/"]', "/with_space/a.txt /with_space/c.md"),
        ("COPY src /s", "/s/x.py /s/deep/y.py /s/deep/z.txt"),
        ("COPY *.txt none* /t/", "/t/a.txt /t/b.txt"),
        ("COPY [^a].txt s?c/*/*.py /t/", "/t/b.txt /t/y.py"),
        ("COPY src/* /t/", "/t/x.py /t/y.py /t/z.txt"),
        ("COPY --link ../a.txt /t/", "/t/a.txt"),
        ("COPY --parents a.txt src/deep/y.py /t/", "/t/a.txt /t/src/deep/y.py"),
        ("COPY --parents src/./**/*.py /t/", "/t/x.py /t/deep/y.py"),
        ("COPY --exclude=*.py --exclude=**/z.txt src /t", "/t/deep/y.py"),
        ("COPY --exclude=a* *.txt /t/", "/t/b.txt"),
    ],
)
def test_where_files_go(project, lines, expected):
    built = project.build(f"FROM scratch\n{lines}", FILES)
    assert {path.replace(" ", "_") for path in built.texts} == set(expected.split())


def test_owners_modes_links_and_times(on_base):
    on_base.write({"d/run": "#!", "d/link": Path("/etc/passwd"), "d/\udcff": "odd"})
    (on_base.path / "d/run").chmod(0o4751)
    os.utime(on_base.path / "d/run", (5, 5))
    os.link(on_base.path / "d/run", on_base.path / "d/same")
    with socket.socket(socket.AF_UNIX) as listener, pytest.MonkeyPatch.context() as patch:
        patch.chdir(on_base.path)
        listener.bind("d/socket")
    built = on_base.build(
        """
        FROM base
        COPY d /plain
        COPY --chown=app --chmod=u=rwX,go= d /home/app/new/d
        COPY --chown=7 --chmod=0444 d/run /seven
        COPY --chown=7:staff d/run /lib/
        """
    )
    assert built.rights("/plain/run") == "0:0 4751" and built.entries["/plain/run"].mtime_ns == 5 * 10**9
    assert built.entries["/plain/run"].inode == built.entries["/plain/same"].inode
    assert built.entries["/plain/link"].target == "/etc/passwd" and built["/plain/\udcff"] == "odd"
    assert "/plain/socket" not in built.entries
    assert [built.rights(f"/home{path}") for path in ("", "/app", "/app/new", "/app/new/d/run")] == [
        "0:0 755",
        "1000:1001 750",
        "1000:1001 755",
        "1000:1001 700",
    ]
    assert (built.rights("/seven"), built.rights("/usr/lib/run")) == ("7:7 444", "7:50 4751")


def test_a_folder_is_merged_through_the_images_link(on_base):
    built = on_base.build("FROM base\nCOPY root /", {"root/lib/new": "1"})
    assert built["/usr/lib/new"] == "1" and built.entries["/lib"].target == "usr/lib"


def test_copying_from_stages_and_images(on_base):
    built = on_base.build(
        """
        FROM scratch AS first
        COPY --chown=5:6 a.txt /out/
        FROM scratch
        COPY --from=first /out /by-name
        COPY --from=0 --chown=0 out/*.txt /by-number
        COPY --from=base /bin/sh /etc/group /from-image/
        """,
        FILES,
    )
    assert (built.rights("/by-name/a.txt"), built.rights("/by-number")) == ("5:6 644", "0:0 644")
    assert built.entries["/from-image/sh"].size > 100_000 and "staff" in built["/from-image/group"]


def test_here_documents(project):
    built = project.build(
        """
        FROM scratch
        ARG NAME=world
        COPY --chmod=755 <<EOF /one
        "hello" $NAME \\$NAME
        EOF
        COPY <<'a' <<-b /two/
        $NAME
        a
        \t# kept
        \tb
        """
    )
    assert built.texts == {"/one": '"hello" world $NAME\n', "/two/a": "$NAME\n", "/two/b": "# kept\n"}
    assert built.rights("/one") == "0:0 755"


@pytest.mark.parametrize(
    ("ignore", "expected"),
    [
        ("*.txt", "c.md src/x.py src/deep/y.py src/deep/z.txt"),
        ("\ufeff**/*.txt\r\n# c.md\r\n/src/x.py \r\n", "c.md src/deep/y.py"),
        ("*\n!src/deep/*.py", "src/deep/y.py"),
        ("src/\n!**/z.txt\n?.*", "src/deep/z.txt"),
        ("!a.txt\n*.*\nsrc", ""),
    ],
)
def test_dockerignore(project, ignore, expected):
    built = project.build("FROM scratch\nCOPY . /", FILES | {".dockerignore": f"{ignore}\n*ocker*"})
    assert {path[1:] for path in built.texts} == set(expected.split())
    assert all(any(name.startswith(path) for name in built.texts) for path in built.entries)


def test_a_dockerfiles_own_ignore_file_comes_first(project):
    files = FILES | {".dockerignore": "a.txt", "Dockerfile.dockerignore": "b.txt"}
    assert list(project.build("FROM scratch\nCOPY *.txt /", files).texts) == ["/a.txt"]


@pytest.mark.parametrize("source", ["private/key", "link", "folder/key"])
@pytest.mark.parametrize("how", [".dockerignore", "hide", "hide in a workspace"])
def test_what_is_left_out_cannot_be_named_or_linked_to(project, source, how):
    project.write({"private/key": "secret", "link": Path("private/key"), "folder": Path("private")})
    project.write({".dockerignore": "private" if how == ".dockerignore" else ""})
    policy = {
        "hide": Policy(hide=["/private/"]),
        "hide in a workspace": Policy(workspace=project.path.parent, hide=["/context/private/"]),
    }.get(how)
    with pytest.raises(PolicyError, match=r"line 2 .* the context"):
        project.build(f"FROM scratch\nCOPY {source} /", policy=policy)
    assert "secret" not in project.build("FROM scratch\nCOPY . /", policy=policy).texts.values()


@pytest.mark.parametrize(
    "source", ["../outside", "absolute", "relative", "up/outside", "top/outside", "loop"]
)
def test_no_source_leaves_the_context(project, tmp_path, source):
    (tmp_path / "outside").write_text("secret")
    links = {
        "absolute": tmp_path / "outside",
        "relative": "../outside",
        "up": "..",
        "top": tmp_path,
        "loop": "loop",
    }
    project.write({name: Path(target) for name, target in links.items()})
    with pytest.raises(PolicyError, match=r"outside the context|no link is followed out|too many links"):
        project.build(f"FROM scratch\nCOPY {source} /")
    assert "secret" not in project.build("FROM scratch\nCOPY . up/outs* top/outs* /").texts.values()


@pytest.mark.parametrize("swapped", ["d", "d/file"])
def test_a_path_that_becomes_a_link_during_the_step_is_not_followed(project, tmp_path, swapped):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/file").write_text("secret")
    project.write({"d/file": "public"})

    class Swapping(Heard):
        def step(self, *arguments, cached):
            (project.path / swapped).rename(project.path / "former")
            (project.path / swapped).symlink_to(tmp_path / swapped)

    recipe = load(project.path, text="FROM scratch\nCOPY d /")
    with pytest.raises(SetupError, match="line 2"):
        build_recipe(recipe, tags=["built"], policy=Policy(), progress=Swapping())


def test_a_file_that_is_edited_during_the_step_does_not_poison_the_cache(project):
    class Editing(Heard):
        def step(self, *arguments, cached):
            project.write({"a": "new"})

    project.write({"a": "old"})
    os.utime(project.path / "a", (5, 5))
    text = "FROM scratch\nCOPY a /"
    build_recipe(load(project.path, text=text), tags=["built"], policy=Policy(), progress=Editing())
    assert project.build(text, {"a": "old"})["/a"] == "old"


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_add_unpacks_an_archive_by_its_content(project, compress):
    archive = tar(
        folder("./", 0o700),
        file("./d/f", "text", uid=3, gid=4, mode=0o600),
        hardlink("same", "d/f"),
        symlink("/link", "d"),
        file("link/through", "1"),
        entry("null", tarfile.CHRTYPE),
    )
    files = {"data": compress(archive), "plain.tar": compress(b"no archive" * 99), "zeros": bytes(2048)}
    built = project.build(
        "FROM scratch\nADD data plain.tar zeros /x/\nCOPY data /\nADD --unpack=false data /kept", files
    )
    assert set(built.texts) == {
        "/x/d/f",
        "/x/same",
        "/x/d/through",
        "/x/plain.tar",
        "/x/zeros",
        "/data",
        "/kept",
    }
    assert (built["/x/same"], built.rights("/x/d/f"), built.rights("/x")) == ("text", "3:4 600", "0:0 755")


def test_a_link_in_an_archive_leads_only_into_the_image(project, tmp_path):
    archive = tar(
        symlink("out", tmp_path), file("out/written", "1"), symlink("up", "../../.."), file("up/top")
    )
    built = project.build("FROM scratch\nADD a.tar /x", {"a.tar": archive})
    assert set(built.texts) == {f"{tmp_path}/written", "/top"} and not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (tar(file("../up")), r"no name in it may have \.\."),
        (tar(hardlink("a", "/etc/passwd")), "which is no file in it"),
        (tar(file("etc/.wh.passwd")), "marks a deleted file"),
        (tar(file("etc")), "is a folder in the image"),
        (tar(file("etc/passwd/a")), "must be a folder"),
        (tar(file("a", "x" * 5000))[:2000], "cannot unpack 'a.tar'"),
    ],
    ids=range(6),
)
def test_a_bad_archive_is_refused(on_base, archive, message):
    with pytest.raises(PolicyError, match=f"line 2, step 1 of 1 .*{message}"):
        on_base.build("FROM base\nADD a.tar /", {"a.tar": archive})


def test_an_archive_is_bounded(project, image_store, monkeypatch, nothing_left):
    monkeypatch.setenv("JAILER_IMAGE_MAX_SIZE", "1M")
    with pytest.raises(SetupError, match="larger than the limit"):
        project.build("FROM scratch\nADD a /", {"a": bz2.compress(tar(file("zeros", bytes(4 << 20))))})
    assert not list(image_store.glob("*/work/*"))


def test_mistakes_are_found_before_the_first_step(project):
    for last, message in {
        "COPY none /": "not in the context",
        "ADD http://a.test/a /": "allow_hosts",
    }.items():
        heard, recipe = Heard(), load(project.path, text=f"FROM scratch\nWORKDIR /a\n{last}")
        with pytest.raises(PolicyError, match=f"line 3 .*{message}"):
            build_recipe(recipe, tags=["built"], policy=Policy(), progress=heard)
        assert not heard.ran


@pytest.mark.parametrize(
    "options",
    [{"tag": "Upper"}, {"tag": "./path"}, {"image": "a"}, {"user": "app"}, {"build_args": {"A": 1}}],
)
def test_bad_arguments(project, image_store, options):
    with pytest.raises(PolicyError):
        project.build("FROM scratch", **options)
    assert not image_store.exists()


def test_an_unknown_owner_is_named(on_base):
    with pytest.raises(PolicyError, match="the image's /etc/passwd has no user 'nobody'"):
        on_base.build("FROM base\nCOPY --chown=nobody Dockerfile /")


def test_the_cache_follows_content_and_not_times(project):
    text = "FROM scratch AS a\nCOPY a b /\nFROM scratch\nCOPY --from=a a /\nCOPY d /d"
    assert len(project.listen(text, {"a": "1", "b": "1", "d/f": "1"}).ran) == 3
    digest = Built("built").digest
    os.utime(project.path / "a", (5, 5))
    assert project.listen(text, {"unused": "1"}).ran == [] and Built("built").digest == digest
    assert project.listen(text + "\nLABEL a=1").ran == [] and Built("built").settings["Labels"] == {"a": "1"}
    assert project.listen(text, {"b": "2"}).ran == ["COPY a b /"]
    assert project.listen(text, {"d/f": "2"}).ran == ["COPY d /d"] and Built("built")["/d/f"] == "2"
    (project.path / "d/f").chmod(0o755)
    assert project.listen(text).ran == ["COPY d /d"]
    (project.path / "d/f").rename(project.path / "d/g")
    assert project.listen(text).ran == ["COPY d /d"]
    assert project.listen(text, no_cache=True).cached == []
