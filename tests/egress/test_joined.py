"""The network through each way of getting a jail, and what a Result says of it."""

import asyncio
import json
import logging
import pickle
import subprocess
import sys
import threading

import pytest
from egress.egress_servers import LOOPBACK
from leftovers import Leftovers

import jailer
from jailer import Rule, Secret
from jailer._jail.wire.steps import Steps

VALUE = "sk-real-value-0123456789"
CURL = 'curl -fsS -H "Authorization: Bearer $KEY"'
FETCH = "import urllib.request as u; print(u.urlopen({!r}).read().decode(), end='')"
OTHER = jailer.Denial("network", "other.test", 'add "other.test" to allow_hosts')


@pytest.fixture
def server(serve):
    server = serve()
    server.routes["/"] = b"hello"
    return server


@pytest.fixture
def network(server):
    return {"allow_hosts": [server.entry()], "resolve": LOOPBACK}


def both(server):
    return f"curl -fsS {server.url()}; curl -fsS {server.url(name='other.test')}"


def outcome(result):
    return result.stdout, result.denials, result.enforced["network"]


def test_a_one_off_run(server, network):
    result = jailer.run(both(server), **network)
    assert outcome(result) == ("hello", [OTHER], "allowlist")
    assert 'other.test was refused: add "other.test" to allow_hosts.' in result.explain()
    assert "has no network" not in result.explain()
    assert result.to_dict()["denials"] == [vars(OTHER)]
    assert outcome(asyncio.run(jailer.arun(both(server), **network))) == outcome(result)
    assert server.connections == 2


@pytest.mark.parametrize("preload", [[], ["urllib.request"]])
def test_each_jail_of_a_pool_has_its_own_rules_and_denials(server, network, preload):
    with jailer.Pool(2, preload=preload, **network) as pool:
        with pool.sandbox() as box:
            box.allow(server.entry("other.test"))
            assert box.run(both(server)).stdout == "hellohello"
        scripts = [FETCH.format(server.url(name=name)) for name in ("good.test", "other.test")]
        assert [outcome(result) for result in pool.map(scripts * 3, python=True)] == [
            ("hello", [], "allowlist"),
            ("", [OTHER], "allowlist"),
        ] * 3


def test_a_preloaded_interpreter_gets_its_own_jails_placeholder_and_certificates(serve):
    server = serve(tls=True)
    secrets = {"KEY": Secret(VALUE, hosts=["good.test"])}
    script = f"""import os, urllib.request as u
u.urlopen(u.Request({server.url()!r}, headers={{'Key': os.environ['KEY']}})).read()"""
    options = {"allow_hosts": [server.entry()], "resolve": LOOPBACK, "secrets": secrets}
    with jailer.Pool(1, preload=["urllib.request"], **options) as pool:
        for _ in range(2):
            pool.run_python(script, check=True)
    assert [request.headers["key"] for request in server.seen] == [VALUE] * 2


def test_an_async_sandbox_awaits_on_denied_on_the_callers_loop(server, network):
    asked = []

    async def approve(denial):
        await asyncio.sleep(0)
        asked.append((denial.target, threading.current_thread()))
        return server.entry("other.test")

    async def main():
        async with jailer.AsyncSandbox(on_denied=approve, **network) as box:
            before = await box.run(both(server))
            refused = await box.run("getent ahosts third.test")
            await box.disconnect()
            cut_off = await box.run(both(server))
            await box.allow(server.entry())
            return before, refused, cut_off, await box.run(both(server))

    before, refused, cut_off, after = asyncio.run(main())
    assert outcome(before) == ("hellohello", [], "allowlist")
    assert [denial.target for denial in refused.denials] == ["third.test"]
    assert (cut_off.stdout, cut_off.enforced["network"]) == ("", "loopback only")
    assert (after.stdout, after.enforced["network"]) == ("hello", "allowlist")
    assert asked == [(name, threading.current_thread()) for name in ("other.test", "third.test")]


