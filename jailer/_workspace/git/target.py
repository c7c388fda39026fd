"""A git directory on the host while apply() writes to it: its locks, its owner, and its creation."""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ..._base.cached import cached
from ..._base.descriptors import own
from ..._base.errors import JailerError
from ..cursor import Cursor, folders_above, parents, split
from ..entries import walk
from ..replace import new_file, temporary_name, where_allowed, write_chunks
from . import writing
from .command import Git, GitError, terminated
from .config import is_inert_url, plain_values, portable_settings
from .config_syntax import render
from .conflicts import Outstanding
from .files import own_settings

# Where git writes when it adds objects, moves refs and updates the index.
_WRITTEN = re.compile(
    r"(HEAD|index|packed-refs|shallow|config)(\.lock|\.new)?|sharedindex\.\w+|(refs|logs|reftable)(/.*)?"
    r"|objects(/pack(/.*)?|/info)?|lfs(/objects)?",
    re.DOTALL,
)
_FOLLOWED = (
    *("core.filemode", "core.symlinks", "core.ignorecase", "core.autocrlf", "core.eol"),
    *("core.sharedrepository", "core.logallrefupdates", "index.version"),
)
# This empty file exists while git may hold a lock for jailer. After a kill it tells whose the lock was.
_MARKER = "jailer-apply"
_LONGEST_STEP_NS = 30 * 10**9


def refuse_links(git_dir: str) -> None:
    """Git follows links, so one in the directory would let it write anywhere."""
    with Cursor.at(git_dir) as cursor:
        for path, status in _written(cursor):
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                raise GitError(f"on the host, {path!r} in it is a link or a special file")


def _written(cursor: Cursor) -> Iterator[tuple[str, os.stat_result]]:
    return walk(cursor, skip=lambda path, _: not _WRITTEN.fullmatch(path) or path.startswith("lfs/objects/"))


