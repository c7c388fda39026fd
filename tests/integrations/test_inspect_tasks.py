"""Whole evals of tasks that were written for Docker."""

# ruff: noqa: F811 (fixtures are imported)

import shutil

import pytest
from images.image_fixtures import debian_layout  # noqa: F401
from integrations.inspect_rig import bash_calls, busybox, evaluate, image_store, store, store_as  # noqa: F401
from python.rig import put

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

HEAD = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, includes, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import ComposeConfig, ComposeService, sandbox
"""
TASK = """
@task
def written_for_docker():
    sample = Sample("?", metadata={{"word": "metadata"}}, sandbox={sample})
    return Task([sample], solver=[use_tools(bash()), generate()], scorer=includes(), sandbox={task})
"""


def compose(word):
    return f"services: {{default: {{image: images.test/busybox, user: root, environment: [W={word}]}}}}"


def test_each_way_to_give_both_a_policy_and_a_file(evaluate, busybox, project):
    named = '("docker", "named/compose.yaml")'
    in_python = 'ComposeService(image="images.test/busybox", user="root", environment={"W": "python"})'
    in_python = f'("docker", ComposeConfig(services={{"default": {in_python}}}))'
    machine, plain, variable = ("jailer", "machine"), "jailer", {"JAILER_INSPECT_POLICY": "machine"}
    cases = [  # the task's sandbox, the sample's, --sandbox, variables, a jailer.toml, and what is printed
        ('"docker"', None, machine, {}, False, "0 beside"),
        (named, None, machine, {}, False, "0 metadata"),
        (None, named, machine, {}, False, "0 metadata"),
        (in_python, None, machine, {}, False, "0 python"),
        (named, None, plain, variable, False, "0 metadata"),
        (named, None, plain, {}, True, "0 metadata"),
        ('("jailer", "compose.yaml")', None, None, {}, True, "0 beside"),
        ('"jailer"', None, None, {"JAILER_INSPECT_COMPOSE": "0"}, False, "10001"),
        ('"docker"', None, plain, {}, False, None),
    ]
    evals = []
    for number, (task, sample, sandbox, env, has_policy, _) in enumerate(cases):
        files = {
            "task.py": HEAD + TASK.format(task=task, sample=sample),
            "compose.yaml": compose("beside"),
            "named/compose.yaml": "include: [../parts/part.yaml]",  # outside its own folder, in the task's
            "parts/part.yaml": compose("$SAMPLE_METADATA_WORD"),
        }
        put(project / f"case{number}", files | ({"jailer.toml": "allow_root = true"} if has_policy else {}))
        calls = bash_calls("echo $(id -u) $W")
        evals.append({"tasks": f"case{number}/task.py", "calls": calls, "sandbox": sandbox, "env": env})
    *outcomes, refused = evaluate(*evals)
    assert [each.get("told", each) for each in outcomes] == [[[f"{case[-1]}\n"]] for case in cases[:-1]]
    assert 'use the policy "machine"' in refused["error"]


DOCKERFILE = """
FROM images.test/debian
COPY git /usr/bin/git
RUN python3 -m venv --without-pip /opt/envs/testbed \\
 && echo 'source /opt/envs/testbed/bin/activate' >/root/.bashrc
COPY repository /testbed
WORKDIR /testbed/
RUN git config --global user.email setup@example.com && git config --global user.name setup \\
 && git init -q && git add -A && git commit -qm base
"""
SWE_TASK = """
@scorer(metrics=[accuracy()])
def tests_pass():
    async def score(state, target):
        patch = await sandbox().exec(["git", "diff", "HEAD"])
        assert "+    return a + b" in patch.stdout, patch
        await sandbox().write_file("/eval.sh", "cd /testbed && python -B -m unittest")
        return Score(value=(await sandbox().exec(["bash", "--login", "/eval.sh"])).success)
    return score

@task
def swe():
    solver = [use_tools(bash(timeout=60)), generate()]
    return Task([Sample("add() subtracts")], solver=solver, scorer=tests_pass(), sandbox="docker")
"""
TEST = """
import sys, unittest, calc
class Test(unittest.TestCase):
    def test_add(self):
        self.assertEqual(sys.prefix, "/opt/envs/testbed")
        self.assertEqual(calc.add(2, 3), 5)
"""
PATCH = """git apply <<'END'
--- a/calc.py
+++ b/calc.py
@@ -1,2 +1,2 @@
 def add(a, b):
-    return a - b
+    return a + b
END"""


def test_a_task_shaped_like_swe_bench_on_an_image_that_is_built_for_it(
    evaluate, store, debian_layout, project
):
    store_as(debian_layout, "images.test/debian")
    sources = {"repository/calc.py": "def add(a, b):\n    return a - b\n", "repository/test_calc.py": TEST}
    put(project, sources | {"Dockerfile": DOCKERFILE, "task.py": HEAD + SWE_TASK})
    shutil.copy("/usr/bin/git", project)  # Debian's, like the image
    look = "pwd; stat -c %U .git; command -v python; git log --format=%s; git status --short"
    calls = bash_calls(look, "python -B -m unittest", PATCH)
    (outcome,) = evaluate({"calls": calls, "sandbox": ["jailer", "machine"], "epochs": 2})
    assert outcome.get("accuracy") == 1, outcome
    assert len(outcome["told"]) == 2
    for seen, before, applied in outcome["told"]:
        assert seen == "/testbed\nroot\n/opt/envs/testbed/bin/python\nbase\n"
        assert "AssertionError: -1 != 5" in before
        assert applied == ""