def test_an_async_on_denied_serves_a_blocking_run_too(server):
    async def approve(denial):
        return server.entry()

    assert jailer.run(f"curl -fsS {server.url()}", resolve=LOOPBACK, on_denied=approve).stdout == "hello"


def test_an_async_pool(server, network):
    async def main():
        async with jailer.AsyncPool(2, **network) as pool:
            return [outcome(result) async for result in pool.map([both(server)] * 3)]

    assert asyncio.run(main()) == [("hello", [OTHER], "allowlist")] * 3


@pytest.mark.parametrize(
    "options",
    [{}, {"resolve": LOOPBACK}, {"resolve": LOOPBACK, "secrets": {"KEY": Secret(VALUE, hosts=["*.test"])}}],
    ids=["alone", "resolve", "secret"],
)
def test_an_empty_allow_hosts_lets_nothing_out(server, host_names, options):
    urls = " ".join(server.url(name=name) for name in ("good.test", "localhost", "127.0.0.1"))
    script = f"curl -sS {urls}; tail -n+2 /proc/net/route; tail -n+3 /proc/net/dev | cut -d: -f1"
    result = jailer.run(script, allow_hosts=[], **options)
    assert (result.stdout.split(), server.connections, host_names.asked) == (["lo"], 0, [])


def test_a_run_with_no_network_says_so_and_loads_no_broker():
    script = """import sys, jailer
result = jailer.run("curl -sS http://good.test")
print(result.enforced["network"], result.explain(), sep="; ")
print([name for name in sys.modules if name.startswith(("jailer._egress", "h11", "cryptography"))])"""
    output = subprocess.check_output([sys.executable, "-Wignore", "-c", script], text=True)
    said, loaded = output.splitlines()
    assert said.startswith("loopback only; ") and "allow_hosts" in said
    assert loaded == "[]"


def test_allow_on_a_jail_that_began_with_no_network(server, host_names, monkeypatch, box):
    host_names["good.test"] = ["127.0.0.1"]
    monkeypatch.setattr("jailer._egress.dial.is_public", lambda address: True)
    python = box.python()
    assert not python.run(FETCH.format(server.url())).ok
    assert outcome(box.run(both(server))) == ("", [], "loopback only")
    with pytest.raises(jailer.PolicyError, match="certificate authority"):
        box.allow(Rule(server.entry(), methods=["GET"]))
    assert (box.enforced["network"], server.connections) == ("loopback only", 0)
    box.allow(server.entry())
    assert outcome(box.run(both(server))) == ("hello", [OTHER], "allowlist")
    assert python.run(FETCH.format(server.url())).stdout == "hello"


def test_a_denial_belongs_to_the_command_or_cell_that_was_running(jail, server):
    box = jail(allow_hosts=[server.entry()])
    lookup = "getent ahosts other.test"
    for runner, command in [
        (box, lookup),
        (box.shell(), lookup),
        (box.python(), f"import os; os.system({lookup!r})"),
    ]:
        assert [runner.run(text).denials for text in (command, "", command)] == [[OTHER], [], [OTHER]]
    assert box.spawn(lookup).wait().denials == [OTHER]


def test_denials_on_a_result_are_capped(jail):
    script = "for n in $(seq 100); do getent ahosts n$n.test; done"
    result = jail(allow_hosts=["good.test"]).run(script)
    assert [denial.target for denial in result.denials] == [f"n{n}.test" for n in range(1, 65)]
    assert "more denials" in result.explain()


def test_a_port_that_no_rule_names_is_refused_by_the_kernel(jail, serve, server):
    other = serve()
    result = jail(allow_hosts=[server.entry()]).run(f"curl -sS {other.url()}")
    target = other.entry()
    assert (result.exit_code, other.connections) == (7, 0)
    assert result.denials == [jailer.Denial("network", target, f'add "{target}" to allow_hosts')]


def test_the_jails_own_closed_ports_are_no_denials(jail, server):
    result = jail(allow_hosts=[server.entry()]).run(f"curl -sS {server.url()}; curl -sS http://localhost:9/")
    assert (result.exit_code, result.denials) == (7, [])
    assert "by name only" in result.explain()


