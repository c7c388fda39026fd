"""Lets a jail's own user write the caller's files into folders that belong to the jail's other users."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from .._base.interrupts import to_the_end
from .._host.as_owner import as_owner
from .._workspace.cursor import Cursor, by_descriptor, folders_above
from .files import WorkspaceFiles
from .instance import Instance


class LentFiles(WorkspaceFiles):
    """The workspace's files, with a way into the folders of other users."""

    def writing(self, paths: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        return lent_to_user(self._jail, self._top, paths)


@contextlib.contextmanager
def lent_to_user(jail: Instance, mount_point: str, paths: Iterable[str] = ()) -> Iterator[None]:
    """During the block, the folders at and above `paths` belong to the policy's user.

    The process that writes them could be given root's rights instead, but it follows the workload's links.
    """
    identity = jail.plan.identity
    if identity.ids is None:
        yield
        return
    listed = set(paths)
    wanted = dict.fromkeys(sorted({"", *listed, *folders_above(listed)}), identity.uid)
    with jail.open_folder(mount_point) as top:
        former: dict[str, int] = {}
        try:
            if not _are_owned(top, wanted):
                former = as_owner(_change_owners, top, wanted, fds=[top])
            yield
        finally:
            if former:
                to_the_end(lambda: as_owner(_change_owners, top, former, fds=[top]))


def _folders(top: int, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
    with Cursor(top) as cursor:
        for path in paths:
            try:
                folder = cursor.folder(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            yield path, folder


def _are_owned(top: int, owners: dict[str, int]) -> bool:
    try:
        return all(os.fstat(folder).st_uid == owners[path] for path, folder in _folders(top, owners))
    except PermissionError:
        return False


def _change_owners(top: int, owners: dict[str, int]) -> dict[str, int]:
    """Returns the former owners of the folders that it changed."""
    former = {}
    for path, folder in _folders(top, owners):
        if (owner := os.fstat(folder).st_uid) != owners[path]:
            os.chown(by_descriptor(folder), owners[path], -1)
            former[path] = owner
    return former
