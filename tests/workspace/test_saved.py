"""Changes files: the round trip, and what a forged or damaged one can do."""

import hashlib
import json
import os
import random
import struct
import tracemalloc
import zlib
from pathlib import Path

import pytest
from workspace.workspace_rig import both_modes, changes_of, descriptors, lists, picture, sh

from jailer._base.errors import PolicyError
from jailer._workspace import content
from jailer._workspace.changes import Changes
from jailer._workspace.content import Content
from jailer._workspace.saved import read_changes, write_changes
from jailer._workspace.snapshot import Snapshot
from jailer._workspace.state import CLASH, Change, State, file_state, key

# It was written once. Every later release must open it, so it is never written again.
VERSION_1 = Path(__file__).with_name("version-1.changes")
START = "mkdir d; echo a >a; echo f >d/f"
MIB = 1 << 20


def round_trip(host, items, held=(), git_start=None):
    write_changes(host.parent / "saved", items, held, git_start or {})
    return read_changes(host.parent / "saved", str(host))


def added(path, state):
    return Change(path, "", None, state)


def test_version_1_opens(host):
    sh(host, START)
    items, held, git_start = read_changes(VERSION_1, str(host))
    assert held == {".env"}
    assert {path: state.data() for path, state in git_start.items()} == {
        ".git/HEAD": b"ref: refs/heads/main\n"
    }
    changes = Changes(str(host), items, held)
    assert lists(changes) == ([".env", "holes", "l", "same"], ["a"], ["d/f"])
    with pytest.warns(UserWarning, match=r"\.env"):
        changes.apply()
    assert sh(host, "cat l same; ls -A") == "j\nj\na\nholes\nl\nsame\n"
    assert (host / "holes").read_bytes() == bytes(2 * MIB) + b"end"


@both_modes
def test_the_round_trip_keeps_the_lists_the_diff_and_the_result(host, mode):
    sh(host, START + "; mkdir e k s; echo b >b; echo s >.env; echo s >s/.env; echo x >k/x")
    script = (
        "echo j >a; rm -r d k s; ln -s a k; rm b; mkdir b; echo n >b/n; chmod 700 e; echo j >.env; ln a h"
    )
    first = changes_of(host, mode, script + "; touch -d 2300-01-01 \"$(printf 'odd\\n\\377')\"", (".env",))
    items, held, _ = round_trip(host, reversed(first._items), first._held)
    second = Changes(str(host), items, held)
    assert (lists(second), second.held_back, second.diff()) == (lists(first), first.held_back, first.diff())
    assert [(c.path, c.base, c.new) for c in items] == [(c.path, c.base, c.new) for c in first._items]
    assert (host.parent / "saved").stat().st_mode & 0o777 == 0o600
    assert os.fsencode(host) not in (host.parent / "saved").read_bytes()


def test_the_old_side_comes_from_the_host(host):
    sh(
        host,
        "echo real >a; echo secret >.env; mkfifo pipe; echo j >done; echo x >clash; mkdir ../outside .git",
    )
    sh(host, "echo canary >../outside/f; ln -s ../outside l; echo host >.git/config; echo host >.git/HEAD")
    lie, new, head = file_state(b"lie\n"), file_state(b"j\n"), file_state(b"start\n")
    paths = ["a", ".env", "pipe", "done", "l/f", ".git/config", ".git/HEAD"]
    given = [Change(path, key(lie), lie, new) for path in paths] + [Change("clash", CLASH, None, new)]
    items, held, _ = round_trip(host, given, {".env"}, {".git/HEAD": head, "a": lie})
    assert {path: old and old.data() for path, _, old, _ in items} == {
        "a": b"real\n",
        ".env": b"",
        "pipe": b"",
        "l/f": None,
        "clash": None,
        ".git/config": b"",
        ".git/HEAD": b"start\n",
    }
    assert held == {".env", "pipe"}
    assert {change.base for change in items} == {key(lie), CLASH}


def test_digests_are_computed_and_content_is_copied(host):
    state = file_state(b"content")
    (change,), _, _ = round_trip(host, [added("f", state._replace(digest="0" * 40))])
    (host.parent / "saved").write_bytes(b"")
    assert change.new == state


def test_any_mix_of_holes_and_pieces_comes_back(host):
    rng, files = random.Random(1), {}
    for name in map(str, range(40)):
        sizes = rng.choices([0, 1, 4095, 4096, 4097, 40_000, MIB - 1, MIB], k=rng.randrange(5))
        files[name] = tuple(rng.choice([bytes, rng.randbytes])(size) for size in sizes)
    given = [added(name, State("file", 0o644, content=Content(pieces))) for name, pieces in files.items()]
    items, _, _ = round_trip(host, given)
    assert {c.path: c.new.data() for c in items} == {name: b"".join(pieces) for name, pieces in files.items()}


