"""Whatever a jail does to files, apply(), the diff and a snapshot each give the tree that it saw."""

import os
import random
import shutil
from contextlib import suppress

import pytest
from workspace.workspace_rig import Rig, as_git_sees, both_modes, git_apply, picture

from jailer._workspace.snapshot import Snapshot, save

NAMES = ["a", "b", "c d", os.fsdecode(b"\xe9")]
LINES = [b"one\n", b"two\n", b"\n", b"crlf\r\n", b"-- x\n", b"\\ y\n", b"open"]


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def operate(rng, top):
    tree = picture(top)
    folders = ["", *sorted(path for path in tree if tree[path][0] == "folder")]
    fresh = top / rng.choice(folders) / rng.choice(NAMES)
    name = rng.choice(sorted(tree)) if tree else None
    action = rng.choice(
        ["file"] * 3 + ["folder"] * 3 + ["link", "edit", "edit", "mode", "move", "hard", "remove"]
    )
    if name is None or action in ("file", "folder", "link"):
        remove(fresh)
        if action == "folder":
            fresh.mkdir()
        elif action == "link":
            # They lead nowhere: git looks through a link that a folder is about to replace, and may refuse.
            fresh.symlink_to(rng.choice(["../nowhere", "nowhere", os.fsdecode(b"\xff")]))
        else:
            fresh.write_bytes(
                rng.choice([b"".join(rng.choices(LINES, k=rng.randrange(30))), rng.randbytes(70)])
            )
        return
    path, (kind, _, content) = top / name, tree[name]
    if action == "remove":
        remove(path)
    elif action == "move" and not os.path.lexists(fresh):
        with suppress(shutil.Error):  # into itself
            shutil.move(path, fresh)
    elif action == "mode" and kind != "link":
        path.chmod(rng.choice([0o700, 0o755] if kind == "folder" else [0o600, 0o644, 0o755]))
    elif action == "hard" and kind == "file" and not os.path.lexists(fresh):
        os.link(path, fresh)
    elif action == "edit" and kind == "file":
        lines = content.splitlines(keepends=True)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(lines) + 1)
            lines[at : at + rng.randrange(3)] = rng.choices(LINES, k=rng.randrange(3))
        path.write_bytes(b"".join(lines))


@both_modes
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAILER_TEST_SEEDS", 25))))
def test_the_tree_that_was_seen_comes_back(host, tmp_path, mode, seed):
    rng = random.Random(seed)
    for _ in range(40):
        operate(rng, host)
    before = picture(host)
    patched = shutil.copytree(host, tmp_path / "patched", symlinks=True)
    for folder, _, _ in os.walk(patched, topdown=False):
        with suppress(OSError):  # git knows no empty folders, and trips over those in a file's way
            if folder != str(patched):
                os.rmdir(folder)

    with Rig(host, mode) as jail:
        for step in range(rng.randrange(1, 40)):
            operate(rng, jail.view)
            if step == 10:
                jail.changes()
        seen, changes = picture(jail.view), jail.changes()
        save(tmp_path / "snapshot", workspace=jail.workspace, changes=changes, folders={})
    assert picture(host) == before
    differing = {path for path in before | seen if before.get(path) != seen.get(path)}
    listed = {*changes.added, *changes.modified, *changes.deleted}
    assert listed <= differing
    assert all((before.get(path) or seen[path])[0] == "folder" for path in differing - listed)

    git_apply(patched, changes.diff())
    assert as_git_sees(picture(patched)) == as_git_sees(seen)

    second_mode = rng.choice([mode, "copy"])
    with Snapshot(tmp_path / "snapshot") as snapshot, Rig(host, second_mode, snapshot=snapshot) as jail:
        assert picture(jail.view) == seen
        resumed = jail.changes()
    assert resumed._to_dict() == changes._to_dict()

    rng.choice([changes, resumed]).apply()
    assert picture(host) == seen
