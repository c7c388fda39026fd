"""Ignore rules and index files, compared with git itself."""

import os
import random
import struct
import subprocess

import pytest

from jailer import Policy, PolicyError
from jailer._policy.patterns import Patterns
from jailer._workspace import ignoring
from jailer._workspace.git import index
from jailer._workspace.git.index import tracked_paths
from jailer._workspace.hiding import Hiding
from jailer._workspace.ignoring import Ignoring

PIECES = [
    *(
        "a",
        "b",
        "1",
        "é",
        ".o",
        "*",
        "*",
        "?",
        "/",
        "/",
        "**/",
        "/**",
        "/**/",
        "[ab]",
        "[^a]",
        "[!1]",
        "[a-c]",
    ),
    *("[c-a]", "[]a]", "[a-]", "[[:digit:]]", "[[:space:][:punct:]]", "[[:no:]]", "[[:a]", "[\\]]", "[", "]"),
    *("\\", "\\*", "\\ ", " ", "!", "#", "-", "[é]", "\\/", "\r", "[+-0]"),
]
LETTERS = [*"aaabb1c", "é", ".o", " ", "\n", "*", "[", "]", "\\", "!", "#", "-", "\udcff", "\v"]


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True).stdout


def listed(folder, *arguments):
    return set(os.fsdecode(git(folder, "ls-files", "-z", *arguments)).split("\0")) - {""}


def put(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(os.fsencode(text))


def rules_of(root, *patterns, gitignore=True):
    def read(path):
        return (root / path).read_bytes() if (root / path).is_file() else None

    def tracked(folder):
        if not (root / folder / ".git").is_dir():
            return None
        data = read(os.path.join(folder, ".git/index"))
        return tracked_paths(data, 20) if data else set()

    return Ignoring(str(root), patterns, gitignore, read, tracked)


def kept(root, *patterns, **options):
    """The files that are kept, which a walk and a question about each path must agree on."""
    rules, alone = rules_of(root, *patterns, **options), rules_of(root, *patterns, **options)
    walked = set()
    for folder, folders, files in os.walk(root):
        prefix = f"{folder}/"[len(f"{root}/") :]
        folders[:] = [name for name in folders if not rules.skips(prefix + name, True)]
        walked |= {prefix + name for name in rules.kept(prefix[:-1], files)}
    files = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    assert walked == {path for path in files if not alone.skips(path, False)}
    return {path for path in walked if ".git" not in path.split("/")}


def random_pattern(rng):
    return "!" * (rng.random() < 0.25) + "".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 2, 3, 4])))


@pytest.mark.parametrize("seed", range(3))
def test_random_rules_ignore_what_git_ignores(host, seed):
    rng = random.Random(seed)
    git(host, "init")
    letters = LETTERS if seed else [letter for letter in LETTERS if letter.isascii()]
    folders = ["", "a/", "a/b/", "a/b/a/", "b/", "é/", "é/1/", "1 /", "b/\n/"]
    files = {rng.choice(folders) + "".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(250)}
    files = sorted(path for path in files if f"{path}/" not in folders)
    put(host, dict.fromkeys(files, ""))
    git(host, "--literal-pathspecs", "add", *rng.sample(files, 8))
    ignored = 0
    for _ in range(40):
        rules = {}
        for file in (
            ".gitignore",
            "a/.gitignore",
            "é/.gitignore",
            ".git/info/exclude",
            "../config/git/ignore",
        ):
            lines = [random_pattern(rng) for _ in range(rng.randrange(5))]
            rules[file] = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines)
        put(host, rules)
        expected = listed(host, "--cached", "--others", "--exclude-standard")
        assert kept(host) == expected, rules
        ignored += len(set(files) - expected)
    assert ignored > 500


@pytest.mark.parametrize(
    "name",
    [
        "alnum",
        "alpha",
        "blank",
        "cntrl",
        "digit",
        "graph",
        "lower",
        "print",
        "punct",
        "space",
        "upper",
        "xdigit",
    ],
)
def test_each_class_has_gits_members(host, name):
    git(host, "init")
    put(host, {os.fsdecode(b"k%c" % byte): "" for byte in range(1, 256) if byte != ord("/")})
    put(host, {".gitignore": f"k[[:{name}:]]"})
    assert kept(host) == listed(host, "--others", "--exclude-standard")


def test_no_pattern_backtracks_without_end():
    patterns = Patterns(["*a" * 100 + "*b", "**/a*/" * 100 + "b", "a" + " " * 4000 + "b "])
    assert patterns.match("a" * 255, False) is None
    assert patterns.match("/".join(["aaaa"] * 255), False) is None
    assert patterns.match("/".join(["aaaa"] * 255) + "/b", False)


def test_tracked_paths_are_kept_by_gitignore_and_not_by_ignore_changes(host):
    git(host, "init")
    put(host, {".gitignore": "out/\n", "out/deep/tracked": "", "out/deep/new": "", "out/other/new": ""})
    git(host, "add", "-f", "out/deep/tracked")
    assert kept(host) == {".gitignore", "out/deep/tracked"}
    assert kept(host, "out") == {".gitignore"}
    assert kept(host, "*e*", "!deep", "!new", gitignore=False) == {"out/deep/new"}


def test_nothing_in_a_git_folder_is_picked_out(host):
    git(host, "init")
    put(host, {".gitignore": "*\n"})
    rules = rules_of(host, "*.pack", "logs/")
    assert rules.skips("a.pack", False)
    assert not any(rules.skips(path, False) for path in (".git", ".git/logs/HEAD", ".git/objects/a.pack"))
    assert rules.kept("", ["a", ".git"]) == [".git"]
    assert rules.kept(".git/objects", ["a.pack"]) == ["a.pack"]


