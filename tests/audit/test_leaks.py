import base64
import json
import random
import string
from urllib.parse import quote

import pytest

from jailer._audit import leaks
from jailer._audit.leaks import find_leaks
from jailer._audit.masks import Mask, StreamMask

VALUE = 'an odd/"valué" 42'


def test_each_shape_is_reported_without_its_value(tokens):
    assert set(tokens) == {kind for kind, _, _ in leaks._SHAPES}
    for kind, (token, body) in tokens.items():
        for text in (token, f"X={token}\n".encode(), f"\x1b[1m {token}\x1b[0m"):
            (leak,) = find_leaks(text, "stdout")
            assert (leak.kind, leak.where) == (kind, "stdout")
            assert body not in repr(leak)
        assert find_leaks(token, "stdout", shapes=False) == []


@pytest.mark.parametrize(
    ("kind", "starts", "length"),
    [
        ("gitlab_token", "gloas- gldt- glrt- glrt-t1_ glrtr- glcbt-64_ glptt- glft- glimt-", 20),
        ("gitlab_token", "glagent- glwt- glsoat- glffct- company-glpat-", 20),
        ("slack_token", "xapp-1-A0-1- xwfp- xoxe.xoxp-1- xoxe-1- xoxc-1-", 64),
        ("aws_access_key", "ABSK bedrock-api-key-", 128),
        ("github_token", "ghs_12345_a.b.", 500),
        ("stripe_key", "sk_org_ whsec_", 32),
    ],
)
def test_each_prefix_of_a_vendor_is_found_and_masked_to_its_end(kind, starts, length):
    body = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=length))
    for start in starts.split():
        assert [leak.kind for leak in find_leaks(f"KEY={start}{body}\n", "stdout")] == [kind]
        assert Mask().text(f"KEY={start}{body} next").endswith(f"[masked {kind}] next")


@pytest.mark.parametrize(
    "text",
    [
        "commit 3214239aa1b2c3d4e5f60718293a4b5c6d7e8f90",
        "task-" + "a" * 48,
        "https://example.com:8443/a@b git@example.com:x.git",
        "postgres://user:${PASSWORD}@db.test",
        "npm_config_update_notifier=false hf_hub_download",
        'if line == "-----BEGIN PRIVATE' + ' KEY-----":\n    pass',
        "xapp-status-applet-for-the-panel libxapp-gtk3-module",
        "an image: " + "QUJD" * 9 + "ABSK" + "QUJD" * 99,
        "lone \udcff surrogate",
    ],
)
def test_ordinary_text_is_no_leak(text):
    assert find_leaks(text, "stdout", frozenset({VALUE, ""})) == []


def test_a_known_value_is_found_in_its_common_encodings():
    raw = VALUE.encode()
    texts = [VALUE, json.dumps(VALUE), quote(VALUE), raw.hex()]
    texts += [base64.b64encode(b"user:"[:n] + raw + b"\n") for n in range(3)]
    for text in texts:
        assert [leak.kind for leak in find_leaks(text, "diff", frozenset({VALUE}), shapes=False)] == [
            "secret"
        ]


@pytest.mark.parametrize(
    "unit",
    [" ABSK", "glrt ", "ghs_1", "eyJ", ".eyJ", "://a:", "sk-", "AKIA", "-----BEGIN PRIVATE" + " KEY-----"],
)
def test_a_flood_of_near_matches_is_searched_to_its_end(unit, tokens):
    text = unit * (2_000_000 // len(unit)) + " .eyJ " + tokens["npm_token"][0]  # hours, if quadratic
    assert [leak.kind for leak in find_leaks(text, "stdout")] == ["npm_token"]


def streamed(mask, chunks):
    stream = StreamMask()
    return b"".join(stream.feed(mask, chunk) for chunk in chunks) + stream.feed(mask, b"", last=True)


def test_a_stream_is_masked_alike_wherever_it_is_cut(tokens):
    mask = Mask(frozenset({VALUE}))
    for token, body in [*tokens.values(), (VALUE, VALUE)]:
        text = f"before {token} after\n"
        expected, data = mask.text(text), text.encode()
        assert body not in expected
        assert expected.startswith("before ") and expected.endswith(" after\n")
        for cut in range(len(data)):
            assert streamed(mask, [data[:cut], data[cut:]]).decode() == expected


def test_random_streams_lose_no_text_and_show_no_credential(tokens):
    chance, mask = random.Random(1), Mask(frozenset({VALUE, "42 overlaps"}))
    words = [token for token, _ in tokens.values()] + [VALUE, VALUE + " overlaps", "plain", "é", "an odd"]
    for _ in range(100):
        text = "".join(chance.choice(words) + chance.choice(" \n") for _ in range(8))
        data = text.encode()
        cuts = sorted(chance.choices(range(len(data)), k=40))
        chunks = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        masked = streamed(mask, chunks).decode()
        assert not any(body in masked for _, body in tokens.values())
        assert VALUE not in masked and "overlaps" not in masked
        assert masked.count("plain") == text.count("plain")


def test_a_stream_holds_back_only_its_last_word_and_never_much():
    stream = StreamMask()
    assert stream.feed(Mask(), b"one\ntwo thr") == b"one\ntwo "
    assert len(stream.feed(Mask(), b"e" * 100_000)) >= 100_000 - leaks.LONGEST_SHAPE
