"""A dev container over the caller's own policy: its Dockerfile and its users."""

import argparse
import json
import os

import pytest
from cli.cli_rig import cli

import jailer
from jailer import Mount, Policy, PolicyError
from jailer._cli.policy_flags import add_policy_arguments, read_policy

IMAGE = "images.test/app:1"
pytestmark = pytest.mark.filterwarnings("error:dev container")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/.devcontainer").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    for name in ("project/.devcontainer/Dockerfile", "project/Dockerfile", "outside/Dockerfile"):
        (tmp_path / name).write_text(f"FROM {IMAGE}\n")
    return tmp_path / "project"


@pytest.fixture
def write(project):
    def run(document):
        (project / ".devcontainer/devcontainer.json").write_text(json.dumps(document))
        return project

    return run


@pytest.fixture
def buildable(project, write, programs):
    """Writes a project whose Dockerfile starts from a shell, and goes on with the given lines."""

    def run(lines, **build):
        (project / "programs.tar").write_bytes(programs)
        (project / "Dockerfile").write_text(f"FROM scratch AS first\nADD programs.tar /\n{lines}\n")
        return write({"build": {"dockerfile": "../Dockerfile", **build}})

    return run


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    add_policy_arguments(parser)
    return read_policy(parser.parse_args([str(flag) for flag in flags]))


@pytest.mark.parametrize(
    ("document", "dockerfile", "context"),
    [
        ({"build": {"dockerfile": "Dockerfile"}}, ".devcontainer/Dockerfile", ".devcontainer"),
        ({"build": {"dockerfile": "Dockerfile", "context": ".."}}, ".devcontainer/Dockerfile", ""),
        ({"build": {"dockerfile": "${localWorkspaceFolder}/Dockerfile"}, "image": IMAGE}, "Dockerfile", ""),
        (
            {"dockerFile": "../Dockerfile", "context": ".", "build": {"args": {}}},
            "Dockerfile",
            ".devcontainer",
        ),
    ],
)
def test_the_places_of_the_dockerfile_and_its_context(project, write, document, dockerfile, context):
    _, wanted = from_flags("--devcontainer", write(document))
    assert (wanted.dockerfile, wanted.context) == (str(project / dockerfile), str(project / context))


@pytest.mark.parametrize(
    "build",
    [
        {"dockerfile": "../../outside/Dockerfile", "context": "."},
        {"dockerfile": "Dockerfile", "context": "../../outside"},
        {"dockerfile": "Dockerfile", "context": "../link"},
        {"dockerfile": "../link/Dockerfile"},
    ],
)
def test_a_build_outside_the_project_needs_consent(project, write, build):
    outside = project.with_name("outside")
    (project / "link").symlink_to(outside)
    with pytest.raises(PolicyError, match=r"outside the workspace.*allow_host_paths"):
        Policy.from_devcontainer(write({"build": build}))
    assert from_flags("--devcontainer", project, "--devcontainer-allow-host-path", outside)[1]


def test_an_argument_needs_consent_to_read_a_variable(write, monkeypatch):
    monkeypatch.setenv("CANARY", "hunter2")
    project = write({"build": {"dockerfile": "Dockerfile", "args": {"A": "${localEnv:CANARY}"}}})
    with pytest.raises(PolicyError, match="allow_env"):
        Policy.from_devcontainer(project)
    _, wanted = from_flags("--devcontainer", project, "--devcontainer-allow-env", "CANARY")
    assert wanted.build_args == {"A": "hunter2"}


def test_the_steps_get_the_callers_network_and_none_of_its_files(write, monkeypatch):
    calls = []
    monkeypatch.setattr(Policy, "_builder", lambda: lambda **given: calls.append(given["policy"]) or IMAGE)
    project = write({"build": {"dockerfile": "Dockerfile"}, "containerEnv": {"B": "2"}})
    Policy.from_devcontainer(project)
    own = Policy(allow_hosts=["a.test"], writable=["/srv"], env={"A": "1"})
    Policy.from_devcontainer(project, policy=own)
    assert calls == [Policy(), Policy(allow_hosts=["a.test"])]


