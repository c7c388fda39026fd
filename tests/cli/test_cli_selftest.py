"""Each wall is weakened in turn, in this process only, and its row must say so."""

import json
import os
import struct

import pytest
from cli.cli_rig import cli
from host import cgroup_controllers

from jailer import Policy
from jailer._cli import main, selftest
from jailer._jail.commands import deadlines, execution
from jailer._jail.setup import confinement, namespaces, plan
from jailer._jail.wire.steps import Steps

ALLOW_EVERY_CALL = struct.pack("<HBBI", 6, 0, 0, 0x7FFF_0000)


def without(*words):
    """Leaves out the steps that are about any of these."""

    def weaken(patch):
        original = plan.Plan.steps

        def steps(self, tree):
            all_steps = original(self, tree)
            kept = Steps(step for step in all_steps if not any(each in step.says for each in words))
            assert len(kept) < len(all_steps)
            return kept

        patch.setattr(plan.Plan, "steps", steps)

    return weaken


def share_the_scratch_folder(patch):
    original = plan.make_layout

    def make_layout(spec, *rest):
        policy = spec.policy.replace(writable=[os.path.dirname(spec.policy.workspace)])
        return original(spec._replace(policy=policy), *rest)

    patch.setattr(plan, "make_layout", make_layout)


def pass_the_canary(patch):
    original = plan.base_environment
    name = "JAILER_SELFTEST_CANARY"
    patch.setattr(plan, "base_environment", lambda *a: original(*a) | {name: os.environ.get(name, "")})


def share_the_network(patch):
    for name in ("network", "give_network", "take_network"):
        patch.setattr(namespaces, name, Steps)


def share_abstract_sockets(patch):
    share_the_network(patch)
    without("Landlock")(patch)


def no_limits(patch):
    original = confinement.rlimits
    patch.setattr(confinement, "rlimits", lambda limits, weak, *rest: original(limits, frozenset(), *rest))
    patch.setattr(plan.JailGroup, "settings", lambda self: iter(()))
    no_clocks(patch)


def no_clocks(patch):
    patch.setattr(deadlines.Deadlines, "set", lambda *_, **__: None)


def kill_nothing(patch):
    patch.setattr(execution.TreeKill, "round", lambda *_, **__: True)


def no_filter(patch):
    patch.setattr(plan, "compile_filter", lambda *_, **__: ALLOW_EVERY_CALL)


def allow_every_test_host(patch):
    from jailer._egress.broker import Broker

    original = Broker.__init__

    def init(self, rules, resolve, *rest, **hooks):
        every = [type(rule)(name, ports=rule.ports) for rule in rules for name in resolve]
        original(self, every, resolve, *rest, **hooks)

    patch.setattr(Broker, "__init__", init)


def no_placeholder(patch):
    pytest.importorskip("cryptography")
    from jailer._egress.broker import Broker

    patch.setattr(Broker, "environment", lambda self: {"JAILER_SELFTEST_SECRET": min(self.secret_values())})


WEAKENINGS = [
    ("sibling folder", share_the_scratch_folder),
    ("environment", pass_the_canary),
    ("loopback listener", share_the_network),
    ("unix socket", share_the_scratch_folder),
    ("unix socket", share_abstract_sockets),
    ("read-only root", without("make the root read-only")),
    ("memory", no_limits),
    ("pids", no_limits),
    ("cpus", no_limits),
    ("cpu time", no_limits),
    ("timeout", no_clocks),
    ("survivors", kill_nothing),
    ("privileges", without("bounding set")),
    ("refused calls", no_filter),
    ("crash handler", no_filter),
    ("crash handler", without("core dumps")),
    ("unapproved host", allow_every_test_host),
    ("secret", no_placeholder),
]


def only(patch, wall):
    patch.setattr(selftest, "WALLS", {wall: selftest.WALLS[wall]})


def test_every_wall_has_a_weakening():
    assert {wall for wall, _ in WEAKENINGS} == set(selftest.WALLS)


@pytest.mark.parametrize(("wall", "weaken"), WEAKENINGS)
def test_a_weakened_wall_is_open(wall, weaken, monkeypatch, capsys, planned_anew):
    if wall == "cpus" and "cpu" not in cgroup_controllers():
        pytest.skip("this user has no cpu cgroup on this host")
    only(monkeypatch, wall)
    weaken(monkeypatch)
    code = main(["selftest", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [(row["name"], row["state"]) for row in report["walls"]] == [(wall, "open")], report
    assert (code, report["ok"]) == (1, False)


@pytest.mark.guest
def test_the_walls_hold_and_nothing_is_left(nothing_left):
    states = {name: verdict.state for name, verdict in selftest.try_walls(Policy()).items()}
    assert states.pop("cpus") == states.pop("cpu time") == "off"
    for limit in ("memory", "pids"):
        assert states.pop(limit) == ("held" if limit in cgroup_controllers() else "weak")
    assert states.pop("secret") in ("held", "off")
    assert set(states.values()) == {"held"}, states


@pytest.mark.cgroup("memory", "pids", "cpu")
def test_the_strict_policy():
    done = cli("selftest", "--policy", "strict")
    assert done.returncode == 0, done.stdout
    assert ["cpus", "held"] in [line.split()[:2] for line in done.stdout.splitlines()]


def test_a_limit_that_the_policy_lifts_is_off(monkeypatch):
    only(monkeypatch, "memory")
    assert selftest.try_walls(Policy(memory=None))["memory"].state == "off"


def test_a_crash_handler_on_a_socket_is_off(monkeypatch):
    only(monkeypatch, "crash handler")
    monkeypatch.setattr(selftest.isolation, "_core_pattern", lambda: "@/run/systemd/coredump")
    assert selftest.try_walls(Policy())["crash handler"].state == "off"


def test_a_policy_that_shares_too_much_fails(tmp_path, monkeypatch):
    only(monkeypatch, "sibling folder")
    monkeypatch.setattr(selftest.tempfile, "tempdir", str(tmp_path))
    assert selftest.try_walls(Policy(read_only=[tmp_path]))["sibling folder"].state == "open"


def test_a_probe_that_breaks_is_no_pass(monkeypatch, capsys):
    only(monkeypatch, "privileges")
    monkeypatch.setattr(selftest.isolation, "_PRIVILEGES", "1 / 0")
    assert main(["selftest"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_the_policys_own_files_and_secrets_are_left_alone(tmp_path, monkeypatch):
    only(monkeypatch, "sibling folder")
    secrets = {"KEY": {"env": "NOT_SET_ANYWHERE", "hosts": ["a.test"]}}
    policy = Policy(workspace=tmp_path, workspace_mode="rw", audit=tmp_path / "audit", secrets=secrets)
    assert selftest.try_walls(policy)["sibling folder"].state == "held"
    assert not list(tmp_path.iterdir())
