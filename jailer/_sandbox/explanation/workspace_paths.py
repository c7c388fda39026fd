"""Looks at the host's workspace for a hint. It follows no link, and finds nothing that is hidden."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..._base.errors import JailerError
from ..._base.names import WORKSPACE
from ..._base.paths import is_within
from ..facts import Context

if TYPE_CHECKING:
    from ..._workspace.cursor import Cursor

_T = TypeVar("_T")


def in_workspace(context: Context, word: str) -> str | None:
    """The path from the top of the host's workspace, or None if it lies outside."""
    path = os.path.normpath(os.path.join(context.cwd, word))
    for top in (context.workspace, WORKSPACE) if context.workspace else ():
        if is_within(path, top):
            return path[len(top) + 1 :]
    return None


def is_hidden(context: Context, path: str) -> bool:
    """Judged without a look at the host, so the path is taken for a file and for a folder."""
    if not context.hide:
        return False
    from ..._policy.patterns import hide_patterns
    from ..._workspace.cursor import parents

    patterns = hide_patterns(context.hide)
    return patterns.match(path, False) or any(
        patterns.match(part, True) or (part, None) in context.whiteouts for part in (path, *parents(path))
    )


def look(context: Context, path: str, find: Callable[[Cursor], _T | None]) -> _T | None:
    """What `find` learns of a path, or None if the jail may not know of that path."""
    from ..._workspace.cursor import Cursor, check_path, parents, split

    top = context.workspace
    mounts = (place for place in context.shared if place.startswith(f"{top}/"))
    try:
        check_path(path)
        if is_hidden(context, path) or any(is_within(f"{top}/{path}", place) for place in mounts):
            return None
        with Cursor.at(top) as host:
            found = find(host)
            if found is None or not context.hide:
                return found
            # A filesystem that ignores case would find a hidden file under another spelling.
            is_exact = all(split(part)[1] in host.names(split(part)[0]) for part in (path, *parents(path)))
            return found if is_exact else None
    except (OSError, JailerError):
        return None
