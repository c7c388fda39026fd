"""What precedes a command: the caller's `before_run` sees it, and its files are put in place."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from .._base.errors import PolicyError
from .._jail.files import entries_of
from .._jail.jail import Jail
from .._workspace.entries import Entry
from .monitor import Monitor
from .request import Request


def admit(jail: Jail, monitor: Monitor, before_run: Callable[..., object] | None, request: Request) -> None:
    cwd = jail.terms(request.spec()).cwd
    entries: Iterable[Entry] = (
        entry
        for name, content in request.files.items()
        for entry in entries_of(os.path.join(cwd, name), content)
    )
    if before_run:
        with _as_policy_error():  # read once, so that the jail gets the very bytes that the hook saw
            entries = [_in_memory(entry) for entry in entries]
        regular = (entry for entry in entries if entry.kind == "file")
        inside = os.path.join(cwd, "")
        _ask(
            before_run,
            monitor,
            request,
            {entry.path.removeprefix(inside): b"".join(entry.chunks()) for entry in regular},
        )
    if request.files:
        for name, content in request.files.items() if monitor.recorder else ():
            origin = {"content": content} if isinstance(content, bytes) else {"source": os.fspath(content)}
            monitor.note("write_file", path=os.path.join(cwd, name), **origin)
        with _as_policy_error():
            jail.files.put(entries)


@contextlib.contextmanager
def _as_policy_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PolicyError(f"files: {error.filename}: {error.strerror}") from error


def _in_memory(entry: Entry) -> Entry:
    chunks = list(entry.chunks())
    return entry._replace(chunks=lambda: iter(chunks))


def _ask(
    before_run: Callable[..., object], monitor: Monitor, request: Request, contents: dict[str, bytes]
) -> None:
    """The hook refuses by raising, or by returning False or a reason."""
    shown = request.shown if isinstance(request.shown, str) else list(request.shown)
    try:
        answer = before_run(shown, contents)
    except Exception as error:
        monitor.note("refused", command=request.shown, reason=f"{type(error).__name__}: {error}")
        raise
    if answer is None or answer is True:
        return
    if hasattr(answer, "__await__"):
        getattr(answer, "close", lambda: None)()
        answer = "it is async, and must be a plain function"
    reason = answer if isinstance(answer, str) and answer else "it gave no reason"
    monitor.note("refused", command=request.shown, reason=reason)
    raise PolicyError(f"before_run refused the command: {reason}")
