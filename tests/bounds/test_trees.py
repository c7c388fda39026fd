"""A workspace's changes. Holes, hard links, long paths and git's compression cost a jail next to nothing."""

import random
import subprocess

import pytest
from bounds.bounds_rig import DEEP, cost

from jailer._workspace import diff
from jailer._workspace.cursor import folders_above, nested, parents
from jailer._workspace.state import Change, file_state

GIT = """
def repository(top, **files):
    for folder in ("objects", "refs/heads"):
        os.makedirs(f"{top}/.git/{folder}")
    open(f"{top}/.git/HEAD", "w").write("ref: refs/heads/main")
    for name, source in files.items():
        os.link(source, f"{top}/.git/{name.replace('_', '-')}")

def index(path, count, prefix, blob=b"1" * 20):
    # Version 4, in which each name is the one before it with another end.
    entry = bytes(24) + struct.pack(">I", 0o100644) + bytes(12) + blob + struct.pack(">H", min(len(prefix) + 7, 4095))
    rows = (entry + (b"\\7" if n else b"\\0" + prefix) + b"%07d\\0" % n for n in range(count))
    data = b"DIRC" + struct.pack(">II", 4, count) + b"".join(rows)
    open(path, "wb").write(data + hashlib.sha1(data).digest())
"""


@pytest.fixture
def in_workspace(tmp_path):
    (tmp_path / "old").write_text("ab\ncd\n")
    return lambda code, program, **more: cost(
        code, program, workspace=tmp_path, workspace_mode="copy", **more
    )


def test_many_deep_paths(in_workspace):
    code = """
        changes = box.changes()
        changes.save(saved := os.environ["TMPDIR"] + "/saved")
        answer = len(jailer.Changes.load(saved, workspace=options["workspace"])._items)
    """
    answer, mib = in_workspace(code, DEEP.format(folders=["ab"] * 250, count=1500))
    assert answer == 1751 and mib < 18


def test_long_targets_of_links_wait_on_disk(in_workspace):
    program = (
        "os.symlink('a' * 4000, 'l'); [os.link('l', str(n), follow_symlinks=False) for n in range(4000)]"
    )
    code = "import jailer._workspace.content as c; c.IN_MEMORY = 1 << 20; answer = len(box.changes()._items)"
    answer, mib = in_workspace(code, program)
    assert answer == 4001 and mib < 14


@pytest.mark.parametrize(
    "program",
    [
        "open('f', 'w').write('line\\n' * 200_000); [os.link('f', str(n)) for n in range(50)]",
        DEEP.format(folders=["\1" * 250] * 15, count=100),
    ],
    ids=["hard links", "long paths"],
)
def test_a_patch_that_would_repeat_itself_is_refused(in_workspace, program):
    code = (
        "import jailer._workspace.diff as d; d.MAX_REPEATED = 4 << 20; answer = refusal(box.changes().diff)"
    )
    answer, mib = in_workspace(code, program)
    assert "would repeat more than 4M" in answer and mib < 20


@pytest.mark.parametrize("name", ["new", "old"])
def test_a_patch_of_millions_of_lines(in_workspace, name):
    program = f"open({name!r}, 'w').write('ab\\n' * 2_000_000)"
    answer, mib = in_workspace("answer = len(box.changes().diff())", program)
    assert answer > 7_999_000 and mib < 80


def test_one_hunk_for_a_whole_file_applies(tmp_path, monkeypatch):
    monkeypatch.setattr(diff, "MAX_LINES", 0)
    rng, changes = random.Random(0), []
    for number in range(300):
        start, end, *middles = (
            "".join(rng.choices("a\nb\n\r", k=rng.choice([0, 1, 3, 20]))) for _ in range(4)
        )
        old, new = (file_state((start + middle + end).encode()) for middle in middles)
        (tmp_path / str(number)).write_bytes(old.data())
        changes.append(Change(str(number), "", old, new))
    command = ["git", "--git-dir=/dev/null", "apply", "--whitespace=nowarn"]
    subprocess.run(command, cwd=tmp_path, input=diff.patch(changes).encode(), check=True)
    assert all((tmp_path / change.path).read_bytes() == change.new.data() for change in changes)


def test_sync_does_not_read_a_huge_hole(in_workspace):
    code = "Path(options['workspace'], 'old').write_text('new'); answer = refusal(box.sync)"
    assert "sparse or hard-linked" in in_workspace(code, "os.truncate('old', 4 << 30)").answer