def test_a_secrets_value_is_nowhere_but_in_the_request(serve, tmp_path, monkeypatch, caplog):
    server, events, steps, add = serve(tls=True), [], [], Steps.do
    monkeypatch.setattr(Steps, "do", lambda *args, **keys: steps.append(args[1:]) or add(*args, **keys))
    monkeypatch.setenv("EGRESS_KEY", VALUE)
    caplog.set_level(logging.DEBUG)
    secrets = {
        "KEY": Secret(VALUE, hosts=["good.test"]),
        "TWO": {"env": "EGRESS_KEY", "hosts": ["good.test"]},
    }
    policy = jailer.Policy(allow_hosts=[server.entry()], resolve=LOOPBACK, secrets=secrets, audit=tmp_path)
    look = """env; cat /proc/[0-9]*/{environ,cmdline,status,mountinfo}
find /etc /tmp /var /home /workspace /.jailer /dev/shm -xdev -type f -exec cat {} +"""
    with jailer.Sandbox(policy=policy, on_event=events.append) as box:
        with pytest.raises(jailer.CommandError) as failed:
            box.run(f"{CURL} {server.url()} | tee reply >&2; false", check=True)
        seen = box.run(look, text=False)
        box.snapshot(tmp_path / "snapshot")
    with pytest.raises(jailer.PolicyError) as unpickled:
        pickle.dumps(policy)
    with pytest.raises(jailer.PolicyError) as clash:
        policy.replace(env={"KEY": "x"})
    assert server.seen[0].headers["authorization"] == f"Bearer {VALUE}"

    # Each place with something that must be in it, so that an empty one cannot pass.
    result = failed.value.result
    places = {
        "the jail": (seen.stdout, "Bearer ***"),
        "init's steps": (steps, "KEY="),
        "reprs": ((box, policy, secrets["KEY"], result, result._context), "good.test"),
        "dicts": (json.dumps([policy.to_dict(), result.to_dict()]), "good.test"),
        "a pickle": (pickle.dumps(result), "Bearer ***"),
        "errors": ([str(caught.value) for caught in (failed, unpickled, clash)], "Bearer ***"),
        "events": (events, "good.test"),
        "the log": (caplog.text, "good.test"),
        "records": ([path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()], "good.test"),
    }
    for name, (content, expected) in places.items():
        assert (VALUE in repr(content), expected in repr(content)) == (False, True), name


@pytest.mark.parametrize("kind", ["run", "sandbox", "pool", "failed start"])
def test_nothing_is_left(serve, tmp_path, kind):
    server = serve(tls=True)
    server.routes["/wait"] = lambda h: h.rfile.read()
    secrets = {"KEY": Secret(lambda: VALUE, hosts=["good.test"])}
    options = {"allow_hosts": [server.entry()], "resolve": LOOPBACK, "secrets": secrets}
    options["on_denied"] = lambda denial: False
    script = f"{CURL} {server.url('/wait')} & getent ahosts other.test; {CURL} {server.url()}"
    before = Leftovers.now()
    if kind == "run":
        assert jailer.run(script, **options).ok
    elif kind == "failed start":
        with pytest.raises(jailer.PolicyError, match="absent"):
            jailer.run(script, read_only=[tmp_path / "absent"], **options)
    else:
        with (jailer.Sandbox if kind == "sandbox" else jailer.Pool)(**options) as jails:
            assert jails.run(script).ok
    before.assert_nothing_added()


@pytest.mark.parametrize("change", ["allow", "disconnect"])
def test_a_result_names_the_weakest_network_that_held_while_its_command_ran(change):
    with jailer.Sandbox(allow_hosts=["good.test"]) as box:
        if change == "allow":
            box.disconnect()
        process = box.spawn(["cat"])
        if change == "allow":
            box.allow("good.test")
        box.disconnect()
        process.stdin.close()
        assert process.wait().enforced["network"] == "allowlist"
        assert box.run(["true"]).enforced["network"] == box.enforced["network"] == "loopback only"
