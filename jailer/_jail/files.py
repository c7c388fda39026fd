"""Moves files in and out. A helper process in the jail opens each one, as the jail's user and within its
limits, so no link that the workload planted can lead anywhere that the workload could not go itself."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import signal
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence

from .._base.errors import SandboxClosedError
from .._base.tasks import Completion
from .._base.units import MIB, format_size
from .._sandbox.result import Denial, Status
from .._workspace.cursor import Cursor, TreeError
from .._workspace.entries import CHUNK, Allowance, Entry, read_chunks, read_tree, walk, write_tree
from .._workspace.replace import new_file, write_chunks
from .commands.execution import Command
from .commands.instance import Jail
from .commands.outcome import raise_if_never_ran
from .commands.stdio import Stdio
from .setup.confinement import set_rlimit
from .wire import channel, linux
from .wire.failures import StepError
from .wire.steps import CWD, Steps
from .write_steps import KEEP_MODE, batches, folders_above

MAX_COLLECTED, MAX_COLLECTED_FILES = 256 * MIB, 10_000
_OPENED_AT_ONCE = 32
_NOT_REGULAR = "Not a regular file"


def _help(jail: Jail, steps: Steps) -> list[int]:
    """Run steps in a worker, and return the descriptors that they sent."""
    command = Command(jail, jail.take_worker(), Stdio())
    try:
        command.start(steps)
        command.set_limits(channel.PATIENCE, None)
        Completion(command).now()
        raise_if_never_ran(command)
        if command.verdict is Status.KILLED:
            raise SandboxClosedError("the sandbox has ended")
        if command.verdict or (command.exit and command.exit.status):
            too_large = command.exit and command.exit.status & 0x7F == signal.SIGXFSZ
            error = errno.EFBIG if too_large else errno.ENOMEM if command.reading.oom_kills else errno.EINTR
            raise StepError(steps[-1], errno.ETIMEDOUT if command.verdict is Status.TIMEOUT else error)
    except BaseException as error:
        command.abandon()
        channel.close_all(command.fds)
        if not isinstance(error, StepError):
            raise
        if error.step.layer != "file":
            raise error.public() from None
        reason = _NOT_REGULAR if error.errno in (errno.EINVAL, errno.ENXIO) else os.strerror(error.errno)
        raise OSError(error.errno, reason, error.step.subject) from None
    return command.fds


# In.


def put(jail: Jail, entries: Iterable[Entry], top: str = "", *, any_size: bool = False) -> None:
    """`any_size` is for the workspace's own files, to which `file_size` does not apply."""
    largest = None if any_size else jail.plan.limits.file_size
    for batch in batches(entries, top, holes=True):
        steps = Steps().about("limit the size of files")
        if largest is not None:
            largest = min(largest, jail.plan.ceilings[linux.RLIMIT_FSIZE])
            set_rlimit(steps, linux.RLIMIT_FSIZE, largest, largest)
        steps += batch
        _help(jail, steps)


def entries_of(path: str, content: bytes | os.PathLike[str]) -> Iterator[Entry]:
    """Bytes, or a host file or folder with its modes, as entries at an absolute path in the jail."""
    yield from (Entry(folder, "folder", KEEP_MODE) for folder in folders_above(path))
    if isinstance(content, bytes):
        data = content
        yield Entry(
            path,
            "file",
            KEEP_MODE,
            chunks=lambda: (data[at : at + CHUNK] for at in range(0, len(data), CHUNK)),
        )
        return
    fd = os.open(content, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            yield Entry(path, "folder", KEEP_MODE)
            for entry in read_tree(fd, max_bytes=2**62):  # the jail's own limits bound it
                yield entry._replace(path=os.path.join(path, entry.path))
        else:
            _require_regular(status, os.fspath(content))
            yield _file_entry(path, fd, status)
    finally:
        os.close(fd)


def _file_entry(path: str, fd: int, status: os.stat_result) -> Entry:
    size = status.st_size
    return Entry(
        path, "file", status.st_mode & 0o777, status.st_mtime_ns, size, "", lambda: read_chunks(fd, size)
    )


# Out.


def _require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, _NOT_REGULAR, path)


@contextlib.contextmanager
def _opened(jail: Jail, paths: Sequence[str], flags: int = 0) -> Iterator[list[int]]:
    steps = Steps()
    flags |= os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
    for slot, path in enumerate(paths, 1):
        steps.about(f"open {path}", "file", path).do("OPEN", CWD, path, flags, 0, keep=slot)
    fds = _help(jail, steps.do("SEND", 1, len(paths)))
    try:
        yield fds
    finally:
        channel.close_all(fds)


def _read(fd: int, path: str, max_size: int | None) -> bytes:
    status = os.fstat(fd)
    _require_regular(status, path)
    limit = 2**62 if max_size is None else max_size
    # Its stated size is not trusted: it may be growing, or lie in /proc.
    data = b"".join(read_chunks(fd, limit + 1)) if status.st_size <= limit else None
    if data is None or len(data) > limit:
        raise OSError(errno.EFBIG, f"File is larger than max_size={format_size(limit)}", path)
    return data


