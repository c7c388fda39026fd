"""Runs the host's git so that it reads no settings but jailer's, and so can be made to run no program."""

from __future__ import annotations

import fcntl
import functools
import itertools
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from ..._base import syscalls
from ..._base.descriptors import Descriptor, own
from ..._base.errors import JailerError
from ..._base.interrupts import uninterrupted
from ..._base.units import GIB, KIB, MIB
from ..content import temporary_file, temporary_folder
from ..entries import WIDEST
from ..replace import write_chunks
from ..state import State
from .config_scopes import Settings
from .config_syntax import render

MAX_OUTPUT = 256 * MIB
MAX_LISTED = 256 * MIB  # the memory that one look may fill with a jail's refs, index entries and settings
MAX_MEMORY = 2 * GIB
PATIENCE = 120.0  # for all git commands of one look together, and a second more for each MiB of objects

_PREFIX = "jailer-git-"
_ROW = 256  # bytes that a row of a listing takes in Python, beside its text
_ALWAYS_LISTED = 16 * KIB
_TOO_MUCH = "the jail's refs, index entries and settings would take too much memory"
_FOREVER = 2**50
_LAST_WORDS = 2000
_LAST_OWN_CODE = 129  # git exits with 128 when it gives up, and with 129 when it is misused
# The shell sets the limits. It also reports the exit code, which a caller that ignores SIGCHLD cannot get.
_SHELL = """{ ulimit -S -d "$1"; ulimit -S -f "$2"; ulimit -S -t "$3"; ulimit -c 0; } 2>/dev/null
trap '' XFSZ; trap : TERM; shift 3; "$@"; printf '\\n%d' $? >&2"""
_ENVIRONMENT = {
    "PATH": os.defpath,
    "LC_ALL": "C",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_COMMITTER_NAME": "jailer",  # for the reflog
    "GIT_COMMITTER_EMAIL": "jailer@jail.invalid",
}
_SETTINGS = {
    "core.bare": "false",
    "core.protecthfs": "true",
    "core.protectntfs": "true",
    "core.bigfilethreshold": "64m",
    "core.filesreflocktimeout": "2000",
    "gc.auto": "0",
    "maintenance.auto": "false",
}


class GitError(JailerError):
    """The host's git is missing, refused something, or passed a limit. `output` is what it had printed."""

    def __init__(self, message: str, *, killed: bool = False, output: bytes = b"") -> None:
        super().__init__(message)
        self.killed = killed  # git died of a signal, and so may have left its lock files
        self.output = output


class Format(NamedTuple):
    """How a repository names its objects and stores its refs."""

    objects: str = "sha1"
    refs: str = "files"

    @classmethod
    def of(cls, settings: Settings) -> Self:
        found = cls(
            settings.get("extensions.objectformat", "sha1"), settings.get("extensions.refstorage", "files")
        )
        if found.objects not in ("sha1", "sha256") or found.refs not in ("files", "reftable"):
            raise GitError("the repository has a format that jailer does not know")
        return found

    def settings(self) -> dict[str, str]:
        refs = {} if self.refs == "files" else {"extensions.refstorage": self.refs}
        return {"core.repositoryformatversion": "1", "extensions.objectformat": self.objects, **refs}

    @property
    def null_id(self) -> str:
        return "0" * (40 if self.objects == "sha1" else 64)


