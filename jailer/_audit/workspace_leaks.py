"""Finding credentials in a workspace's changes, one file at a time and without building their patch."""

from __future__ import annotations

from .._base.units import MIB
from .._workspace.changes import Changes
from .._workspace.diff import patch, text_of
from .._workspace.state import State
from .leaks import Leak, find_leaks

_MAX_COMPARED = MIB


def leaks_in(changes: Changes, known: frozenset[str] = frozenset(), *, shapes: bool = True) -> list[Leak]:
    """One Leak for each kind of credential in `diff()`, and one for each in `log()`."""
    searched: dict[str, set[Leak] | None] = {}  # by digest, since hard links cost a jail nothing
    compared: set[tuple[str, str]] = set()

    def search(text: str) -> set[Leak]:
        return set(find_leaks(text, "diff", known, shapes=shapes))

    def in_content(state: State | None) -> set[Leak] | None:
        if state is None or state.kind == "folder":
            return set()
        if state.digest not in searched:
            text = text_of(state)
            searched[state.digest] = None if text is None else search(text)
        return searched[state.digest]

    found = search("\n".join(change.path for change in changes._shown()))
    for change in changes._shown():
        old, new = change.old, change.new
        if (after := in_content(new)) is None:  # a binary patch is compressed, so nothing shows in it
            continue
        before = in_content(old) or set()
        found |= before ^ after
        # A credential that both sides hold is in the patch only if the edit is near it.
        if old and new and (unsure := (before & after) - found) and old.digest != new.digest:
            if max(old.size, new.size) > _MAX_COMPARED:
                found |= unsure
            elif (old.digest, new.digest) not in compared:
                compared.add((old.digest, new.digest))
                found |= search(patch([change]))
    return [*sorted(found), *find_leaks(changes.log(), "log", known, shapes=shapes)]
