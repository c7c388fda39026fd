"""The broker's pure functions: examples, and seeded fuzzing. Nothing here opens a connection."""

import contextlib
import fnmatch
import posixpath
import random
import re
import ssl
import struct
from urllib.parse import unquote

import h11
import pytest

from jailer._base.errors import UnsupportedError
from jailer._egress import dns, paths, requests, sniff, trust
from jailer._egress.addresses import is_public
from jailer._egress.allowlist import Allowlist
from jailer._egress.decision import Refused, printable
from jailer._egress.masking import Mask, spellings
from jailer._policy.network import Rule, normalise_name
from jailer._policy.proxies import Proxies


def mutants(seed, count=5000):
    chance = random.Random(1)
    for _ in range(count):
        data = bytearray(seed)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.choice([0, 1, 1, 1, 4, 999])] = chance.randbytes(
                chance.choice([0, 1, 1, 1, 3])
            )
        yield bytes(data)


def joined(pieces, count=10_000):
    chance = random.Random(1)
    return ("".join(chance.choices(pieces, k=chance.randint(0, 9))) for _ in range(count))


@pytest.mark.parametrize(
    "address",
    """0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.0.1 169.254.169.254 100.100.100.200 192.0.0.192
    168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 127.1 0x7f000001 2130706433 0177.0.0.1 :: ::1 fe80::1
    fe80::1%lo fd00:ec2::254 fec0::1 ff0e::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::ffff:0:a00:1
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 nonsense""".split(),  # noqa: SIM905
)
def test_addresses_that_are_refused(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_addresses_that_are_public(address):
    assert is_public(address)


def test_fuzzed_names_are_normalised_once():
    for text in joined(["a", "B", "test", "1", "\N{KELVIN SIGN}", *"..-_\0 \n*"]):
        if (name := normalise_name(text)) is not None:
            assert re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", name)
            assert normalise_name(name) == name == text.encode().lower().decode().removesuffix(".")


def query(*labels):
    return (
        struct.pack("!6H", 7, 0x100, 1, 0, 0, 0)
        + b"".join(bytes([len(x)]) + x for x in labels)
        + b"\0\0\1\0\1"
    )


def test_dns():
    parsed = dns.parse_query(query(b"Good", b"test"))
    assert (parsed.name, parsed.type) == (b"Good.test", dns.A)
    assert dns.reply(parsed, dns.NO_ERROR, "127.64.0.2").endswith(b"\0\4\x7f\x40\0\2")
    assert normalise_name(dns.parse_query(query(b"good.test")).name.decode()) is None
    assert dns.parse_query(query(*[b"a" * 63] * 4)) is None


def test_fuzzed_dns():
    parsed = [
        (packet, found) for packet in mutants(query(b"good", b"test")) if (found := dns.parse_query(packet))
    ]
    assert len(parsed) > 100
    for packet, found in parsed:
        reply = dns.reply(found, dns.NO_SUCH_NAME)
        assert reply[:2] == packet[:2] and packet[12:].startswith(reply[12:])
        assert dns.parse_query(reply) is None


def client_hello(name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    hello = outgoing.read()
    return hello[:11] + bytes(32) + hello[43:]


def test_the_server_name_is_found_however_the_hello_is_cut():
    hello = client_hello("good.test")
    in_records = b"".join(b"\x16\3\1\0\1" + bytes([byte]) for byte in hello[5:])
    assert sniff.server_name(hello) == sniff.server_name(in_records) == b"good.test"
    assert sniff.server_name(client_hello(None)) is None
    for size in range(len(hello)):
        with pytest.raises(sniff.Incomplete):
            sniff.server_name(hello[:size])


def test_in_a_fuzzed_hello_we_read_the_name_that_openssl_reads(certificate):
    context, heard, compared = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), [], 0
    context.sni_callback = lambda _, name, __: heard.append(name)
    for hello in mutants(client_hello("good.test"), 3000):
        try:
            ours = sniff.server_name(hello)
        except (ValueError, sniff.Incomplete):
            continue
        if ours is not None and normalise_name(ours.decode("latin-1")) is None:
            continue
        incoming = ssl.MemoryBIO()
        incoming.write(hello)
        with contextlib.suppress(ssl.SSLError):
            context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        if heard:
            assert heard.pop() == (ours and ours.decode())
            compared += 1
    assert compared > 100


def test_no_fuzzed_request_passes_for_another_protocol_or_gets_round_a_rule():
    allowlist, passed = Allowlist((Rule("good.test", methods=["GET"], paths=["/pub"]),)), 0
    for data in mutants(b"GET http://good.test/pub/a/../b?q HTTP/1.1\r\nHost: good.test:80\r\nA: b\r\n\r\n"):
        protocol, parser = sniff.classify(data), h11.Connection(h11.SERVER)
        parser.receive_data(data)
        try:
            if not isinstance(request := parser.next_event(), h11.Request):
                continue
            assert protocol is sniff.Protocol.HTTP
            assert {sniff.classify(data[:size]) for size in range(len(data))} == {None, protocol}
            checked = requests.check(request, "good.test", 80, allowlist, has_secret=False)
        except h11.ProtocolError:
            continue
        except Refused as refused:
            assert all(text.isprintable() and "?" not in text for text in refused.decision[1:5])
            continue
        hosts = [value.lower().strip(b".:80") for key, value in checked.headers if key.lower() == b"host"]
        assert (checked.method, (checked.path + b"/")[:5], hosts) == ("GET", b"/pub/", [b"good.test"])
        passed += 1
    assert passed > 50


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        (b"/a//b/./c/../%7Ed/", "/a/b/~d/"),
        (b"/../a/%2E%2e", "/"),
        (b"/@team%2fdemo", "/@team%2Fdemo"),
        (b"/100%/\xc3\xa9", "/100%25/%C3%A9"),
        *(
            (path, None)
            for path in [b"a", b"/a/..;/b", b"/a/..\\b", b"/a/%252e%252e/b", b"/a%00", b"/a#/../b"]
        ),
    ],
)
def test_paths(given, normal):
    assert paths.normalise(given) == normal


