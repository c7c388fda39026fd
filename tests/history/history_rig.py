"""A project on the host and real jails on it, with ways to look at a repository that use nothing of jailer's."""

import functools
import os
import re
import shutil
import subprocess
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
from workspace.workspace_rig import picture

import jailer

GIT = Path(shutil.which("git")).resolve()
IDENTITY = {
    "GIT_AUTHOR_NAME": "Tester",
    "GIT_AUTHOR_EMAIL": "tester@example.test",
    "GIT_COMMITTER_NAME": "Tester",
    "GIT_COMMITTER_EMAIL": "tester@example.test",
    "GIT_EDITOR": "true",
}
FIRST_COMMIT = """mkdir src; echo a >a; echo b >b; echo c >src/c; git add .; git commit -qm first"""
COMMIT = "echo jail >a; git commit -qam second"
# Submodules come from folders here, which git allows only on request.
SUBMODULE = "git -c protocol.file.allow=always submodule -q"

# Prints all that should be the same in the jail and, after apply(), on the host.
STATE = """git symbolic-ref -q HEAD || :; git rev-parse -q --verify HEAD || :
    git for-each-ref --format='%(refname) %(objectname) %(symref)'; git stash list --format='%H %gs'
    git ls-files --stage; git --no-optional-locks status --porcelain"""

copy_only = pytest.mark.parametrize("mode", ["copy"])
overlay_only = pytest.mark.parametrize("mode", ["overlay"])
# For a table of cases that the mode has little bearing on: see conftest.py.
modes_in_turn = pytest.mark.usefixtures("modes_in_turn")
needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")


@functools.cache
def git_version():
    words = subprocess.run([GIT, "version"], check=True, capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", words)[:2]))


def needs_git(version, feature):
    reason = f"{feature} needs git {version[0]}.{version[1]}"
    return pytest.mark.skipif(git_version() < version, reason=reason)


REFTABLE = pytest.param("--ref-format=reftable", id="reftable", marks=needs_git((2, 45), "reftable"))
SHA1 = pytest.param("--object-format=sha1", id="sha1")
SHA256 = pytest.param("--object-format=sha256", id="sha256")
every_format = pytest.mark.parametrize("format_", [SHA1, SHA256, REFTABLE])


def sh(folder, script):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, f"{script}\n{os.fsdecode(done.stdout + done.stderr)}"
    return os.fsdecode(done.stdout)


class Project:
    """`path` is the workspace. `outside` holds it, and is out of every jail's reach."""

    def __init__(self, outside, mode):
        self.outside, self.mode = outside, mode
        self.path = outside / "project"
        self.path.mkdir()
        # A program that must never run on the host. It leaves its arguments in `_ran`.
        self.canary, self._ran = outside / "canary", outside / "canary-ran"
        self.canary.write_text(f'#!/bin/sh\necho "$0 $*" >>{self._ran}\nexit 1\n')
        self.canary.chmod(0o755)

    def init(self, format_="", then=""):
        self.sh(f"git init -q -b main {format_}; {FIRST_COMMIT}\n{then}")
        return self

    def sh(self, script):
        return sh(self.path, script)

    def id(self, revision):
        return self.sh(f"git rev-parse --verify '{revision}'").strip()

    def subjects(self, revision="HEAD"):
        return self.sh(f"git log --format=%s {revision} --").splitlines()

    def read(self, path):
        return (self.path / path).read_text()

    def options(self, **options):
        """The jail gets the git that the host uses, wherever that is installed."""
        own = {"workspace": self.path, "workspace_mode": self.mode, "env": dict(IDENTITY)}
        if GIT.parent != Path("/usr/bin"):
            own["read_only"] = [GIT.parent.parent]
            own["env"]["PATH"] = f"{GIT.parent}:/usr/bin:/bin"
        return own | options

    def sandbox(self, **options):
        return jailer.Sandbox(**self.options(**options))

    def run(self, script, **options):
        return succeeded(jailer.run(["bash", "-ec", script], **self.options(**options)))

    def changes(self, script, **options):
        return self.run(script, **options).changes

    def changes_and_state(self, script, **options):
        result = self.run(f"{{ :\n{script}\n}} >&2\n{STATE}", **options)
        return result.changes, result.stdout

    def state(self):
        return self.sh(STATE)

    def assert_sound(self, folder="."):
        assert_sound(self.path / folder)

    def canary_runs(self):
        return self._ran.read_text().splitlines() if self._ran.exists() else []

    @contextmanager
    def untouched(self, folder=None):
        before = picture(folder or self.path)
        yield
        assert picture(folder or self.path) == before

    def conflicts(self, apply):
        """The paths of the ConflictError that the call must raise, with nothing written."""
        with self.untouched(), warnings.catch_warnings(), pytest.raises(jailer.ConflictError) as caught:
            warnings.simplefilter("ignore")
            apply()
        return list(caught.value.paths)


def succeeded(result):
    assert result.ok, result.stdout + result.stderr
    return result


def inside(box, script):
    return succeeded(box.run(["bash", "-ec", script])).stdout


def assert_sound(folder):
    assert sh(folder, "git fsck --strict --no-dangling --no-progress") == ""


def apply_all(changes, paths=None):
    """Applies changes of which nothing may be held back."""
    assert changes.held_back == []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        changes.apply(paths)


def apply_some(changes, match="holds back"):
    """Applies changes of which something must be held back."""
    assert changes.held_back
    with pytest.warns(UserWarning, match=match):
        changes.apply()


def apply_quietly(changes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        changes.apply()


def listed(changes):
    return sorted(changes.added + changes.modified + changes.deleted)


def outside_git(paths):
    return [path for path in paths if ".git" not in path.split("/")]


def working_tree(folder):
    """path -> (kind, executable, content), for what git can express."""
    tree = picture(folder)
    return {
        path: (tree[path][0], tree[path][1] & 0o100, tree[path][2])
        for path in outside_git(tree)
        if tree[path][0] != "folder"
    }


def files_holding(folder, marker):
    """The paths that hold the bytes in their name or content, apart from git's objects."""
    return [
        path
        for path, (_, _, content) in picture(folder).items()
        if marker in os.fsencode(path)
        or (marker in os.fsencode(content or "") and not re.search(r"objects/(\w\w|pack)/", path))
    ]
