"""diff() says what apply() does: git applies it, and gets the same working tree."""

import os
import random
import shlex
import shutil
import sys

import pytest
from history.history_rig import (
    apply_all,
    apply_quietly,
    copy_only,
    listed,
    modes_in_turn,
    needs_lfs,
    working_tree,
)
from workspace.workspace_rig import git_apply

SEEDS = range(int(os.environ.get("JAILER_TEST_SEEDS", 8)))
NAMES = [
    *(
        "plain",
        "two words",
        " lead",
        "trail ",
        "-dash",
        'quo"te',
        "tab\t",
        "line\nbreak",
        "back\\slash",
        "*",
        "é",
    ),
    *(
        os.fsdecode(b"\xff"),
        "a",
        "b",
        "dev",
        "null",
        "x b",
        "refs",
        "logs",
        "objects",
        "index",
        ".gitx",
        "git~2",
    ),
    *(".GIT", "git~1", ".git ", ".git.", "a\\.git\\refs", ".git:x", ".g\u200cit"),
]
CONTENTS = [
    b"",
    b"one\n",
    b"one\ntwo",
    b"crlf\r\n",
    b"\xe9\r\n",
    b"\0\1\2",
    b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n",
]


def random_edits(rng, paths, count):
    """A script. `paths` grows by those that it may make, so that later edits can come back to them."""
    lines = []
    for _ in range(count):
        if not paths or rng.random() < 0.5:
            paths.append("./" + "/".join(rng.choices(NAMES, k=rng.randint(1, 3))))
        chosen = rng.choice(paths[-1:] * len(paths) + paths)
        path, folder = shlex.quote(chosen), shlex.quote(os.path.dirname(chosen))
        content = "".join(f"\\x{byte:02x}" for byte in rng.choice(CONTENTS))
        fresh = f"rm -rf {path} && mkdir -p {folder} &&"
        edits = [
            *[f"{fresh} printf '{content}' >{path}"] * 3,
            f"{fresh} ln -s /nowhere/{rng.randrange(3)} {path}",
            f"test -f {path} && printf '{content}' >>{path}",
            f"test -f {path} && chmod +x {path}",
            f"rm -rf {path}",
        ]
        lines.append(f"{rng.choice(edits)} || :")
    return "\n".join(lines)


def assert_diff_matches_apply(project, changes):
    twin = shutil.copytree(project.path, project.outside / "twin", symlinks=True)
    git_apply(twin, changes.diff())
    apply_quietly(changes)
    assert working_tree(twin) == working_tree(project.path)


@pytest.mark.parametrize("seed", SEEDS)
@modes_in_turn
def test_the_diff_gives_the_tree_that_apply_gives(project, seed):
    rng, paths = random.Random(seed), []
    project.sh(f"git init -q --object-format={('sha1', 'sha256')[seed % 2]}\n{random_edits(rng, paths, 15)}")
    # Git knows no empty folders, and trips over those in a file's way.
    project.sh("find . -mindepth 1 -type d -empty ! -path './.git/*' -delete")
    before = working_tree(project.path)
    assert_diff_matches_apply(project, project.changes(random_edits(rng, paths, 30)))
    assert working_tree(project.path) != before


@pytest.mark.parametrize("attributes", ["* text=auto", "* text=auto eol=lf"])
@modes_in_turn
def test_a_crlf_file_that_is_not_utf_8(repo, attributes):
    repo.sh(
        rf"echo '{attributes}' >.gitattributes; printf 'caf\xe9\r\nold\r\n' >a; git add .; git commit -qm crlf"
    )
    changes = repo.changes(r"printf 'caf\xe9\r\nnew\r\n' >a")
    git_apply(repo.path, changes.diff())
    # Git writes the line endings that the attributes ask for.
    assert (repo.path / "a").read_bytes().splitlines() == [b"caf\xe9", b"new"]


def test_binary_files_in_a_sha_256_repository(project):
    project.init(
        "--object-format=sha256", r"printf '\0old' | tee edited >gone; git add .; git commit -qm binary"
    )
    assert_diff_matches_apply(project, project.changes(r"printf '\0new' | tee edited >new; rm gone"))
    assert (project.path / "edited").read_bytes() == b"\0new"


@needs_lfs
@pytest.mark.parametrize("start", ["", r"\0"], ids=["text", "binary"])
@modes_in_turn
def test_lfs_files(repo, start):
    repo.sh(
        rf"""git lfs install --skip-repo; git lfs track '*.bin'; printf '{start}old\n' | tee edited.bin >gone.bin
        git add .; git commit -qm lfs"""
    )
    assert_diff_matches_apply(
        repo, repo.changes(rf"printf '{start}new\n' | tee edited.bin >new.bin; rm gone.bin")
    )


def test_apply_keeps_the_order_of_modification_times(repo):
    names = ["src/c", "z", "a", "program", "b"]
    script = "; ".join(
        f"echo new >{name}; touch -d '{60 - age} seconds ago' {name}" for age, name in enumerate(names)
    )
    apply_all(repo.changes(script))
    times = [(repo.path / name).stat().st_mtime_ns for name in names]
    assert times == sorted(set(times))


@copy_only
def test_an_applied_source_is_newer_than_what_the_host_built_meanwhile(repo):
    changes = repo.changes("echo new >a; touch -d '1 minute ago' a")
    repo.sh("touch -d '1 second ago' program")
    apply_all(changes)
    assert (repo.path / "a").stat().st_mtime_ns > (repo.path / "program").stat().st_mtime_ns


@copy_only
def test_names_of_backslashes_take_linear_work(repo):
    """The work is counted in calls, so a busy machine does not matter."""

    def calls_for(character):
        folder = "/".join([character * 250] * 14)
        count = 0

        def profile(*_):
            nonlocal count
            count += 1

        with repo.sandbox() as box:
            box.run(f"mkdir -p '{folder}' && cd '{folder}' && touch $(seq 200)", check=True)
            sys.setprofile(profile)
            try:
                changes = box.changes()
                assert len(listed(changes)) == changes.diff().count("diff --git") == 200
            finally:
                sys.setprofile(None)
        return count

    plain = calls_for("x")
    assert plain > 200
    assert calls_for("\\") < 3 * plain