def test_no_reading_of_a_fuzzed_path_leaves_the_folder_that_it_matched():
    matched = 0
    for tail in joined(["/", "/", ".", "..", "a", "pub", "%2e", "%2F", "%5c", "%25", "%", "2e", "\\", ";"]):
        path = paths.normalise(f"/pub{tail}".encode())
        if path is not None and paths.matches("/pub", path):
            assert paths.normalise(path.encode()) == path
            for text in (path, unquote(path), unquote(unquote(path))):
                for reading in (text, text.replace("\\", "/"), re.sub(";[^/]*", "", text)):
                    assert (posixpath.normpath(reading) + "/").startswith("/pub/")
            matched += 1
    assert matched > 500


def test_fuzzed_patterns_agree_with_fnmatch():
    tails = list(joined(["a", "b", "/a"], 40))
    for pattern in joined(["a", "b", "*", "/a"], 300):
        for tail in tails:
            expected = any(fnmatch.fnmatchcase(f"/a{tail}", f"/a{pattern}{end}") for end in ("", "/*"))
            assert paths.matches(f"/a{pattern}", f"/a{tail}") == expected


def test_no_value_survives_in_a_fuzzed_stream():
    chance, values = random.Random(1), [b"aab", b"abab", b"bc"]
    for text in joined(["a", "b", "c", "ab", "\n"], 5000):
        data, mask = text.encode(), Mask(values)
        cuts = [0, *sorted(chance.choices(range(len(data) + 1), k=3)), len(data)]
        output = b"".join(mask.feed(data[cuts[n] : cuts[n + 1]]) for n in range(4))
        assert len(output) == len(data) or not text.endswith("\n")
        output += mask.flush()
        assert not any(value in output for value in values)
        assert all(new in (old, ord("*")) for old, new in zip(data, output, strict=True))
        assert output == data or any(value in data for value in values)


def test_spellings_of_a_value():
    assert {b'a/"b', b'a/\\"b', b'a\\/\\"b', b"a%2F%22b", b"YS8iYg"} <= spellings('a/"b')


def test_even_a_short_value_is_masked_in_its_common_spellings():
    for echo in (b'a/"b', b'a/\\"b', b'a\\/\\"b', b"a%2F%22b", b"YS8iYg"):
        assert Mask(spellings('a/"b')).whole(echo) == b"*" * len(echo)


def test_text_from_the_jail_is_made_printable():
    assert printable(b"a\x1b[0m\n\xff") == "a%1B[0m%0A%FF"
    assert len(printable(b"a" * 9999)) < 300


def test_fuzzed_proxy_variables(monkeypatch):
    usable = 0
    for text in joined(["http://", "a.test", "80", "::1", "%ff", *":@/[]é ,*."], 3000):
        monkeypatch.setenv("https_proxy", text)
        monkeypatch.setenv("no_proxy", text[::-1])
        with contextlib.suppress(UnsupportedError):
            if proxy := Proxies().choose("b.test", 443, plain_http=False):
                assert proxy.host and 0 < proxy.port < 65536
                usable += 1
    assert usable > 50


def test_only_certificates_are_taken_from_a_fuzzed_bundle(certificate, tmp_path, monkeypatch):
    key = certificate[1].with_name("ca.key").read_bytes()
    for number, text in enumerate(mutants(certificate[1].read_bytes(), 200)):
        (path := tmp_path / str(number)).write_bytes(text + key + certificate[1].read_bytes())
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        bundle = trust.jail_files(trust.Roots.find(), None)[trust.BUNDLE]
        assert bundle.endswith(certificate[1].read_bytes()) and key.splitlines()[1] not in bundle
