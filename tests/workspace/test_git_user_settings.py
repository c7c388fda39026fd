"""The user's git settings that a jail gets, tried on git itself."""

import os

import pytest
from workspace import git_home
from workspace.git_home import sh

from jailer._host.toolchains import Toolchains, find_toolchains
from jailer._jail.setup.etc import generated_files
from jailer._workspace.git import user_settings
from jailer._workspace.git.config_scopes import Settings
from jailer._workspace.git.config_syntax import parse
from jailer._workspace.git.user_settings import files_for_jail

home = git_home.home

DEFAULTS = parse(generated_files()["/etc/gitconfig"])


def settings(workspace, identity=False):
    return Settings(parse(files_for_jail(workspace and str(workspace), identity=identity)["/etc/gitconfig"]))


def with_jail_files(script, workspace, **options):
    """Runs a script whose git has the generated files in place of the user's."""
    etc = workspace.parent / "etc"
    etc.mkdir()
    for path, data in files_for_jail(str(workspace), **{"identity": False} | options).items():
        (etc / os.path.basename(path)).write_bytes(data.replace(b"/etc/", os.fsencode(f"{etc}/")))
    sh(f"git config -f etc/gitconfig core.attributesFile {etc}/gitattributes", etc.parent)
    return sh(script, workspace, HOME=str(etc), GIT_CONFIG_SYSTEM=f"{etc}/gitconfig")


def test_a_user_with_no_settings_gets_the_defaults(home):
    sh("repo w", home)
    assert list(files_for_jail(f"{home}/w", identity=True)) == ["/etc/gitconfig"]
    assert settings(home / "w", True).pairs == DEFAULTS


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p .config/git; mv ignore attributes .config/git",
        "git config --global core.excludesFile '~/ignore'; git config --system core.attributesFile ~/attributes",
        "git config --global includeIf.gitdir:~/w/.path more; git config -f more core.excludesFile ~/ignore;"
        "git config -f more core.attributesFile ~/attributes",
    ],
)
def test_git_adds_what_it_would_add_on_the_host(home, script):
    sh(
        f"""repo w; printf '*.log' >ignore; echo '*.raw -text' >attributes; git config --global core.autocrlf input
        {script}; cd w; printf 'a\\r\\n' | tee a.txt a.raw a.log""",
        home,
    )
    add = "rm -f .git/index; git add -A; git ls-files --eol"
    on_host = sh(add, home / "w")
    assert [line.split()[0] for line in on_host.splitlines()] == ["i/crlf", "i/lf"]
    assert with_jail_files(add, home / "w") == on_host


def test_the_users_attributes_come_after_the_systems(home, monkeypatch):
    monkeypatch.delenv("GIT_ATTR_NOSYSTEM")
    monkeypatch.setattr(user_settings, "_ATTRIBUTES_FILE", system := f"{home}/all")
    sh("repo w; printf '* a' >all; mkdir -p .config/git; echo '* -a' >.config/git/attributes", home)
    assert files_for_jail(f"{home}/w", identity=False)[system] == b"* a\n* -a\n"


def test_only_harmless_settings_enter(home):
    (home / "w").mkdir()
    (home / ".gitconfig").write_text(
        """[user]\nname = secret\nsigningKey = secret\n[credential]\nhelper = secret\n[http]\nextraHeader = secret
        [url "https://secret@h.test"]\ninsteadOf = x\n[core]\nhooksPath = secret\neditor = secret\n[alias]\nx = !secret
        [filter "lfs"]\nclean = secret\n[pull]\nrebase\nff = https://secret\n[init]\ndefaultBranch = trunk\n"""
    )
    assert b"secret" not in b"".join(files_for_jail(f"{home}/w", identity=False).values())
    found = settings(home / "w")
    assert [found.get(key) for key in ("pull.rebase", "init.defaultBranch", "filter.lfs.process")] == [
        *("true", "trunk", "git-lfs filter-process")
    ]
    assert settings(None).pairs == DEFAULTS


@pytest.mark.parametrize(
    "script",
    [
        "git -C w config core.excludesFile ~/private",
        "git -C w config include.path ~/names-private",
        "git config --global include.path w/more; cp names-private w/more",
        "git config --global include.path w/more; ln -s ../names-private w/more",
        "cp names-private w/more; ln -s w/more .gitconfig",
        "git config --global core.excludesFile ~/w/list; ln -s ../private w/list",
        "git config --global core.attributesFile ~/w/folder/private; ln -s .. w/folder",
        "git config --global core.excludesFile list; ln -s ../private w/list",
        "repo o; git -C o config user.name secret; rm -rf w/.git; echo 'gitdir: ../o/.git' >w/.git",
        "repo o; git -C o config user.name secret; rm -rf w/.git; ln -s ../o/.git w/.git",
        "repo o; git -C o config user.name secret; echo ~/o/.git >w/.git/commondir",
        "repo o; git -C o config user.name secret; git -C o worktree add -q ../x; rm -rf w/.git; cp x/.git w",
    ],
)
def test_the_workspace_cannot_have_a_host_file_read(home, monkeypatch, script):
    sh(
        f"repo w; echo secret >private; git config -f names-private core.excludesFile ~/private; {script}",
        home,
    )
    monkeypatch.chdir(home / "w")
    assert b"secret" not in b"".join(files_for_jail(f"{home}/w", identity=True).values())


def test_git_passes_over_hidden_paths_and_no_others(home):
    sh("repo w; mkdir w/keys w/sub", home)
    hidden = [".env", "a*", "[b]", "c ", "#d", "!e", "f\\", "g\nkept", "\udcff"]
    others = ["ab", "b", "c", "kept", "sub/.env"]
    for name in [*hidden, *others, "keys/k"]:
        (home / "w" / name).touch()
    paths = [*((name, False) for name in hidden), ("keys", True)]
    assert with_jail_files("git add -A; git ls-files", home / "w", hidden=paths).split() == others


@pytest.mark.parametrize(
    ("script", "workspace", "name"),
    [
        ("repo w", "w", 'A "B" #C'),
        ("repo w; git config --global includeIf.gitdir:w/.path more; git config -f more user.name Work", "w", "Work"),
        ("repo o; git -C o config user.name Outer; git -C o worktree add -q ../w", "w", "Outer"),
        ("repo o; submodule o s; git -C o/s config user.name Inner", "o/s", "Inner"),
        ("repo o; git -C o config user.name Above; mkdir o/w", "o/w", "Above"),
    ],
)  # fmt: skip
def test_the_identity_is_the_one_that_the_host_would_use(home, script, workspace, name):
    sh(
        f"""git config --global user.name 'A "B" #C'; git config --global user.email a@b.test; {script}""",
        home,
    )
    found = settings(home / workspace, identity=True)
    assert (found.all("user.name"), found.all("user.email")) == ([name], ["a@b.test"])
    assert sh("git config user.name", home / workspace) == f"{name}\n"
    assert settings(None, identity=True).get("user.name") == 'A "B" #C'
    assert settings(home / workspace).pairs == DEFAULTS


def test_variables_name_the_author(home, monkeypatch):
    sh("repo w; git config --global user.name Config", home)
    monkeypatch.setenv("GIT_AUTHOR_NAME", "Variable")
    script = "unset GIT_AUTHOR_NAME; git commit -q --allow-empty -m 2; git log -1 --format='%an %cn'"
    assert with_jail_files(script, home / "w", identity=True) == "Variable Config\n"


def test_the_git_toolchain_shares_nothing():
    assert find_toolchains(["git"], home_in_jail="/home/x") == Toolchains()
