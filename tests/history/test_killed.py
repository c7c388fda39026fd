"""Killed at any moment, apply() leaves a sound repository, and a second call finishes."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from history.history_rig import COMMIT, GIT, STATE, apply_all, copy_only, sh, working_tree

# How many moments each test tries, spread over the whole call. A large number tries them all.
MOMENTS = int(os.environ.get("JAILER_TEST_KILLS", 3))
WORK = f"""git switch -qc topic; {COMMIT}; git branch -qD gone; git tag -am words v1
    for n in 1 2; do echo $n >b; git stash -q; done; echo staged >b; git add b
    git init -q -b main sub; cd sub; touch i; git add i; git commit -qm inner; cd .."""
pytestmark = copy_only


class Trial:
    """One set of changes, and a host that can be put back to where it was before them."""

    def __init__(self, project):
        self.project, self.pickle = project, project.outside / "pickle"
        project.sh("git branch gone; git pack-refs --all; echo host >b; git stash -q; cp -a . ../before")
        self.changes = project.changes(WORK)
        self.pickle.write_bytes(pickle.dumps(self.changes))
        self.old_refs = self.refs()
        apply_all(self.changes)
        self.new_refs, self.end = self.refs(), self.look()

    def refs(self):
        return set(self.project.sh("git for-each-ref refs/heads refs/tags").splitlines())

    def look(self):
        return self.project.sh(f"{STATE}; cd sub; test -d .git; {STATE}"), working_tree(self.project.path)

    def apply(self, step=0, who="caller", **env):
        sh(self.project.outside, "rm -rf project; cp -a before project; mkdir -p scratch")
        command = [sys.executable, Path(__file__).with_name("killed_apply.py"), self.pickle, str(step), who]
        env = os.environ | env | {"TMPDIR": str(self.project.outside / "scratch")}
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, start_new_session=True)

    def assert_recovers(self, moment):
        print("killed at", moment)
        self.project.assert_sound()
        assert self.refs() <= self.old_refs | self.new_refs
        apply_all(self.changes)
        self.project.sh("find . -name '.jailer-*.tmp' -type f -delete")
        state, tree = self.look()
        assert state.splitlines() == self.end[0].splitlines()
        assert tree == self.end[1]
        assert self.project.sh("find . -name '*.lock'") == ""
        self.project.assert_sound()
        self.project.assert_sound("sub")


def spread(moments, offset=0):
    stride = max(1, len(moments) // MOMENTS)
    return moments[offset * stride // 3 :: stride]


@pytest.mark.parametrize(("offset", "who"), [(0, "caller"), (1, "group"), (2, "children")])
def test_killed_between_two_steps(repo, offset, who):
    trial = Trial(repo)
    steps = int(trial.apply().stdout)
    assert steps > 20
    for step in spread(range(1, steps + 1), offset):
        assert trial.apply(step, who).returncode == -signal.SIGKILL
        trial.assert_recovers(f"step {step} of {steps}")


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.parametrize("caller", ["dies", "lives"])
def test_a_git_that_is_killed_as_it_renames_a_file(repo, caller):
    """This is when git holds its locks. A stand-in for git numbers its runs, and traces the real one."""
    trial, runs, stand_in = Trial(repo), repo.outside / "runs", repo.outside / "bin/git"
    stand_in.parent.mkdir()
    then = f"kill -KILL $(cat {repo.outside}/pid)" if caller == "dies" else ":"
    renames = "?rename,renameat,renameat2"

    def apply(fatal_run=0, fatal_rename=1):
        sh(repo.outside, "rm -rf runs; mkdir runs")
        stand_in.write_text(
            f"""#!/bin/sh
            PATH=/usr/bin:/bin; run=$(($(ls {runs} | wc -l) + 1))
            until mkdir {runs}/$run 2>/dev/null; do run=$((run + 1)); done
            [ $run = {fatal_run} ] && inject=--inject={renames}:signal=KILL:when={fatal_rename}
            [ $run = {fatal_run} -o {fatal_run} = 0 ] || exec {GIT} "$@"
            {shutil.which("strace")} -qq -o {runs}/$run/trace --signal=none --trace={renames} $inject {GIT} "$@"
            status=$?; [ $status = 137 ] && {then}; exit $status
            """
        )
        stand_in.chmod(0o755)
        return trial.apply(PATH=f"{stand_in.parent}:{os.environ['PATH']}")

    assert apply().returncode == 0
    moments = sorted(
        (int(trace.parent.name), number, line)
        for trace in runs.glob("*/trace")
        for number, line in enumerate(trace.read_text().splitlines(), 1)
        if "scratch" not in line
    )
    assert len(moments) > 3
    for run, rename, line in moments if caller == "dies" else spread(moments)[:MOMENTS:2]:
        assert apply(run, rename).returncode == (-signal.SIGKILL if caller == "dies" else 1)
        trial.assert_recovers(line)
