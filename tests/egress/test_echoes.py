"""A secret is masked, and reported as a leak, however it is escaped and wherever a stream is cut."""

import base64
import html
import json
import random
from urllib.parse import quote, quote_plus

import pytest

import jailer
from jailer._audit import masks
from jailer._audit.leaks import find_leaks
from jailer._egress.masking import Mask, spellings

VALUES = ["tok&en<1>/+='x\"", "pass word+é😀&z", r"a%41\\b&amp;\u0041/z", "0123456789abcdef"]


def each(form):
    return lambda text: "".join(form % ord(c) if c.isascii() else c for c in text)


def go_json(text):
    return "".join(
        f"\\u{ord(c):04x}" if c in "&<>" else c for c in json.dumps(text, ensure_ascii=False)[1:-1]
    )


def mixed(text):
    chance = random.Random(1)
    forms = [each(form) for form in (r"\u%04x", r"\u%04X", "%%%02x", "&#%d;", "&#X%X;", "&#%04d;")]
    return "".join(c if c.isalnum() and chance.random() < 0.5 else chance.choice(forms)(c) for c in text)


ENCODINGS = {
    "Go": go_json,
    "PHP": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "a header in JSON": lambda text: json.dumps(text.encode().decode("latin-1"))[1:-1],
    "upper case": each(r"\u%04X"),
    "repr": lambda text: repr(text.encode())[2:-1],
    "ascii": lambda text: ascii(text)[1:-1] if text.isascii() else each(r"\U%08x")(text),
    "octal": lambda text: "".join(f"\\{byte:03o}" for byte in text.encode()),
    "URL": quote,
    "lower-case URL": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "form": quote_plus,
    "HTML": html.escape,
    "named entities": lambda text: html.escape(text).replace("/", "&sol;").replace("é", "&eacute;"),
    "mixed": mixed,
    "JSON twice": lambda text: go_json(go_json(text)),
    "URL twice": lambda text: quote(quote(text)),
    "URL in HTML in JSON": lambda text: go_json(html.escape(quote(text, safe="&<>"))),
    "hex": lambda text: text.encode().hex().upper(),
    "Base64 for URLs": lambda text: base64.urlsafe_b64encode(text.encode()).decode().rstrip("="),
    "escaped Base64": lambda text: mixed(base64.b64encode(text.encode()).decode().rstrip("=")),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_echo_is_masked_and_reported_wherever_it_is_cut(name):
    for value in VALUES:
        echo, forms = ENCODINGS[name](value).encode(), spellings(value)
        before, after = b'{"a": "50%25 \\"&amp; ', b' &lt;"}\n'
        data, expected = before + echo + after, before + b"*" * len(echo) + after
        assert Mask(forms).whole(data) == expected
        assert [leak.kind for leak in find_leaks(data, "stdout", frozenset({value}))] == ["secret"]
        record = masks.Mask(frozenset({value}))
        cuts = [[data[:cut], data[cut:]] for cut in range(0, len(data), 7)]
        for pieces in [*cuts, [bytes([byte]) for byte in data]]:
            mask, stream = Mask(forms), masks.StreamMask()
            assert b"".join(map(mask.feed, pieces)) == expected
            assert (
                b"".join(stream.feed(record, piece) for piece in pieces)
                == before + b"[masked secret]" + after
            )


def test_random_escapes_pass_unchanged():
    chance, forms = random.Random(1), spellings(VALUES[0])
    parts = [
        *rb"\ \u \ud83d \ude00 \u{ } \U00 \x % & &# &#x ; 99999999 110000 d8 00 26 amp tok".split(),
        b"\xff",
    ]
    for _ in range(1000):
        pieces, mask = chance.choices(parts, k=12), Mask(forms)
        assert b"".join(map(mask.feed, pieces)) + mask.flush() == b"".join(pieces)


@pytest.mark.parametrize("unit", [b"\\", b"%25", b"&amp;", b"&#", rb"tok\u0026en"])
def test_a_flood_of_escapes_is_searched_to_its_end_and_little_is_held_back(unit):
    mask, piece, passed = Mask(spellings(VALUES[0])), unit * (65536 // len(unit)), 0
    for number in range(1, 11):
        passed += len(mask.feed(piece))
        assert passed > number * len(piece) - 48 * len(VALUES[0])
    echo = go_json(VALUES[0]).encode()
    assert mask.feed(piece * 10 + b" " + echo + b"\n").endswith(b" " + b"*" * len(echo) + b"\n")


def test_an_echo_on_the_border_of_two_windows_is_found():
    echo = mixed(VALUES[0]).encode()
    for before in (1, 7, len(echo) - 1):
        assert Mask(spellings(VALUES[0])).whole(b" " * (128 * 1024 - before) + echo).strip() == b"*" * len(
            echo
        )


def test_through_a_jail(jail, serve, tmp_path):
    server, echo = serve(tls=True), go_json(VALUES[0])

    def in_pieces(handler):
        handler.start(Transfer_Encoding="chunked", X_Echo=echo)
        for byte in f'{{"key": "{echo}"}}'.encode():
            handler.chunk(bytes([byte]))
        handler.chunk(b"")

    server.routes["/"] = in_pieces
    secrets = {"KEY": jailer.Secret(VALUES[0], hosts=["good.test"])}
    with jail(allow_hosts=[server.entry()], secrets=secrets, audit=tmp_path) as box:
        result = box.run(f"curl -sS -D /dev/stderr {server.url()}")
        assert (json.loads(result.stdout), result.leaks) == ({"key": "*" * len(echo)}, [])
        assert f"X-Echo: {'*' * len(echo)}" in result.stderr
        assert [leak[:2] for leak in box.run(["cat"], input=echo).leaks] == [("secret", "stdout")]
    (record,) = tmp_path.iterdir()
    assert "[masked secret]" in record.read_text() and "u0026en" not in record.read_text()
