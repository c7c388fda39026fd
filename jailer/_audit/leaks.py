"""Finding credentials in bytes: values that jailer was given, and the shapes of common tokens. No I/O."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._base.exports import public

if TYPE_CHECKING:
    import re

    from .._egress.masking import Search

LONGEST_SHAPE = 16 * 1024
KEY_START, KEY_END = b"-----BEGIN", b"-----END"
_REPLACE = "the real value of a secret reached the jail: replace that secret"
_REVOKE = "this looks like a credential: if it is real, revoke it and do not pass it on"

# (kind, a text that every match holds, pattern). A pattern runs only where its text occurs, and its group,
# if it has one, is the part to mask. Repeats are bounded, and no long one is tried again from inside itself,
# so a search takes linear time. Only a private key may hold white space: StreamMask relies on that.
_SHAPES = (
    ("github_token", b"gh", rb"gh[pousr]_[A-Za-z0-9]{36,255}"),
    ("github_token", b"github_pat_", rb"github_pat_\w{50,255}"),
    ("github_token", b"ghs_", rb"ghs_[0-9]{1,20}_[\w.-]{36,4096}"),  # an app's id and a JWT
    ("gitlab_token", b"glpat-", rb"glpat-[\w.-]{20,1024}"),
    (
        "gitlab_token",
        b"gl",
        rb"gl(?<![a-z]gl)(?:oas|dt|rtr?|cbt|ptt|ft|imt|agent|wt|soat|ffct)-[\w.-]{20,4096}",
    ),
    ("aws_access_key", b"IA", rb"A[BKS]IA(?<![A-Z0-9]{5})[A-Z2-7]{16}(?![A-Za-z0-9])"),
    ("aws_access_key", b"ABSK", rb"ABSK(?<![A-Za-z0-9+/]{5})[A-Za-z0-9+/]{100,512}+={0,2}"),  # for Bedrock
    ("aws_access_key", b"bedrock-api-key-", rb"bedrock-api-key-[A-Za-z0-9+/]{64,8192}+={0,2}"),
    ("google_api_key", b"AIza", rb"AIza[\w-]{35}(?![\w-])"),
    ("slack_token", b"xox", rb"xox[abceprs]-[0-9][A-Za-z0-9-]{20,1024}"),
    ("slack_token", b"xapp-", rb"xapp-[0-9][A-Za-z0-9-]{20,1024}"),
    ("slack_token", b"xwfp-", rb"xwfp-[A-Za-z0-9-]{20,1024}"),
    ("stripe_key", b"k_live_", rb"[sr]k_live_[A-Za-z0-9]{20,255}"),
    ("stripe_key", b"sk_org_", rb"sk_org_(?:live_)?[A-Za-z0-9]{20,255}"),
    ("stripe_key", b"whsec_", rb"whsec_[A-Za-z0-9+/]{32,255}"),
    ("anthropic_key", b"sk-ant-", rb"sk-ant-[a-z]{3,8}[0-9]{2}-[\w-]{32,255}"),
    ("openai_key", b"sk-", rb"sk-(?:(?:proj|svcacct|admin)-[\w-]{64,255}|(?<![a-z]sk-)[A-Za-z0-9]{48}\b)"),
    ("huggingface_token", b"hf_", rb"hf_[A-Za-z0-9]{34}\b"),
    ("npm_token", b"npm_", rb"npm_[A-Za-z0-9]{36}\b"),
    ("pypi_token", b"pypi-AgE", rb"pypi-AgE[\w-]{50,1024}"),
    ("jwt", b".eyJ", rb"eyJ(?:(?!eyJ)[\w-]){8,4096}+\.eyJ[\w-]{8,8192}+\.[\w-]{8,2048}"),
    (
        "url_password",
        b"://",
        rb"""://[^\s:/@"]{0,128}+:(?![$*{<\[]|jailer-placeholder-)([^\s/@"]{3,256}+)@""",
    ),
    (
        "private_key",
        KEY_START,
        rb"(?s)-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        rb"(?=(?:(?!-----).){0,200}?[A-Za-z0-9+/]{40})((?:(?!-----).){1,16000}+)",
    ),
)


@public
class Leak(NamedTuple):
    """A credential that came out of a jail. It never holds the value."""

    kind: str  # "secret" for a value of the policy's secrets, else a shape such as "github_token"
    where: str  # such as "stdout" or "diff"
    hint: str


class Span(NamedTuple):
    """Where a secret lies in a text."""

    start: int
    end: int
    kind: str


def find_leaks(
    text: str | bytes, where: str, known: frozenset[str] = frozenset(), *, shapes: bool = True
) -> list[Leak]:
    """One Leak for each kind of credential in `text`."""
    data = to_bytes(text)
    kinds = ["secret"] if known and any(search_for(spellings(known)).matches(data)) else []
    if shapes:
        kinds += [kind for kind, mark, pattern in _SHAPES if mark in data and _compiled(pattern).search(data)]
    return [Leak(kind, where, _REPLACE if kind == "secret" else _REVOKE) for kind in dict.fromkeys(kinds)]


def shape_spans(data: bytes) -> Iterator[Span]:
    for kind, mark, pattern in _SHAPES:
        if data.find(mark) >= 0:
            for match in _compiled(pattern).finditer(data):
                yield Span(*match.span(match.lastindex or 0), kind)


def spellings(values: Iterable[str]) -> set[bytes]:
    """Each value as it is and, unless it is short, in hex and anywhere inside Base64."""
    found = set()
    for value in filter(None, values):
        from .._egress import masking

        raw = to_bytes(value)
        found |= masking.spellings(value) if len(raw) >= masking.SHORTEST_ENCODED else {raw}
    return found


def search_for(known: Collection[bytes]) -> Search:
    from .._egress.masking import Search

    return Search(known)


def to_bytes(text: str | bytes) -> bytes:
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


@functools.cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    import re

    return re.compile(pattern)
