"""Changes to files that the host's git would run, or read as settings, are held back."""

import os

import pytest
from workspace import git_home
from workspace.git_home import sh

from jailer._workspace.git import guard
from jailer._workspace.state import Change, State

home = git_home.home

FILE, FOLDER, LINK = State("file"), State("folder"), State("link")
ORDINARY = ["README", "src/main.py", "test/test_a.py", "tools/other.py", "hooks/use.js"]


def held(root, *changes, new_trees=()):
    """A change that is given as a path adds a file. Ordinary files are always among the changes."""
    changes = [Change(c, "", None, FILE) if isinstance(c, str) else c for c in (*changes, *ORDINARY)]
    return guard.held_for_settings(str(root), changes, new_trees)


HOOKS = "config core.hooksPath ci"


# The script makes the repositories. The hook is a path in the workspace, and git commits in the last folder.
@pytest.mark.parametrize(
    ("script", "workspace", "hook", "where"),
    [
        (f"repo w; git -C w {HOOKS}", "w", "ci/pre-commit", "w"),
        ("repo w; git config --global core.hooksPath ci", "w", "ci/pre-commit", "w"),
        ("repo w; git config --system core.hooksPath ci", "w", "ci/pre-commit", "w"),
        ("repo o; mkdir w; git config --global core.hooksPath '~/w/ci'", "w", "ci/pre-commit", "o"),
        ("repo w; git -C w config core.hooksPath ~/w", "w", "pre-commit", "w"),
        ("repo w; mkdir w/web; git -C w config core.hooksPath web/ci", "w/web", "ci/pre-commit", "w"),
        (f"repo o; git -C o {HOOKS}; git -C o worktree add -q ../w", "w", "ci/pre-commit", "w"),
        ("repo o; git -C o config core.hooksPath ../w/ci; git -C o worktree add -q ../w", "w", "ci/pre-commit", "o"),
        ("repo w; git -C w worktree add -q ../o; git -C w config extensions.worktreeConfig 1;"
         "git -C o config --worktree core.hooksPath ../w/ci", "w", "ci/pre-commit", "o"),
        (f"repo o; submodule o s; git -C o/s {HOOKS}", "o/s", "ci/pre-commit", "o/s"),
        ("repo o; submodule o s; git -C o config core.hooksPath s/ci", "o/s", "ci/pre-commit", "o"),
        ("repo o; mkdir o/w; submodule o a/s; git -C o/a/s config core.hooksPath ../../w/ci", "o/w", "ci/pre-commit", "o/a/s"),
        ("repo o; submodule o s; git -C o/s worktree add -q ~/w; git -C o config core.hooksPath ../w/ci", "w", "ci/pre-commit", "o"),
        (f"repo w/a/b; git -C w/a/b {HOOKS}", "w", "a/b/ci/pre-commit", "w/a/b"),
        ("repo w/a/b; git -C w/a/b config core.hooksPath ../../ci", "w", "ci/pre-commit", "w/a/b"),
        (f"repo w; mkdir w/t; git -C w {HOOKS}; git -C w config core.worktree ../t", "w", "t/ci/pre-commit", "w"),
        ("repo w; ln -s ../../run w/.git/hooks/pre-commit", "w", "run", "w"),
        ("repo w; rm -r w/.git/hooks; ln -s ../ci w/.git/hooks", "w", "ci/pre-commit", "w"),
        (f"repo w; git -C w {HOOKS}; mkdir -p w/a/b; ln -s a/b w/l; ln -s l/../c w/ci", "w", "a/c/pre-commit", "w"),
        ("repo w; git -C w config include.path ../inc; git config -f w/inc core.hooksPath ci", "w", "ci/pre-commit", "w"),
        ("repo w; git -C w config core.fsmonitor 'sh tools/watch.sh'", "w", "tools/watch.sh", "w"),
    ],
)  # fmt: skip
def test_what_a_commit_would_run_is_held(home, script, workspace, hook, where):
    sh(script, home)
    assert held(home / workspace, hook) == {hook}
    path = home / workspace / hook
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\ntouch {home}/ran\n")
    path.chmod(0o755)
    sh("git -c user.name=T -c user.email=t@t.test commit -q --allow-empty -m 2", home / where)
    assert (home / "ran").exists()


