"""Git's config files as data, compared with what git itself reads."""

import os
import random
import subprocess

import pytest
from workspace import git_home
from workspace.git_home import sh

from jailer._workspace.git.config import is_inert_url, portable_settings, shared_settings
from jailer._workspace.git.config_scopes import Settings, repository_settings
from jailer._workspace.git.config_syntax import parse, render
from jailer._workspace.git.pointers import read_small

home = git_home.home

HEADERS = [
    b"[a]",
    b"[A.b]",
    b'[a "B c"]',
    b'[a\t "x\\"\\y.z"]',
    b'[a ""]',
    b'[ "x"]',
    b"[a-1.]",
    b'[a "\xff"]',
]
NAMES = [b"k", b"Key-2", b" k\t", b"\tk "]
PIECES = [
    b"v",
    b" ",
    b"\t",
    b"\r",
    b'" #;\t"',
    b'""',
    b"\\\n",
    b"\\\r\n",
    b"\\n",
    b"\\t",
    b"\\b",
    b'\\"',
    b"\\\\",
]
PIECES += [b"\xc3\xa9", b"\xff", b"=", b"[x]", b'"a\\\nb"', b"\x0b", b"\x0c"]
ENDS = [b"\n", b"\r\n", b' # "c\\\n', b";c\n", b"\n\n  "]
FAULTS = [b'"', b"\\", b"\\q", b"[", b"]", b"[]", b"\n", b"1", b"_", b"\0", b"\xef\xbb", b"\r", b"#"]


def listed(folder, *options):
    """What git lists, which ends at the first fault."""
    output = subprocess.run(
        ["git", "config", "-z", "--list", *options], cwd=folder, capture_output=True
    ).stdout
    entries = (os.fsdecode(entry).partition("\n") for entry in output.split(b"\0")[:-1])
    return [(key, value if separator else None) for key, separator, value in entries]


def random_file(rng):
    parts = [rng.choice([b"", b"\xef\xbb\xbf"])]
    for _ in range(rng.randrange(1, 4)):
        parts += [rng.choice(HEADERS), rng.choice([b"", *ENDS])]
        for _ in range(rng.randrange(4)):
            value = [b"=", *rng.choices(PIECES, k=rng.randrange(6))] if rng.random() < 0.9 else []
            parts += [rng.choice(NAMES), *value, rng.choice(ENDS)]
    if rng.random() < 0.4:
        parts.insert(rng.randrange(len(parts) + 1), rng.choice(FAULTS))
    data = b"".join(parts)
    return data[: rng.randrange(len(data))] if rng.random() < 0.2 else data


def test_random_files_read_as_git_reads_them(home):
    (home / "f").write_bytes(b"[a]\nk = x\ty\n")
    keeps_tabs = listed(home, "-f", "f") == [("a.k", "x\ty")]  # before 2.45, git made them spaces

    def comparable(pairs):
        return pairs if keeps_tabs else [(k, v and v.replace("\t", " ").replace("\r", " ")) for k, v in pairs]

    for seed in range(400):
        (home / "f").write_bytes(data := random_file(random.Random(seed)))
        assert comparable(parse(data)) == comparable(listed(home, "-f", "f")), data


def test_rendered_pairs_come_back(home):
    rng = random.Random(1)

    def text(letters):
        return "".join(rng.choices(letters + 'aB."\\ \t\r#;[]=\udcffé', k=rng.randrange(8)))

    pairs = [(f"s.{text('')}.k", text("\n\b")) for _ in range(300)] + [("a.b", None), ("a.b", "")]
    (home / "f").write_bytes(render(pairs))
    assert parse(render(pairs)) == pairs == listed(home, "-f", "f")


@pytest.mark.parametrize(
    "pair", [("a.x\n[core].k", "v"), ("a]b.k", "v"), ("a.k=", "v"), ("k", "v"), ("a.k", "\0")]
)
def test_a_pair_that_no_file_can_hold_is_refused(pair):
    with pytest.raises(ValueError, match="git setting"):
        render([pair])


def test_a_long_header_cannot_multiply_a_file():
    pairs = parse(b'[a "' + b"x" * 100_000 + b'"]\n' + b"k\n" * 2000)
    assert 0 < sum(len(key) for key, _ in pairs) < 40 << 20


def test_only_regular_files_are_read(home):
    os.mkfifo(home / "fifo")
    (home / "file").write_text("12345")
    assert [read_small(str(path)) for path in (home / "fifo", home, home / "no", "/dev/zero", "\0")] == [
        b""
    ] * 5
    assert read_small(str(home / "file"), 3) == b"123"


def test_values_and_flags():
    settings = Settings(parse(b'[A]\nk=1\nK=2\nbare\nempty=\noff=Off\nzero=0\nodd=x\n[a "B"]\nk=3'))
    assert (settings.get("a.K"), settings.all("a.k"), settings.get("a.B.k")) == ("2", ["1", "2"], "3")
    assert settings.get("a.b.k", "none") == "none"
    assert [settings.flag(f"a.{name}") for name in ("k", "bare", "odd", "no")] == [True, True, False, False]
    assert [settings.flag(f"a.{name}", True) for name in ("empty", "off", "zero", "no")] == [False] * 3 + [
        True
    ]


