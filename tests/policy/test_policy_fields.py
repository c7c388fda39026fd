"""Policy as a value: its fields, their units, and how options are laid over it."""

import copy
import dataclasses
import json
import pickle
from datetime import timedelta
from pathlib import Path
from random import Random

import pytest

from jailer._base.errors import PolicyError
from jailer._base.units import GIB, MIB, format_size
from jailer._policy.limits import Limits, limits_of, may_weaken
from jailer._policy.options import PolicyOptions, make_policy
from jailer._policy.policy import DEFAULT, Mount, Policy


@pytest.mark.parametrize(
    ("field", "spellings", "value"),
    [
        (
            "memory",
            [512 * MIB, 512.0 * MIB, "536870912", "512m", "512 MB", " 512MiB ", "0.5g", ".5Gi"],
            2**29,
        ),
        ("file_size", [0, "0", "0B"], 0),
        ("timeout", [90, "90", "90s", "1.5m", "1m 30s", "90000ms", "90 Seconds", timedelta(seconds=90)], 90),
        ("cpus", [0.5, "0.5", ".5"], 0.5),
        ("pids", [32, 32.0, "32"], 32),
        ("disk", [None, "none", "Unlimited"], None),
        ("stack", [DEFAULT, "default"], DEFAULT),
        ("allow_weaker", [["pids", "memory"], {"memory", "pids"}], ("memory", "pids")),
    ],
)
def test_spellings(field, spellings, value):
    assert [getattr(Policy(**{field: each}), field) for each in spellings] == [value] * len(spellings)


