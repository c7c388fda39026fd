"""Reads a WWW-Authenticate header, by the grammar of RFC 9110, section 11."""

from __future__ import annotations

import re

_TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
# A value without quotes should be a token, but registries write addresses and scopes so too.
# A quote that is never closed takes the rest, so that no text is scanned twice.
_ITEM = rf'({_TOKEN})(?:[ \t]*+(=)[ \t]*+(?:"((?:[^"\\]|\\.)*+)"?|([^\s,]*+)))?'


def parse_challenges(header: str) -> dict[str, dict[str, str]]:
    """The parameters of the first challenge of each scheme. Schemes and names are in lower case."""
    challenges: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for match in re.finditer(_ITEM, header):
        name, equals, quoted, bare = match.groups()
        if equals:
            parameters.setdefault(name.lower(), bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted))
        else:
            parameters = {}
            challenges.setdefault(name.lower(), parameters)
    return challenges