def test_a_dockerfile_builds(buildable, image_store):
    lines = "ARG WORD\nRUN echo $WORD $(id -u) >/built\nFROM first AS second\nRUN exit 1"
    policy = Policy.from_devcontainer(buildable(lines, args={"WORD": "hi"}, target="first"))
    assert policy.image.startswith("sha256:") and not policy.allow_root
    assert jailer.run("cat /built; id -u", policy=policy).stdout == "hi 0\n10001\n"


def test_hidden_files_are_not_in_the_context(buildable, project, image_store):
    (project / ".env").write_text("TOKEN=1")
    policy = Policy.from_devcontainer(buildable("COPY . /copy"), policy=Policy(hide=[".env"]))
    listed = jailer.run("ls -A /copy", policy=policy).stdout.split()
    assert "Dockerfile" in listed and ".env" not in listed


def test_the_command_builds_but_not_for_a_dry_run(buildable, image_store):
    flags = ["run", "--devcontainer", buildable("RUN echo hi >/built")]
    planned = cli(*flags, "--dry-run", "--", "cat", "/built")
    assert planned.stdout.startswith("build:\n  build /"), planned.stderr
    assert not os.path.exists(image_store)
    done = cli(*flags, "--", "cat", "/built")
    assert done.stdout == "hi\n" and "RUN echo hi" in done.stderr


def test_the_callers_image_is_used_in_place_of_a_build(write):
    project = write({"build": {"dockerfile": "Dockerfile"}})
    assert Policy.from_devcontainer(project, policy=Policy(image=IMAGE)).image == IMAGE
    assert from_flags("--devcontainer", project, "--image", IMAGE) == (
        Policy(image=IMAGE, workspace=project),
        None,
    )


@pytest.mark.parametrize(
    "document",
    [{"remoteUser": "root"}, {"containerUser": "root"}, {"runArgs": ["-u", "0"]}, {"remoteUser": "dev"}],
)
def test_the_file_never_grants_root(write, document):
    project = write({"image": IMAGE, **document})
    with pytest.warns(UserWarning, match="no allow_root"):
        policies = [Policy.from_devcontainer(project), from_flags("--devcontainer", project)[0]]
    assert policies == [Policy(image=IMAGE, workspace=project)] * 2


@pytest.mark.parametrize(
    ("document", "user"),
    [
        ({}, "root"),
        ({"containerUser": "a"}, "a"),
        ({"containerUser": "a", "runArgs": ["--user=b:b"]}, "b:b"),
        ({"remoteUser": "c", "containerUser": "a", "runArgs": ["--user=b"]}, "c"),
    ],
)
def test_the_file_chooses_the_user_where_the_caller_allows_root(write, document, user):
    project = write({"image": IMAGE, **document})
    expected = Policy.load("machine").replace(image=IMAGE, workspace=project, user=user)
    assert Policy.from_devcontainer(project, policy="machine") == expected
    assert from_flags("--devcontainer", project, "--policy", "machine")[0] == expected
    assert from_flags("--devcontainer", project, "--allow-root")[0].user == (user if document else "sandbox")
    assert from_flags("--devcontainer", project, "--user", "mine")[0].user == "mine"


def test_the_file_does_not_widen_the_callers_policy(write, project):
    own = Policy(memory="256M", tmp_exec=False, read_only=["/srv"], env={"A": "own"})
    document = {
        "image": IMAGE,
        "containerEnv": {"A": "1", "B": "2"},
        "runArgs": ["--tmpfs=/tmp:exec", "-v", "./Dockerfile:/d:ro"],
    }
    policy = Policy.from_devcontainer(write(document), policy=own)
    assert policy.env == {"A": "own", "B": "2"}
    assert not policy.tmp_exec and policy.read_only == (Mount("/srv"), Mount(project / "Dockerfile", "/d"))
    with pytest.raises(PolicyError, match="allow_higher_limits"):
        Policy.from_devcontainer(write({"image": IMAGE, "runArgs": ["-m", "1g"]}), policy=own)
    assert from_flags("--devcontainer", project, "-m", "256m")[0].memory == own.memory