@pytest.mark.parametrize("field", Limits._fields)
def test_no_limit_takes_nonsense(field):
    for value in (True, -1, "-1", "", "lots", "1,5", float("nan"), float("inf"), 10**5000, [1], b"1"):
        with pytest.raises(PolicyError, match=f"^{field} must be"):
            Policy(**{field: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": 256}, "a bare number counts bytes"),
        ({"memory": 0}, "for no limit, write None"),
        ({"timeout": 0}, "above 0"),
        ({"tmp_size": 0}, "at least 4K"),
        ({"pids": 1.5}, "whole number"),
        ({"memroy": "1G"}, "did you mean 'memory'"),
        ({"tmp_exec": "false"}, "true or false"),
        ({"read_only": "/data"}, r"write \['/data'\]"),
        ({"hide": "*.pem"}, "must be a list"),
        ({"hide": ["a\nb"]}, "one line"),
        ({"read_only": [""]}, "empty path"),
        ({"read_only": ["/a\0"]}, "NUL"),
        ({"read_only": ["~no-such-user/x"]}, "no home folder"),
        ({"read_only": [{"src": "/a", "dst": "b"}]}, "absolute path inside the jail"),
        ({"read_only": [{"src": "/a", "dest": "/b"}]}, "did you mean 'dst'"),
        ({"writable": ["/tmp/../proc/sys"]}, "of its own"),
        ({"workspace": "//"}, "cannot be /"),
        ({"read_only": ["/a"], "writable": ["/a/"]}, "two mounts are at '/a'"),
        ({"workspace": "/a", "writable": ["/a"]}, "from workspace and from writable"),
        ({"workspace_mode": "overlai"}, "did you mean 'overlay'"),
        ({"allow_weaker": ["seccomp"]}, "choose from memory"),
        ({"seccomp": None}, "cannot be switched off"),
        ({"seccomp": "unconfined"}, r"put \./ before it"),
        ({"env": ["A=1"]}, "must map names"),
        ({"env": {"A": 1}}, "must be a string"),
        ({"env": {"A": "x" * 2**17}}, "at most"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(PolicyError, match=message):
        Policy(**options)


@pytest.mark.parametrize("env", [{"TOKEN=hunter2": ""}, {"TOKEN": "hunter2\0"}, {"TOKEN": b"hunter2"}])
def test_errors_leave_out_the_values_of_variables(env):
    with pytest.raises(PolicyError, match="TOKEN") as caught:
        Policy(env=env)
    assert "hunter2" not in str(caught.value)


def test_paths_become_absolute_when_built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    policy = Policy(workspace=".", read_only=["~/a", Mount("b", "/c/")], seccomp=Path("strict"))
    monkeypatch.chdir("/")
    assert policy.workspace == str(tmp_path)
    assert policy.read_only == (Mount("/home/someone/a", "/home/someone/a"), Mount(tmp_path / "b", "/c"))
    assert policy.seccomp == str(tmp_path / "strict")


def test_a_mount_on_the_command_line():
    assert (Mount._parse("/a"), Mount._parse("/a:/b")) == (Mount("/a"), Mount("/a", "/b"))
    with pytest.raises(PolicyError, match="no options"):
        Mount._parse("/a:/b:ro")


def test_a_policy_never_changes():
    env = {"A": "1"}
    policy = Policy(env=env)
    env["A"] = "2"
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.memory = None
    with pytest.raises(TypeError):
        policy.env["A"] = "3"
    assert policy.env == {"A": "1"}


def test_env_merges_and_the_others_replace():
    base = Policy(env={"A": "1", "B": "1"}, read_only=["/a"], pids=5)
    expected = Policy(env={"A": "1", "B": "2"}, read_only=["/b"], pids=5)
    assert base.replace(env={"B": "2"}, read_only=["/b"]) == expected
    assert make_policy(base, {"env": {"B": "2"}, "read_only": ["/b"]}) == expected
    assert make_policy(None, {}) == Policy()
    assert make_policy("strict", {"pids": 5}).memory == 256 * MIB
    with pytest.raises(PolicyError, match="two mounts"):
        base.replace(writable=["/a"])
    with pytest.raises(PolicyError, match="from_dict"):
        make_policy({"pids": 5}, {})


def test_every_field_is_a_typed_keyword():
    assert set(PolicyOptions.__annotations__) == {field.name for field in dataclasses.fields(Policy)}


def test_default_limits():
    assert limits_of(Policy()) == (2 * GIB, None, 512, 60, None, 4096, 8 * MIB, None, GIB / 2, GIB, 8 * MIB)
    smaller, unlimited = limits_of(Policy(memory="256M")), limits_of(Policy(memory=None))
    assert (smaller.tmp_size, smaller.disk) == (64 * MIB, 128 * MIB)
    assert (unlimited.tmp_size, unlimited.disk) == (None, None)


def test_a_limit_that_was_set_fails_closed_even_at_its_default_value():
    assert may_weaken(Policy(), "memory")
    assert Policy(memory="2G") != Policy()
    assert not may_weaken(Policy(memory="2G", allow_weaker=["pids"]), "memory")
    assert may_weaken(Policy(memory="2G", allow_weaker=["memory"]), "memory")


def test_format_size():
    assert [format_size(n) for n in (0, 1023, 100 * MIB, 3 * GIB // 2)] == ["0B", "1023B", "100M", "1.5G"]


def random_policy(random):
    def text():
        return "x" + "".join(random.choices("aZ0 .:'\"\\#é漢\udcff", k=random.randrange(8)))

    def limit(*values):
        return random.choice([None, DEFAULT, *values])

    sizes = ("memory", "stack", "file_size", "tmp_size", "disk", "max_output")
    options = {
        **{name: limit(random.randrange(MIB, 2**62), f"{random.uniform(1, 99):.3f}m") for name in sizes},
        **{name: limit(random.uniform(0.01, 999)) for name in ("cpus", "timeout", "cpu_time")},
        **{name: limit(random.randrange(4, 9999)) for name in ("pids", "open_files")},
        **{name: random.random() < 0.5 for name in ("tmp_exec", "kill_on_max_output", "venv")},
        "caller_packages": random.random() < 0.5,
        "env": {f"V{n}": text() for n in range(random.randrange(3))},
        "read_only": [f"/r{n}/{text()}" for n in range(random.randrange(3))],
        "writable": [Mount(text(), f"/w{n}/{text()}") for n in range(random.randrange(3))],
        "workspace": random.choice([None, f"/{text()}"]),
        "workspace_mode": random.choice(["auto", "overlay", "copy", "rw", "ro"]),
        "hide": [text() for _ in range(random.randrange(3))],
        "rootfs": random.choice([None, text()]),
        "seccomp": random.choice(["default", "strict", f"{text()}.json"]),
        "allow_weaker": random.sample(["memory", "pids", "cpus", "cpu_time"], random.randrange(5)),
    }
    return Policy(**dict(random.sample(list(options.items()), random.randrange(len(options) + 1))))


def test_round_trips():
    random = Random(1)
    for _ in range(300):
        policy = random_policy(random)
        for again in (
            Policy.from_dict(json.loads(json.dumps(policy.to_dict()))),
            pickle.loads(pickle.dumps(policy)),
            copy.deepcopy(policy),
            dataclasses.replace(policy),
            eval(repr(policy)),
        ):
            assert (again, hash(again)) == (policy, hash(policy))
