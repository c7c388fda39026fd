"""Public classes go by their public path, and what version 0.1.0 pickled still loads."""

import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import jailer
from jailer import DEFAULT, Mount, Policy, Rule

CLASSES = [name for name in jailer.__all__ if isinstance(getattr(jailer, name), type)]
SAMPLES = Path(__file__).with_name("release-0.1.0")
POLICY = Policy(
    memory="256M",
    pids=None,
    timeout=DEFAULT,
    env={"A": "1"},
    read_only=[Mount("/srv/data", "/data")],
    allow_hosts=["a.test", Rule("b.test", methods=["GET"], paths=["/v1"])],
    resolve={"a.test": "127.0.0.1"},
    secrets={"KEY": {"env": "TOKEN", "hosts": ["a.test"]}},
)


def sample(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_goes_by_its_public_path(name):
    cls = getattr(jailer, name)
    assert repr(cls).endswith((f" 'jailer.{name}'>", f"<enum '{name}'>"))
    assert (cls.__module__, cls.__qualname__) == ("jailer", name)
    assert pickle.loads(pickle.dumps(cls)) is cls


def test_a_lazy_class_has_its_path_before_its_name_is_looked_up():
    program = """
import importlib, jailer
for name, home in jailer._HOMES.items():
    cls = getattr(importlib.import_module(f"jailer.{home}"), name)
    assert name not in vars(jailer)
    print(cls.__module__ if isinstance(cls, type) else "")
"""
    assert set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) == {"jailer"}


# The annotations of Result and Changes name classes that are imported only for type checkers.
@pytest.mark.parametrize("name", sorted(set(CLASSES) - {"Result", "Changes"}))
def test_type_hints_resolve(name):
    cls = getattr(jailer, name)
    hints = typing.get_type_hints(cls)
    assert not any(isinstance(hint, str | typing.ForwardRef) for hint in hints.values())
    if dataclasses.is_dataclass(cls):
        assert hints.keys() >= {field.name for field in dataclasses.fields(cls)}


def test_methods_can_be_inspected():
    assert typing.get_type_hints(Policy.load)["return"] is Policy
    assert typing.get_type_hints(Policy)["read_only"] == tuple[Mount, ...]
    assert list(inspect.signature(Mount).parameters) == ["src", "dst"]
    assert "def replace" in inspect.getsource(Policy.replace)


def test_a_policy_is_copied_and_pickled():
    data = pickle.dumps(POLICY)
    assert b"_policy.policy" not in data
    assert {pickle.loads(data), copy.copy(POLICY), copy.deepcopy(POLICY)} == {POLICY}


def test_a_policy_of_the_last_release_loads():
    policy = sample("policy")
    assert {policy, POLICY} == {POLICY}
    assert policy.timeout is DEFAULT
    assert policy.to_dict() == POLICY.to_dict()
    assert policy.replace(env={"B": "2"}).env == {"A": "1", "B": "2"}


def test_errors_of_the_last_release_load():
    bad, failed, conflict = sample("errors")
    assert (type(bad), str(bad)) == (jailer.PolicyError, "bad")
    assert (type(failed), str(failed)) == (jailer.SetupError, "failed")
    assert (type(conflict), conflict.paths) == (jailer.ConflictError, ("a", "b"))


def test_a_result_of_the_last_release_loads():
    error = sample("result")
    result = error.result
    assert (type(error), type(result)) == (jailer.CommandError, jailer.Result)
    assert (result.status, result.exit_code, result.stdout) == (jailer.Status.EXITED, 3, "out\n")
    assert [denial.target for denial in result.denials] == ["unshare"]
    assert str(error) == f"{result.explain()}\nstderr:\nerr"