def test_a_nested_repository_starts_afresh_and_none_is_needed_at_the_top(host):
    put(host, {".gitignore": "*.o\n", "a.o": "", "sub/a.o": "", "sub/b": ""})
    git(host / "sub", "init")
    put(host, {"sub/.git/info/exclude": "b\n"})
    assert kept(host) == {".gitignore", "sub/a.o"}


def test_a_subfolder_of_a_repository_has_the_rules_above_it(host):
    git(host, "init")
    put(host, {".gitignore": "*.o\n/é/w/x\n/scratch\n", "é/.gitignore": "w/y\n", "scratch/a.o": ""})
    put(host / "é/w", {**dict.fromkeys(["a.o", "old.o", "x", "y", "z", "d/x"], ""), ".gitignore": "/z"})
    git(host, "add", "-f", "é/w/old.o")
    assert kept(host / "é/w") == {".gitignore", "old.o", "d/x"}
    assert kept(host / "scratch") == {"a.o"}


def test_the_configured_ignore_file_is_used(host, tmp_path):
    git(host, "init")
    git(host, "config", "core.excludesFile", str(tmp_path / "mine"))
    put(host, {"../mine": "a", "../config/git/ignore": "b", "a": "", "b": ""})
    assert kept(host) == {"b"}


def test_files_in_a_sparse_folder_are_kept(host):
    rules = Ignoring(str(host), (), True, {".gitignore": b"*.o"}.get, {"": {"far/"}}.get)
    assert rules.skips("near/a.o", False)
    assert not rules.skips("far/deep/a.o", False)


@pytest.mark.parametrize(("bound", "value"), [("MAX_FILE", 8), ("MAX_RULES", 8), ("MAX_SECONDS", 1e-12)])
def test_past_a_bound_only_the_callers_patterns_count(host, monkeypatch, bound, value):
    put(host, {".gitignore": "*.o\n# a long comment\n", "a.o": "", "b": ""})
    monkeypatch.setattr(ignoring, bound, value)
    assert kept(host, "b") == {".gitignore", "a.o"}


@pytest.mark.parametrize(("hash_name", "size"), [("sha1", 20), ("sha256", 32)])
@pytest.mark.parametrize("version", "234")
def test_an_index_lists_what_git_lists(host, version, hash_name, size):
    git(host, "init", f"--object-format={hash_name}")
    put(host, dict.fromkeys(["d/" + "x" * 200, "é\n\udcff", *("n" * n for n in range(1, 10))], ""))
    git(host, "add", ".")
    if version != "2":
        put(host, {"later": ""})
        git(host, "add", "--intent-to-add", "later")
    blob = git(host, "rev-parse", ":n").decode().strip()
    git(host, "update-index", "--add", "--cacheinfo", f"100644,{blob},{'long/' * 1000}name")
    git(host, "update-index", "--index-version", version)
    data = (host / ".git/index").read_bytes()
    assert data[7] == int(version)
    assert tracked_paths(data, size) == listed(host)
    for length in range(0, len(data) - size - 8, 7):
        with pytest.raises(ValueError, match="index"):
            tracked_paths(data[:length], size)
    git(host, "update-index", "--split-index")
    files = [host / ".git/index", *host.glob(".git/sharedindex.*")]
    assert set().union(*(tracked_paths(file.read_bytes(), size) for file in files)) == listed(host)


def test_an_index_cannot_expand_without_bound(monkeypatch):
    monkeypatch.setattr(index, "_MAX_NAME_BYTES", 1 << 20)
    entries = bytes(63) + b"a" * 10_000 + b"\0" + (bytes(63) + b"a\0") * 999
    with pytest.raises(ValueError, match="MiB of names"):
        tracked_paths(struct.pack(">4sII", b"DIRC", 4, 1000) + entries + bytes(20), 20)


@pytest.mark.parametrize(
    ("patterns", "path", "hidden"),
    [
        (["k[[:digit:]]"], "k1", "k1"),
        (["k?"], "ké", "ké"),
        (["k??"], "ké", "ké"),
        (["k[éa]"], "ké", "ké"),
        (["k["], "k[", "k["),
        (["k[\\]"], "k\\", "k\\"),
        (["k\t"], "k", "k"),
        (["*.pem"], "a\nb/c\n.pem", "a\nb/c\n.pem"),
        (["keys/**", "!keys/a"], "keys/a", "keys"),
        (["keys/**/"], "keys/a", "keys"),
        (["keys/*", "!keys/a"], "keys/a", None),
        (["# a comment", "*.pem", "!a.pem"], "a.pem", None),
    ],
)
def test_hide_errs_towards_hiding(host, patterns, path, hidden):
    before = Hiding(str(host), tuple(patterns))
    put(host, {path: ""})
    hiding = Hiding(str(host), tuple(patterns))
    assert list(hiding.paths) == [hidden] * bool(hidden)
    assert hiding.was_hidden(path) == before.covers(path, False) == bool(hidden)
    assert not before.was_hidden(path)


def test_hide_reads_a_path_as_a_person_would_type_it(host):
    (host / "a").mkdir()
    for name in (".env", "a/.env", "a/b"):
        (host / name).touch()
    assert set(Hiding(str(host), ("./.env", "a//b")).paths) == {".env", "a/b"}


@pytest.mark.parametrize("pattern", ["a\\", "!", "/", "a/../b", "k[[:digits:]]"])
def test_a_pattern_that_can_match_nothing_is_refused(host, pattern):
    with pytest.raises(PolicyError, match=r"hide: .* can match nothing"):
        Hiding(str(host), (pattern,))
    with pytest.raises(PolicyError, match=r"ignore_changes: .* can match nothing"):
        Policy(ignore_changes=[pattern])
