"""What a jail did to its workspace."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from .._policy.errors import PolicyError
from .._policy.wording import show

if TYPE_CHECKING:
    from weakref import ReferenceType

    from .baseline import Baseline
    from .state import Change

_PATHS_NAMED = 8
_WHY_HELD = "git's hooks and settings, hidden paths and special files stay as the host has them"


class Changes:
    """The files that a jail added, modified and deleted. It is immutable, and outlives the jail.

    Paths are relative to the workspace. A folder is listed only when nothing beneath it tells of it: when it
    is empty, or its mode or kind changed.
    """

    __slots__ = ("_baseline", "_held", "_items", "_listed", "_root")

    _root: str
    _items: tuple[Change, ...]
    _held: frozenset[str]
    _listed: tuple[tuple[str, str], ...]
    _baseline: ReferenceType[Baseline] | None

    def __init__(
        self,
        _root: str,
        _items: Iterable[Change],
        _held: Iterable[str],
        _baseline: ReferenceType[Baseline] | None = None,
    ) -> None:
        items = tuple(_items)
        held = frozenset(_held)
        values = (_baseline, held, items, _listing(items, held), _root)
        for name, value in zip(self.__slots__, values, strict=True):
            object.__setattr__(self, name, value)

    @property
    def added(self) -> list[str]:
        return [path for path, how in self._listed if how == "added"]

    @property
    def modified(self) -> list[str]:
        return [path for path, how in self._listed if how == "modified"]

    @property
    def deleted(self) -> list[str]:
        return [path for path, how in self._listed if how == "deleted"]

    @property
    def held_back(self) -> list[str]:
        """The paths, among the other three lists, that `apply()` and `diff()` leave out."""
        return [path for path, _ in self._listed if path in self._held]

    def diff(self) -> str:
        """A patch for `git apply`, without held-back paths and without what is inside `.git`."""
        from .diff import patch
        from .gitguard import in_git

        return patch(c for c in self._items if c.path not in self._held and not in_git(c.path))

    def apply(self, paths: Iterable[str | os.PathLike[str]] | None = None) -> None:
        """Write the changes to the host's folder: all of them, or those at and beneath `paths`.

        Raises ConflictError, before any write, if the host changed one of them meanwhile, and PolicyError
        while a sandbox has an overlay on the folder. A warning names what is held back.
        """
        from .apply import apply
        from .state import key

        chosen = list(self._items) if paths is None else self._select(paths)
        if held := {change.path for change in chosen} & self._held:
            named = [path for path in self.held_back if path in held] or sorted(held)
            warnings.warn(f"apply() holds back {_named(named)}: {_WHY_HELD}", stacklevel=2)
        work = [change for change in chosen if change.path not in held]
        apply(self._root, work)
        # A sandbox on a copy may still be running, and must not take these writes for someone else's.
        if self._baseline is not None and (baseline := self._baseline()) is not None:
            for change in work:
                baseline.rebase(change.path, key(change.new))

    def _select(self, paths: Iterable[str | os.PathLike[str]]) -> list[Change]:
        from .cursor import parents
        from .state import is_folder

        if isinstance(paths, str | bytes | os.PathLike):
            raise PolicyError(f"paths must be a list of paths, not the one path {show(paths)}")
        wanted = {os.path.normpath(path).removeprefix(os.path.join(self._root, "")) for path in paths}
        if "." in wanted or self._root in wanted:
            return list(self._items)
        chosen, used = set(), set()
        for change in self._items:
            if matched := wanted.intersection([change.path, *parents(change.path)]):
                chosen.add(change.path)
                used |= matched
        if unused := wanted - used:
            raise PolicyError(f"nothing was applied, because there is no change at {_named(sorted(unused))}")
        # New folders come with what is in them, and a removed one goes with the last of its content.
        above = {parent for path in chosen for parent in parents(path)}
        needed: set[str] = set()
        for path, _, old, new in reversed(self._items):
            emptied = new is None and path not in needed
            if path in above and (emptied or (is_folder(new) and not is_folder(old))):
                chosen.add(path)
            if path not in chosen:
                needed.update(parents(path))
        return [change for change in self._items if change.path in chosen]

    def _summary(self) -> str:
        """A few lines for a person, safe to print on a terminal."""
        from .gitguard import in_git

        lines = []
        for how in ("added", "modified", "deleted"):
            if paths := [path for path, kind in self._listed if kind == how and not in_git(path)]:
                lines.append(f"{len(paths)} {how}: {_named(paths)}")
        if inside := sum(in_git(path) for path, _ in self._listed):
            lines.append(f"{inside} changed inside .git")
        if held := self.held_back:
            lines.append(f"{len(held)} held back: {_named(held)}")
        return "\n".join(lines) or "no changes"

    def _to_dict(self) -> dict[str, list[str]]:
        return {name: getattr(self, name) for name in ("added", "modified", "deleted", "held_back")}

    def __bool__(self) -> bool:
        return bool(self._items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Changes):
            return NotImplemented
        return (self._root, self._items, self._held) == (other._root, other._items, other._held)

    def __hash__(self) -> int:
        return hash((self._root, self._listed))

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(paths)} {name}" for name, paths in self._to_dict().items())
        return f"<Changes in {self._root!r}: {counts}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Changes, (self._root, self._items, self._held)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Changes is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("Changes is immutable")


def _listing(items: tuple[Change, ...], held: frozenset[str]) -> tuple[tuple[str, str], ...]:
    """(path, "added" | "modified" | "deleted"), sorted."""
    with_content = {(change.path.rpartition("/")[0], change.path in held) for change in items}
    listed = []
    for path, base, old, new in items:
        how = "deleted" if new is None else "modified" if base and old else "added"
        only_folder = all(state.kind == "folder" for state in (old, new) if state)
        told = (path, True) in with_content or (path not in held and (path, False) in with_content)
        if how == "modified" or not (only_folder and told):
            listed.append((path, how))
    return tuple(sorted(listed))


def _named(paths: list[str]) -> str:
    shown = ", ".join(
        path if path.isprintable() and len(path) < 80 else show(path) for path in paths[:_PATHS_NAMED]
    )
    return shown if len(paths) <= _PATHS_NAMED else f"{shown} and {len(paths) - _PATHS_NAMED} more"
