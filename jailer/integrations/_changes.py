"""What the MCP server does with a workspace's changes: it shows them, applies them and saves them.

This part needs more than the public interface: a patch in pieces, and the folder of saved changes.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from .. import AsyncSandbox, Changes, ConflictError, JailerError
from .._audit.terminal import say
from .._workspace import recovery
from ._tool_calls import clip

__all__ = ["ChangeKeeper", "describe", "say"]

_MAX_LIST = 2000
_HOW_TO_RESOLVE = (
    "You and the user both changed {paths}. Until that is resolved, no edit passes between the jail and the "
    "user's folder, in either direction. To resolve it, copy your version to /tmp, make the path the same as "
    "the user's version (the old side in show_changes), and redo your edit in a later call. If it is a "
    "branch, or you are unsure, ask the user."
)


def describe(changes: Changes) -> Iterator[str]:
    """The paths, the refs, the patch and the history, in pieces. It may run git."""
    if not changes:
        yield "No changes."
        return
    lists = {
        "Added": changes.added,
        "Modified": changes.modified,
        "Deleted": changes.deleted,
        "Held back, and not in the patch": changes.held_back,
        "Refs": [
            f"{name} {(old or 'none')[:12]} -> {(new or 'none')[:12]}"
            for name, (old, new) in changes.refs.items()
        ],
    }
    yield from (f"{how}: {_listed(items)}\n" for how, items in lists.items() if items)
    yield "\n"
    yield from changes._patch()
    if log := changes.log():
        yield "\n[history]\n"
        yield log


class ChangeKeeper:
    """Moves one server's changes to the user's folder, or to one saved file.

    `sync` and `apply` return what the model must be told, which is usually nothing.
    """

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._lock = asyncio.Lock()  # tool calls may overlap
        self._held_back: set[str] = set()
        self._saved: str | None = None

    async def sync(self) -> str:
        async with self._lock:
            try:
                await self._sandbox.sync()
            except ConflictError as error:
                return await self._after_failure(error)
            except (JailerError, OSError) as error:
                return f"The user's latest edits did not reach the jail: {clip(str(error), _MAX_LIST)}."
            return ""

    async def apply(self) -> str:
        async with self._lock:
            try:
                changes = await self._sandbox.changes()
                held = await asyncio.to_thread(lambda: changes.held_back)
                if changes:
                    await self._sandbox.apply()
            except (JailerError, OSError) as error:
                return await self._after_failure(error)
            news, self._held_back = [path for path in held if path not in self._held_back], set(held)
            if not news:
                return ""
            return (
                f"Held back, so only in the jail and not in the user's folder: {_listed(news)}. Writing them "
                "again will not help. If they are needed there, tell the user what to change."
            )

    async def finish(self, *, apply: bool) -> None:
        """Call this just before the sandbox closes. It raises if changes were lost, or failed to apply."""
        if self._sandbox.workspace_mode not in ("overlay", "copy"):
            return
        async with self._lock:
            with contextlib.suppress(JailerError):  # a jail that was killed still has its changes
                await self._sandbox.pause()  # a process could still be writing
            try:
                changes = await self._sandbox.changes()
            except (JailerError, OSError) as error:
                raise JailerError(f"the changes could not be read, so they are lost: {error}") from None
            if changes:  # those of a killed jail may be half written
                await asyncio.to_thread(self._keep, changes, apply and not self._sandbox.closed)

    def _keep(self, changes: Changes, apply: bool) -> None:
        is_complete = False
        try:
            if apply:
                held = changes.held_back
                changes.apply()
                is_complete = not held
        finally:
            if not is_complete:
                self._save(changes, announce=True)

    async def _after_failure(self, error: Exception) -> str:
        if isinstance(error, ConflictError):
            words = _HOW_TO_RESOLVE.format(paths=_listed(list(error.paths)))
        else:
            words = f"Your changes did not reach the user's folder: {clip(str(error), _MAX_LIST)}."
        try:
            changes = await self._sandbox.changes()
            await asyncio.to_thread(self._save, changes, announce=False)
        except (JailerError, OSError):
            return f"{words} Your changes could not be saved either, so they exist only in the jail."
        return f"{words} Your changes are saved for the user in {self._saved}, outside the jail."

    def _save(self, changes: Changes, *, announce: bool) -> None:
        """The file is named on stderr when it is new, and with `announce`."""
        policy, before = self._sandbox.policy, self._saved
        self._saved = recovery.save(changes, policy, replacing=before)
        if announce or self._saved != before:
            for line in recovery.directions(self._saved, policy):
                say(line)


def _listed(items: list[str]) -> str:
    return clip(", ".join(items), _MAX_LIST)