@pytest.mark.parametrize(
    ("key", "value", "path"),
    [
        ("filter.x.clean", "python3 tools/clean.py %f", "tools/clean.py"),
        ("filter.x.process", "python3 -m tools.clean", "tools/clean.py"),
        ("filter.x.smudge", "python3 tools", "tools/__main__.py"),
        ("diff.x.textconv", '"$(git rev-parse --show-toplevel)/a b/x" -q', "a b/x"),
        ("diff.external", "`git rev-parse --git-dir`/../x", "x"),
        ("merge.x.driver", "node --require=./x.js %A", "x.js"),
        ("core.editor", "sh -c 'cd tools && ./edit'", "tools/edit"),
        ("core.sshCommand", "$HOME/w/ssh -v", "ssh"),
        ("core.askPass", "~/w/a b", "a b"),
        ("credential.https://h.test.helper", "!sh login", "login"),
        ("gpg.ssh.program", "./sign", "sign"),
        ("alias.t", "!f() { make test && ${GIT_PREFIX}bin/t; }; f", "bin/t"),
        ("alias.t.command", "!./t", "t"),
        ("hook.lint.command", "./lint", "lint"),
        ("pager.log", "on-path -R", "venv/bin/on-path"),
        ("mergetool.x.path", "./x", "x"),
        ("remote.o.uploadpack", "./x", "x"),
        ("remote.o.url", "ext::./x %S", "x"),
        ("trailer.x.cmd", "./x", "x"),
        ("submodule.s.update", "!./x", "x"),
        ("init.templateDir", "~/w/template", "template/hooks/pre-commit"),
        ("includeIf.onbranch:other.path", "../missing", "missing"),
        ("core.hooksPath", "ci", "CI./pre-commit"),
        ("core.hooksPath", "ci", "c\u200ci\\pre-commit"),
    ],
)
def test_what_a_setting_names_is_held(home, monkeypatch, key, value, path):
    monkeypatch.setenv("PATH", f"{home}/w/venv/bin:{os.environ['PATH']}")
    sh('repo w; git -C w config "$KEY" "$VALUE"', home, KEY=key, VALUE=value)
    assert held(home / "w", path, Change("test", "", None, FOLDER)) == {path}


def test_words_that_run_no_file_hold_nothing(home):
    sh(
        "repo w; cd w; git config alias.i '!echo x >>.gitignore; make -s'; git config alias.l 'log README'",
        home,
    )
    assert held(home / "w", ".gitignore", "make", "ci") == set()


def test_includes_count_whatever_their_condition(home):
    sh(
        """repo w; git config --global includeIf.onbranch:x.path one; git config -f one include.path one
        git config -f one --add include.path two; git config -f two core.hooksPath ci""",
        home,
    )
    assert held(home / "w", "ci/x") == {"ci/x"}


def test_the_users_own_files_are_held(home):
    sh("mkdir dotfiles; ln -s dotfiles/git .gitconfig", home)
    paths = {".gitconfig", "dotfiles/git", ".config/git/config", "system"}
    assert held(home, *paths) == paths


def test_settings_in_the_environment_count(home, monkeypatch):
    sh("repo w", home)
    for name, value in (("COUNT", "1"), ("KEY_0", "core.hooksPath"), ("VALUE_0", "ci")):
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    monkeypatch.setenv("GIT_EDITOR", "sh edit")
    assert held(home / "w", "ci/x", "edit") == {"ci/x", "edit"}


def test_the_way_to_a_hook_cannot_be_redirected(home):
    sh("repo w; cd w; git config core.hooksPath a/link/ci; mkdir a; ln -s ../b a/link", home)
    root = home / "w"
    assert held(root, Change("b", "", None, LINK)) == {"b"}
    assert held(root, Change("b", "", None, FOLDER), "b/other", "a/other") == set()
    assert held(root, Change("a/link", "", LINK, FOLDER), "a/link/ci/x") == {"a/link", "a/link/ci/x"}
    assert held(root, Change("a", "", FOLDER, None), Change("a/link", "", LINK, None)) == {"a", "a/link"}


def test_a_bare_repository_names_hooks_too(home):
    sh("git init -q --bare w/b; git -C w/b config core.hooksPath ../ci", home)
    assert held(home / "w", "ci/update") == {"ci/update"}


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_relative_settings_reach_new_working_trees(home, scope):
    sh(f"repo w; git -C w config {scope} core.hooksPath ci", home)
    assert held(home / "w", "new/ci/x", "other/ci/x", new_trees=["new"]) == {"new/ci/x"}


def test_a_repository_above_a_change_is_found_beyond_the_search(home, monkeypatch):
    monkeypatch.setattr(guard, "_MAX_SEARCHED_FOLDERS", 1)
    sh(f"repo w/a/b/c; git -C w/a/b/c {HOOKS}", home)
    assert held(home / "w", "a/b/c/ci/x") == {"a/b/c/ci/x"}


def test_broken_repositories_and_a_missing_workspace_hold_nothing(home):
    sh(
        """mkdir -p w/.git w/a w/b w/c; cd w; mkfifo .git/config a/.git; ln -s .git b/.git
        printf 'gitdir: \\0x' >c/.git; ln -s hooks .git/hooks; echo . >.git/commondir""",
        home,
    )
    assert held(home / "w") == held(home / "gone") == set()


@pytest.mark.parametrize("text", ["#" * (5 << 20), "[alias]\nx = !" + " ".join(f"a/{n}" for n in range(2000))], ids=["big", "many"])  # fmt: skip
def test_settings_that_cannot_be_read_to_their_end_hold_everything(home, monkeypatch, text):
    monkeypatch.setattr(guard, "_MAX_STEPS", 3000 if "alias" in text else 1_000_000)
    sh("repo w", home)
    assert held(home / "w") == set()
    (home / "w/.git/config").write_text(text)
    assert held(home / "w") == set(ORDINARY)


def test_each_config_file_is_read_once(home, monkeypatch):
    sh("repo w; repo w/a; git -C w worktree add -q b; git config --global include.path one", home)
    read, real = [], guard.read_small
    monkeypatch.setattr(guard, "read_small", lambda path, limit: read.append(path) or real(path, limit))
    held(home / "w", "a/x", "b/x")
    assert f"{home}/one" in read
    assert len(read) == len(set(read))
