"""The files that a jail inherits from its origin or a snapshot. They lie on disk, and never change.

    STORAGE/v1/state-ID/NAME/       a layer of the folder NAME; see Layout.own_folders

A jail mounts them beneath upper layers of its own. Their owners are those of a stored image.
"""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._base.descriptors import Descriptor, own
from .._host.ids import IdMap
from .._host.storage import StorageFolder, storage_top
from .instance import Instance
from .spec import Inherited
from .wire import slots
from .wire.steps import Steps

if TYPE_CHECKING:
    from .._workspace.baseline import Stamps


class StateFolder(StorageFolder):
    """It is deleted when its last user lets go. A new user gets it from one that still holds it."""

    def __init__(self, user: object) -> None:
        super().__init__(f"{storage_top()}/state-{os.urandom(8).hex()}")
        self.users, self._removing = {user}, _thread.RLock()

    def create(self) -> None:
        super().create()
        os.fchmod(self.handle.number, 0o755)  # init looks up its layers in it

    def release(self, user: object) -> None:
        with self._removing:
            self.users.discard(user)
            if not self.users:
                self.remove()


class State(NamedTuple):
    """What a jail inherits, and the folders that must stay for it."""

    files: Inherited
    folders: tuple[StateFolder, ...]
    noted: tuple[str, ...] = ()  # a snapshot's layer, in which a single id's files note their true owners
    stamps: Stamps | None = None  # of the workspace's copy


class Holder:
    """One user of state folders. `close` may be begun again from any point."""

    def __init__(self) -> None:
        self._folders: list[StateFolder] = []

    def hold(self, state: State) -> None:
        self._folders += state.folders
        for folder in state.folders:
            folder.users.add(self)

    def new_folder(self) -> StateFolder:
        self._folders.append(folder := StateFolder(self))
        folder.create()
        return folder

    def close(self) -> None:
        while self._folders:
            self._folders[-1].release(self)
            self._folders.pop()


def own_ids(jail: Instance) -> IdMap:
    """Those of the files that the jail writes."""
    identity = jail.plan.identity
    return identity.ids or IdMap.single(identity.uid, identity.gid)


def open_own_folder(jail: Instance, name: str) -> Descriptor:
    (scratch,) = jail.ask(Steps().about("open what the jail wrote").do("SEND", slots.SCRATCH, 1))
    with scratch as folder:
        return own(os.open, name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)


@contextlib.contextmanager
def opened(paths: Sequence[str]) -> Iterator[list[int]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(own(os.open, path, os.O_PATH | os.O_DIRECTORY)) for path in paths]
