"""Hints for failures that come from how the workspace and the other folders are mounted."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ..._base.wording import show
from ..facts import Context
from .clues import Clues, absolute_paths
from .hint import Hint
from .workspace_paths import in_workspace, is_hidden, look

_PATHS_TRIED, _LINES_TRIED = 16, 4
_GIT_CANNOT_USE = re.compile(
    r"""^(?:error|fatal): (?:open\("(.+)"\): Permission denied|cannot hash (.+)"""
    r"""|unable to (?:index file|unlink(?: old)?) '(.+)'(?:: Device or resource busy)?)$""",
    re.MULTILINE,
)
_HARD_LINK = re.compile(r"(?i:hard ?link)|create link|(?:^|[,:] )link |^ln: ")


def hints(clues: Clues) -> Iterator[Hint]:
    context = clues.context
    yield from _across_mounts(clues)
    if not context.workspace:
        return
    if clues.says(r"(?i)not a git repository") and not is_hidden(context, ".git"):
        yield from _no_repository(context.workspace)
    if context.hide and context.workspace_is_live:
        named = ("".join(groups) for groups in _GIT_CANNOT_USE.findall(clues.text)[:_PATHS_TRIED])
        if path := next((path for path in named if is_hidden(context, path)), None):
            yield Hint(
                f'Git failed on {show(path)}, which hide covers: in the modes "rw" and "ro" such a file '
                "stays in place, and cannot be read or replaced.",
                "give git the other paths by name",
                'use workspace_mode="overlay" or "copy", where git leaves hidden files as they are',
            )
    if context.on_overlay and (path := _made_on_host(clues)):
        yield Hint(
            f"The host made or changed {show(path)} after the jail started. An overlay remembers that a file "
            "was missing once the jail has looked for it, even though `ls` lists it.",
            outside='use workspace_mode="copy" and sync() to pass files to a running jail',
        )


def _across_mounts(clues: Clues) -> Iterator[Hint]:
    context = clues.context
    if context.on_overlay and clues.says(r"hardlink different from source"):
        yield Hint("On an overlay, `git clone` of a repository in the workspace needs --no-hardlinks.")
    for line in clues.lines_with(r"(?i)cross-device link")[:1]:
        is_inside = all(in_workspace(context, path) is not None for path in (".", *absolute_paths(line)))
        is_link = _HARD_LINK.search(line) or clues.says(r"\bos\.link\(|\.hardlink_to\(")
        if context.on_overlay and is_inside and not is_link:
            yield Hint(
                "A folder that came with the workspace cannot be renamed in one step on an overlay.",
                "use `mv` or shutil.move, which copy it (then `git add -A`, in place of `git mv`)",
                'use workspace_mode="copy"',
            )
        elif context.writable_root and not is_link and not _names_a_share(context, line):
            yield Hint(
                "A folder that came with the image cannot be renamed in one step, and no rename can cross "
                "from one mount to another (EXDEV).",
                "use `mv` or shutil.move, which copy it",
            )
        else:
            mounts = "The workspace, the home folder, /tmp"
            if context.writable_root:
                mounts = f"The root, {'/dev/shm' if context.tmp_in_root else '/tmp'}, the host's workspace"
            yield Hint(
                f"{mounts} and each shared folder are separate mounts, and no "
                "hard link or rename can cross from one to another.",
                "copy the file (`cp`, `mv` or shutil.move), use a symbolic link, or keep both paths in one "
                "of those folders",
            )


def _names_a_share(context: Context, line: str) -> bool:
    return any(in_workspace(context, path) is not None for path in absolute_paths(line))


def _no_repository(workspace: str) -> Iterator[Hint]:
    from ..._workspace.ignoring import enclosing_repository

    if os.path.isfile(f"{workspace}/.git"):
        yield Hint(
            "The workspace is a linked worktree or a submodule, so its git directory lies elsewhere.",
            outside='use workspace_mode="overlay" or "copy", where git works if the outer repository points '
            "back at the workspace and belongs to the caller",
        )
    elif not os.path.lexists(f"{workspace}/.git"):
        real = os.path.realpath(workspace)
        if top := enclosing_repository(real):
            cwd = show(os.path.relpath(real, top))
            yield Hint(
                "The workspace is a subfolder of a repository, and the jail does not see the .git above it.",
                outside=f"use the repository's root as the workspace, with cwd={cwd}",
            )


def _made_on_host(clues: Clues) -> str | None:
    """The first path that is said to be missing, and is newer on the host than the jail."""
    words = [*clues.missing_programs]
    for line in clues.lines_of_missing_files[:_LINES_TRIED]:
        words += re.findall(r"""['"`\u2018]([^'"`\u2018\u2019]+)['"\u2019]""", line)
        words += [part.strip() for part in line.split(": ")[1:]]
        words += re.findall(r"open ([^\s:]+)", line)
    for word in [*dict.fromkeys(filter(None, words))][:_PATHS_TRIED]:
        if (path := in_workspace(clues.context, word)) and _is_new(clues.context, path):
            return path
    return None


def _is_new(context: Context, path: str) -> bool:
    status = look(context, path, lambda host: host.stat(path))
    return status is not None and status.st_ctime_ns >= context.jail_started_ns
