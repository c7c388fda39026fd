"""The package that defines a task is out of the jail's reach, under the real `inspect eval`."""

import json
import subprocess

import pytest
from python.rig import PACKAGES, environment, make_venv, put

pytest.importorskip("inspect_ai", reason="needs the extra inspect-ai")

from inspect_ai.log import read_eval_log

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def search():
    async def solve(state, generate):
        result = await sandbox().exec(["sh", "-c", {command!r}])
        state.metadata["found"] = result.stdout + result.stderr
        return state
    return solve

@task
def {name}():
    return Task([Sample("?")], solver=search(), sandbox=("jailer", {policy!r}), name="not the function's")
"""


def test_an_installed_task_and_an_editable_one_cannot_be_read(tmp_path):
    venv, project, policy = make_venv(tmp_path / "venv"), tmp_path / "project", tmp_path / "policy.toml"
    policy.write_text(f'venv = true\nread_only = ["{project}"]\n')
    command = f"cd {tmp_path}; grep -rl 'CANAR[Y]' . /venv | sort; python -c 'import other, space.other'"
    files = {
        "quiz/__init__.py": "from .tasks import *  # CANARY",
        "quiz/tasks.py": TASK.format(name="installed", command=command, policy=str(policy)),
        "quiz/data/answers.json": "CANARY",
        "quiz_key.py": "KEY = 'CANARY'",
        "space/quiz/answers.txt": "CANARY",
        "../../../share/quiz/answers.txt": "CANARY",
        "../../../bin/quiz": f"#!{venv}/bin/python\n# CANARY",
    }
    origin = {"url": project.as_uri(), "dir_info": {"editable": True}}
    metadata = {"quiz-1.dist-info/RECORD": "".join(f"{name},,\n" for name in files)}
    metadata |= {"exam-1.dist-info/direct_url.json": json.dumps(origin), "exam.pth": f"{project}/src"}
    for name in ("quiz", "exam"):
        metadata[f"{name}-1.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
        metadata[f"{name}-1.dist-info/entry_points.txt"] = f"[inspect_ai]\n{name} = {name}\n"
    put(venv / PACKAGES, files | metadata | {"other.py": "# CANARY", "space/other.py": ""})
    editable = TASK.format(name="editable", command=command, policy=str(policy))
    put(project, {"src/exam/__init__.py": editable, "src/exam/answers.txt": "CANARY"})
    subprocess.run(
        [venv / "bin/python", "-m", "compileall", "-q", venv / PACKAGES / "quiz_key.py"], check=True
    )

    arguments = ["eval", "quiz/installed", "exam/editable", "--model", "mockllm/model", "--display", "none"]
    variables = environment(XDG_DATA_HOME=tmp_path / "data", XDG_CACHE_HOME=tmp_path / "cache")
    inspect = [venv / "bin/python", "-m", "inspect_ai._cli.main", *arguments]
    subprocess.run(inspect, env=variables, cwd=tmp_path, check=True, timeout=300)
    found = [read_eval_log(str(path)).samples[0].metadata["found"] for path in tmp_path.glob("logs/*.eval")]
    assert found == [f"./venv/{PACKAGES}/other.py\n"] * 2