class Target:
    """The host's side of one History. The methods come in the order in which they are called."""

    def __init__(self, root: str, left: Outstanding) -> None:
        self._root, self._left, self._history = root, left, left.history
        self._path, self._common = left.history.git_dir.host, left.history.main.git_dir.host
        tree = left.history.git_dir.tree
        self._tree = None if tree is None else os.path.join(root, tree).rstrip("/")

    def check(self) -> None:
        """Raises before anything is written, if the directory is closed or another git is at work in it."""
        if not self._history.git_dir.exists:
            return
        for folder in (self._path, self._common):
            if not os.access(folder, os.W_OK, effective_ids=True):
                raise PermissionError(13, "nothing was applied: cannot write in", folder)
        names = [move.name for move in self._left.moves]
        if self._left.staged:
            names.append("index")
        deadline = time.monotonic() + writing.LOCK_TIMEOUT
        for lock in (f"{self._path}/{name}.lock" for name in names):
            while os.path.lexists(lock):
                if time.monotonic() > deadline:
                    raise JailerError(f"nothing was applied, because {lock} exists: is another git running?")
                time.sleep(0.02)

    def create(self) -> None:
        """An empty repository, which appears in one step."""
        history = self._history
        if history.git_dir.exists:
            return
        parent, name = os.path.split(self._path)
        _make_folders(parent)
        building = f"{parent}/{temporary_name(name)}"
        shutil.rmtree(building, ignore_errors=True)
        try:
            if history.git_dir.is_linked:
                self._make_worktree(building)
            else:
                self._make_repository(building)
            _give_away(building, everything=True)
            os.rename(building, self._path)
        finally:
            shutil.rmtree(building, ignore_errors=True)

    def add_objects(self) -> None:
        history, tips = self._history, writing.tips_of(self._left)
        with self._writing():
            if tips:
                if history.objects.extend_shallow(tips):
                    _put(self._common, "shallow", [terminated(sorted(history.objects.host_shallow))])
                history.objects.send(tips, self._git)
            for name in self._left.lfs:
                state = history.changes[name].new
                assert state is not None
                _put(self._path, name, state.chunks())

    def move(self) -> None:
        with self._writing():
            writing.write_refs(self._git, self._left)
        if self._tree is not None and os.path.isdir(self._tree):
            with self._writing():
                writing.write_index(self._git.in_tree(self._tree), self._left)
        with Cursor.at(self._path) as cursor:
            for name in self._left.ended:
                cursor.remove(name)
            for folder in sorted(folders_above(self._left.ended), reverse=True):
                with suppress(OSError):
                    cursor.remove(folder, is_folder=True)

    def link_working_tree(self) -> None:
        """Writes the `.git` file of a submodule or a linked worktree."""
        assert self._tree is not None
        target = self._path
        if not self._history.git_dir.is_linked:
            self._register_submodule()
            target = os.path.relpath(self._path, self._tree)
        _put(self._tree, ".git", [os.fsencode(f"gitdir: {target}\n")])

    def _register_submodule(self) -> None:
        """As `git submodule init` would."""
        above, _, name = self._history.git_dir.path.rpartition("/modules/")
        superproject = self._path.removesuffix(f"/modules/{name}")
        url = self._history.jail_settings.get("remote.origin.url")
        is_safe = is_inert_url(url) and name.isprintable()
        if not (above and is_safe and os.path.isfile(f"{superproject}/config")):
            return
        refuse_links(superproject)
        for key, value in ((f"submodule.{name}.url", url), (f"submodule.{name}.active", "true")):
            if not own_settings(superproject).all(key):
                self._history.objects.git("config", "--file", f"{superproject}/config", key, value)
        _give_away(superproject)

    @cached
    def _git(self) -> Git:
        history = self._history
        main = history.main
        settings = dict(plain_values(main.own_settings, _FOLLOWED)) if main.git_dir.exists else {}
        if self._tree is None and history.own_settings.flag("core.bare"):
            settings.setdefault("core.logallrefupdates", "false")
        return history.scratch.host_repository(history.format, self._path, self._common, settings)

    def _init(self, folder: str) -> Git:
        """Makes an empty bare repository."""
        history = self._history
        storage = ["--ref-format=reftable"] if history.format.refs == "reftable" else []
        git = Git(history.scratch, history.scratch.folder())
        git("init", "-q", "--bare", f"--object-format={history.format.objects}", *storage, folder)
        return git

    def _make_repository(self, folder: str) -> None:
        git, settings = self._init(folder), portable_settings(self._history.jail_settings)
        if self._tree is not None:
            git("config", "--file", f"{folder}/config", "core.bare", "false")
            if self._path != f"{self._tree}/.git":
                settings.append(("core.worktree", os.path.relpath(self._tree, self._path)))
        with open(f"{folder}/config", "ab") as file:
            file.write(render(settings))
        self._set_head(folder)

    def _make_worktree(self, folder: str) -> None:
        model = self._history.scratch.folder()
        self._init(model)
        os.mkdir(folder)
        for name in {"HEAD", "reftable"}.intersection(os.listdir(model)):
            shutil.move(f"{model}/{name}", f"{folder}/{name}")
        _put(folder, "commondir", [b"../..\n"])
        _put(folder, "gitdir", [os.fsencode(f"{self._tree}/.git\n")])
        self._set_head(folder)

    def _set_head(self, folder: str) -> None:
        """At once, so that a second apply() does not take git's default branch for the host's choice."""
        history = self._history
        common = self._common if history.git_dir.is_linked else folder
        no_reflog = {"core.logallrefupdates": "false"}
        git = history.scratch.host_repository(history.format, folder, common, no_reflog)
        moves = [move._replace(old="ref: ") for move in history.moves if move.name == "HEAD"]
        head = Outstanding(history, moves)
        history.objects.send(writing.tips_of(head), git)
        writing.write_refs(git, head)
        self._left.drop_head()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        marker = f"{self._path}/{_MARKER}"
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        own(os.open, marker, flags, 0o644).close()
        try:
            yield
        except GitError as error:
            if error.killed:
                self.remove_abandoned_locks()
            raise
        finally:
            for folder in {self._path, self._common}:
                _give_away(folder)
            with suppress(FileNotFoundError):
                os.unlink(marker)

    def remove_abandoned_locks(self) -> None:
        try:
            since = os.lstat(f"{self._path}/{_MARKER}").st_mtime_ns
        except FileNotFoundError:
            return
        for folder in {self._path, self._common}:
            with Cursor.at(folder) as cursor:
                for path, status in list(_written(cursor)):
                    is_lock = path.endswith(".lock") or path == "packed-refs.new"
                    if is_lock and 0 <= status.st_mtime_ns - since < _LONGEST_STEP_NS:
                        cursor.remove(path)
            _give_away(folder)
        os.unlink(f"{self._path}/{_MARKER}")


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        os.mkdir(path)
        _give_away(path, everything=True)


def _put(top: str, path: str, chunks: Iterable[bytes]) -> None:
    """Writes a file in one step, with the owner and the permissions of the folder `top`."""
    with Cursor.at(top) as cursor:
        model = os.fstat(cursor.folder(""))
        for folder in reversed(list(parents(path))):
            with suppress(FileExistsError):
                above, name = split(folder)
                os.mkdir(name, stat.S_IMODE(model.st_mode), dir_fd=cursor.folder(above))
                _chown(cursor, folder, model)
        folder, name = split(path)
        with new_file(cursor.folder(folder), name, temporary_name(name)) as fd:
            write_chunks(fd, chunks)
            os.fchmod(fd, model.st_mode & 0o666)
        _chown(cursor, path, model)


def _give_away(folder: str, *, everything: bool = False) -> None:
    """What root's git wrote in another user's repository becomes that user's.

    With `everything` the folder is new, and takes the owner of the one above it.
    """
    owner = os.stat(os.path.dirname(folder) if everything else folder)
    if os.geteuid() != 0 or owner.st_uid == 0:
        return
    with Cursor.at(folder) as cursor:
        for path, status in [*(walk(cursor) if everything else _written(cursor)), ("", os.stat(folder))]:
            if status.st_uid == 0 and (status.st_nlink == 1 or stat.S_ISDIR(status.st_mode)):
                _chown(cursor, path, owner)


def _chown(cursor: Cursor, path: str, model: os.stat_result) -> None:
    if os.geteuid() == 0:
        folder, name = split(path)
        with where_allowed(), suppress(FileNotFoundError):
            parent = cursor.folder(folder)
            os.chown(name or ".", model.st_uid, model.st_gid, dir_fd=parent, follow_symlinks=False)
