"""Whatever a dev container or a list of Docker's flags holds, the result is a Policy or a PolicyError."""

import argparse
import json
import random

import pytest

from jailer import Policy, PolicyError
from jailer._policy.formats import devcontainer, docker_flags

FLAGS = [spelling for flag in docker_flags._FLAGS for spelling in flag.spellings.split()]
FLAGS += ["--memory", "-m", "--cpus", "--env", "-e", "-i", "-it", "--read-only", "--name", "-h", "-w"]
WORDS = [
    *(
        "",
        "--",
        "-",
        "=",
        ":",
        ",",
        '"',
        " ",
        "\n",
        "\r",
        "\0",
        "\ud800",
        "\udcff",
        "é",
        "²",
        "٣",
        "%s",
        "{}",
    ),
    *("0", "-1", "1", "1e999", "nan", "0.0001", "9" * 5000, "1g", "none", "true", "unlimited", "a" * 5000),
    *("/", ".", "..", "./", "~", "~nobody-at-all", "/tmp", "/proc", "/data", "//", ":ro", "A=1", "size="),
    *("type=bind,", "type=tmpfs,", "source=.,", "target=/d,", "source=", "target=", "tmpfs-size=", "ro"),
    *(
        "seccomp=",
        "nofile=",
        "nproc=",
        "cpu=",
        "stack=",
        "${",
        "}",
        "${localEnv:",
        "${env}",
        "${containerEnv:",
    ),
    *("${localWorkspaceFolder}", "${containerEnv:A}", "${localEnv:NOT_SET:--}", "images.test/app", "@"),
]
OTHERS = [None, True, False, 0, -1, 1.5, 10**400, float("inf"), float("nan"), [], {}]
KEYS = ["type", "source", "target", "readonly", "A", "PATH"]
pytestmark = pytest.mark.filterwarnings("ignore:dev container")


def text(chance):
    return "".join(chance.choices(WORDS, k=chance.choice([1, 1, 2, 3, 4])))


def flags(chance):
    found = []
    for flag in chance.choices(FLAGS, k=chance.choice([1, 1, 2])):
        value = text(chance)
        found += chance.choice([[flag, value], [f"{flag}={value}"], [flag + value], [flag]])
    return found


def value(chance, depth=2):
    kind = chance.randrange(4 if depth else 2)
    if kind < 2:
        return text(chance) if kind else chance.choice(OTHERS)
    items = [value(chance, depth - 1) for _ in range(chance.randint(1, 3))]
    return items if kind == 2 else {chance.choice([*KEYS, text(chance)]): item for item in items}


def accepted(call, given):
    try:
        return isinstance(call(given), Policy)
    except PolicyError:
        return False
    except BaseException as error:
        error.add_note(f"given: {given!a:.500}")
        raise


@pytest.fixture
def from_document(tmp_path):
    def read(document):
        (tmp_path / ".devcontainer.json").write_text(json.dumps(document))
        return Policy.from_devcontainer(tmp_path, allow_env=["NOT_SET"])

    return read


def test_any_dev_container(from_document):
    chance, outcomes = random.Random(14), set()
    for _ in range(600):
        key = chance.choice(chance.choice([devcontainer._HONOURED, devcontainer._KNOWN, ["runArgs"]]))
        is_flags = key == "runArgs" and chance.random() < 0.9
        outcomes.add(accepted(from_document, {key: flags(chance) if is_flags else value(chance)}))
    assert outcomes == {True, False}


@pytest.mark.parametrize("key", ["securityOpt", "capAdd", "runArgs", "mounts"])
@pytest.mark.parametrize("item", [1, None, ["--"], "--"])
def test_odd_entries(from_document, key, item):
    assert not accepted(from_document, {key: [item]})


def test_two_dashes_as_the_value_of_each_flag(from_document):
    harmless = ("--cap-drop", "--name", "-h", "-w")
    for flag in FLAGS:
        assert accepted(from_document, {"runArgs": [f"{flag}=--"]}) == (flag in harmless), flag
    parser = argparse.ArgumentParser()
    docker_flags.add_arguments(parser)
    with pytest.raises(PolicyError, match="'--' is refused"):
        docker_flags.to_options(parser.parse_args(["--security-opt=--"]))
