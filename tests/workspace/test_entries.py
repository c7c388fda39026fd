import os
import socket

import pytest
from workspace.workspace_rig import bound_by_modes, descriptors, opened, picture, sh

from jailer._workspace import cursor, entries
from jailer._workspace.cursor import TreeError
from jailer._workspace.entries import Entry, read_tree, walk, write_tree


def read(folder, **options):
    with opened(folder) as fd:
        return {entry.path: b"".join(entry.chunks()) for entry in read_tree(fd, **options)}


def file(path, data=b"x", mode=0o644):
    return Entry(path, "file", mode, 0, len(data), chunks=lambda: iter([data]))


def test_a_tree_makes_the_round_trip(host, tmp_path):
    sh(
        host,
        "mkdir -p a/b empty; echo x >a/b/f; : >zero; ln -s nowhere l; chmod 555 a/b; touch -d @5 a a/b/f",
    )
    (host / "big").write_bytes(b"a" + bytes(3 << 20))
    with opened(host) as fd, bound_by_modes():
        write_tree(read_tree(fd), str(tmp_path / "out"))
        assert max(len(chunk) for entry in read_tree(fd) for chunk in entry.chunks()) == 1 << 20
    assert picture(tmp_path / "out") == picture(host)
    assert (tmp_path / "out/a").stat().st_mtime == (tmp_path / "out/a/b/f").stat().st_mtime == 5


def test_links_are_not_followed_and_special_files_are_skipped(host, monkeypatch):
    sh(host, "mkdir ../outside; echo canary >../outside/f; ln -s ../outside d; ln -s d/f f; mkfifo pipe")
    monkeypatch.chdir(host)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        assert read(host) == {"d": b"", "f": b""}


@pytest.mark.parametrize("swap", ["ln -s ../outside x", "ln -s ../outside/f x", "mkfifo x", ":"])
@pytest.mark.parametrize("first", ["mkdir x; touch x/f", "touch x"])
def test_a_path_that_is_swapped_during_the_reading(host, first, swap):
    sh(host, f"mkdir ../outside; echo canary >../outside/f; {first}")

    def swap_once_seen(path, is_folder):
        sh(host, f"rm -r x; {swap}")
        return False

    assert read(host, skip=swap_once_seen) in ({}, {"x": b""})


def test_skip_leaves_out_all_beneath(host):
    sh(host, "mkdir d; touch d/f g")
    assert list(read(host, skip=lambda path, is_folder: is_folder)) == ["g"]


def test_a_listing_decides_which_names_are_looked_at(host):
    sh(host, "mkdir a b; touch a/f a/g b/f c")
    with cursor.Cursor.at(str(host)) as at:
        found = walk(at, listing=lambda folder: [name for name in at.names(folder) if name not in ("b", "f")])
        assert [path for path, _ in found] == ["a", "a/g", "c"]


def test_a_further_name_of_a_file_is_read_as_a_hard_link(host):
    sh(host, "mkdir d; echo x >d/f; ln d/f g")
    with opened(host) as fd:
        found = [(entry.path, entry.kind, entry.target) for entry in read_tree(fd, hardlinks=True)]
    assert found == [("d", "folder", ""), ("d/f", "file", ""), ("g", "hardlink", "d/f")]


def test_content_ends_at_the_stated_size_and_with_the_entry(host):
    sh(host, "printf abc >a; touch b")
    with opened(host) as fd:
        stream = read_tree(fd)
        first = next(stream)
        sh(host, "echo more >>a")
        assert list(first.chunks()) == [b"abc"]
        next(stream)
        with pytest.raises(ValueError, match="after the next entry"):
            list(first.chunks())


def test_unlock_reads_through_mode_000_and_restores_it(host):
    sh(host, "mkdir -p a/b; echo x >a/b/f; chmod 0 a/b/f a/b a")
    with bound_by_modes():
        with pytest.raises(PermissionError):
            read(host)
        for _ in range(2):
            with opened(host) as fd:
                seen = [(e.path, e.mode, b"".join(e.chunks())) for e in read_tree(fd, unlock=True)]
            assert seen == [("a", 0, b""), ("a/b", 0, b""), ("a/b/f", 0, b"x\n")]


def test_depth_is_limited_and_costs_few_descriptors(host):
    deepest = host.joinpath(*["d"] * cursor.MAX_DEPTH)
    os.makedirs(deepest)
    (host / "d/z").touch()
    with opened(host) as fd:
        before = descriptors()
        counts = [descriptors() for _ in read_tree(fd)]
        assert len(counts) == cursor.MAX_DEPTH + 1
        assert max(counts) <= before + 12
        (deepest / "f").touch()
        with pytest.raises(TreeError, match="256 folders deep"):
            list(read_tree(fd))
        assert descriptors() == before


@pytest.mark.parametrize("module", [entries, cursor])
def test_entries_are_limited(host, monkeypatch, module):
    monkeypatch.setattr(module, "MAX_ENTRIES", 3)
    sh(host, "touch a b c")
    assert len(read(host)) == 3
    sh(host, "touch d")
    with pytest.raises(TreeError, match="more than 3 entries"):
        read(host)


def test_bytes_are_limited(host):
    sh(host, "printf 123 >a; ln a b")
    assert len(read(host, max_bytes=6)) == 2
    with pytest.raises(TreeError, match="more than 5B"):
        read(host, max_bytes=5)


@pytest.mark.parametrize(
    "script", ["truncate -s 2G f", "yes | head -c 8M >f; for i in $(seq 140); do ln f f$i; done"]
)
def test_holes_and_hard_links_are_limited_by_default(host, script):
    sh(host, script)
    with opened(host) as fd, pytest.raises(TreeError, match="sparse or hard-linked"):
        list(read_tree(fd))


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x", "", ".", "a//b", "a\0", "\ud800"])
def test_write_refuses_paths_that_are_not_plain(host, path):
    with pytest.raises(TreeError):
        write_tree([Entry("a", "folder", 0o755), file(path)], str(host))


def test_write_follows_no_link(host):
    sh(host, "mkdir ../outside; echo old >../outside/f; ln -s ../outside/f f; ln -s ../outside d; cp -P d e")
    with pytest.raises(NotADirectoryError):
        write_tree([file("d/f")], str(host))
    write_tree([file("f"), Entry("e", "folder", 0o700), file("e/f")], str(host))
    assert picture(host.parent / "outside") == {"f": ("file", 0o644, b"old\n")}
    assert (host / "f").read_bytes() == (host / "e/f").read_bytes() == b"x"


def test_write_strips_setuid_and_setgid(host):
    write_tree([file("f", mode=0o6755), Entry("d", "folder", 0o2755)], str(host))
    assert picture(host) == {"f": ("file", 0o755, b"x"), "d": ("folder", 0o755, None)}


def test_a_failed_write_leaves_nothing(host):
    (host / "d").mkdir()
    with pytest.raises(IsADirectoryError):
        write_tree([file("d")], str(host))
    assert os.listdir(host) == ["d"]