@pytest.mark.parametrize(("top", "git_dir"), [("Work/a", "Work/a/.git"), ("b", "Work/a/.git/worktrees/b")])
def test_scopes_and_conditions_as_in_git(home, monkeypatch, top, git_dir):
    sh(
        """repo Work/a; cd Work/a; git worktree add -q -b topic/x ../../b; git remote add o https://h.test/team/r
        git config extensions.worktreeConfig true; git config --worktree x.y main; git -C ~/b config --worktree x.y b
        mkdir -p ~/.config/git; git config -f ~/.config/git/config x.y xdg; git config --system include.path one
        git config -f ~/one include.path '~/two'; git config -f ~/two x.y two""",
        home,
    )
    conditions = [
        "gitdir:~/Work/",
        "gitdir:~/work/",
        "gitdir/i:~/work/",
        "gitdir:./Work/a/.git",
        "gitdir:a/.git",
    ]
    conditions += [
        "gitdir:W*k/?/",
        "gitdir:~/*/.git",
        "gitdir:~/**/b",
        "gitdir:[^W]ork/",
        "gitdir:Work",
        "other:x",
    ]
    conditions += ["onbranch:main", "onbranch:topic/", "onbranch:*", "onbranch:topic"]
    conditions += ["hasconfig:remote.*.url:https://h.test/**", "hasconfig:remote.*.url:https://h.test/*"]
    for number in range(len(conditions)):
        (home / f"i{number}").write_text(f"[x]\ny = {conditions[number]}\n")
    (home / ".gitconfig").write_bytes(
        render((f"includeif.{c}.path", f"i{n}") for n, c in enumerate(conditions))
    )
    for name, value in (("COUNT", "1"), ("KEY_0", "X.Sub.Y"), ("VALUE_0", "last")):
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    for name, value in (("COUNT", "1"), ("NOSYSTEM", "1"), ("GLOBAL", str(home / "two"))):
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
        assert repository_settings(f"{home}/Work/a/.git", f"{home}/{git_dir}").pairs == listed(home / top)


def test_includes_that_go_round_come_to_an_end(home):
    (home / "config").write_text("[include]\n" + "path = config\n" * 50 + "[a]\nk = v\n")
    assert repository_settings(str(home), str(home)).get("a.k") == "v"


def test_inert_urls():
    inert = ["https://h.test/r.git", "http://u:p@h.test:80/r", "git://h.test/r", "ssh://git@[::1]:22/r"]
    inert += ["git@h.test:a/r.git", "h:r", "file:///a/b", "/a/b:c", "../r", "."]
    other = [
        "",
        "ext::sh -c x",
        "fd::3",
        "x::y",
        "s3://b/r",
        "HTTPS://h.test/r",
        "-u",
        "ssh://-oX/r",
        "ssh://-u@h/r",
    ]
    other += [
        "u@-h:r",
        "h:-r",
        "ssh://%2doX/r",
        "ssh://`x`/r",
        "$(x)@h:r",
        "[-oX]:r",
        "ssh://h/@[-oX]/r",
        "::x",
    ]
    other += ["https://h.test/\nx", "https://h.test/%0ax", "/a\rb"]
    assert [url for url in inert + other if is_inert_url(url)] == inert


CLONE = b"""
[remote "origin"]
url = https://h.test/r
fetch = +refs/heads/*:refs/remotes/origin/*
tagopt = --no-tags
[branch "a/b"]
remote = origin
merge = refs/heads/main
[submodule "x/y"]
url = ../y
active = true
"""
HARMFUL = b"""
[core]
hooksPath = x
worktree = /
[include]
path = x
[credential]
helper = x
[http]
extraHeader = Authorization: secret
[remote "origin"]
pushurl = ext::x
uploadpack = x
vcs = x
promisor = true
fetch = +refs/*:refs/*
fetch = refs/heads/x:refs/heads/main
fetch = refs/heads/x:refs/remotes/origin/../../heads/main
fetch = refs/heads/*:refs/remotes/other/*
tagopt = --upload-pack=x
[remote "no-url"]
fetch = refs/heads/*:refs/remotes/no-url/*
[remote "--upload-pack=x"]
url = /r
[branch "c"]
remote = no-url
merge = refs/heads/c
[branch "a/b"]
remote = https://secret@h.test/r
merge = --upload-pack=x
[submodule "../../x"]
url = /r
[submodule "x/y"]
url = -u
update = !x
"""


@pytest.mark.parametrize("choose", [portable_settings, shared_settings])
def test_remotes_and_tracking_pass_and_nothing_else(choose):
    assert choose(Settings(parse(CLONE + HARMFUL))) == parse(CLONE)


def test_a_bare_mirror_keeps_its_refspec():
    remote = b'[remote "o"]\nurl = /r\nfetch = +refs/*:refs/*\n'
    assert portable_settings(Settings(parse(b"[core]\nbare\n" + remote))) == parse(remote)


@pytest.mark.parametrize(
    ("url", "shared"),
    [
        ("https://me:secret@h.test/r?token=secret#secret", ["https://h.test/r"]),
        ("https://me:sec@ret@h.test/@a/r", ["https://h.test/@a/r"]),
        ("secret@h.test:r", ["h.test:r"]),
        ("https://me:sec/ret@h.test/r", []),
        ("https://secret#x@h.test/r", ["https://h.test/r"]),
        ("/a@b/c#d", ["/a@b/c#d"]),
    ],
)
def test_a_shared_url_has_no_credential(url, shared):
    assert [value for _, value in shared_settings(Settings([("remote.o.url", url)]))] == shared


def test_the_format_and_the_standard_lfs_filter_are_shared():
    own = b'[extensions]\nobjectFormat = sha256\n[core]\nfileMode\nbare\n[filter "lfs"]\nclean = /own/lfs --secret\n'
    shared = Settings(shared_settings(Settings(parse(own))))
    assert shared.pairs[:2] == [("extensions.objectformat", "sha256"), ("core.filemode", "true")]
    assert (shared.get("filter.lfs.clean"), shared.get("core.bare")) == ("git-lfs clean -- %f", "")
