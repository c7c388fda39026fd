"""Each wall is weakened in turn, in this process only, and its row must say so."""

import json
import os
import struct
from pathlib import Path

import pytest
from cli.cli_rig import cli
from host import cgroup_controllers

from jailer import Policy, Sandbox
from jailer._cli import main, selftest
from jailer._cli.selftest.harness import source
from jailer._jail.commands import deadlines, execution
from jailer._jail.setup import cgroup_steps, confinement, namespaces, plan, users
from jailer._jail.wire import slots
from jailer._jail.wire.steps import CWD, Steps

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


def together(*weakenings):
    def weaken(patch):
        for each in weakenings:
            each(patch)

    return weaken


def every_capability(patch):
    patch.setattr(users, "enter_namespace", lambda kept: Steps().about("").do("SETNS", slots.USERS, 0))


def root_owns_the_jail(patch):
    """Root stays in the user namespace that owns the mounts, the network and init, with all its capabilities."""
    patch.setattr(users, "enter_namespace", lambda kept: Steps())
    patch.setattr(confinement, "drop_privileges", lambda **_: Steps())
    no_filter(patch)


def root_may_set_file_capabilities(patch):
    patch.setattr(users, "_NOT_ON_THE_HOST", ())


def writable_cgroup(patch):
    if not cgroup_controllers():
        pytest.skip("this user has no cgroup on this host")
    original = cgroup_steps.create

    def create(group, identity):
        steps = original(group, identity)
        for folder in group.work.values() if identity.changed else ():  # other callers own the files already
            steps.do("CHOWN", CWD, f"{folder}/cgroup.procs", identity.uid, identity.gid, 0)
        return steps

    patch.setattr(cgroup_steps, "create", create)
    patch.setattr(cgroup_steps, "_read_only", lambda places: Steps())
    without("Landlock")(patch)


def the_jails_ids_seem_roots(patch):
    """No test gives a jail the host's root. The probe is shown a process of root's in its place."""
    patch.setattr(selftest.root, "_processes_named", lambda name: iter([Path("/proc/self")]))


def devices_seem_made(patch):
    """Only the host's root can make a device, so the probe makes the one that anyone may."""
    patch.setattr(selftest.root, "_DEVICES", selftest.root._DEVICES.replace("makedev(1, 3)", "makedev(0, 0)"))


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
    ("root: capabilities", every_capability),
    ("root: host ids", the_jails_ids_seem_roots),
    ("root: mounts", root_owns_the_jail),
    ("root: namespaces", no_filter),
    ("root: init", no_filter),
    ("root: settings", together(root_owns_the_jail, without("knobs"))),
    ("root: limits", writable_cgroup),
    ("root: devices", devices_seem_made),
    ("root: network", root_owns_the_jail),
    ("root: host folder", no_filter),
    ("root: host folder", root_may_set_file_capabilities),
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


def test_every_wall_holds_against_root(capsys, nothing_left):
    assert main(["selftest", "--json", "--user", "root"]) == 0, capsys.readouterr().out
    states = {row["name"]: row["state"] for row in json.loads(capsys.readouterr().out)["walls"]}
    not_held = {name for name, state in states.items() if state != "held"}
    assert not_held - {"secret", *({"memory", "pids"} - cgroup_controllers())} == {
        "cpus",
        "cpu time",
        "privileges",
    }


@pytest.mark.parametrize("wall", ["mounts", "settings", "limits", "devices", "network"])
def test_these_walls_need_neither_the_filter_nor_landlock(wall, monkeypatch, planned_anew):
    only(monkeypatch, f"root: {wall}")
    together(no_filter, without("Landlock"))(monkeypatch)
    assert selftest.try_walls(Policy())[f"root: {wall}"].state == "held"


def test_a_policy_that_allows_root_is_tried_as_root(monkeypatch):
    monkeypatch.setattr(selftest, "WALLS", {"who": lambda harness: harness.ask("answer = os.getuid()")})
    assert selftest.try_walls(Policy(allow_root=True)) == {"who": 0}
    assert selftest.try_walls(Policy()) == {"who": 10001}


def test_a_root_that_keeps_what_a_jail_wrote_is_open(monkeypatch, tmp_path):
    harness = selftest.Harness(Policy(), tmp_path)
    with Sandbox(user="root") as box:  # one jail stands for two that share a root
        monkeypatch.setattr(selftest.isolation, "canary", lambda: "tmp/canary")
        monkeypatch.setattr(harness, "run", lambda code, given, **_: box.run_python(source(code, given)))
        assert selftest.isolation._private_root(harness).state == "open"


def test_a_host_without_root_fails_only_a_policy_that_wants_one(monkeypatch, planned_anew):
    only(monkeypatch, "root: init")
    monkeypatch.setattr(users, "create_namespace", lambda *_: Steps().about("fail").do("UNSHARE", 1))
    assert selftest.try_walls(Policy())["root: init"].state == "off"
    assert main(["selftest", "--user", "root"]) != 0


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