class Scratch:
    """A private folder for git directories of jailer's own making. It is made at its first use."""

    def __init__(self, workspace: str, locks: Iterable[int] = ()) -> None:
        self._workspace = os.path.join(workspace, "")
        self._path = self._program = ""
        self._numbers = itertools.count()
        self.patience = PATIENCE
        self.spent = 0.0
        self._room = MAX_LISTED
        self.locks = list(locks)  # git inherits these, so that they last if the caller is killed first
        self._remove: Callable[[], object] | None = None  # it also runs if the Scratch is collected

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._remove:
            uninterrupted(self._remove)

    def allow(self, seconds: float) -> None:
        self.patience += seconds

    def spend(self, seconds: float) -> None:
        self.spent += seconds

    def restart_clock(self) -> None:
        self.spent = 0.0

    @property
    def room(self) -> int:
        """A small repository can be read whatever the others took."""
        return max(self._room, _ALWAYS_LISTED)

    def add_room(self, size: int) -> None:
        self._room += size

    def fill(self, size: int, rows: int = 0) -> None:
        """Counts what is read into memory. Git compresses it, and a hard link repeats it at no cost."""
        size += rows * _ROW
        fits, self._room = size <= self.room, max(0, self._room - size)
        if not fits:
            raise GitError(_TOO_MUCH)

    def program(self) -> str:
        """Never one in the workspace, where a jail could have put it."""
        for folder in () if self._program else os.get_exec_path():
            path = os.path.join(folder, "git")
            places = (os.path.realpath(folder) + "/", os.path.realpath(path))
            trusted = os.path.isabs(path) and not any(place.startswith(self._workspace) for place in places)
            if trusted and os.path.isfile(path) and os.access(path, os.X_OK):
                self._program = path
                break
        if not self._program:
            raise GitError("there is no git on the host to check it")
        return self._program

    def folder(self, files: Mapping[str, State] | None = None) -> str:
        """A new folder that holds `files`."""
        self.program()
        if not self._path:
            uninterrupted(self._create)
        folder = f"{self._path}/{next(self._numbers)}"
        os.mkdir(folder)
        for name, state in (files or {}).items():
            try:
                os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                with open(f"{folder}/{name}", "xb") as file:
                    write_chunks(file.fileno(), state.chunks())
            except OSError as error:
                raise GitError(f"cannot lay out {name!r} in {folder}: {error.strerror}") from None
        return folder

    def _create(self) -> None:
        _remove_abandoned(temporary_folder())
        path = tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=temporary_folder())
        held: list[Descriptor] = []
        self._remove = weakref.finalize(self, _remove_own, path, os.getpid(), held)
        held.append(own(os.open, path, os.O_RDONLY))
        fcntl.flock(held[0].number, fcntl.LOCK_SH)
        self.locks.append(held[0].number)
        self._path = path

    def repository(
        self,
        format: Format,
        files: Mapping[str, State] | None = None,
        objects: str | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> Git:
        """A git directory that holds `files`, with the objects in the folder `objects`."""
        folder = self.folder(files)
        for name in ("refs", "objects"):
            os.makedirs(f"{folder}/{name}", exist_ok=True)
        with suppress(FileExistsError), open(f"{folder}/HEAD", "x") as head:
            head.write("ref: refs/heads/unborn\n")
        _configure(folder, format, settings or {})
        return Git(self, folder, GIT_DIR=folder, GIT_OBJECT_DIRECTORY=objects or f"{folder}/objects")

    def host_repository(self, format: Format, git_dir: str, common: str, settings: Mapping[str, str]) -> Git:
        """The host's refs, objects and index, under jailer's settings in place of the repository's own.

        Git takes its config and its hooks from the common directory, so that is one of jailer's.
        """
        folder = self.folder()
        for name in ("objects", "refs", "packed-refs", "reftable", "logs", "shallow"):
            os.symlink(f"{common}/{name}", f"{folder}/{name}")
        _configure(folder, format, settings)
        return Git(self, folder, GIT_DIR=git_dir, GIT_COMMON_DIR=folder)


class Git:
    """Calling it runs one git command, within limits on memory, time and output, and returns its output."""

    def __init__(self, scratch: Scratch, folder: str, **environment: str) -> None:
        self._scratch, self.folder, self._environment = scratch, folder, environment

    def in_tree(self, top: str) -> Git:
        return Git(self._scratch, top, **self._environment, GIT_WORK_TREE=top)

    def __call__(self, *arguments: str, input: bytes | int = b"", limit: int = MAX_OUTPUT) -> bytes:
        """`input` is the data, or a descriptor of a file that holds it."""
        with temporary_file() as output:
            try:
                self.into(output, *arguments, input=input, limit=limit)
            except GitError as error:
                printed = os.pread(output, min(limit, os.fstat(output).st_size), 0)
                raise GitError(str(error), killed=error.killed, output=printed) from None
            return os.pread(output, os.fstat(output).st_size, 0)

    def lines(self, *arguments: str, input: Iterable[str] = (), end: str = "\n") -> list[str]:
        """For a command that reads and prints lines. With git's `-z`, their `end` is a NUL."""
        return os.fsdecode(self(*arguments, input=terminated(input, end))).split(end)[:-1]

    def listing(self, *arguments: str, input: Iterable[str] = (), end: str = "\n") -> list[str]:
        """Like `lines`, where a jail decides how much is printed. It counts towards the scratch's room."""
        scratch = self._scratch
        limit = min(MAX_OUTPUT, scratch.room // 2)  # it is in memory twice while it is split
        try:
            data = self(*arguments, input=terminated(input, end), limit=limit)
        except GitError as error:
            if len(error.output) >= limit:
                scratch.fill(_FOREVER)
            raise
        scratch.fill(len(data) * (1 if data.isascii() else WIDEST), data.count(end.encode()))
        return os.fsdecode(data).split(end)[:-1]

    def empty_tree(self) -> str:
        return self.lines("hash-object", "-t", "tree", "--stdin")[0]

    def into(self, output: int, *arguments: str, input: bytes | int = b"", limit: int = _FOREVER) -> None:
        """`limit` is for each file that it writes.

        Git has a session of its own and files in place of pipes, so it finishes if the caller is killed.
        """
        scratch = self._scratch
        too_slow = f"git took more than {scratch.patience:.0f} s over it"
        if scratch.spent >= scratch.patience:
            raise GitError(too_slow)
        limits = (MAX_MEMORY // 1024, limit // 512 + 1, int(scratch.patience * (os.cpu_count() or 1)))
        with own(syscalls.memfd_create, "git-input") as given, own(syscalls.memfd_create, "git") as errors:
            if isinstance(input, bytes):
                write_chunks(given, [input])
                input = given
            os.lseek(input, 0, os.SEEK_SET)
            start = functools.partial(
                subprocess.Popen,
                ["/bin/sh", "-c", _SHELL, "sh", *map(str, limits), scratch.program(), *arguments],
                stdin=input,
                stdout=output,
                stderr=errors,
                cwd=self.folder,
                env=_ENVIRONMENT | self._environment,
                pass_fds=scratch.locks,
                start_new_session=True,
            )
            began = time.monotonic()
            finished = _run(start, scratch.patience - scratch.spent)
            scratch.spend(time.monotonic() - began)
            last_words = os.pread(errors, _LAST_WORDS, max(0, os.fstat(errors).st_size - _LAST_WORDS))
        *said, code = last_words.decode(errors="replace").split("\n")
        if finished and code == "0":
            return
        words = "; ".join(filter(None, said[-4:])) or f"exit code {code}"
        killed = not code.isdigit() or int(code) > _LAST_OWN_CODE
        raise GitError(f"git {arguments[0]}: {words}" if finished else too_slow, killed=killed)


def terminated(lines: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(line + end for line in lines))


def _configure(folder: str, format: Format, settings: Mapping[str, str]) -> None:
    with open(f"{folder}/config", "xb") as file:
        file.write(render(list({**settings, **_SETTINGS, **format.settings()}.items())))


def _run(start: Callable[[], subprocess.Popen[Any]], seconds: float) -> bool:
    """False if the time ran out. However this ends, the process is gone."""
    started: list[subprocess.Popen[Any]] = []
    try:
        uninterrupted(lambda: started.append(start()))
        if not (finished := _wait(started[0].pid, seconds)):
            _stop(started[0].pid)
        started[0].wait()
    except BaseException:
        if started and started[0].returncode is None:
            _stop(started[0].pid)
            started[0].wait()
        raise
    return finished


def _wait(pid: int, seconds: float) -> bool:
    try:
        process = own(syscalls.pidfd_open, pid)
    except ProcessLookupError:  # the caller ignores SIGCHLD, so it is gone already
        return True
    with process as pidfd:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        return bool(poller.poll(seconds * 1000))


def _stop(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGTERM)  # git removes its lock files at this one
        if not _wait(pid, 2):
            os.killpg(pid, signal.SIGKILL)


def _remove_own(path: str, owner: int, held: list[Descriptor]) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)
    held.clear()


def _remove_abandoned(parent: str) -> None:
    """Removes the scratch folders of this user's callers that were killed."""
    for name in os.listdir(parent):
        pid = name.removeprefix(_PREFIX).partition("-")[0]
        if name.startswith(_PREFIX) and pid.isdigit() and not os.path.exists(f"/proc/{pid}"):
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            with suppress(OSError), own(os.open, f"{parent}/{name}", flags) as fd:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(fd).st_uid == os.geteuid():
                    shutil.rmtree(f"{parent}/{name}")