def test_hard_links_and_holes_are_cheap_and_content_is_streamed(host, monkeypatch):
    monkeypatch.setattr(content, "IN_MEMORY", MIB)
    block = os.urandom(MIB)
    large, holes = (State("file", content=Content((piece,) * 32)) for piece in (block, bytes(MIB)))
    tracemalloc.start()
    try:
        items, _, _ = round_trip(host, [added("holes", holes), *(added(f"l{n}", large) for n in range(9))])
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()
    assert (host.parent / "saved").stat().st_size < 33 * MIB
    assert {change.new.size for change in items} == {32 * MIB}
    assert len({id(change.new) for change in items}) == 2


def test_zeros_that_took_room_do_not_pass_for_a_bomb(host):
    zeros = file_state(bytes(MIB))
    items, _, _ = round_trip(host, [added(str(n), zeros) for n in range(1026)])
    assert len(items) == 1026


def forge(path, records, data=b""):
    index = "".join(json.dumps(line) + "\n" for line in [{}, *records]).encode()
    body = b"jailer changes\n\0\0\0\0\1" + data + index + struct.pack(">Q", 20 + len(data))
    path.write_bytes(body + hashlib.sha256(body).digest())
    return path


def record(path, kind="file", *, tree=None, mode=0o644, size=0, target="", base="", data=b"", mtime=0):
    return [tree, path, kind, mode, mtime, size, zlib.crc32(data), target, base, len(data)]


@pytest.mark.parametrize(
    ("records", "data", "reason"),
    [
        ([record("../x")], b"", "plain relative path"),
        ([record("/x", tree=".git")], b"", "plain relative path"),
        ([record("x", target="../y")], b"", "plain relative path"),
        ([record("x"), record("x")], b"", "twice"),
        ([record("l/x"), record("l", "link", target="/")], b"", "after its content"),
        ([record("l", "link", target="/"), record("l/x")], b"", "not inside a folder"),
        ([record("f"), record("f/a/b", "removed"), record("f/a/c")], b"", "not inside a folder"),
        ([record("x", mode=0o4755)], b"", "out of range"),
        ([record("x", mtime=10**30)], b"", "out of range"),
        ([record("x", tree="held", kind="removed", base="file:9:")], b"", "out of range"),
        ([record("x", size=5)], b"", "out of range"),
        ([record("x", "moved")], b"", "wrong kind"),
        ([record("x", "link", tree=".git", target="/")], b"", "wrong kind"),
        ([record("x", "hardlink", target="../y")], b"", "no earlier file"),
        ([record("l", "link", target="/"), record("x", "hardlink", target="l")], b"", "no earlier file"),
        ([record("x", size=2048 * MIB, data=bytes(65536))], bytes(65536), "larger than twice"),
        (
            [record("x", size=MIB, data=bytes(32))]
            + [record(str(n), "hardlink", target="x") for n in range(1100)],
            bytes(32),
            "larger than twice",
        ),
        ([record("x", size=5, data=b"\1abc")], b"\1abc", "malformed"),
        ([record("x", size=2, data=b"\1abc")], b"\1abc", "malformed"),
        ([record("x")], b"spare", "does not match"),
        ([record(7)], b"", "not an entry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_right_checksum_earns_no_trust(host, records, data, reason):
    good = forge(host / "good", [record("x", size=3, data=b"\1abc")], b"\1abc")
    assert read_changes(good, str(host))[0][0].new.data() == b"abc"
    before = descriptors()
    with pytest.raises(PolicyError, match=f"bad is damaged.*{reason}"):
        read_changes(forge(host / "bad", records, data), str(host))
    assert descriptors() == before


def test_each_kind_of_file_is_told_from_the_other(host):
    with pytest.raises(PolicyError, match=r"version-1\.changes is a changes file, not a snapshot"):
        Snapshot(VERSION_1)
    with pytest.raises(PolicyError, match=r"version-1\.snapshot is a snapshot, not a changes file"):
        read_changes(VERSION_1.with_suffix(".snapshot"), str(host))


def test_a_missing_folder_is_named(host):
    with pytest.raises(PolicyError, match="nowhere: No such file"):
        read_changes(VERSION_1, str(host / "nowhere"))


def test_a_file_that_the_reader_would_refuse_does_not_replace_the_old_one(host):
    (host / "saved").write_text("old")
    before = picture(host)
    with pytest.raises(PolicyError, match=r"cannot save.*out of range"):
        write_changes(host / "saved", [added("x", file_state(b"", 0o4755))], (), {})
    assert picture(host) == before
