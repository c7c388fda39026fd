"""The sentences of `explain()` about failures that come from how the workspace is shared.

The jail chooses what a command says, and its model reads the hints. So no hint may depend on whether a
path that the command names exists, if that path is hidden or lies outside the workspace.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from .._base.errors import JailerError
from .._base.wording import show
from .facts import Context

_PATHS_TRIED, _LONGEST = 16, 1024
_NO_FILE = re.compile(r"No such file|ENOENT|[Cc]annot find|not found|does not exist")
_GIT_CANNOT_USE = re.compile(
    r"""^(?:error|fatal): (?:open\("(.+)"\): Permission denied|cannot hash (.+)"""
    r"""|unable to (?:index file|unlink(?: old)?) '(.+)'(?:: Device or resource busy)?)$""",
    re.MULTILINE,
)


def workspace_hints(context: Context, said: str, missing_program: str) -> Iterator[str]:
    if "not a git repository" in said.lower() and not _is_hidden(context, ".git"):
        yield from _no_repository(context.workspace)
    if context.hide and context.workspace_is_live:
        named = ("".join(groups)[:_LONGEST] for groups in _GIT_CANNOT_USE.findall(said)[:_PATHS_TRIED])
        if path := next((path for path in named if _is_hidden(context, path)), None):
            yield (
                f'Git failed on {show(path)}, which hide covers: in the modes "rw" and "ro" such a file '
                "stays in place, and cannot be read or replaced. Give git the other paths by name, or use "
                'workspace_mode="overlay" or "copy", where git leaves hidden files as they are.'
            )
    if context.on_overlay and (path := _made_on_host(context, [missing_program, *_said_missing(said)])):
        yield (
            f"The host made or changed {show(path)} after the jail started. An overlay remembers that a file "
            "was missing once the jail has looked for it, even though `ls` lists it. To pass files to a "
            'running jail, use workspace_mode="copy" and sync().'
        )


def _no_repository(workspace: str) -> Iterator[str]:
    from .._workspace.ignoring import enclosing_repository

    if os.path.isfile(f"{workspace}/.git"):
        yield (
            "The workspace is a linked worktree or a submodule, so its git directory lies elsewhere. Git "
            'works there with workspace_mode="overlay" or "copy", if the outer repository points back at the '
            "workspace and belongs to the caller."
        )
    elif not os.path.lexists(f"{workspace}/.git"):
        real = os.path.realpath(workspace)
        if top := enclosing_repository(real):
            yield (
                "The workspace is a subfolder of a repository, and the jail does not see the .git above it. "
                f"Use the repository's root as the workspace, with cwd={show(os.path.relpath(real, top))}."
            )


def _said_missing(said: str) -> list[str]:
    """What may be a path in the last few lines that speak of a missing file."""
    words = []
    for line in [line[:_LONGEST] for line in said.split("\n") if _NO_FILE.search(line)][:-5:-1]:
        words += re.findall(r"""['"`\u2018]([^'"\u2019]+)['"\u2019]""", line)
        words += [part.strip() for part in line.split(": ")[1:]]
        words += re.findall(r"open ([^\s:]+)", line)
    return words


def _made_on_host(context: Context, words: Iterable[str]) -> str | None:
    """The first word that names a visible path of the host's folder that is newer than the jail."""
    from .._workspace.cursor import Cursor, check_path, parents, split

    for word in [*dict.fromkeys(filter(None, words))][:_PATHS_TRIED]:
        path = _in_workspace(context, word)
        try:
            check_path(path)
            if _is_hidden(context, path):
                continue
            with Cursor.at(context.workspace) as host:
                status = host.stat(path)
                if status is None or status.st_ctime_ns < context.jail_started_ns:
                    continue
                # A filesystem that ignores case would find a hidden file under another spelling.
                if all(split(part)[1] in host.names(split(part)[0]) for part in (path, *parents(path))):
                    return path
        except (OSError, JailerError):
            continue
    return None


def _in_workspace(context: Context, word: str) -> str:
    """The path from the top of the workspace, or "" if it lies outside."""
    path = os.path.normpath(os.path.join(context.cwd, word))
    for top in (f"{context.workspace}/", "/workspace/"):
        if path.startswith(top):
            return path.removeprefix(top)
    return ""


def _is_hidden(context: Context, path: str) -> bool:
    """Judged without a look at the host, so the path is taken for a file and for a folder."""
    if not context.hide:
        return False
    from .._policy.patterns import hide_patterns
    from .._workspace.cursor import parents

    patterns = hide_patterns(context.hide)
    return patterns.match(path, False) or any(
        patterns.match(part, True) or (part, None) in context.whiteouts for part in (path, *parents(path))
    )
