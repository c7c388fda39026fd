"""allow_hosts=["*"]. Public addresses are only decided on here: every connection goes to loopback."""

import json
import subprocess
import sys

import pytest
from egress.egress_servers import Proxy

import jailer
from jailer import Policy, PolicyError, Rule, Secret
from jailer._egress import dial, routes
from jailer._egress.allowlist import Allowlist
from jailer._policy.risks import find_risks

# It runs in a network namespace of its own, where two public addresses belong to the machine.
ALONE = """
import fcntl, json, socket, struct, sys
from jailer._egress import dial, trust
from jailer._egress.decision import Refused
import asyncio
with socket.socket() as s:
    fcntl.ioctl(s, 0x8914, struct.pack("16sH22x", b"lo", 1))
    for label, address in ((b"lo:1", "11.0.0.1"), (b"lo:2", "11.0.0.2")):
        fcntl.ioctl(s, 0x8916, struct.pack("16sH2x4s16x", label, socket.AF_INET, socket.inet_aton(address)))
dial.lookup = lambda name: name.split(",")
async def addresses(name, named):
    try: return await dial.Dialler({}, trust.Roots.find())._addresses(name, 80, named)
    except Refused as refused: return refused.decision.reason.split(" to ")[1][:16]
print(json.dumps([asyncio.run(addresses(*case)) for case in json.loads(sys.argv[1])]))
"""


def rules(*entries, resolved=()):
    return Allowlist(Policy(allow_hosts=entries).allow_hosts, resolved=frozenset(resolved))


def test_it_covers_every_name_on_the_webs_ports_only():
    allowlist = rules("*")
    assert allowlist.ports("a.example.com") == allowlist.ports("intranet") == {80, 443}
    assert not any(map(allowlist.ports, ("localhost", "a.localhost", "1.0.0.127.in-addr.arpa")))
    assert rules("*:443").ports("a.test") == {443}
    assert rules("GET,HEAD *").limits_methods("a.test", 443)
    assert Policy.from_dict(Policy(allow_hosts=["*"]).to_dict()).allow_hosts == (Rule("*"),)


def test_it_does_not_widen_the_rules_for_a_name_with_a_given_address():
    allowlist = rules("*", "db.test:5432", "GET api.test", resolved=["db.test", "api.test", "mirror.test"])
    assert (allowlist.ports("db.test"), allowlist.ports("mirror.test")) == ({5432}, {80, 443})
    assert allowlist.limits_methods("api.test", 80)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule("*:8080"), "only ports 80 and 443"),
        (lambda: Rule("*", ports=[443, 22]), "only ports 80 and 443"),
        (lambda: Secret("value", hosts=["*"]), "a secret cannot go to"),
        (lambda: Policy(secrets=["KEY@a.test,*:443"]), "a secret cannot go to"),
        (lambda: Policy(resolve={"*": "127.0.0.1"}), "must be one name"),
    ],
)
def test_where_it_is_invalid(make, message):
    with pytest.raises(PolicyError, match=message):
        make()


@pytest.mark.parametrize("answer", ["*", Rule("*")])
def test_on_denied_cannot_answer_it(jail, caplog, answer):
    assert not jail(on_denied=lambda denial: answer).run("getent hosts other.test").ok
    assert 'cannot answer "*"' in caplog.text


def test_the_machines_own_public_addresses_stay_shut():
    own, private = "the caller's own", "a private, loopb"
    cases = [
        (["12.0.0.1", False], ["12.0.0.1"]),
        (["11.0.0.1", False], own),
        (["11.0.0.2", False], own),
        (["::ffff:11.0.0.1", False], own),
        (["64:ff9b::b00:1", False], own),
        (["11.0.0.1,127.0.0.1,12.0.0.1", False], ["12.0.0.1"]),
        (["10.0.0.1", False], private),
        (["11.0.0.1", True], ["11.0.0.1"]),
    ]
    command = ["unshare", "-rn", sys.executable, "-c", ALONE, json.dumps([case for case, _ in cases])]
    assert json.loads(subprocess.check_output(command)) == [expected for _, expected in cases]


@pytest.fixture
def dialled(monkeypatch, serve):
    """Notes what the broker would dial, and connects to a server of the test's instead."""
    server, noted, connect = serve(), [], dial._connect_one
    server.routes["/"] = b"hello"

    def redirected(address, port, opener):
        noted.append((address, port))
        return connect("127.0.0.1", server.port, opener)

    monkeypatch.setattr(dial, "_connect_one", redirected)
    monkeypatch.setattr(routes, "is_local", "11.0.0.1".__eq__)
    return noted


@pytest.mark.parametrize("late", [False, True])
def test_a_jail_reaches_public_hosts_and_no_others(jail, host_names, dialled, late):
    host_names.update({"far.test": ["12.0.0.1"], "own.test": ["11.0.0.1"], "near.test": ["127.0.0.1"]})
    box = jail(resolve={}, allow_hosts=[] if late else ["*"])
    if late:
        box.allow("*")
    result = box.run("for h in far.test own.test near.test far.test:22; do curl -fs http://$h/; done")
    assert (result.stdout, dialled) == ("hello", [("12.0.0.1", 80)])
    assert [denial.target for denial in result.denials] == ["own.test:80", "near.test:80", "far.test:22"]
    box.allow("own.test")
    assert box.run("curl -fs http://own.test/").stdout == "hello"


def test_the_flag_and_a_policy_file(tmp_path):
    (tmp_path / "policy.toml").write_text('allow_hosts = ["*"]\n')
    for options in (["--allow-host", "*"], ["--policy", str(tmp_path / "policy.toml")]):
        command = [sys.executable, "-m", "jailer", "run", *options, "--", "getent", "ahostsv4", "any.test"]
        assert subprocess.check_output(command, text=True).startswith("127.64.0.2")


def test_behind_a_proxy_it_is_a_grave_risk(jail, serve, host_names, monkeypatch):
    def found():
        return [(risk.name, risk.grave) for risk in find_risks(Policy(allow_hosts=["*"]))]

    assert found() == [("open_wildcard", False)]
    proxy = serve(Proxy)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
    host_names["127.0.0.1"] = ["127.0.0.1"]
    assert found() == [("any_host_proxy", True), ("open_wildcard", False)]
    plain = jail(resolve={})
    for attempt in (lambda host: jailer.run("true", allow_hosts=[host]), plain.allow, jail().allow):
        with pytest.raises(PolicyError, match='add "any_host_proxy" to allow_risks'):
            attempt("*")
    assert plain.enforced["network"] == "loopback only"
    assert jailer.run("curl -fs http://far.test/", allow_hosts=["*"], allow_risks=["any_host_proxy"]).ok
    assert [seen.target for seen in proxy.seen] == ["http://far.test/"]
    monkeypatch.setenv("no_proxy", "*")
    assert found() == [("open_wildcard", False)]
