"""What the record keeps of a workspace's changes."""

from __future__ import annotations

import itertools

from .._base.units import KIB, MIB
from .._workspace.changes import Changes
from .._workspace.diff import patch
from .masks import Mask

MAX_PATHS = 1000
MAX_DIFF = 256 * KIB
_MAX_FILE, _MAX_READ = MIB, 16 * MIB
_BINARY = "\nGIT binary patch\n"


def describe(changes: Changes, mask: Mask, leaked: set[str]) -> dict[str, object]:
    """The fields of the "changes" event. The kinds of credential in the diff are added to `leaked`."""
    lists = changes._lists()
    pieces, left_out = [], []
    room, unread = MAX_DIFF, _MAX_READ
    for change in changes._shown():
        size = max(state.size if state else 0 for state in (change.old, change.new))
        if size > min(_MAX_FILE, unread):
            left_out.append(change.path)
            continue
        unread -= size + KIB
        # A binary patch is the file compressed, in which no credential could be masked.
        text, binary, _ = patch([change]).partition(_BINARY)
        text = mask.text(f"{text}\nBinary files differ\n" if binary else text, leaked)
        if len(text) <= room:
            pieces.append(text)
            room -= len(text)
        else:
            left_out.append(change.path)
    lists["not_in_diff"] = left_out
    return {
        **{name: paths[:MAX_PATHS] for name, paths in lists.items()},
        "refs": dict(itertools.islice(changes.refs.items(), MAX_PATHS)),
        "counts": {name: len(items) for name, items in [*lists.items(), ("refs", changes.refs)]},
        "diff": "".join(pieces),
    }
