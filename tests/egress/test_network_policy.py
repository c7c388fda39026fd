"""Rule, Secret, and the converters of allow_hosts, resolve and secrets."""

import copy
import json
import pickle
import random
import tomllib

import pytest

from jailer._base.errors import PolicyError
from jailer._policy import network
from jailer._policy.converters import to_plain
from jailer._policy.network import Rule, Secret
from jailer._policy.values import Origin

VALUE = "hunter2-value"


def convert(field, value):
    return getattr(network, field)(value, Origin(field, None))


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ("Good.TEST.", ("good.test", (80, 443), None, None)),
        ("*.good.test:8443", ("*.good.test", (8443,), None, None)),
        ("good.test/", ("good.test", (80, 443), None, None)),
        ("Bücher.test", ("xn--bcher-kva.test", (80, 443), None, None)),
        ("HEAD,GET good.test:1/a/*", ("good.test", (1,), ("GET", "HEAD"), ("/a/*",))),
        (
            {"host": "good.test", "ports": [2, 1, 2], "methods": ["get"]},
            ("good.test", (1, 2), ("GET",), None),
        ),
    ],
)
def test_spellings_of_a_rule(given, fields):
    (rule,) = convert("allow_hosts", [given, given])
    assert (rule.host, rule.ports, rule.methods, rule.paths) == fields
    plain = json.loads(json.dumps(rule._to_plain()))
    assert {rule, *convert("allow_hosts", [plain]), pickle.loads(pickle.dumps(rule)), eval(repr(rule))} == {
        rule
    }


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *(
            (name, "no host name")
            for name in ["", "*.", "**", "a*.test", "a.*.test", "a..test", "a.test..", " a.test"]
        ),
        *((name, "no host name") for name in ["a\0.test", "a.test b.test", "a" * 64 + ".test", "faß.test"]),
        *(
            (name, "is an address")
            for name in ["127.0.0.1", "127.1:80", "0x7f000001", "2130706433", "[::1]:80"]
        ),
        *((name, "a port is") for name in ["a.test:0", "a.test:65536", "a.test:", "a.test:http"]),
        ("https://a.test", "not a URL"),
        ("localhost:8000", "the jail itself"),
        ({"host": "a.test", "port": 1}, "did you mean 'ports'"),
        ({"host": "a.test:1", "ports": [1]}, "keep one"),
        ({"host": "a.test", "methods": "GET"}, "must be a list"),
        ({"host": "a.test", "methods": []}, "is empty"),
        ({"host": "a.test", "ports": range(1, 100)}, "at most 64"),
        ({"host": "a.test", "paths": ["a"]}, "starts with"),
        ({"host": "a.test", "paths": ["/a/%2e%2e/b"]}, "holds no"),
        ({"ports": [1]}, "needs a host"),
        (7, "host name or a Rule"),
    ],
)
def test_bad_rules(given, words):
    with pytest.raises(PolicyError, match=f"^allow_hosts: .*{words}"):
        convert("allow_hosts", [given])


def test_resolve():
    table = convert("resolve", {"A.test.": "127.0.0.1", "b.test": "0::1"})
    assert to_plain(table) == {"a.test": "127.0.0.1", "b.test": "::1"}
    assert {table, convert("resolve", ["b.test:[::1]", "a.test=127.0.0.1"]), convert("resolve", table)} == {
        table
    }


@pytest.mark.parametrize(
    "given",
    [
        {"a.test": "b.test"},
        {"a.test": 1},
        {"*.a.test": "::1"},
        {"a.test:80": "::1"},
        tomllib.loads('a.test = "::1"'),
        ["a.test=::1", "a.test=::2"],
        ["a.test"],
        "a.test=::1",
    ],
)
def test_bad_resolve(given):
    with pytest.raises(PolicyError, match=r"^resolve: "):
        convert("resolve", given)


@pytest.mark.parametrize("value", [VALUE, lambda: VALUE])
def test_a_secret_shows_its_value_nowhere(value):
    secret = Secret(value, hosts=["Good.test"])
    table = convert("secrets", {"KEY": secret})
    assert VALUE not in f"{table!r} {secret} {secret._source!r}"
    assert to_plain(table) == {"KEY": {"hosts": ["good.test"]}}
    assert {table, copy.deepcopy(table), convert("secrets", {"KEY": Secret(value, hosts=["good.test"])})} == {
        table
    }
    assert secret != Secret("another", hosts=["good.test"])
    with pytest.raises(PolicyError, match="never pickled"):
        pickle.dumps(table)
    with pytest.raises(AttributeError):
        secret.hosts = ("other.test",)


def test_secrets_from_a_file_and_from_flags():
    table = convert("secrets", tomllib.loads('KEY = { env = "KEY", hosts = ["a.test", "*.b.test:1"] }'))
    others = [["KEY@a.test,*.b.test:1"], ["KEY@a.test", "KEY@*.b.test:1"], to_plain(table)]
    assert {pickle.loads(pickle.dumps(table)), *(convert("secrets", other) for other in others)} == {table}
    places = [("a.test", 9), ("x.b.test", 1), ("x.b.test", 2), ("b.test", 1), ("x.a.test", 9)]
    assert [table["KEY"]._covers(*place) for place in places] == [True, True, False, False, False]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: convert("secrets", {"KEY": VALUE}),
        lambda: convert("secrets", {"KEY": {"value": VALUE, "hosts": ["a.test"]}}),
        lambda: convert("secrets", {"KEY": {"env": VALUE, "hosts": ["a.test"]}}),
        lambda: convert("secrets", {VALUE: Secret("x", hosts=["a.test"])}),
        lambda: convert("secrets", [f"KEY={VALUE}"]),
        lambda: convert("secrets", [f"KEY={VALUE}@a.test"]),
        lambda: convert("secrets", VALUE),
        lambda: convert("allow_hosts", [f"https://me:{VALUE}@a.test"]),
        lambda: Secret(f"{VALUE}\nmore", hosts=["a.test"]),
        lambda: Secret(VALUE.encode(), hosts=["a.test"]),
        lambda: Secret(VALUE, hosts=[]),
        lambda: Secret(VALUE, hosts="a.test"),
    ],
)
def test_errors_do_not_quote_a_value(mistake):
    with pytest.raises(PolicyError) as caught:
        mistake()
    assert VALUE not in str(caught.value)


def test_fuzzed_entries_give_a_policy_error_or_a_value_that_converts_to_itself():
    chance, accepted = random.Random(1), 0
    pieces = ["a", "B", "test", "GET ", "80", "::1", "0x", "\ud800", "xn--", *".*:/,@= \0%é[]²"]
    for _ in range(20_000):
        field = chance.choice(["allow_hosts", "resolve", "secrets"])
        try:
            value = convert(field, ["".join(chance.choices(pieces, k=chance.randint(1, 6)))])
        except PolicyError:
            continue
        plain = [value[0]._to_plain()] if field == "allow_hosts" else to_plain(value)
        assert convert(field, plain) == value
        accepted += 1
    assert accepted > 100


def test_a_rule_is_frozen():
    with pytest.raises(AttributeError):
        Rule("a.test").host = "b.test"