def read_file(jail: Jail, path: str, max_size: int | None) -> bytes:
    with _opened(jail, [path]) as (fd,):
        return _read(fd, path, max_size)


def list_files(jail: Jail, path: str, recursive: bool) -> list[str]:
    with _opened(jail, [path], os.O_DIRECTORY) as (fd,), Cursor(fd) as cursor:
        return [name for name, _ in walk(cursor)] if recursive else cursor.names("")


def _each_opened(jail: Jail, paths: Sequence[str], *, skip_unreadable: bool) -> Iterator[tuple[str, int]]:
    for start in range(0, len(paths), _OPENED_AT_ONCE):
        batch = list(paths[start : start + _OPENED_AT_ONCE])
        with contextlib.ExitStack() as stack:
            fds: list[int] = []
            while batch and not fds:
                try:
                    fds = stack.enter_context(_opened(jail, batch, os.O_NOFOLLOW))
                except OSError as error:
                    if not skip_unreadable or error.filename not in batch:
                        raise
                    batch.remove(error.filename)
            yield from zip(batch, fds, strict=True)


def download(jail: Jail, path: str, destination: str) -> None:
    with _opened(jail, [path]) as (fd,):
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            write_tree(_tree(jail, fd, path), destination)
            return
        _require_regular(status, path)
        Allowance().charge(path, status)
        if os.path.isdir(destination):
            destination = os.path.join(destination, os.path.basename(path))
        folder, name = os.path.split(os.path.abspath(destination))
        os.makedirs(folder, exist_ok=True)
        with Cursor.at(folder) as cursor, new_file(cursor.folder(""), name) as copy:
            write_chunks(copy, read_chunks(fd, status.st_size))
            os.fchmod(copy, status.st_mode & 0o777)


def _tree(jail: Jail, fd: int, top: str) -> Iterator[Entry]:
    names, allowance = {}, Allowance()
    with Cursor(fd) as cursor:
        for name, status in walk(cursor):
            if stat.S_ISDIR(status.st_mode):
                yield Entry(name, "folder", status.st_mode & 0o777, status.st_mtime_ns)
            elif stat.S_ISREG(status.st_mode):
                names[os.path.join(top, name)] = name
            elif stat.S_ISLNK(status.st_mode) and (target := cursor.target(name)):
                yield Entry(name, "link", target=target)
    for path, file in _each_opened(jail, list(names), skip_unreadable=False):
        status = os.fstat(file)
        _require_regular(status, path)
        allowance.charge(path, status)
        yield _file_entry(names[path], file, status)


def collect(
    jail: Jail, patterns: Sequence[str], cwd: str, deny: Callable[[Denial], object]
) -> dict[str, bytes]:
    """The regular files that match, by their names as the patterns spell them. Links are left out."""
    names: dict[str, str] = {}
    files: dict[str, bytes] = {}
    room = MAX_COLLECTED
    bounds = f"at most {MAX_COLLECTED_FILES:,} files and {format_size(MAX_COLLECTED)} are collected"
    for pattern in patterns:
        try:
            for name in _matching(jail, pattern, cwd):
                names[os.path.join(cwd, name)] = name
        except TreeError as error:
            deny(Denial("limit", "collect", str(error)))
        except OSError:
            continue  # the folder is missing or closed, so nothing matches
    if len(names) > MAX_COLLECTED_FILES:
        deny(Denial("limit", "collect", bounds))
    for path, fd in _each_opened(jail, list(names)[:MAX_COLLECTED_FILES], skip_unreadable=True):
        try:
            files[names[path]] = _read(fd, path, room)
            room -= len(files[names[path]])
        except OSError as error:
            if error.errno == errno.EFBIG:
                deny(Denial("limit", "collect", bounds))
    return files


def _matching(jail: Jail, pattern: str, cwd: str) -> Iterator[str]:
    parts = os.path.normpath(pattern).split("/")
    fixed = next((at for at, part in enumerate(parts) if set(part) & set("*?[")), None)
    if fixed is None:
        yield "/".join(parts)
        return
    top, wanted = "/".join(parts[:fixed]) or "/" * pattern.startswith("/"), parts[fixed:]

    def skip(path: str, is_folder: bool) -> bool:
        return not _fits(path.split("/"), wanted, partly=is_folder)

    with _opened(jail, [os.path.join(cwd, top)], os.O_DIRECTORY) as (fd,), Cursor(fd) as cursor:
        for name, status in walk(cursor, skip=skip):
            if stat.S_ISREG(status.st_mode):
                yield os.path.join(top, name)


def _fits(names: Sequence[str], patterns: Sequence[str], *, partly: bool) -> bool:
    """`**` stands for any number of names. `partly` asks whether something beneath could fit."""
    if not names or not patterns:
        return bool(patterns) if partly and not names else not names and not patterns
    if patterns[0] == "**":
        rest = patterns[1:]
        return partly or not rest or any(_fits(names[at:], rest, partly=False) for at in range(len(names)))
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _fits(names[1:], patterns[1:], partly=partly)
