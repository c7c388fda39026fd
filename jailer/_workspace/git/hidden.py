"""Tells git in a jail that hidden files are absent on purpose, so that a commit does not delete them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from ..content import Spool
from ..cursor import Cursor, join
from ..hiding import Hiding
from ..state import State, read_host
from .command import Format, GitError, Scratch
from .directories import GitDir
from .files import own_settings
from .index import tracked_paths
from .names import INDEX
from .pointers import named_in
from .writing import skip_worktree


def with_hidden_skipped(
    root: str, git_dir: GitDir, files: Mapping[str, State], hiding: Hiding, spool: Spool
) -> dict[str, State]:
    """A git directory's `files`, with the skip-worktree bit on each hidden path in the index.

    If the host's git cannot do that, it cannot take the jail's commits either.
    """
    tree, files = git_dir.tree, dict(files)
    indexes = {name: state for name, state in files.items() if INDEX.fullmatch(name)}
    if tree is None or "index" not in indexes or not hiding.paths:
        return files
    common = named_in(git_dir.host, "commondir") or git_dir.host
    with suppress(GitError, ValueError), Scratch(root) as scratch:
        format = Format(Format.of(own_settings(common)).objects)
        tracked = (tracked_paths(state.data(), len(format.null_id) // 2) for state in indexes.values())
        if not any(hiding.was_hidden(join(tree, path.rstrip("/"))) for paths in tracked for path in paths):
            return files
        git = scratch.repository(format, indexes, f"{common}/objects", {"core.splitindex": "false"})
        rows = (row.split("\t", 1) for row in git.lines("ls-files", "--stage", "-z", end="\0"))
        merged = (path for fields, path in rows if fields.endswith(" 0"))
        skip_worktree(git, [path for path in merged if hiding.was_hidden(join(tree, path))])
        with Cursor.at(git.folder) as cursor:
            if state := read_host(cursor, "index", spool):
                files["index"] = state._replace(mode=files["index"].mode, mtime_ns=files["index"].mtime_ns)
    return files
