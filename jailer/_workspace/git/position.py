"""Where a repository stands: its HEAD, refs, stash and index, as git reads them from a copy of its files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from ..._base.cached import cached
from ..cursor import MAX_ENTRIES
from ..state import State
from .command import Format, Git, GitError, Scratch
from .names import INDEX, OBJECT_ID, REFS, UNFINISHED

STASH = "refs/stash"
SYMBOLIC = "ref: "  # before the name that a symbolic ref holds, where another ref holds an object's id
_EMPTY_BLOBS = (
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
)
_MAX_MARKER = 4096


class IndexEntry(NamedTuple):
    """One path's entry in git's index."""

    mode: str
    id: str
    stage: str  # "0", or "1" to "3" for the sides of a conflict
    intent_to_add: bool = False


Entries: TypeAlias = tuple[IndexEntry, ...]  # all that the index has for one path


class Position:
    """Each part is read when it is first asked for. With no HEAD among `files`, the repository is empty."""

    def __init__(
        self,
        scratch: Scratch,
        format: Format,
        files: Mapping[str, State],
        objects: Callable[[], str],
        *,
        trusted: bool = True,
    ) -> None:
        self._scratch, self._format, self.files, self._objects = scratch, format, files, objects
        self.skip_worktree: set[str] = set()  # filled with `index`
        self._list = Git.lines if trusted else Git.listing

    def _rows(self, *arguments: str, end: str = "\n") -> list[str]:
        return self._list(self.git, *arguments, end=end)

    @cached
    def git(self) -> Git:
        files = {
            name: state for name, state in self.files.items() if REFS.fullmatch(name) or INDEX.fullmatch(name)
        }
        return self._scratch.repository(self._format, files, self._objects())

    @cached
    def head(self) -> str | None:
        if "HEAD" not in self.files:
            return None
        try:
            return SYMBOLIC + self._rows("symbolic-ref", "-q", "HEAD")[0]
        except GitError:
            return self.git.lines("rev-parse", "--verify", "HEAD")[0]

    @cached
    def refs(self) -> dict[str, str]:
        if "HEAD" not in self.files:
            return {}
        rows = self._rows(
            "for-each-ref", f"--count={MAX_ENTRIES}", "--format=%(refname) %(objectname) %(symref)"
        )
        if len(rows) == MAX_ENTRIES:
            raise GitError(f"it has {MAX_ENTRIES:,} refs or more")
        fields = (row.split(" ") for row in rows)
        return {name: SYMBOLIC + target if target else id for name, id, target in fields}

    @cached
    def stash(self) -> list[str]:
        """The ids of its entries, newest first."""
        if not OBJECT_ID.fullmatch(self.refs.get(STASH, "")):
            return []
        return self._rows("rev-list", "--walk-reflogs", STASH, "--") or [self.refs[STASH]]

    @cached
    def index(self) -> dict[str, Entries]:
        if "index" not in self.files:
            return {}
        rows = self._rows("ls-files", "--stage", "-t", "-z", end="\0")
        if len(rows) > MAX_ENTRIES:
            raise GitError(f"its index has more than {MAX_ENTRIES:,} entries")
        index: dict[str, Entries] = {}
        for row in rows:
            fields, _, path = row.partition("\t")
            tag, mode, id, stage = fields.split(" ")
            index[path] = (*index.get(path, ())[:3], IndexEntry(mode, id, stage))
            if tag == "S":
                self.skip_worktree.add(path)
        empty = [
            path for path, (entry, *_) in index.items() if entry.id in _EMPTY_BLOBS and entry.stage == "0"
        ]
        if empty:  # `git add -N` leaves an empty blob, which only a diff tells from a real one
            options = ("--cached", "--ita-invisible-in-index", "--name-only", "-z")
            real = self.git.lines("diff-index", *options, self.git.empty_tree(), end="\0")
            for path in set(empty).difference(real):
                index[path] = (index[path][0]._replace(intent_to_add=True),)
        return index

    @property
    def unfinished(self) -> bool:
        """Whether a merge, rebase, cherry-pick, revert or am is under way."""
        markers = (self.files[name] for name in UNFINISHED if name in self.files)
        texts = (state.data().decode("latin-1") for state in markers if state.size < _MAX_MARKER)
        lines = (text.partition("\n")[0] for text in texts)
        return any(OBJECT_ID.fullmatch(line) or line.isdigit() for line in lines)

    def entries_of(self, commit: str) -> dict[str, Entries]:
        """The index as it would be with nothing staged over `commit`."""
        rows = (row.split("\t", 1) for row in self._rows("ls-tree", "-r", "-z", commit, end="\0"))
        fields = ((path, *about.split(" ")) for about, path in rows)
        return {path: (IndexEntry(mode, id, "0"),) for path, mode, _, id in fields}


def resolve(value: str | None, refs: Mapping[str, str]) -> str | None:
    """The id that a ref's value stands for."""
    if value and value.startswith(SYMBOLIC):
        value = refs.get(value.removeprefix(SYMBOLIC))
    return value if value and not value.startswith(SYMBOLIC) else None
