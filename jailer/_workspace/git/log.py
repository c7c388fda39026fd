"""History that would arrive, as text. It comes from checked objects, with no attributes or replacements."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator

from ..._base.units import KIB, MIB, format_size
from .command import Git, GitError, terminated
from .config import portable_settings
from .history import History
from .objects import types
from .position import STASH, SYMBOLIC, resolve
from .writing import index_info

MAX_LOG = 32 * MIB  # of each part
MAX_WHOLE_LOG = 64 * MIB

_ALWAYS_SHOWN, _CHUNK = 16 * KIB, 64 * KIB
_NAMED = 50
_PATCH = (
    "--patch",
    "--no-ext-diff",
    "--no-textconv",
    "--no-renames",
    "--no-color",
    "--ignore-submodules=none",
)


class _Printed:
    """Runs the git commands whose output is shown, and cuts it to the room that is left."""

    def __init__(self) -> None:
        self._room = MAX_WHOLE_LOG

    def __call__(self, git: Git, *arguments: str, input: bytes = b"") -> tuple[str, bool]:
        """What git printed, and whether that is all."""
        limit = min(MAX_LOG, max(self._room, _ALWAYS_SHOWN))
        too_long, why = f"it is longer than {format_size(limit)}", ""
        try:
            data = git(*arguments, input=input, limit=limit)
        except GitError as error:
            data, why = error.output, too_long if len(error.output) == limit else str(error)
        pieces, length = [], 0
        chunks = (data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK))
        for piece in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):  # four characters for a bad byte
            pieces.append(piece[: limit - length])
            length += len(piece)
            if length > limit:
                why = why or too_long
                break
        self._room -= length
        return "".join([*pieces, why and f"\n[jailer] The rest is not shown: {why}\n"]), not why


def describe(histories: Iterable[History]) -> str:
    printed, texts = _Printed(), []
    for history in histories:
        if parts := [text for text in _parts(history, printed) if text]:
            git_dir = history.git_dir
            where = git_dir.path if git_dir.tree is None else git_dir.tree
            kind = "New repository" if history.is_new and not git_dir.is_linked else "Repository"
            texts += [f"{kind} {where or '.'!r}\n", *parts]
    return "\n".join(texts)


def _parts(history: History, printed: _Printed) -> Iterator[str]:
    lines = [f"{move.name}: {_shown(move.old)} -> {_shown(move.new)}" for move in history.moves]
    lines += [f"{STASH}: adds {id}" for id in history.stashed]
    lines += [f"{STASH}: drops {id}" for id in history.unstashed]
    if history.is_new and not history.is_refused:
        lines += [f"setting {name} = {value}" for name, value in portable_settings(history.jail_settings)]
    lines += [f"LFS content {name.rpartition('/')[2]}" for name in history.lfs]
    if history.ended and history.start.unfinished:
        lines.append("The merge, rebase or the like that was under way is over.")
    reasons = {why: name for name, why in sorted(history.held.items(), reverse=True) if why}
    lines += [f"Held back, {history.path_of(name)!r}: {why}" for why, name in reasons.items()]
    if (lines or history.staged) and (own := sorted(name for name, why in history.held.items() if not why)):
        named = ", ".join(repr(history.path_of(name)) for name in own[:_NAMED])
        if len(own) > _NAMED:
            named += ", ..."
        lines.append(f"Held back, {named}: no file of a jail's is written into a git directory")
    yield "".join(f"{line}\n" for line in lines)

    tips = [id for move in history.moves if (id := resolve(move.new, {}))] + history.stashed
    if tips:
        git, revisions = history.objects.git, terminated([*tips, *(f"^{id}" for id in _known(history))])
        if cut := history.objects.new_shallow:
            yield "".join(f"The history stops at {id}, as in a shallow clone.\n" for id in sorted(cut))
        tags = [move.new for move in history.moves if move.new and move.name.startswith("refs/tags/")]
        yield from _tags(git, tags, printed)
        form = ("log", "--stdin", "--topo-order", "--format=fuller", "--no-mailmap", "--no-notes")
        patches, whole = printed(git, *form, "--root", "--diff-merges=first-parent", *_PATCH, input=revisions)
        yield patches
        if not whole:
            subjects, _ = printed(git, "log", "--stdin", "--format=%H %<(72,trunc)%s", input=revisions)
            yield f"All of the commits:\n{subjects}"
    if history.staged:
        yield from _staged(history, printed)


def _known(history: History) -> list[str]:
    """What the host's refs point at, or pointed at before an apply() of this very history."""
    main = history.main
    values = {**main.host.refs, "HEAD": history.host.head}
    for move in (*main.moves, *history.moves):
        if values.get(move.name) == move.new:
            values[move.name] = move.old
    stash = set(main.host.stash).difference(main.stashed)
    ids = (resolve(value, {}) for name, value in values.items() if name != STASH)
    return history.objects.on_host([*filter(None, ids), *stash])


def _tags(git: Git, ids: list[str], printed: _Printed) -> Iterator[str]:
    """Annotated tags with those that they point at in turn, and what is tagged if it is no commit."""
    if not ids:
        return
    ends = types(git, [f"{id}^{{}}" for id in ids])
    listed = git.lines(
        "rev-list", "--objects", "--no-walk", "--filter=tree:0", "--no-object-names", "--stdin", input=ids
    )
    found = types(git, listed)
    shown = [*(id for id in found if found[id] == "tag"), *(end for end in ends if ends[end] == "blob")]
    if shown:
        yield printed(git, "cat-file", "--batch=%(objecttype) %(objectname)", input=terminated(shown))[0]
    if tagged := [end for end in ends if ends[end] == "tree"]:
        nothing, trees = git.empty_tree(), git.lines("cat-file", "--batch-check=%(objectname)", input=tagged)
        pairs = terminated(f"{nothing} {id}" for id in trees)
        yield printed(git, "diff-tree", "--stdin", *_PATCH, input=pairs)[0]


def _staged(history: History, printed: _Printed) -> Iterator[str]:
    """What the entries that change hold beyond the commit that HEAD will name."""
    main = history.main
    refs = main.host.refs | {move.name: move.new or "" for move in main.moves}
    head = next((move.new for move in history.moves if move.name == "HEAD"), history.host.head)
    commit = resolve(head, refs)
    for stage in sorted({entry.stage for change in history.staged for entry in change.new} | {"0"}):
        staged = []
        for change in history.staged:
            entries = tuple(entry._replace(stage="0") for entry in change.new if entry.stage == stage)
            if entries or (stage == "0" and not change.new):
                staged.append(change._replace(new=entries))
        git = history.objects.repository(history.objects.checked)
        try:
            tree = commit or git.empty_tree()
            git("read-tree", tree)
            git("update-index", "-z", "--index-info", input=index_info(staged, history.format.null_id))
            patch = printed(git, "diff-index", "--cached", *_PATCH, tree, "--")[0]
        except GitError as error:
            patch = f"[jailer] It cannot be shown: {error}\n"
        if patch:
            yield ("Staged:\n" if stage == "0" else f"Staged, as side {stage} of a conflict:\n") + patch
    intended = [change.path for change in history.staged if change.new and change.new[0].intent_to_add]
    yield "".join(f"Staged, as an intent to add: {path!r}\n" for path in intended)


def _shown(value: str | None) -> str:
    return (value or "none").removeprefix(SYMBOLIC)