@pytest.mark.parametrize(
    "program",
    [
        "repository('r'); open('r/.git/index', 'w').truncate(250 << 20)",
        "index('i', 20_000, b'a' * 4000); repository('r', index='i')",
        "index('i', 1000, b'a' * 4000); [repository(f'r{n}', index='i') for n in range(20)]",
        "index('i', 1000, b'a' * 4000); repository('r', index='i')\n"
        "for n in range(20): os.mkdir(f'r{n}'); open(f'r{n}/.git', 'w').write('gitdir: ../r/.git')",
    ],
    ids=["sparse", "long names", "linked", "pointed at"],
)
def test_past_the_room_for_indexes_git_ignores_nothing(in_workspace, program):
    program += "\nos.mkdir('z'); open('z/.gitignore', 'w').write('built'); open('z/built', 'w')"
    code = """
        from jailer._workspace import view
        view.MAX_TRACKED = view._MAX_NAMES = 10 << 20
        answer = "z/built" in [change.path for change in box.changes()._items]
    """
    answer, mib = in_workspace(code, GIT + program, gitignore=True)
    assert answer is True and mib < 50


@pytest.mark.parametrize(
    "program",
    [
        "index('index', 20_000, b'a' * 4000); files = {'index': 'index'}",
        "open('refs', 'w').writelines('1' * 40 + ' refs/heads/%07d\\n' % n for n in range(3000))\n"
        "files = {'packed_refs': 'refs'}",
        "open('config', 'w').write('[a]\\n' + 'b\\n' * 3000); files = {'config': 'config'}",
    ],
    ids=["index", "refs", "settings"],
)
def test_history_that_would_fill_memory_is_held_back(in_workspace, program):
    code = """
        from jailer._workspace.git import command
        command.MAX_LISTED = 2 << 20
        answer = box.changes().log()
    """
    answer, mib = in_workspace(code, f"{GIT}{program}\nfor n in range(3): repository(str(n), **files)")
    assert "would take too much memory" in answer and mib < 40


def test_a_large_repository_of_the_hosts_brings_its_own_room(in_workspace, tmp_path):
    git = "git -c user.name=a -c user.email=a@example.test"
    script = f"git init -q; seq 500 | xargs touch; git add .; {git} commit -qm first"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    code = """
        from jailer._workspace.git import command
        command.MAX_LISTED = 0
        answer = box.changes().log()
    """
    log = in_workspace(code, "assert not os.system('echo staged >1; git add 1')").answer
    assert "+staged" in log and "Held back" not in log


def test_many_files_that_point_at_a_git_directory(in_workspace):
    program = """
        open("pointer", "w").write("gitdir: 😀" + "a" * 8000)
        for n in range(1500): os.mkdir(str(n)); os.link("pointer", f"{n}/.git")
    """
    code = "import jailer._workspace.git.directories as d; d._MAX_POINTERS = 50; answer = box.changes().held_back"
    answer, mib = in_workspace(code, program)
    assert len(answer) == 1500 and mib < 35


def test_a_staged_path_of_any_depth(in_workspace):
    program = """
blob = bytes.fromhex(os.popen("git init -q; git hash-object -w old").read())
index(".git/index", 1, b"a/" * 20_000, blob)
"""
    code = "changes = box.changes(); refusal(box.apply); answer = '.git/index' in changes.held_back"
    answer, mib = in_workspace(code, GIT + program)
    assert answer is False and mib < 40


def test_nested_agrees_with_a_list_of_every_folder():
    rng = random.Random(0)
    for _ in range(300):
        paths, others = (
            {"/".join(rng.choices(["a", "a.b", "ab"], k=rng.randint(1, 3))) for _ in range(5)}
            for _ in range(2)
        )
        expected = {path for path in paths if path in folders_above(others) or others & {*parents(path)}}
        assert set(nested(paths, others)) == expected


def test_the_log_has_one_limit_for_all_repositories(in_workspace):
    program = """
        open("f", "wb").write((b"\\xff" * 999 + b"\\n") * 900)
        commit = "git -c user.name=a -c user.email=a@example.test commit -qm a"
        assert not os.system(f"git init -q r; mv f r; (cd r; git add f; {commit}); cp -r r s; cp -r r t")
    """
    code = """
        from jailer._workspace.git import log
        log.MAX_LOG = log.MAX_WHOLE_LOG = 1 << 20
        text = box.changes().log()
        answer = [len(text), text.count("The rest is not shown"), text.count("All of the commits")]
    """
    length, *notes = in_workspace(code, program).answer
    assert length < 1.1 * 2**20 and notes == [3, 3]
