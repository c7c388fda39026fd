import json

import pytest
from images.image_building import tar

import jailer
from jailer._base.errors import PolicyError
from jailer._policy.formats.devcontainer import read_devcontainer
from jailer._policy.policy import Policy
from jailer._policy.values import Mount

IMAGE = "images.test/app:1"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def project(tmp_path):
    for name in ("project/.devcontainer", "project/data", "project-secrets"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path / "project"


@pytest.fixture
def outside(project):
    return project.with_name("project-secrets")  # starts like the workspace's path


@pytest.fixture
def read(project):
    def run(document, **consent):
        (project / ".devcontainer/devcontainer.json").write_text(json.dumps({"image": IMAGE} | document))
        return read_devcontainer(project, Policy, **consent)

    return run


def bind(source, target="/data"):
    return f"type=bind,source={source},target={target},readonly"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_as_people_write_it(project, encoding, newline):
    text = """// A project
    {
        "name": "App", /* shown in editors */
        "image": "images.test/app:1",
        "runArgs": ["--memory=512m", "--cpus", "1", "--pids-limit=64", "-e", "B=flag",],
        "containerEnv": {"A": "http://a.test/${localWorkspaceFolderBasename}", "B": "file", "GONE": "1"},
        "remoteEnv": {"C": "${containerEnv:B}:${containerWorkspaceFolder}:${other}", "GONE": null},
        "mounts": [
            "source=${localWorkspaceFolder}/data,target=/data,type=bind,readonly,consistency=cached",
            {"source": "./data", "target": "/workspaces/project/copy", "type": "bind", "readonly": true},
        ],
        "features": {},
    }"""
    (project / ".devcontainer/devcontainer.json").write_text(text, encoding=encoding, newline=newline)
    assert read_devcontainer(project, Policy) == {
        "image": IMAGE,
        "workspace": str(project),
        "memory": "512m",
        "cpus": "1",
        "pids": 64,
        "env": {"A": "http://a.test/project", "B": "flag", "C": f"flag:{project}:${{other}}"},
        "read_only": [Mount(project / "data", "/data"), Mount(project / "data", project / "copy")],
    }


@pytest.mark.parametrize(
    "name",
    [".devcontainer.json", ".devcontainer/devcontainer.json", ".devcontainer/python/devcontainer.json"],
)
def test_the_places_of_the_file(project, name):
    with pytest.raises(PolicyError, match="has none"):
        read_devcontainer(project, Policy)
    (project / name).parent.mkdir(exist_ok=True)
    (project / name).write_text(json.dumps({"image": IMAGE}))
    for given in (project, project / name, (project / name).parent):
        assert read_devcontainer(given, Policy) == {"image": IMAGE, "workspace": str(project)}


@pytest.mark.parametrize(
    "source", ["OUTSIDE", "../project-secrets", "${localWorkspaceFolder}/link", "./link/."]
)
@pytest.mark.parametrize("key", ["mounts", "workspaceMount", "runArgs"])
def test_outside_paths_need_consent(read, project, outside, source, key):
    (project / "link").symlink_to(outside)
    source = source.replace("OUTSIDE", str(outside))
    document = {
        key: {"mounts": [bind(source)], "runArgs": ["-v", f"{source}:/data:ro"]}.get(key, bind(source))
    }
    for consent in (False, [], [project]):
        with pytest.raises(PolicyError, match=r"outside the workspace.*allow_host_paths"):
            read(document, allow_host_paths=consent)
    for consent in (True, [outside]):
        options = read(document, allow_host_paths=consent)
        if key == "workspaceMount":
            assert (options["workspace"], options["workspace_mode"]) == (str(outside), "ro")
        else:
            assert options["read_only"] == [Mount(outside, "/data")]


def test_missing_and_looping_sources(read, project, outside):
    (project / "out").symlink_to(outside)
    (project / "loop").symlink_to("loop")
    (project / "trick").symlink_to("loop/../out")
    for source in ("./missing", "./trick"):
        with pytest.raises(PolicyError, match="cannot be used"):
            read({"mounts": [bind(source)]})


def test_a_linked_file_neither_is_read_nor_moves_the_workspace(project, outside):
    (outside / "devcontainer.json").write_text(json.dumps({"image": IMAGE}))
    (project / ".devcontainer").rmdir()
    (project / ".devcontainer").symlink_to(outside)
    for given in (project, project / ".devcontainer/devcontainer.json"):
        with pytest.raises(PolicyError, match="outside the workspace"):
            read_devcontainer(given, Policy)
        assert read_devcontainer(given, Policy, allow_host_paths=[outside])["workspace"] == str(project)


def test_writing_past_the_overlay_needs_consent(read, project):
    document = {"mounts": ["type=bind,source=./data,target=/data"]}
    with pytest.warns(UserWarning, match="read-only unless"):
        options = read(document)
    assert (options["read_only"], options.get("writable")) == ([Mount(project / "data", "/data")], None)
    assert read(document, allow_host_paths=[project / "data"])["writable"] == [
        Mount(project / "data", "/data")
    ]
    assert read({"runArgs": ["-v", ".:/workspace"]}) == {"image": IMAGE, "workspace": str(project)}


def test_an_image_on_the_host_needs_consent(read, project, outside):
    (project / "link").symlink_to(outside)
    for image, consent in (("./data", []), (str(outside), []), ("./link:v1", [project])):
        with pytest.raises(PolicyError, match="image is the host path"):
            read({"image": image}, allow_host_paths=consent)
    assert read({"image": "./link:v1"}, allow_host_paths=[outside])["image"] == f"{outside}:v1"


@pytest.mark.parametrize(
    "document",
    [
        {"containerEnv": {"CANARY": "${localEnv:CANARY}"}},
        {"remoteEnv": {"CANARY": "${env:CANARY:fallback}"}},
        {"runArgs": ["-e", "CANARY"]},
        {"image": "images.test/${localEnv:CANARY}"},
    ],
)
def test_the_callers_variables_need_consent(read, monkeypatch, document):
    monkeypatch.setenv("CANARY", "hunter2")
    for consent in ({}, {"allow_env": ["OTHER"]}, {"allow_host_paths": True}):
        with pytest.raises(PolicyError, match=r"'CANARY'.*allow_env"):
            read(document, **consent)
    assert "hunter2" in str(read(document, allow_env=["CANARY"]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${localEnv:EMPTY:x}|${localEnv:UNSET}|${env:UNSET:}", "||"),
        ("${localEnv:UNSET:http://a.test:1}", "http://a.test:1"),
        ("${localEnv:UNSET:$HOME/{a}", "$HOME/{a"),
        ("${containerEnv:SET:x}|${containerEnv:BLANK:x}|${containerEnv:GONE}", "1||2"),
        ("${containerWorkspaceFolderBasename} $SET ${SET} ${", "project $SET ${SET} ${"),
        ("${" * 60_000, "${" * 60_000),
    ],
    ids=lambda text: text[:20],
)
def test_the_forms_of_a_variable(read, monkeypatch, text, expected):
    monkeypatch.setenv("EMPTY", "")
    document = {
        "containerEnv": {"SET": "1", "BLANK": "", "GONE": "2"},
        "remoteEnv": {"GONE": None, "A": text},
    }
    assert read(document, allow_env=["EMPTY", "UNSET"])["env"] == {"SET": "1", "BLANK": "", "A": expected}


def test_variables_that_only_the_jail_knows(read, layout, programs):
    image = layout.write(programs, tar(), settings={"Env": ["PATH=/bin", "BLANK=", f"LONG={'x' * 100_000}"]})
    remote = {
        "PATH": "${containerEnv:PATH:}:/opt/bin",
        "A": "${containerEnv:BLANK:x}|${containerEnv:UNSET:a:b}|${containerEnv:UNSET}|${containerEnv:HOME}",
    }
    env = read({"remoteEnv": remote})["env"]
    command = 'echo "$PATH $A"'
    assert jailer.run(command, image=image, env=env).stdout == "/bin:/opt/bin |a:b||/home/sandbox\n"
    usual = jailer.run(command).stdout.strip()
    with jailer.Sandbox(env=env) as box:
        assert box.run(command).stdout.startswith(f"{usual}:/opt/bin x|")
        assert box.spawn(command, tty=True).wait().stdout.startswith(f"{usual}:/opt/bin x|")
    with pytest.raises(PolicyError, match="expand to more than 1M"):
        jailer.run(command, image=image, env={"A": "${containerEnv:LONG}" * 100})


def test_a_variable_cannot_be_assembled_from_parts(read, monkeypatch):
    monkeypatch.setenv("CANARY", "hunter2")
    options = read({"containerEnv": {"A": "$"}, "remoteEnv": {"B": "${containerEnv:A}{localEnv:CANARY}"}})
    assert options["env"]["B"] == "${localEnv:CANARY}"


@pytest.mark.parametrize(
    "flag", ["--memory=3g", "--memory=none", "--pids-limit=513", "--ulimit=nofile=9999", "--shm-size=1g"]
)
def test_higher_limits_need_consent(read, flag):
    with pytest.raises(PolicyError, match="allow_higher_limits"):
        read({"runArgs": [flag]})
    assert len(read({"runArgs": [flag]}, allow_higher_limits=True)) == 3


def test_one_warning_names_all_that_has_no_effect(read, project):
    document = {
        "postCreateCommand": "make",
        "remoteUser": "root",
        "forwardPorts": [80],
        "novelty": 1,
        "workspaceFolder": "/src",
        "mounts": ["source=cache,target=/cache,type=volume"],
        "runArgs": ["--name", "x", "--security-opt", "seccomp=lax.json"],
    }
    with pytest.warns(UserWarning) as caught:
        assert read(document) == {"image": IMAGE, "workspace": str(project)}
    (warning,) = caught
    for word in [*list(document)[:5], "/cache", "--name", "seccomp"]:
        assert word in str(warning.message)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"build": {"dockerfile": "Dockerfile"}}, "the Dockerfile .* cannot be used"),
        ({"build": {"context": "."}}, "needs a dockerfile"),
        ({"build": {"dockerfile": "Dockerfile", "options": ["--network=host"]}}, "build has 'options'"),
        ({"build": "Dockerfile"}, "must be an object"),
        ({"features": {"images.test/feature": {}}}, r"ignore=\['features'\]"),
        ({"dockerComposeFile": "compose.yml"}, "one container"),
        ({"privileged": True}, "switch off"),
        ({"capAdd": ["SYS_PTRACE"]}, "no capabilities"),
        ({"securityOpt": ["seccomp=unconfined"]}, "switched off"),
        ({"runArgs": ["--network=host"]}, "joins no network"),
        ({"runArgs": "--rm"}, "must be a list"),
        ({"runArgs": ["--cpus", 1]}, "must be a string"),
        ({"runArgs": ["--rm"] * 1001}, "more than 1000"),
        ({"run_args": []}, "did you mean 'runArgs'"),
        ({"init": "yes"}, "true or false"),
        ({"remoteEnv": {"A": "${localEnv}"}}, "needs the name"),
        ({"mounts": [bind(".", "${containerEnv:HOME}/x")]}, "absolute path"),
        ({"mounts": [3]}, "must be a string"),
        ({"workspaceMount": "source=v,target=/w,type=volume"}, "no volumes"),
        (
            {"containerEnv": {"A": "x" * 9999}, "remoteEnv": {"B": "${containerEnv:A}" * 999}},
            "expand to more",
        ),
    ],
)
def test_refusals_and_the_way_past_them(read, document, message):
    with pytest.raises(PolicyError, match=rf"devcontainer\.json: .*{message}"):
        read(document)
    assert read(document, ignore=list(document))["image"] == IMAGE


def test_a_bare_string_is_no_consent(read):
    with pytest.raises(PolicyError, match="must be a list"):
        read({}, allow_host_paths="/data")  # its first character would allow everything
