import os
import random
import shutil

import pytest
from workspace.workspace_rig import Rig, as_git_sees, changes_of, git_apply, picture, sh

from jailer._workspace import compare, linediff

CONTENTS = [
    None,
    b"",
    b"a\n",
    b"a",
    b"a\nb",
    b"a\r\nb\r\n",
    b"a\rb\x0c\n",
    b"caf\xe9\n",
    b"\0\1" * 99,
    "é\n".encode(),
]
NAMES = ["a b", " a ", 'q"\\', "t\tn\n", "é", os.fsdecode(b"\xff"), "-x", "a/b b/c", "dev/null"]


def check(host, edit):
    with Rig(host, "copy") as jail:
        edit(jail.view)
        seen, diff = picture(jail.view), jail.changes().diff()
    git_apply(host, diff)
    assert as_git_sees(picture(host)) == as_git_sees(seen)
    return diff


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if isinstance(content, str):
        path.symlink_to(content)
    elif content is not None:
        path.write_bytes(content)


def test_from_every_content_to_every_other_under_odd_names(host):
    contents = [*CONTENTS, "target", os.fsdecode(b"\xff\n")]
    cases = {
        f"{i}-{j}/{NAMES[(i + j) % len(NAMES)]}": (old, new)
        for i, old in enumerate(contents)
        for j, new in enumerate(contents)
    }
    for path, (old, _) in cases.items():
        put(host / path, old)
    check(host, lambda view: [put(view / path, new) for path, (_, new) in cases.items()])


def test_it_reads_as_git_s_own(host):
    sh(host, "git init -q; seq 40 >n; echo x >gone; echo x >run; git add .; git commit -qm first")
    script = "sed -i '3d; 9s/$/x/; 30s/$/y/' n; printf end >>n; rm gone; chmod +x run; echo y >new"
    diff = changes_of(host, "copy", script).diff()
    assert diff == sh(host, f"{script}; git add .; git diff --cached --no-renames")


def test_a_deleted_file_whose_text_was_not_kept(host, monkeypatch):
    monkeypatch.setattr(compare, "MAX_OLD_TEXT", 0)
    sh(host, "mkdir d; seq 9 >d/a; seq 9 >b")
    assert "GIT binary patch" in check(host, lambda view: [shutil.rmtree(view / "d"), put(view / "b", b"x")])


class Counted(str):
    looks = 0

    def __hash__(self):
        Counted.looks += 1
        return super().__hash__()

    def __eq__(self, other):
        Counted.looks += 1
        return super().__eq__(other)


@pytest.mark.parametrize("distinct", [2, 50, 3000, 10**9])
def test_the_work_is_linear(distinct):
    rng = random.Random(distinct)
    old = [Counted(rng.randrange(distinct)) for _ in range(10_000)]
    new = [Counted(rng.randrange(distinct) if rng.random() < 0.2 else line) for line in old]
    Counted.looks = 0
    pairs = linediff.shared_lines(old, new)
    assert Counted.looks < 200 * len(old)
    assert all(old[i] == new[j] for i, j in pairs)
    assert [j for _, j in pairs] == sorted({j for _, j in pairs})
    assert distinct < 3000 or len(pairs) > 0.75 * len(old)
