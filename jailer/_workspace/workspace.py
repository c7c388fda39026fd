"""A host folder that one jail works on."""

from __future__ import annotations

import copy
import os
import stat
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from .._base.errors import PolicyError
from .._host.layers import OPAQUE
from . import locks
from .baseline import Baseline, Stamps, exact_stamps, stamp
from .changes import Changes
from .cursor import Cursor, parents
from .entries import ORDINARY, Entry, read_tree, walk
from .git.start import files_by_directory, is_state
from .git_in_jail import GitInJail
from .hiding import Hiding
from .into_jail import JailFiles
from .state import State, hasher, hold_dependents, key, link_state, read_host
from .timestamps import Timestamp

if TYPE_CHECKING:
    from .ignoring import Ignoring
    from .snapshot import Snapshot

_PAGE = os.sysconf("SC_PAGE_SIZE")
_SHORT_LINK = 127  # tmpfs keeps a longer target in a page


class Workspace:
    """Made just before its jail starts: a host file that changes from then on is a conflict."""

    def __init__(
        self,
        path: str,
        hide: tuple[str, ...] = (),
        ignore_changes: tuple[str, ...] = (),
        gitignore: bool = False,
        covered: Collection[str] = (),
    ) -> None:
        """`covered` are the paths in it at which the jail has other mounts."""
        self.path, self.hide = os.path.realpath(path), hide
        self.ignore_changes, self.gitignore = ignore_changes, gitignore
        if not os.path.isdir(self.path):
            raise PolicyError(f"the workspace {path} is not a folder")
        with self._reading():
            self.baseline = Baseline(self.path, hide)
        self.git = GitInJail(self.baseline, covered)
        self._share: locks.Share | None = None
        self.lowers: Sequence[int] = ()  # in a fork, the layers beneath its own, the topmost first
        self.has_other_users = False  # they may shut the caller out of their files

    def fork(self, lowers: Sequence[int], stamps: Stamps) -> Workspace:
        """For a jail that starts with this one's changes, which `lowers` hold. See `untouched`."""
        fork = copy.copy(self)
        fork.baseline = self.baseline.fork(stamps)
        fork.git, fork.lowers, fork._share = self.git.fork(fork.baseline), lowers, None
        return fork

    def hide_new_matches(self) -> list[tuple[str, bool]]:
        """For a fork's overlay: the paths that have come to match `hide` on the host, and would show."""
        hiding = self.baseline.hiding
        with self._reading():
            found = Hiding(self.path, self.hide).paths
        if not (new := {path: found[path] for path in found if not hiding.was_hidden(path)}):
            return []
        with self._layers(self.lowers) as jail:
            new = {path: is_folder for path, is_folder in new.items() if _shows_through(jail, path)}
        self.baseline.hiding = hiding.with_paths(new)
        return list(new.items())

    def untouched(self, fd: int) -> set[str]:
        """The paths of a copy that are known by their stamps to be as they were put in place."""
        if not (stamps := self.baseline.stamps):
            return set()
        with self.jail_side(fd) as jail:
            return {path for path, status in walk(jail) if stamps.get(path) == stamp(status)}

    def stamps_in(self, layers: Sequence[int], untouched: set[str]) -> Stamps:
        """Of those paths, in layers that no jail writes to."""
        if not untouched:
            return {}
        with self._layers(layers) as jail:
            stamps = exact_stamps(found for found in walk(jail) if found[0] in untouched)
        Timestamp().settle()
        return stamps

    def note_repositories(self) -> None:
        """For an overlay or a copy, before the jail starts."""
        with self._reading(), Cursor.at(self.path) as host:
            self.git.look(host)

    def hidden(self) -> list[tuple[str, bool]]:
        """The topmost (path, is_folder) that matched `hide` at the start."""
        return list(self.baseline.hiding.paths.items())

    def measure(self) -> tuple[int, int]:
        """The bytes and the inodes that a copy takes on tmpfs, its top folder aside."""
        pages = inodes = 0
        with self._reading(), Cursor.at(self.path) as host:
            for path, status in walk(host, skip=self._is_hidden):
                self.baseline.stamp_host(path, status)
                kind = stat.S_IFMT(status.st_mode)
                if kind in ORDINARY:
                    inodes += 1
                if kind == stat.S_IFREG or (kind == stat.S_IFLNK and status.st_size > _SHORT_LINK):
                    pages += -(-status.st_size // _PAGE)
        return pages * _PAGE, inodes

    def copy(self) -> Iterator[Entry]:
        """The tree without its hidden paths. What passes through here is the baseline."""
        baseline = self.baseline
        baseline.begin_copy()
        listed = set()
        Timestamp().settle()  # from here on, a change gives a file another stamp than measure() noted

        def skip(path: str, is_folder: bool) -> bool:
            listed.add(path)
            return self._is_hidden(path, is_folder)

        with self._reading(), Cursor.at(self.path) as host:
            # The host's own files are the caller's choice, and the jail's disk limit bounds them.
            for entry in read_tree(host.folder(""), skip=skip, max_bytes=2**62):
                listed.discard(entry.path)
                if entry.kind == "file":
                    yield from self._copy_file(entry, host)
                    continue
                state = link_state(entry.target, 0) if entry.kind == "link" else State("folder", entry.mode)
                baseline.note(entry.path, key(state))
                yield entry
            baseline.leave_out(path for path in listed if host.stat(path) is not None)

    def copied(self, fd: int) -> None:
        """Note the copy as it is, so that `changes()` need not read the files that nothing touched."""
        with Cursor(fd, unlock=True) as jail:
            self.git.look_at_copy(jail)
            if not os.fstatvfs(fd).f_flag & os.ST_NOATIME:  # see stamp()
                self.baseline.stamp_copy(walk(jail))
        Timestamp().settle()

    def mounted(self) -> None:
        """An overlay on the folder begins: call this before any command runs in it."""
        with self._reading():
            self._share = locks.share(self.path, self)
        self.baseline.start.settle()

    def released(self) -> None:
        """The jail is gone. It may be called again."""
        self.baseline.git.close()
        locks.release(self)
        self._share = None

    def jail_side(self, fd: int) -> AbstractContextManager[Cursor]:
        """`fd` is the overlay's upper layer, or the copy. The jail may still be running."""
        return self._layers([fd, *self.lowers])

    @contextmanager
    def _layers(self, layers: Sequence[int]) -> Iterator[Cursor]:
        with ExitStack() as stack:
            if self.has_other_users:
                from .layered import readable

                layers = stack.enter_context(readable(layers, complete=self.baseline.is_copy))
            if len(layers) == 1:
                yield stack.enter_context(Cursor(layers[0], unlock=True))
                return
            from .layered import LayeredCursor

            yield stack.enter_context(LayeredCursor(layers, complete=self.baseline.is_copy))

    def changes(self, fd: int, *, with_ignored: bool = False) -> Changes:
        with self.baseline.lock, self.jail_side(fd) as jail:
            return self._changes(jail, with_ignored)

    def _changes(self, jail: Cursor, with_ignored: bool = False) -> Changes:
        from .compare import compare

        baseline = self.baseline
        with Cursor.at(self.path) as host:
            items, held = compare(baseline, jail, host, None if with_ignored else self._ignoring(jail, host))
            hold_dependents(items, held, [*baseline.left_out, *baseline.hiding.paths])
            tops = tuple(f"{git_dir}/".lstrip("/") for git_dir in baseline.git.git_dirs)
            start = baseline.git.files if any(change.path.startswith(tops) for change in items) else {}
            start = {path: state for path, state in start.items() if state.kind == "file"}
        return Changes(self.path, items, held, weakref.ref(baseline), start)

    def sync(self, fd: int, jail_files: JailFiles) -> None:
        """Brings the host's changes into the copy `fd`."""
        from .sync import sync_files

        baseline = self.baseline
        with baseline.lock, self._reading(), self.jail_side(fd) as jail, Cursor.at(self.path) as host:
            if (hiding := Hiding(self.path, self.hide)).paths != baseline.hiding.paths:
                self.git.hiding_changed()
            baseline.hiding = hiding
            ignoring = self._ignoring(jail, host)
            sync_files(baseline, self.git, (jail, host), ignoring, lambda: self._changes(jail), jail_files)

    def resume(self, snapshot: Snapshot, fd: int, jail_files: JailFiles) -> None:
        """Lays a snapshot's changes over the fresh overlay or copy `fd`."""
        from .sync import merge_history

        git = self.baseline.git
        start = snapshot.git_start(git.spool)
        git_dirs = files_by_directory(start)
        folders = snapshot.folders()

        def is_apart(path: str) -> bool:
            return git.is_generated(path) or (is_state(path, git_dirs) and path not in folders)

        jail_files.put(snapshot.resume(self, lambda path: not is_apart(path)))
        # Where the snapshot did not note a repository, its records' keys say what the first jail found.
        for git_dir in git.git_dirs - git_dirs.keys():
            if any(is_state(path, [git_dir]) for path in self.baseline.resumed):
                git.forget(git_dir)
        self.git.resume(jail_files, start, snapshot.saved_changes(git.spool, is_apart))
        updates, conflicts = merge_history(self.baseline, self.git, lambda: self.changes(fd), git_dirs)
        if not conflicts:  # which apply() will report
            self.git.install(jail_files, updates)

    def _ignoring(self, jail: Cursor, host: Cursor) -> Ignoring | None:
        if not (self.ignore_changes or self.gitignore):
            return None
        from .ignoring import Ignoring
        from .view import View

        view = View(self.baseline, jail, host)
        return Ignoring(self.path, self.ignore_changes, self.gitignore, view.read, view.tracked)

    def _is_hidden(self, path: str, is_folder: bool) -> bool:
        return path in self.baseline.hiding.paths

    def _copy_file(self, entry: Entry, host: Cursor) -> Iterator[Entry]:
        state: State | None = None

        def chunks() -> Iterator[bytes]:
            nonlocal state
            digest = hasher(entry.size)
            for chunk in entry.chunks():
                digest.update(chunk)
                yield chunk
            state = State("file", entry.mode, digest.hexdigest())

        yield entry._replace(chunks=chunks)
        # The reader may have had no need to draw the content to its end, as for an empty file.
        self.baseline.note(entry.path, key(state or read_host(host, entry.path)))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise PolicyError(
                f"cannot read {error.filename!r} in the workspace {self.path}: "
                "make it readable, or name it in hide"
            ) from None


def _shows_through(layer: Cursor, path: str) -> bool:
    """Whether what lies beneath a layer can be seen at a path."""
    for folder in parents(path):
        status = layer.stat(folder)
        if status and (not stat.S_ISDIR(status.st_mode) or layer.attribute(folder, OPAQUE) == b"y"):
            return False
    status = layer.stat(path)
    return status is None or (stat.S_ISDIR(status.st_mode) and layer.attribute(path, OPAQUE) != b"y")
